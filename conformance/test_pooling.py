"""Embeddings and scores equal those of sentence-transformers, transformers and llama.cpp."""

import json
import shutil

import gguf
import httpx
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
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LANGUAGES = [*TEXTS[:4], "Привет,  мир! مرحبا بالعالم", "नमस्ते दुनिया; ﬁve ① 안녕하세요 🙂", TEXTS[4][:400]]

WORDS = PROSE.read_text("utf-8")[:20000].split()


def words(first, count):
    return " ".join(WORDS[first : first + count])


def scores(zq, model, *flags, query=QUERY, texts=TEXTS):
    return zq("run", model, "-p", query, *flags, *(word for text in texts for word in ("--document", text)))["scores"]


def compare_embeddings(zq, llama, model, wanted):
    ours = [np.dot(zq("run", model, "-p", text)["embedding"], e) for text, e in zip(LANGUAGES, wanted, strict=True)]
    theirs = [np.dot(llama.embed(model, text), e) for text, e in zip(LANGUAGES, wanted, strict=True)]
    print(f"the least cosine is {min(ours):.7f} in zq, and {min(theirs):.7f} in llama.cpp")
    assert min(ours + theirs) > 0.9999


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


@pytest.mark.slow
def test_multilingual_minilm_embeds_as_sentence_transformers(zq, llama, download, tmp_path):
    folder = download(MULTILINGUAL)
    encoder, converted = sentence_transformers.SentenceTransformer(str(folder)), zq.convert(folder, tmp_path / "m.gguf")
    compare_embeddings(zq, llama, converted, encoder.encode(LANGUAGES, normalize_embeddings=True))


@pytest.mark.slow
def test_xlm_roberta_embeds_as_transformers(zq, llama, download, tmp_path):
    folder = download("FacebookAI/xlm-roberta-base")
    wanted = sentence_transformers.SentenceTransformer(str(folder)).encode(LANGUAGES, normalize_embeddings=True)
    compare_embeddings(zq, llama, zq.convert(folder, tmp_path / "model.gguf"), wanted)


@pytest.mark.parametrize("family", [pytest.param("XLMRoberta", marks=pytest.mark.slow), "Roberta"])
def test_roberta_ranks_as_transformers(zq, llama, download, tmp_path, family):
    """These count positions from 2, and put two separators between the query and the document."""
    if family == "Roberta":
        tokenizer = transformers.RobertaTokenizer.from_pretrained(download("openai-community/gpt2"), unk_token="<unk>")
    else:
        tokenizer = transformers.XLMRobertaTokenizer.from_pretrained(download(MULTILINGUAL))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokenizer), type_vocab_size=1, num_labels=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(1)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    wanted = [model(**tokenizer(QUERY, text, return_tensors="pt")).logits.item() for text in TEXTS[:2]]
    converted = zq.convert(tmp_path, tmp_path / "model.gguf")
    np.testing.assert_allclose(scores(zq, converted, texts=TEXTS[:2]), wanted, atol=1e-3)
    assert llama.rank(converted, QUERY, TEXTS[0]) == pytest.approx(wanted[0], abs=2e-2)


def test_a_long_text_is_refused_or_cut_as_sentence_transformers_cuts_it(zq, download, tmp_path):
    folder, texts = download(EMBEDDER), ["A short one.", words(0, 350), words(400, 900)]
    wanted = sentence_transformers.SentenceTransformer(str(folder)).encode(texts, normalize_embeddings=True)
    converted = zq.convert(folder, tmp_path / "model.gguf")
    with pytest.raises(RuntimeError, match=r"line 2: .* 256 tokens.*--truncate"):
        zq("run", converted, stdin="\n".join(texts).encode())
    np.testing.assert_allclose(zq("run", converted, "--truncate", "-p", texts[1])["embedding"], wanted[1], atol=1e-5)

    with zq.serving(converted, "--ollama-compat") as url:
        refused = httpx.post(f"{url}/v1/embeddings", json={"input": texts}, timeout=None)
        assert refused.status_code == 400
        assert "input[1]" in refused.json()["error"]["message"]
        answer = httpx.post(f"{url}/api/embed", json={"input": texts}, timeout=None).json()
        np.testing.assert_allclose(answer["embeddings"], wanted, atol=1e-5)


def test_a_model_saved_with_other_length_rules_keeps_them(zq, download, tmp_path):
    encoder = sentence_transformers.SentenceTransformer(
        str(download(EMBEDDER)), processor_kwargs={"truncation_side": "left"}
    )
    encoder.max_seq_length = 24
    encoder.save(str(tmp_path / "saved"), create_model_card=False)
    wanted = sentence_transformers.SentenceTransformer(str(tmp_path / "saved")).encode(words(0, 60))
    result = zq("run", tmp_path / "saved", "--truncate", "-p", words(0, 60))
    assert result["prompt_tokens"] == 24
    np.testing.assert_allclose(result["embedding"], wanted, atol=1e-5)


def test_a_long_pair_is_refused_or_cut_as_sentence_transformers_cuts_it(zq, download):
    folder, texts = download(RANKER), ["A short one.", words(0, 600)]
    encoder = sentence_transformers.CrossEncoder(str(folder), activation_fn=torch.nn.Identity())
    with zq.serving(folder) as url:

        def rerank(**fields):
            return httpx.post(f"{url}/v1/rerank", json={"query": QUERY, "documents": texts, **fields}, timeout=None)

        assert "documents[1] with the query" in rerank().json()["error"]["message"]
        for fields, length in [({"max_tokens_per_doc": 4096}, 512), ({"truncate_prompt_tokens": 40}, 40)]:
            encoder.max_seq_length = length
            results = sorted(rerank(**fields).json()["results"], key=lambda result: result["index"])
            wanted = encoder.predict([(QUERY, text) for text in texts])
            np.testing.assert_allclose([result["relevance_score"] for result in results], wanted, atol=1e-3)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_long_query_shares_the_room_as_in_sentence_transformers(zq, download, side, tmp_path):
    folder = shutil.copytree(download(RANKER), tmp_path / "ranker")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"model_max_length": 32, "truncation_side": side})
    )
    encoder = sentence_transformers.CrossEncoder(str(folder), activation_fn=torch.nn.Identity())
    for query in [words(0, 18), words(0, 50)]:
        texts = [query, *(words(100, count) for count in (3, 14, 22, 35, 90))]
        wanted = encoder.predict([(query, text) for text in texts])
        np.testing.assert_allclose(scores(zq, folder, "--truncate", query=query, texts=texts), wanted, atol=1e-3)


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
