"""Data sets, as the datasets library and pyarrow save them, give the tokens that transformers gives for their rows."""

import shutil

import datasets
import gguf
import pyarrow.parquet
import pytest
import transformers

from programs import PROSE

CONTEXT = 64
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
PAIRS = [(f"What is {i} and {i}, é?", f"It is {2 * i}.") for i in range(40)]
CHATS = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]
FORMS = {
    "messages": [{"messages": chat} for chat in CHATS],
    "sharegpt": [{"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS],
    "alpaca": [{"instruction": q, "input": "", "output": a} for q, a in PAIRS],
    "completion": [{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS],
    "parts": [{"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in c]} for c in CHATS],
}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("qwen3"), tmp_path_factory.mktemp("datasets") / "model")
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture
def check(zq, model, tokenizer, tmp_path):
    wanted = [token for chat in CHATS for token in tokenizer.apply_chat_template(chat, return_dict=False)]

    def calibrate(path, stdin=b""):
        zq("imatrix", model, "-f", path, "--ctx", CONTEXT, "-o", tmp_path / "imatrix.gguf", stdin=stdin)
        tokens = gguf.GGUFReader(tmp_path / "imatrix.gguf").get_field("zq.imatrix.tokens").contents()
        assert tokens == wanted[: len(wanted) // CONTEXT * CONTEXT]

    return calibrate


@pytest.mark.parametrize("form", FORMS)
def test_forms(check, tmp_path, form):
    data = datasets.Dataset.from_list(FORMS[form])
    data.to_parquet(tmp_path / "data.parquet")
    check(tmp_path / "data.parquet")
    data.to_json(tmp_path / "data.jsonl.gz", compression="gzip")
    check(tmp_path / "data.jsonl.gz")


def test_text_in_the_chat_format(check, tokenizer, tmp_path):
    texts = [tokenizer.apply_chat_template(chat, tokenize=False) for chat in CHATS]
    datasets.Dataset.from_dict({"text": texts}).to_csv(tmp_path / "data.csv")
    check(tmp_path / "data.csv")


def test_folder_of_shards(check, tmp_path):
    data = datasets.Dataset.from_list(FORMS["messages"])
    for index in range(3):
        data.shard(3, index).to_parquet(tmp_path / f"set/data/train-{index:05}-of-00003.parquet")
    (tmp_path / "set/README.md").write_text("A card.")
    check(tmp_path / "set")


def test_small_pages_through_a_pipe(check, tmp_path):
    table, path = pyarrow.Table.from_pylist(FORMS["parts"]), tmp_path / "data.parquet"
    pyarrow.parquet.write_table(table, path, row_group_size=25, data_page_size=64, write_batch_size=3)
    check("/dev/stdin", stdin=path.read_bytes())


@pytest.mark.parametrize(("ours", "theirs"), [([], ["--parse-special"]), (["--no-special"], [])])
def test_control_tokens_equal_llama_imatrix(zq, llama, model, tmp_path, ours, theirs):
    converted, text = zq.convert(model, tmp_path / "model.gguf"), tmp_path / "chats.txt"
    words = [word for word in PROSE.read_text("utf-8").split() if word.isalpha()][:100]
    text.write_text("".join(f"<|im_start|>{word}<|im_end|>\n" for word in words), "utf-8")
    zq("imatrix", converted, "-f", text, "--chunks", 1, "--ctx", 128, "-o", tmp_path / "ours.gguf", *ours)
    llama.imatrix(converted, "-f", text, "--chunks", 1, "-c", 128, "-o", tmp_path / "theirs.gguf", *theirs)

    def first_sums(name):
        tensors = gguf.GGUFReader(tmp_path / name).tensors
        return next(t.data.ravel() for t in tensors if t.name == "blk.0.attn_q.weight.in_sum2")

    assert first_sums("ours.gguf") == pytest.approx(first_sums("theirs.gguf"), rel=1e-3)
