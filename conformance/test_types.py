"""Files in the types that zq only reads give the perplexity that today's llama.cpp finds."""

import os
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from programs import Llama
from test_files import compare_perplexity

E4M3 = 43


@pytest.fixture(scope="module")
def native():
    folder = os.environ.get("ZQ_TEST_LLAMA_NATIVE")
    if not folder:
        pytest.skip("b9222 lacks these types: set ZQ_TEST_LLAMA_NATIVE to the programs of llama.cpp 1.0")
    return Llama(Path(folder))


def as_e4m3(values):
    return torch.from_numpy(np.array(values, np.float32)).to(torch.float8_e4m3fn)


def nvfp4_blocks(values):
    """Rounds values of up to 6 * 448."""
    groups = values.reshape(-1, 4, 16)
    scales = as_e4m3(np.abs(groups).max(axis=-1) / 6)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes = np.abs(groups[..., None] - scales.float().numpy()[..., None, None] * levels).argmin(axis=-1)
    packed = (codes[..., :8] | codes[..., 8:] << 4).reshape(-1, 32)
    return np.hstack([scales.view(torch.uint8).numpy(), packed.astype(np.uint8)])


def write_scaled(source, path, kind):
    """Stores each block's matrices as NVIDIA's exporter does: with a scale beside them, one for each expert."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        values, stem = np.array(tensor.data), tensor.name.removesuffix(".weight")
        if values.ndim < 2 or not stem.startswith("blk.") or "gate_inp" in stem:
            writer.add_tensor(tensor.name, values)
            continue
        scale = np.abs(values).max(axis=(-2, -1), keepdims=True) / 448
        if kind == "NVFP4":
            blocks = nvfp4_blocks(values / scale).reshape(*values.shape[:-1], -1)
            writer.add_tensor(tensor.name, blocks, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
        else:  # the gguf package does not know the type yet, and takes any number for bytes with a sign
            writer.add_tensor(tensor.name, as_e4m3(values / scale).view(torch.int8).numpy(), raw_dtype=E4M3)
        writer.add_tensor(f"{stem}.scale", scale.ravel())
        writer.add_tensor(f"{stem}.input_scale", np.ones_like(scale.ravel()))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3", "Q2_0"])
def test_file_has_one_perplexity(zq, native, tiny, tmp_path, kind):
    converted, model = zq.convert(tiny("qwen3_moe"), tmp_path / "f32.gguf"), tmp_path / "model.gguf"
    if kind == "Q2_0":
        native.quantize(converted, kind, model)
    else:
        write_scaled(converted, model, kind)
    compare_perplexity(zq, native, model, context=256, chunks=16)
