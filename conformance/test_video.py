"""Wan's transformer and its text encoder, against diffusers, transformers and llama.cpp."""

import json
import math
import struct

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import save_file

SMALL = {"num_attention_heads": 2, "attention_head_dim": 128, "ffn_dim": 512, "num_layers": 2, "text_dim": 64}
# The sizes of Wan2.2-T2V-A14B, which are diffusers' defaults.
WIDTH, INNER, LAYERS = 5120, 13824, 40


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    torch.manual_seed(0)
    model = diffusers.WanTransformer3DModel(**SMALL).eval()
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
    folder = tmp_path_factory.mktemp("pipeline")
    model.save_pretrained(folder / "transformer", max_shard_size="2MB")
    return model, folder


def denoise(model):
    torch.manual_seed(1)
    with torch.no_grad():
        return model(torch.randn(1, 16, 3, 8, 8), torch.tensor([500]), torch.randn(1, 9, 64)).sample


def error_of(path, model, folder):
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    loaded = diffusers.WanTransformer3DModel.from_single_file(
        str(path), config=str(folder / "transformer"), quantization_config=settings, dtype=torch.float32
    )
    return float((denoise(loaded) - denoise(model)).norm() / denoise(model).norm())


def contents(path):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(("mix", "limit"), [("F32", 1e-6), ("Q8_0", 0.01), ("Q4_K_M", 0.08), ("IQ4_XS", 0.1)])
def test_diffusers_loads_the_file(zq, wan, tmp_path, mix, limit):
    zq("quantize", wan[1], "--subfolder", "transformer", "--type", mix, "-o", tmp_path / "wan.gguf")
    assert error_of(tmp_path / "wan.gguf", *wan) <= limit


def test_wans_own_layout_gives_the_same_file(zq, wan, tmp_path):
    floats = zq.convert(wan[1] / "transformer", tmp_path / "floats.gguf")
    own = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(floats).tensors}
    assert convert_wan_transformer_to_diffusers(dict(own)).keys() == wan[0].state_dict().keys()
    save_file({f"model.diffusion_model.{name}": value for name, value in own.items()}, tmp_path / "one.safetensors")
    (tmp_path / "folder").mkdir()
    save_file(own, tmp_path / "folder/diffusion_pytorch_model.safetensors")
    (tmp_path / "folder/config.json").write_text(json.dumps({"_class_name": "WanModel", "num_layers": 2}))
    for source in ["one.safetensors", "folder"]:
        assert contents(zq.convert(tmp_path / source, tmp_path / "again.gguf")) == contents(floats)

    save_file(own | {"vace_blocks.0.modulation": torch.zeros(4)}, tmp_path / "vace.safetensors")
    with pytest.raises(RuntimeError, match=r"vace_blocks\.0\.modulation.* is not supported"):
        zq.convert(tmp_path / "vace.safetensors", tmp_path / "vace.gguf")


def test_each_model_of_a_pair_takes_its_own_importance(zq, wan, tmp_path):
    name, skewed = "blocks.0.ffn.0.weight", np.where(np.arange(256) % 8 == 0, 1000, 1).astype("<f4")
    entries = {"model.high_noise_diffusion_model.": skewed, "model.diffusion_model.": skewed[::-1]}
    data = struct.pack("<i", len(entries))  # as stable-diffusion.cpp's --imat-out writes it
    for prefix, weights in entries.items():
        data += struct.pack("<i", len(prefix + name)) + (prefix + name).encode()
        data += struct.pack("<ii", 1, len(weights)) + weights.tobytes()
    (tmp_path / "imatrix.dat").write_bytes(data + struct.pack("<i", 1))

    original = wan[0].blocks[0].ffn.net[0].proj.weight.detach().numpy()
    for noise, heavy, light in [("high", 0, 7), ("low", 7, 0)]:
        flags = ["--imatrix", tmp_path / "imatrix.dat", "--set", f"general.name=wan_{noise}", "--type", "Q4_K_S"]
        zq("quantize", wan[1] / "transformer", *flags, "-o", tmp_path / "wan.gguf")
        [tensor] = [tensor for tensor in gguf.GGUFReader(tmp_path / "wan.gguf").tensors if tensor.name == name]
        errors = (gguf.dequantize(tensor.data, tensor.tensor_type) - original) ** 2
        assert errors[:, heavy::8].mean() < 0.7 * errors[:, light::8].mean()


def test_the_real_sizes_get_the_loaders_types(zq, tmp_path):
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel()
    model.save_config(tmp_path)
    header, end = {}, 0
    for name, value in model.state_dict().items():
        header[name] = {"dtype": "F32", "shape": value.shape, "data_offsets": [end, end + 4 * value.numel()]}
        end += 4 * value.numel()
    encoded = json.dumps(header).encode()
    with (tmp_path / "diffusion_pytorch_model.safetensors").open("wb") as sparse:
        sparse.write(struct.pack("<Q", len(encoded)) + encoded)
        sparse.truncate(sparse.tell() + end)

    plan = zq("quantize", tmp_path, "--type", "Q4_K_M", "--dry-run", "-o", tmp_path.parent / "wan.gguf")
    tensors = {tensor["name"]: (tensor["type"], tensor["shape"][::-1]) for tensor in plan["tensors"]}
    renamed = convert_wan_transformer_to_diffusers(dict(tensors))
    assert {name: shape for name, (_, shape) in renamed.items()} == {k: [*v["shape"]] for k, v in header.items()}
    assert tensors["patch_embedding.weight"] == ("F32", [WIDTH, 16, 1, 2, 2])
    assert tensors[f"blocks.{LAYERS - 1}.ffn.2.weight"] == ("Q6_K", [WIDTH, INNER])
    for name, (kind, shape) in tensors.items():
        if len(shape) != 2 or math.prod(shape) <= 1024:
            assert kind == "F32", name
        elif not name.startswith("blocks."):
            assert kind == "F16", name
        else:
            assert kind == ("Q6_K" if name.endswith((".v.weight", ".ffn.2.weight")) else "Q4_K"), name
    with pytest.raises(RuntimeError, match="loaders of Wan do not take IQ3_S"):
        zq("quantize", tmp_path, "--type", "IQ3_S", "--dry-run")


@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_llama_cpp_runs_the_text_encoder(zq, llama, download, tmp_path, kind):
    source, text = download("google/flan-t5-small"), "A red fox runs through fresh snow, filmed in slow motion."
    model = transformers.T5EncoderModel.from_pretrained(source)
    if kind == "umt5":  # the trained weights, with a table of positions of its own in each layer
        torch.manual_seed(0)
        trained = model.state_dict()
        sizes = {key: getattr(model.config, key) for key in ["vocab_size", "d_model", "d_kv", "d_ff", "num_heads"]}
        model = transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes, num_layers=model.config.num_layers))
        for name, weight in model.named_parameters():
            weight.data = trained.get(name, torch.randn_like(weight))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model.eval().save_pretrained(tmp_path / "text_encoder")
    tokenizer.save_pretrained(tmp_path / "tokenizer")

    with torch.no_grad():
        wanted = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).numpy()
    floats = zq.convert(tmp_path / "text_encoder", tmp_path / "t5.gguf")
    for path, least in [(floats, 0.9999), (zq.quantize(floats, "Q8_0", tmp_path / "q8.gguf"), 0.995)]:
        got = llama.embed(path, text, "--pooling", "mean", "--attention", "non-causal")
        assert got @ wanted / np.linalg.norm(wanted) > least
    needed = ["add_space_prefix", "remove_extra_whitespaces", "scores", "eos_token_id", "padding_token_id"]
    assert {f"tokenizer.ggml.{key}" for key in needed} <= gguf.GGUFReader(floats).fields.keys()  # by ComfyUI-GGUF
