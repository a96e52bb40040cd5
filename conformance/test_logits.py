"""F32 logits equal those of transformers."""

import numpy as np
import pytest
import transformers

import checkpoints
from checkpoints import ARCHITECTURES, GPT2, ROPES, SMOLLM2, VOCABULARY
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


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_at_each_kernel_level(probe, tiny, architecture):
    compare(probe, tiny(architecture), random_tokens(150), probe.levels())


@pytest.mark.parametrize(("architecture", "rope"), [*(("llama", rope) for rope in ROPES), ("qwen3", "yarn")])
def test_c8_scaled_rope_at_long_positions(probe, tiny, architecture, rope):
    tokens, scaled = random_tokens(1100), tiny(architecture, rope=rope)
    effect = checkpoints.logits(scaled, tokens) - checkpoints.logits(tiny(architecture), tokens)
    assert np.abs(effect[-DECODED:]).max() > 100 * TOLERANCE, "the model must be sensitive to its rope"
    compare(probe, scaled, tokens, probe.levels())


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_real_model(probe, download, name):
    folder = download(name)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text("utf-8")[:2000])[:96]
    compare(probe, folder, tokens, probe.levels()[-1:])
