"""A rotated file computes what the checkpoint does, in zq and in today's llama.cpp. An older llama.cpp refuses it."""

import numpy as np
import pytest
import torch

import checkpoints
from checkpoints import VOCABULARY
from programs import PROSE, Llama
from test_hybrids import peer

TOLERANCE = 1e-3
ROTATABLE = ["llama", "mixtral", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"]


def rotate(zq, folder, tmp_path):
    result = zq("quantize", folder, "--type", "F32", "--rotate", "--no-eval", "-o", tmp_path / "rotated.gguf")
    assert result["rotation"]["tensors"] > 4
    return tmp_path / "rotated.gguf"


@pytest.mark.parametrize("architecture", ROTATABLE)
def test_zq_computes_the_checkpoints_logits(zq, probe, tiny, architecture, tmp_path):
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=100).tolist()
    wanted, rotated = checkpoints.logits(tiny(architecture), tokens), rotate(zq, tiny(architecture), tmp_path)
    np.testing.assert_allclose(probe.session(rotated, probe.levels()[-1], tokens, 8), wanted[-8:], atol=TOLERANCE)


@pytest.mark.parametrize("architecture", ROTATABLE)
def test_todays_llama_cpp_does_too(zq, tiny, architecture, tmp_path):
    native, folder = Llama(peer("ZQ_TEST_LLAMA_NATIVE")), tiny(architecture)
    tokens, got = native.log_probabilities(rotate(zq, folder, tmp_path), PROSE, 256, tmp_path)
    wanted = torch.from_numpy(checkpoints.logits(folder, tokens)[128:-1]).log_softmax(-1).numpy()
    stored = wanted > wanted.max(-1, keepdims=True) - 15  # its file keeps no more
    np.testing.assert_allclose(got[stored], wanted[stored], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_an_older_llama_cpp_refuses_the_file(zq, llama, tiny, architecture, tmp_path):
    llama.log_probabilities(zq.convert(tiny(architecture), tmp_path / "plain.gguf"), PROSE, 256, tmp_path)
    rotated = rotate(zq, tiny(architecture), tmp_path)
    with pytest.raises(RuntimeError, match="exited with 1"):  # it may end before it has printed why
        llama.log_probabilities(rotated, PROSE, 256, tmp_path)
