"""Decoders, and the encoders that have one right answer, equal the gguf package."""

import gguf
import numpy as np
import pytest

TYPES = [
    *["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"],
    *["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"],
    *["MXFP4", "NVFP4", "TQ1_0", "TQ2_0"],
]


@pytest.mark.parametrize("name", TYPES)
def test_decoder_gives_the_same_bits(probe, name):
    kind = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(1).integers(256, size=2**20 // size * block_bytes, dtype=np.uint8)
    with np.errstate(all="ignore"):  # random scales include infinities and NaN
        wanted = gguf.dequantize(blocks, kind)
    got = probe.decode(name, blocks.tobytes())

    numbers = ~np.isnan(wanted)
    np.testing.assert_array_equal(~np.isnan(got), numbers)
    np.testing.assert_array_equal(got[numbers].view(np.uint32), wanted[numbers].view(np.uint32))


@pytest.mark.parametrize("name", ["Q8_0", "F16", "BF16"])
def test_encoder_gives_the_same_bytes(probe, name):
    random = np.random.default_rng(2)
    weights = random.normal(size=(4096, 32)) * 10 ** random.uniform(-9, 4, size=(4096, 1))
    # Values half-way between two of F16, of BF16, and of a Q8_0 block whose scale is 1.
    steps = np.arange(32)
    ties = [1 + (steps + 0.5) / 2**10, 1 + (steps + 0.5) / 2**7, np.append(steps[:-1] + 0.5, 127)]
    values = np.vstack([weights, ties, np.negative(ties), np.zeros(32)]).astype(np.float32).ravel()

    wanted = gguf.quantize(values, gguf.GGMLQuantizationType[name])
    np.testing.assert_array_equal(np.frombuffer(probe.encode(name, values), np.uint8), wanted.view(np.uint8))


def test_mxfp4_loses_less_than_the_reference_rounding(probe):
    kind, values = gguf.GGMLQuantizationType.MXFP4, np.random.default_rng(3).normal(size=2**16).astype(np.float32)

    def losses(blocks):
        return ((gguf.dequantize(blocks, kind) - values) ** 2).reshape(-1, 32).mean(axis=1)

    ours, theirs = losses(np.frombuffer(probe.encode("MXFP4", values), np.uint8)), losses(gguf.quantize(values, kind))
    assert ours.mean() < 0.97 * theirs.mean()
