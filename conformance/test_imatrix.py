"""zq and llama.cpp compute the same importance matrix, and read each other's files."""

import struct

import gguf
import numpy as np
import pytest

from programs import PROSE

FORMATS = ["gguf", "dat"]
CONTEXT, CHUNKS = 128, 4


def mean_squares(path):
    """Returns each matrix's mean squared inputs, read without either tool."""
    if path.suffix == ".gguf":
        tensors = {tensor.name: tensor.data.ravel() for tensor in gguf.GGUFReader(path).tensors}
        names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
        return {name: tensors[f"{name}.in_sum2"] / tensors[f"{name}.counts"] for name in names}
    entries = {}
    with path.open("rb") as file:

        def integer():
            return struct.unpack("<i", file.read(4))[0]

        for _ in range(integer()):
            name, calls = file.read(integer()).decode(), integer()
            entries[name] = np.frombuffer(file.read(4 * integer()), "<f4") / calls
    return entries


def weights(path):
    """Returns the decoded matrices of a model's blocks, end to end."""
    tensors = sorted(gguf.GGUFReader(path).tensors, key=lambda tensor: tensor.name)
    matrices = [tensor for tensor in tensors if tensor.name.startswith("blk.") and len(tensor.shape) == 2]
    return np.concatenate([gguf.dequantize(tensor.data, tensor.tensor_type).ravel() for tensor in matrices])


@pytest.fixture(scope="module", params=["qwen3", "gpt2"])
def folder(request, zq, llama, tiny, tmp_path_factory):
    """Holds model.gguf, and each tool's matrix for it in each format."""
    folder = tmp_path_factory.mktemp("imatrix")
    model = zq.convert(tiny(request.param), folder / "model.gguf")
    text = ["-f", PROSE, "--chunks", CHUNKS]
    for kind in FORMATS:
        zq("imatrix", model, *text, "--ctx", CONTEXT, "--format", kind, "-o", folder / f"zq.{kind}")
        llama.imatrix(model, *text, "-c", CONTEXT, "--output-format", kind, "-o", folder / f"llama.{kind}")
    return folder


@pytest.mark.parametrize("kind", FORMATS)
def test_values_agree(folder, kind):
    ours, theirs = mean_squares(folder / f"zq.{kind}"), mean_squares(folder / f"llama.{kind}")
    # llama-imatrix leaves out the head unless it is asked.
    assert ours.keys() - {"output.weight", "token_embd.weight"} == theirs.keys()
    for name, wanted in theirs.items():
        np.testing.assert_allclose(ours[name], wanted, rtol=0.01, err_msg=name)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("reader", ["zq", "llama"])
def test_each_tool_quantizes_with_the_others_file(request, folder, tmp_path, reader, kind):
    def quantize(imatrix):
        output = tmp_path / f"{imatrix.stem if imatrix else 'plain'}.gguf"
        return weights(request.getfixturevalue(reader).quantize(folder / "model.gguf", "Q4_K_S", output, imatrix))

    with_ours, with_theirs = quantize(folder / f"zq.{kind}"), quantize(folder / f"llama.{kind}")
    # Either file must move the weights, and both to nearly the same place.
    assert np.mean((with_ours - with_theirs) ** 2) < 0.1 * np.mean((with_ours - quantize(None)) ** 2)
