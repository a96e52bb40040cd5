"""Models with experts, latent attention, windows or fused matrices go through the whole pipeline."""

import gguf
import numpy as np
import pytest

from programs import PROSE


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3"])
def test_importance_of_each_expert_and_head_equals_llama_cpp(zq, llama, tiny, architecture, tmp_path):
    model, flags = zq.convert(tiny(architecture), tmp_path / "model.gguf"), ["-f", PROSE, "--chunks", 4]
    zq("imatrix", model, *flags, "--ctx", 128, "-o", tmp_path / "ours.gguf")
    llama.imatrix(model, *flags, "-c", 128, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-o", tmp_path / "theirs.gguf")
    ours, theirs = (
        {t.name: t.data for t in gguf.GGUFReader(tmp_path / f"{name}.gguf").tensors} for name in ("ours", "theirs")
    )
    sums = [name for name in theirs if name.endswith(".in_sum2") and "gate_inp" not in name]
    assert any("_exps" in name for name in sums)
    for name in sums:
        np.testing.assert_allclose(ours[name].ravel(), theirs[name].ravel(), rtol=2e-3, err_msg=name)
    llama.quantize(model, "IQ3_XXS", tmp_path / "small.gguf", tmp_path / "ours.gguf")


@pytest.mark.parametrize(
    ("architecture", "mix"), [("qwen3_moe", "MOE_IQ2"), ("deepseek_v3", "Q3_K_M"), ("gemma3", "Q4_0"), ("phi3", "Q2_K")]
)
@pytest.mark.slow
def test_best_beats_rtn_and_runs_in_llama_cpp(zq, llama, tiny, architecture, mix, tmp_path):
    losses, output = {}, tmp_path / "model.gguf"
    for method in ("rtn", "best"):
        flags = ["--type", mix, "--method", method, "--chunks", 8, "-o", output]
        losses[method] = zq("quantize", tiny(architecture), *flags)["eval"]["kld_mean"]
    assert losses["best"] < losses["rtn"]
    ours = zq("eval", output, "-f", PROSE, "--ctx", 256, "--chunks", 4)["ppl"]
    assert llama.perplexity(output, PROSE, 256, 4) == pytest.approx(ours, rel=0.03)
