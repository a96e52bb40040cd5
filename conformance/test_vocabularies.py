"""Unigram, Gemma 4's form, tiktoken and tekken.json, against their own libraries and llama.cpp."""

import base64
import json
import os
import random
import shutil
from pathlib import Path

import gguf
import pytest
import sentencepiece
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from programs import PROSE
from test_tokenizers import CODE, FRAGMENTS, assert_same, convert, decode, encode, llama_tokenize

KIMI_UPPER, KIMI_LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{KIMI_UPPER}{a}{KIMI_LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ["*+", "+*"]
]
KIMI = "|".join([r"[\p{Han}]+", *KIMI_WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
# A character map changes these, some of them differently in SentencePiece and in tokenizers.
MAPPED = ["ﬁ", "ﬁ\u0301", "e\u0301", "\uff21", "①", "\u1112\u1161\u11ab", "ｶﾞ", "\u200b", "\x01", "\x85", "\ufeff", "▁"]
UNKNOWN = ["\U00013000", "\U00013001\U00013002", "👩\u200d👧"]


def prose():
    return "\n".join([CODE, *(path.read_text() for path in sorted(PROSE.parent.glob("*.txt")))]).replace("</s>", "")


def jumble(count, *more):
    """Leaves out the fragments that are markers in some vocabulary."""
    plain = [fragment for fragment in FRAGMENTS if not fragment.startswith("<")]
    return "".join(random.Random(count).choices([*plain, *more], k=count))


@pytest.fixture(scope="module")
def unigram_model(tmp_path_factory):
    """A SentencePiece model with the usual character map, NFKC."""
    prefix = tmp_path_factory.mktemp("unigram") / "pieces"
    lines = iter([*prose().splitlines(), jumble(3000)])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=prefix, vocab_size=3000, num_threads=1, minloglevel=2
    )
    return prefix.with_suffix(".model")


def unigram_of(path):
    """Returns XLM-RoBERTa's tokenizer for a SentencePiece model, as transformers makes it."""
    shutil.copy(path, path.parent / "sentencepiece.bpe.model")
    return transformers.XLMRobertaTokenizer.from_pretrained(path.parent).backend_tokenizer


@pytest.mark.parametrize("form", ["tokenizer.json", "normalized tokens", "all spaces", "sentencepiece.bpe.model"])
def test_unigram_equals_tokenizers(zq, unigram_model, tmp_path, form):
    tokenizer, added = unigram_of(unigram_model), ["</s>", "<s>"]
    if form == "normalized tokens":
        added += ["ﬁsh", "fish", "[M]"]
        tokenizer.add_tokens([AddedToken("ﬁsh", normalized=True), AddedToken("[M]", normalized=True, lstrip=True)])
    if form == "all spaces":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    if form.endswith(".model"):
        shutil.copy(unigram_model, tmp_path / form)
    else:
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = convert(zq, tmp_path, tokenizer.get_vocab_size())
    for text in [prose(), *(jumble(count, *MAPPED, *UNKNOWN, *added) for count in [30000, *range(1, 9)])]:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert_same(encode(zq, model, text), ids, lambda part: list(map(tokenizer.id_to_token, part)))
    ids = tokenizer.encode(prose(), add_special_tokens=False).ids
    assert_same(decode(zq, model, ids), tokenizer.decode(ids, skip_special_tokens=False))


@pytest.mark.parametrize("collapses", [True, False])
def test_unigram_file_of_llama_cpp_equals_llama_cpp(zq, llama, unigram_model, tmp_path, collapses):
    proto = sentencepiece_model_pb2.ModelProto.FromString(unigram_model.read_bytes())
    model = tmp_path / "vocabulary.gguf"
    writer = gguf.GGUFWriter(model, "bert")
    writer.add_tokenizer_model("t5")
    writer.add_token_list([piece.piece for piece in proto.pieces])
    writer.add_token_scores([piece.score for piece in proto.pieces])
    writer.add_token_types([piece.type for piece in proto.pieces])
    writer.add_unk_token_id(0)
    writer.add_add_space_prefix(True)
    writer.add_add_eos_token(False)
    writer.add_remove_extra_whitespaces(collapses)
    writer.add_precompiled_charsmap(proto.normalizer_spec.precompiled_charsmap)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    for text in [prose(), " a  b ", jumble(20000, *MAPPED, *UNKNOWN)]:
        assert_same(encode(zq, model, text), llama_tokenize(llama, model, text)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "google-t5/t5-small"])
def test_real_unigram_equals_tokenizers_here_and_in_llama_cpp(zq, llama, tmp_path, name):
    tokenizer = Tokenizer.from_pretrained(name)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = convert(zq, tmp_path, tokenizer.get_vocab_size())
    text = prose() + jumble(30000, *MAPPED, *UNKNOWN)
    assert_same(encode(zq, model, text), tokenizer.encode(text, add_special_tokens=False).ids)
    text = PROSE.read_text()
    assert_same(llama_tokenize(llama, model, text)[0][:20000], encode(zq, model, text)[:20000])


@pytest.mark.slow
def test_gemma_4_equals_tokenizers_and_the_file_of_llama_cpp(zq, llama, tmp_path):
    """The real vocabulary and merges come from llama.cpp's file, and go through a tokenizer.json."""
    source = os.environ.get("ZQ_TEST_LLAMA_SOURCE")
    if not source:
        pytest.skip("Gemma 4's vocabulary is outside data: set ZQ_TEST_LLAMA_SOURCE to a checkout of llama.cpp")
    theirs = Path(source, "models/ggml-vocab-gemma-4.gguf")
    keys = gguf.GGUFReader(theirs).fields
    tokens, types, merges = (keys[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges"))
    pairs = [tuple(merge.split(" ")) for merge in merges]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    markers = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)
    tokenizer.add_special_tokens([token for token, kind in zip(tokens, types, strict=True) if kind in markers])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    ours = convert(zq, tmp_path, len(tokens), within="gemma4")
    text = prose() + jumble(20000, "<|turn>", '<|"|>', "<|channel>", "\n" * 40, *UNKNOWN)
    ids = tokenizer.encode(text).ids
    for model in (ours, theirs):
        assert_same(encode(zq, model, text), ids, lambda part: [tokens[i] for i in part])
    assert_same(decode(zq, ours, ids), text)
    assert_same(llama_tokenize(llama, ours, text)[0], ids, lambda part: [tokens[i] for i in part])


@pytest.fixture(scope="module")
def tekken():
    """The real tekken.json that Mistral's library ships."""
    library = pytest.importorskip("mistral_common", reason="pip install mistral-common, which brings tiktoken too")
    return Path(library.__file__).parent / "data/tekken_240911.json"


def test_tekken_equals_mistral_common_here_and_in_llama_cpp(zq, llama, tekken, tmp_path):
    tekkenizer = pytest.importorskip("mistral_common.tokens.tokenizers.tekken").Tekkenizer.from_file(tekken)
    shutil.copy(tekken, tmp_path / "tekken.json")
    model, text = convert(zq, tmp_path, tekkenizer.n_words), prose().replace("<s>", "") + jumble(30000)
    ids = tekkenizer.encode(text, bos=False, eos=False)
    assert_same(encode(zq, model, text), ids)
    assert_same(decode(zq, model, ids), text)
    assert zq("tokenize", model, stdin=b"[INST]</s><SPECIAL_999>") == [1, 3, 2, 999]
    text = PROSE.read_text()
    assert_same(llama_tokenize(llama, model, text)[0], tekkenizer.encode(text, bos=False, eos=False))


def test_tiktoken_equals_tiktoken_here_and_in_llama_cpp(zq, llama, tekken, tmp_path):
    """Mistral's ranks stand in for Kimi's, under Kimi's pattern and special tokens."""
    listed = json.loads(tekken.read_text())["vocab"][:60000]
    (tmp_path / "tiktoken.model").write_text("".join(f"{item['token_bytes']} {item['rank']}\n" for item in listed))
    added = {"60000": {"content": "[BOS]", "special": True}, "60002": {"content": "<think>", "special": False}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[BOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    specials = {"[BOS]": 60000, "<|reserved_token_60001|>": 60001, "<think>": 60002}
    ranks = {base64.b64decode(item["token_bytes"]): item["rank"] for item in listed}
    tiktoken = pytest.importorskip("tiktoken")
    encoding = tiktoken.Encoding("", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=specials)
    model, text = convert(zq, tmp_path, 60256), prose() + jumble(30000, *specials)
    ids = encoding.encode(text, allowed_special="all")
    assert_same(encode(zq, model, text), ids)
    assert_same(decode(zq, model, ids), text)
    text = PROSE.read_text().lower()  # llama.cpp's rule does not cut before a capital
    assert_same(llama_tokenize(llama, model, text)[0], encoding.encode(text))
