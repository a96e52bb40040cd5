"""F32 logits equal those of transformers, in zq and in llama.cpp."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import checkpoints
from checkpoints import ARCHITECTURES, GPT2, ROPES, SMOLLM2, VARIANTS, VOCABULARY
from programs import PROSE

TOLERANCE = 1e-3
DECODED = 8  # positions also computed one token at a time


def random_tokens(count):
    return np.random.default_rng(1).integers(VOCABULARY, size=count).tolist()


def compare(probe, folder, tokens, levels):
    wanted = checkpoints.logits(folder, tokens)
    for level in levels:
        swept, decoded = probe.sweep(folder, level, tokens), probe.session(folder, level, tokens, DECODED)
        np.testing.assert_allclose(swept, wanted, rtol=0, atol=TOLERANCE, err_msg=f"sweep on {level}")
        np.testing.assert_allclose(decoded, wanted[-DECODED:], rtol=0, atol=TOLERANCE, err_msg=f"session on {level}")


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *VARIANTS])
def test_each_architecture_at_each_kernel_level(probe, tiny, architecture):
    compare(probe, tiny(architecture), random_tokens(150), probe.levels())


@pytest.mark.parametrize(("architecture", "rope"), [*(("llama", rope) for rope in ROPES), ("qwen3", "yarn")])
def test_scaled_rope_at_long_positions(probe, tiny, architecture, rope):
    tokens, scaled = random_tokens(1100), tiny(architecture, rope=rope)
    effect = checkpoints.logits(scaled, tokens) - checkpoints.logits(tiny(architecture), tokens)
    assert np.abs(effect[-DECODED:]).max() > 100 * TOLERANCE, "the model must be sensitive to its rope"
    compare(probe, scaled, tokens, probe.levels())


@pytest.mark.parametrize("architecture", ["gemma3", "phi3_long", "deepseek_v3", "gemma4", "gpt_oss"])
def test_windows_and_ropes_at_long_positions(probe, tiny, architecture):
    compare(probe, tiny(architecture), random_tokens(600), probe.levels()[-1:])


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("mistral", {}),
        ("mixtral", {}),
        ("phi3_long", {}),
        ("qwen2", {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}),
        ("qwen3", {"use_sliding_window": True, "layer_types": None, "max_window_layers": 1}),
        ("qwen3_moe", {"use_sliding_window": True}),
        ("smollm3", {"use_sliding_window": True, "layer_types": None}),
    ],
)
def test_a_window_that_llama_cpp_ignores_is_applied(zq, probe, tiny, architecture, settings, tmp_path):
    tokens, folder = random_tokens(300), shutil.copytree(tiny(architecture), tmp_path / "windowed")
    config = json.loads((folder / "config.json").read_text()) | {"sliding_window": 37} | settings
    (folder / "config.json").write_text(json.dumps(config))
    wanted = checkpoints.logits(folder, tokens)
    assert np.abs(wanted - checkpoints.logits(tiny(architecture), tokens)).max() > 100 * TOLERANCE
    compare(probe, folder, tokens, probe.levels()[-1:])
    converted = zq.convert(folder, tmp_path / "model.gguf")
    np.testing.assert_allclose(probe.sweep(converted, probe.levels()[-1], tokens), wanted, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *VARIANTS])
def test_llama_cpp_predicts_the_same_from_the_converted_file(zq, llama, tiny, architecture, tmp_path):
    folder = tiny(architecture)
    tokens, got = llama.log_probabilities(zq.convert(folder, tmp_path / "model.gguf"), PROSE, 256, tmp_path)
    wanted = torch.from_numpy(checkpoints.logits(folder, tokens)[128:-1]).log_softmax(-1).numpy()
    stored = wanted > wanted.max(-1, keepdims=True) - 15  # its file keeps no more
    # Its GELU is a table of F16 values.
    tolerance = 30 * TOLERANCE if architecture.startswith(("gpt2", "gemma")) else TOLERANCE
    np.testing.assert_allclose(got[stored], wanted[stored], rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_real_model(probe, download, name):
    folder = download(name)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text("utf-8")[:2000])[:96]
    compare(probe, folder, tokens, probe.levels()[-1:])
