"""What zq writes is what stock llama.cpp expects, and means the same to both."""

import shutil

import gguf
import pytest
import transformers

import checkpoints
from checkpoints import ARCHITECTURES, ROPES, SMOLLM2, SPECIAL
from programs import PROSE, Zq

MIXES = [
    *["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q2_K_S"],
    *["Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"],
    *["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M"],
    *["IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "IQ4_XS", "IQ4_NL"],
]
ALPHABET = "abcdefgh"
PERPLEXITY_TOLERANCE = 0.005


def layout(path):
    reader = gguf.GGUFReader(path)
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    return reader.fields["general.file_type"].contents(), types


def compare_perplexity(zq, llama, model, context, chunks):
    got = zq("eval", model, "-f", PROSE, "--ctx", context, "--chunks", chunks)["ppl"]
    wanted = llama.perplexity(model, PROSE, context, chunks)
    print(f"perplexity {got:.4f} in zq, {wanted:.4f} in llama.cpp")
    assert got == pytest.approx(wanted, rel=PERPLEXITY_TOLERANCE)


@pytest.fixture(scope="module")
def reciter(zq, tiny, tmp_path_factory):
    """A model that recites ALPHABET, and its imatrix. Some mixes treat the first eighth of the layers apart."""
    folder, model = tmp_path_factory.mktemp("reciter"), checkpoints.build("llama", layers=8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    checkpoints.teach(model, [tokenizer.convert_tokens_to_ids(list(ALPHABET))])
    converted = zq.convert(checkpoints.save(model, folder), folder / "model.gguf")
    zq("imatrix", converted, "-f", PROSE, "--chunks", 1, "-o", folder / "imatrix.gguf")
    return converted, folder / "imatrix.gguf"


# llama-quantize takes long over these.
SLOW_MIXES = {"IQ1_S", "IQ1_M", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS"}


@pytest.mark.parametrize("mix", [pytest.param(m, marks=pytest.mark.slow) if m in SLOW_MIXES else m for m in MIXES])
def test_mix_has_stock_types_and_generates(zq, llama, reciter, tmp_path, mix):
    model, imatrix = reciter
    importance = imatrix if mix.startswith(("Q", "IQ")) and mix != "Q8_0" else None
    ours = zq.quantize(model, mix, tmp_path / "ours.gguf", importance)
    assert llama.complete(ours, ALPHABET[0], len(ALPHABET) - 1) == ALPHABET[1:]
    assert layout(ours) == layout(llama.quantize(model, mix, tmp_path / "theirs.gguf", importance))


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_mxfp4_experts_have_stock_types_and_one_perplexity(zq, llama, tiny, tmp_path, method):
    converted, ours = zq.convert(tiny("qwen3_moe"), tmp_path / "f32.gguf"), tmp_path / "ours.gguf"
    flags = ["--method", method, "--mix", "stock", "--chunks", 2, "--no-eval"]
    zq("quantize", converted, "--type", "MXFP4_MOE", *flags, "-o", ours)
    assert layout(ours) == layout(llama.quantize(converted, "MXFP4_MOE", tmp_path / "theirs.gguf"))
    compare_perplexity(zq, llama, ours, context=256, chunks=16)


def test_one_bit_file_of_llama_cpp_has_one_perplexity(zq, llama, tiny, tmp_path):
    theirs = llama.quantize(zq.convert(tiny("llama"), tmp_path / "f32.gguf"), "Q1_0", tmp_path / "theirs.gguf")
    assert "Q1_0" in layout(theirs)[1].values()
    compare_perplexity(zq, llama, theirs, context=256, chunks=4)


@pytest.mark.parametrize(("mix", "method"), [("Q4_0", "awq"), ("Q3_K_M", "gptq"), ("IQ3_XXS", "best")])
def test_calibrated_method_writes_a_stock_file(zq, llama, reciter, tmp_path, mix, method):
    model, imatrix = reciter
    ours = tmp_path / "ours.gguf"
    zq("quantize", model, "--type", mix, "--method", method, "--imatrix", imatrix, "--no-eval", "-o", ours)
    assert llama.complete(ours, ALPHABET[0], len(ALPHABET) - 1) == ALPHABET[1:]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_quantized_architecture_has_stock_types_and_one_perplexity(zq, llama, tiny, tmp_path, architecture):
    converted = zq.convert(tiny(architecture), tmp_path / "f32.gguf")
    ours = zq.quantize(tiny(architecture), "Q4_K_M", tmp_path / "ours.gguf")
    assert layout(ours) == layout(llama.quantize(converted, "Q4_K_M", tmp_path / "theirs.gguf"))
    compare_perplexity(zq, llama, ours, context=256, chunks=16)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_converted_architecture_generates_the_same_text(zq, llama, tiny, tmp_path, architecture):
    converted, prompt = zq.convert(tiny(architecture), tmp_path / "f32.gguf"), "The river had risen in the night"
    reply = zq.complete(converted, prompt, 8)
    assert len(reply["tokens"]) >= 4, "the model must say enough to compare"
    wanted = reply["text"] + (" [end of text]" if reply["finish_reason"] == "stop" else "")

    def plain(text):  # a random model also emits stray bytes and control tokens, which each tool shows its own way
        for control in [*SPECIAL, "<s>", "<unk>"]:
            text = text.replace(control, "")
        return text.encode("ascii", "ignore").strip()

    assert plain(llama.complete(converted, prompt, 8)) == plain(wanted) != b""


@pytest.mark.parametrize("rope", ROPES)
def test_scaled_rope_means_the_same_to_llama_cpp(zq, llama, tiny, tmp_path, rope):
    compare_perplexity(zq, llama, zq.convert(tiny("llama", rope=rope), tmp_path / "f32.gguf"), context=1024, chunks=1)


@pytest.mark.slow
def test_real_model_has_stock_types_and_generates(zq, llama, download, tmp_path):
    ours = zq.quantize(download(SMOLLM2), "Q4_K_M", tmp_path / "ours.gguf")
    converted = tmp_path / "bf16.gguf"
    zq("convert", download(SMOLLM2), "-o", converted)
    assert layout(ours) == layout(llama.quantize(converted, "Q4_K_M", tmp_path / "theirs.gguf"))
    assert "Paris" in llama.complete(ours, "The capital of France is", 4)


@pytest.mark.slow
def test_real_model_has_one_perplexity(zq, llama, download, tmp_path):
    """A K type rounds its inputs 256 at a time. On this model and so few tokens, that noise alone exceeds the
    tolerance: llama.cpp's own Q4_K_M figure moves by 0.8% with --flash-attn. Q4_0 rounds them 32 at a time."""
    compare_perplexity(zq, llama, zq.quantize(download(SMOLLM2), "Q4_0", tmp_path / "ours.gguf"), context=512, chunks=4)


@pytest.mark.slow
def test_main_job_runs_outside_the_checkout(zq, llama, download, tmp_path):
    """The binary comes from "go install", and is copied to a folder that holds nothing else."""
    download(SMOLLM2)
    copy = Zq(shutil.copy(zq.path, tmp_path / "zq"))
    result = copy("quantize", SMOLLM2, "--type", "Q4_K_M", "--chunks", 4, cwd=tmp_path)

    written = tmp_path / result["output"]
    assert set(tmp_path.iterdir()) == {copy.path, written}
    assert written.stat().st_size == result["bytes"] <= result["max_bytes"]
    assert 0 < result["eval"]["kld_mean"] < 0.1
    assert "Paris" in llama.complete(written, "The capital of France is", 4)
