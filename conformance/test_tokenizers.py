"""Text to ids and back, against the tokenizers library and llama.cpp."""

import itertools
import json
import os
import random
import re
import shutil
from pathlib import Path

import gguf
import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from programs import PROSE, ROOT, run

BYTES = [f"<0x{b:02X}>" for b in range(256)]
CODE = "def f(x):\n    if x:\n\t\treturn {'a': [1, 22, 333333]}  # <b>bold</b> <s>old</s>\r\n" + " " * 70 + "pass\n"


def llama_tokenize(llama, model, text):
    """Returns llama.cpp's ids, and the bytes that it prints for them."""
    command = [llama.folder / "llama-tokenize", "-m", model, "--stdin", "--no-bos", "--no-escape"]
    printed, _ = run(*command, stdin=text.encode())
    tokens = re.findall(rb"(?s) *(\d+) -> '(.*?)'\n(?= *\d+ -> '|\Z)", printed)
    return [int(number) for number, _ in tokens], b"".join(piece for _, piece in tokens)


def encode(zq, model, text, *flags):
    return zq("tokenize", model, "--no-bos", *flags, stdin=text.encode())


def decode(zq, model, ids, *flags):
    return zq("tokenize", model, "--decode", *flags, stdin=json.dumps(ids).encode())


def assert_same(got, wanted, show=repr):
    """pytest's own account of two long sequences takes minutes."""
    pairs = enumerate(itertools.zip_longest(got, wanted))
    at = next((i for i, (a, b) in pairs if a != b), None)
    if at is not None:
        start = max(0, at - 6)
        pytest.fail(f"at {at}: {show(got[start : at + 10])} for {show(wanted[start : at + 10])}")


def convert(zq, folder, rows, within=None):
    """Puts a model of one small block beside a tokenizer, and returns its GGUF. It may be the text part of
    a model of another type, which the tokenizer's import goes by."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    none = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.MistralConfig(vocab_size=rows, num_hidden_layers=1, tie_word_embeddings=True, **sizes, **none)
    transformers.MistralForCausalLM(config).save_pretrained(folder)
    if within:
        (folder / "config.json").write_text(json.dumps({"model_type": within, "text_config": config.to_dict()}))
    assert zq("convert", folder, "--verify", "-o", folder / "model.gguf")["verdict"] == "pass"
    return folder / "model.gguf"


def trained(kind):
    """Returns a small tokenizer that has tokens for runs of spaces."""
    lines = [*PROSE.read_text().splitlines()[:200], *[CODE] * 40]
    if kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        special = ["[UNK]", "[CLS]", "[SEP]"]
        tokenizer.train_from_iterator(lines, trainers.WordPieceTrainer(vocab_size=500, special_tokens=special))
        return tokenizer
    if kind in ("bytes", "nfc"):
        tokenizer = Tokenizer(models.BPE())
        tokenizer.normalizer = normalizers.NFC() if kind == "nfc" else None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet))
        return tokenizer
    # SentencePiece's merges follow from its pieces: every way to make one, in their order.
    pieces = ["<unk>", "<s>", "</s>", *BYTES, "▁▁", "▁▁▁▁", "th", "he", "the", "▁the", "▁a", *"▁abcdehtz"]
    merges = [(p[:i], p[i:]) for p in pieces[259:] for i in range(1, len(p)) if p[:i] in pieces and p[i:] in pieces]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    mark, steps = normalizers.Replace(" ", "▁"), [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind == "marks":
        tokenizer.normalizer = mark
    elif kind == "prepends":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
    tokenizer.decoder = decoders.Sequence(steps if kind == "marks" else [*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(pieces[:3])
    return tokenizer


@pytest.mark.parametrize("kind", ["bytes", "nfc", "marks", "prepends", "first", "always", "wordpiece"])
def test_added_tokens_with_every_flag_equal_tokenizers(zq, tmp_path, kind):
    tokenizer, contents = trained(kind), []
    names = ["lstrip", "rstrip", "single_word", "normalized", "special"]
    shapes = ["<t{}>", "w{}z", "A{} b", "e\u0301{}中", "▁▁{}.", "Ġ{}Ċ"]
    for (i, values), shape in itertools.product(enumerate(itertools.product([False, True], repeat=5)), shapes):
        contents.append(shape.format(f"{i:02}"))
        tokenizer.add_tokens([AddedToken(contents[-1], **dict(zip(names, values, strict=True)))])
    # These are in the base vocabulary too, or lie within others.
    for content, flags in [("▁▁▁▁", {}), ("ĠĠĠĠ", {}), ("the", {"single_word": True}), ("<t0", {}), ("<0x41>", {})]:
        contents.append(content)
        tokenizer.add_tokens([AddedToken(content, normalized=False, **flags)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = convert(zq, tmp_path, tokenizer.get_vocab_size())

    draw = random.Random(1)
    fillers = [" ", " ", "    ", "\n", "\t", "\u3000", "a", "the", "The", "other", "_", "1", ".", ", ", "é", "中", "A"]
    changes = [str, str, str, str.lower, normalizers.NFC().normalize_str, lambda token: token.replace("▁", " ")]

    def fragment():
        if draw.random() < 0.6:
            return draw.choice(fillers)
        return draw.choice(changes)(draw.choice(draw.choice([contents, contents, contents[-5:]])))

    # The long text is tokenized in several windows. The short ones try the start of a text.
    for count in [30000, *[4] * 12]:
        text = "".join(fragment() for _ in range(count))
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert_same(encode(zq, model, text), ids, lambda part: list(map(tokenizer.id_to_token, part)))
        if kind != "wordpiece":
            special = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
            wanted = tokenizer.decode([i for i in ids if i not in special])
            assert_same(decode(zq, model, ids, "--no-special"), wanted)


@pytest.mark.parametrize(("kind", "spaces"), [("marks", "▁▁▁▁"), ("bytes", "ĠĠĠĠ")])
@pytest.mark.parametrize("normalized", [False, True])
def test_added_runs_of_spaces_are_spaces_in_llama_cpp(zq, llama, tmp_path, kind, spaces, normalized):
    tokenizer, text = trained(kind), "a    the\n        b"
    tokenizer.add_tokens([AddedToken(spaces, normalized=normalized)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model, ids = convert(zq, tmp_path, tokenizer.get_vocab_size()), tokenizer.encode(text).ids
    assert tokenizer.token_to_id(spaces) in ids
    assert llama_tokenize(llama, model, text) == (ids, text.encode())
    assert (encode(zq, model, text), decode(zq, model, ids)) == (ids, text)


@pytest.mark.parametrize(("name", "strips"), [("merged", True), ("Phi-3-distilled", False)])
def test_llama_cpp_strips_as_the_checkpoint_does_whatever_its_name(zq, llama, tmp_path, name, strips):
    tokenizer, text, folder = trained("prepends"), "<|user|>\nthe<|end|>\n<|endoftext|>\na", tmp_path / name
    tokenizer.add_special_tokens(["<|endoftext|>", *(AddedToken(t, rstrip=strips) for t in ["<|user|>", "<|end|>"])])
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    model = convert(zq, folder, tokenizer.get_vocab_size())
    assert llama_tokenize(llama, model, text)[0] == encode(zq, model, text) == tokenizer.encode(text).ids


RULES = """
a.x-4.0 afmoe bailingmoe bailingmoe2 bloom chameleon chatglm-bpe codeshell cohere2moe command-r dbrx deepseek-coder
deepseek-llm deepseek-r1-qwen deepseek-v3 default domyn-edge domyn-small exaone exaone-moe exaone4 f2llmv2 falcon
falcon-h1 falcon3 flint gemma4 gigachat glm4 glm5 gpt-2 gpt-4o gpt3-finnish granite-docling granite-embed-multi-311m
granite-embed-multi-97m grok-2 hunyuan hunyuan-dense hy_v4 inkling2 jais jais-2 jina-de jina-es jina-v1-en jina-v2-code
jina-v2-de jina-v2-es jina-v5-nano joyai-llm k2-horizon kanana2 kimi-k2 kormo laguna lfm2 llada-moe llama-bpe llama-v3
llama3 llama4 megrez mellum mellum2 midm-2.0 minerva-7b minicpm5 minimax-m2 mmbert modern-bert mpt nemotron-3.5-embed
olmo phi-2 pixtral poro-chat qwen2 qwen35 refact roberta-bpe sarvam-moe seed-coder smaug-bpe smollm solar-open soprano
spark2_5 stablelm2 starcoder superbpe talkie tekken tekken-num3 tiny_aya trillion ufakzeka viking
whitespace youtu zonos3
"""
MARKED = ["gemma4", "granite-embed-multi-311m", "mmbert", "sarvam-moe", "domyn-small"]
PLAIN = ["soprano", "whitespace"]
# Here zq follows the checkpoints. llama.cpp knows the case of ASCII letters only, and finds no space in a range.
CASED = "gpt-4o granite-embed-multi-97m inkling2 kanana2 llama4 minimax-m2 nemotron-3.5-embed pixtral talkie tekken"
MISREAD = {"deepseek-coder": "\u3000", **dict.fromkeys([*CASED.split(), "tekken-num3"], "é")}
# b9222 has these wrong. A build that knows glm5 is taken to be new enough.
MENDED = ["glm4", "gpt-4o", "kanana2", "llama4", "minimax-m2", "pixtral", "tekken"]
FRAGMENTS = [
    *[" ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t"],
    *[",", ".", "/", "'", "'s", "'LL", "$", "(", "_", "--", "`"],
    *["a", "word", "Word", "HTTP", "1", "23", "4567", "²", "३"],
    *["中文", "かな", "한", "é", "שלום", "ไทย", "。", "\uff01", "😀"],
    *["न\u093f", "\u00a0", "\u3000", "[\u200c", "<mask>", "IMGIMGABZ", "<sentinel:7>"],
]


@pytest.fixture(scope="module")
def across_words():
    """Gives a text, and for each alphabet merges learned on it with no split rule, so that each cut shows."""
    draw = random.Random(2)
    text = "".join(draw.choices(FRAGMENTS, k=5000))
    pairs = [a + b for a in FRAGMENTS for b in FRAGMENTS]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    alphabets = {
        "bytes": ([spell(pair)[0][0] for pair in pairs], pre_tokenizers.ByteLevel.alphabet()),
        "marked": ([pair.replace(" ", "▁").replace("😀", "") for pair in pairs], []),
        "plain": ([pair.lower().replace(" ", "") for pair in pairs], [" "]),
    }
    learned = {}
    for name, (lines, alphabet) in alphabets.items():
        tokenizer = Tokenizer(models.BPE())
        tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=4000, initial_alphabet=alphabet))
        model = json.loads(tokenizer.to_str())["model"]
        # Without the last merges, some tokens can only be had by taking a word whole.
        learned[name] = list(model["vocab"]), [" ".join(pair) for pair in model["merges"][:-300]]
    return text, learned


def write_vocabulary(path, rule, tokens, merges):
    """Returns all the tokens."""
    tokens = ["<unk>", "<mask>", *BYTES, *(token for token in tokens if token != "<mask>")]
    types = [gguf.TokenType.UNKNOWN, gguf.TokenType.CONTROL, *[gguf.TokenType.BYTE] * 256]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("whitespace" if rule == "whitespace" else "gpt2")
    writer.add_tokenizer_pre(rule)
    writer.add_token_list(tokens)
    writer.add_token_types(types + [gguf.TokenType.NORMAL] * (len(tokens) - len(types)))
    writer.add_token_merges(merges)
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return tokens


def ids_or_skip(llama, model, text, reason):
    try:
        return llama_tokenize(llama, model, text)[0]
    except RuntimeError as error:
        if re.search("unknown (pre-)?tokenizer", str(error)):
            pytest.skip(reason)
        raise


@pytest.mark.parametrize("rule", RULES.split())
def test_split_rule_equals_llama_cpp(zq, llama, across_words, tmp_path, rule):
    text, learned = across_words
    text, model = text.replace(MISREAD.get(rule, ""), ""), tmp_path / "vocabulary.gguf"
    vocabulary = learned["marked" if rule in MARKED else "plain" if rule in PLAIN else "bytes"]
    if rule in MENDED:
        write_vocabulary(model, "glm5", *vocabulary)
        ids_or_skip(llama, model, "a", "this llama.cpp has the rule wrong")
    tokens = write_vocabulary(model, rule, *vocabulary)
    ids = ids_or_skip(llama, model, text, "this llama.cpp is older than the rule")
    assert_same(encode(zq, model, text), ids, lambda part: [tokens[i] for i in part])


def real_tokenizers():
    folder = os.environ.get("ZQ_TEST_TOKENIZERS")
    if not folder:
        reason = "set ZQ_TEST_TOKENIZERS to a folder of folders, each with a model's tokenizer files"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    return [pytest.param(path.parent, id=path.parent.name) for path in sorted(Path(folder).glob("*/tokenizer.json"))]


@pytest.mark.slow
@pytest.mark.parametrize("folder", real_tokenizers())
def test_real_tokenizer_equals_tokenizers_here_and_in_llama_cpp(zq, llama, tmp_path, folder):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = convert(zq, tmp_path, tokenizer.get_vocab_size())
    sources = [ROOT / "conformance/programs.py", ROOT / "internal/text/tokenizer/encode.go"]
    texts = [CODE, *(path.read_text() for path in [*sources, *sorted(PROSE.parent.glob("*.txt"))])]
    chat = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if chat.chat_template:
        turns = [("user", "  What does this do?\n" + CODE), ("assistant", "\n它返回 a dict. 🙂"), ("user", "Thanks!")]
        messages = [{"role": role, "content": content} for role, content in turns]
        texts.append(chat.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    text = "\n".join(texts)

    def show(part):
        return list(map(tokenizer.id_to_token, part))

    ids = tokenizer.encode(text, add_special_tokens=False).ids
    assert_same(encode(zq, model, text), ids, show)
    assert_same(decode(zq, model, ids), tokenizer.decode(ids, skip_special_tokens=False))

    # llama.cpp takes "</s>" for a marker, even in Qwen's vocabulary. b9222 does not know "~" as a symbol.
    text = text.replace("</s>", "").replace("~", "")
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    their_ids, printed = llama_tokenize(llama, model, text)
    assert_same(their_ids, ids, show)
    assert_same(printed.decode().removeprefix(" "), tokenizer.decode(ids, skip_special_tokens=False))
