"""Embeddings and scores equal those of sentence-transformers, transformers and llama.cpp."""

import json

import gguf
import numpy as np
import pytest
import sentence_transformers
import torch
import transformers

import checkpoints
from checkpoints import EMBEDDER, RANKER
from programs import PROSE

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "Ça coûte 12 € à Zürich; 東京は大きい。 UPPER-case, don't!",
    "New York City is famous for the Metropolitan Museum of Art.",
    PROSE.read_text("utf-8")[:900].replace("\n", " "),
]


def scores(zq, model):
    return zq("run", model, "-p", QUERY, *(word for text in TEXTS for word in ("--document", text)))["scores"]


def test_minilm_embeds_as_sentence_transformers(zq, llama, download, tmp_path):
    folder = download(EMBEDDER)
    wanted = sentence_transformers.SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True)
    converted = zq.convert(folder, tmp_path / "model.gguf")
    for text, embedding in zip(TEXTS, wanted, strict=True):
        assert np.dot(zq("run", converted, "-p", text)["embedding"], embedding) > 0.999999
    assert np.dot(llama.embed(converted, TEXTS[0]), wanted[0]) > 0.9999


def test_minilm_ranks_as_sentence_transformers(zq, llama, download, tmp_path):
    folder = download(RANKER)
    encoder = sentence_transformers.CrossEncoder(str(folder), activation_fn=torch.nn.Identity())
    converted = zq.convert(folder, tmp_path / "model.gguf")
    np.testing.assert_allclose(scores(zq, converted), encoder.predict([(QUERY, text) for text in TEXTS]), atol=1e-3)

    # llama.cpp gives every token the first type.
    ids = transformers.AutoTokenizer.from_pretrained(folder)(QUERY, TEXTS[0], return_tensors="pt")["input_ids"]
    wanted = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(ids).logits.item()
    assert llama.rank(converted, QUERY, TEXTS[0]) == pytest.approx(wanted, abs=2e-2)


def test_qwen3_embedding(zq, llama, tmp_path):
    model = checkpoints.build("qwen3").model
    folder = checkpoints.save(model, tmp_path / "embedding")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    (folder / "modules.json").write_text(json.dumps([{"type": "models.Pooling", "path": "1_Pooling"}]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, add_eos_token=True)
    tokenizer.save_pretrained(folder)
    ids = [*tokenizer.encode(TEXTS[0], add_special_tokens=False), tokenizer.eos_token_id]
    with torch.no_grad():
        wanted = torch.nn.functional.normalize(model(torch.tensor([ids])).last_hidden_state[0, -1], dim=0).numpy()
    converted = zq.convert(folder, tmp_path / "model.gguf")
    np.testing.assert_allclose(zq("run", converted, "-p", TEXTS[0])["embedding"], wanted, atol=1e-5)
    assert np.dot(llama.embed(converted, TEXTS[0]), wanted) > 0.9999


def test_qwen3_reranker(zq, llama, tmp_path):
    folder = checkpoints.save(checkpoints.build("qwen3"), tmp_path / "Tiny-Reranker")
    settings = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, merges = settings["model"]["vocab"], settings["model"]["merges"]
    for word in {"yes", "no"} - vocabulary.keys():  # in the place of the last merges
        vocabulary[word] = vocabulary.pop("".join(merges.pop()))
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    converted, tokenizer = (
        zq.convert(folder, tmp_path / "model.gguf"),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    template = gguf.GGUFReader(converted).fields["tokenizer.chat_template.rerank"].contents()
    wanted = []
    for text in TEXTS:
        logits = checkpoints.logits(folder, tokenizer.encode(template.format(query=QUERY, document=text)))[-1]
        wanted.append(1 / (1 + np.exp(logits[vocabulary["no"]] - logits[vocabulary["yes"]])))
    np.testing.assert_allclose(scores(zq, converted), wanted, atol=1e-4)
    assert llama.rank(converted, QUERY, TEXTS[0]) == pytest.approx(wanted[0], abs=5e-3)


@pytest.mark.parametrize(
    ("name", "loss"), [(EMBEDDER, lambda r: 1 - r["cosine_mean"]), (RANKER, lambda r: r["score_error"])]
)
@pytest.mark.slow
def test_best_loses_less_than_rtn(zq, download, name, loss, tmp_path):
    def quantized(method):
        flags = ["--type", "Q4_0", "--method", method, "--chunks", 16, "-o", tmp_path / "model.gguf"]
        return loss(zq("quantize", download(name), *flags)["eval"])

    assert quantized("best") < 0.8 * quantized("rtn")
