"""Each kind of checkpoint, written by its own library, converts to the values that the library means."""

import copy
import json
import shutil

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from mlx.utils import tree_flatten
from mlx_lm.tuner import utils as tuner
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper

import checkpoints
from programs import PROSE


def tensors(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def types(path):
    return {t.tensor_type.name for t in gguf.GGUFReader(path).tensors if t.name.endswith("attn_q.weight")}


@pytest.fixture
def agree(zq, tmp_path):
    """Checks a checkpoint against a float model, and returns the types that it keeps by default."""

    def check(folder, model, *flags, rtol=0.0):
        wanted = tensors(zq.convert(checkpoints.save(model.float(), tmp_path / "plain"), tmp_path / "plain.gguf"))
        zq("convert", folder, "--type", "f32", "--verify", "-o", tmp_path / "exact.gguf", *flags)
        zq("convert", folder, "--verify", "-o", tmp_path / "kept.gguf", *flags)
        exact, kept = tensors(tmp_path / "exact.gguf"), tensors(tmp_path / "kept.gguf")
        assert exact.keys() == kept.keys() == wanted.keys()
        for name, values in wanted.items():
            largest = np.abs(values).max()
            np.testing.assert_allclose(exact[name], values, rtol=0, atol=rtol * largest, err_msg=name)
            np.testing.assert_allclose(kept[name], values, rtol=0, atol=max(rtol, 2**-8) * largest, err_msg=name)
        return types(tmp_path / "kept.gguf")

    return check


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize("archive", [True, False])
def test_torch_save(agree, tiny, archive, tmp_path):
    model, folder = checkpoints.load(tiny("llama")).bfloat16(), without_weights(tiny("llama"), tmp_path / "saved")
    state = model.state_dict()
    names = [name for name in state if "layers.0.self_attn" in name]
    joined = torch.cat([state[name] for name in names]).T.contiguous().T  # strided views of one storage
    state |= dict(zip(names, joined.split([len(state[name]) for name in names]), strict=True))
    torch.save(state, folder / ("pytorch_model.bin" if archive else "model.pt"), _use_new_zipfile_serialization=archive)
    assert agree(folder, model) == {"BF16"}


def test_a_pickle_that_runs_code_is_refused(zq, tiny, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = without_weights(tiny("llama"), tmp_path / "saved")
    torch.save({"model.norm.weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(RuntimeError, match="nothing in it was run"):
        zq.convert(folder, tmp_path / "model.gguf")
    assert not (tmp_path / "ran").exists()


def test_experts_in_each_layout(zq, tiny, tmp_path):
    folder = tiny("qwen3_moe")
    fused = without_weights(folder, tmp_path / "fused")
    safetensors.torch.save_model(checkpoints.load(folder), fused / "model.safetensors")
    older = shutil.copytree(folder, tmp_path / "older")  # mlx_lm reads the keys of transformers 4
    settings = json.loads((folder / "config.json").read_text()) | {
        "num_experts": 11,
        "head_dim": 64,
        "rope_theta": 5000,
    }
    (older / "config.json").write_text(json.dumps(settings))
    mlx_lm.convert(str(older), str(tmp_path / "stacked"), dtype="float32")
    wanted = tensors(zq.convert(folder, tmp_path / "model.gguf"))
    for other, mark in [(folder, "experts.10.up_proj"), (fused, "gate_up_proj"), (tmp_path / "stacked", "switch_mlp")]:
        assert any(mark in name for name in safetensors.torch.load_file(other / "model.safetensors"))
        np.testing.assert_equal(tensors(zq.convert(other, tmp_path / "model.gguf")), wanted)


@pytest.mark.parametrize(
    ("bits", "mode", "kept"), [(4, "affine", "Q4_1"), (5, "affine", "Q5_1"), (3, "affine", None), (4, "mxfp4", "MXFP4")]
)
def test_mlx(agree, tiny, bits, mode, kept, tmp_path):
    folder, group = tmp_path / "mlx", 32 if mode == "mxfp4" else 64
    mlx_lm.convert(str(tiny("llama")), str(folder), True, group, bits, mode, dtype="float32")
    stored, model = mx.load(str(folder / "model.safetensors")), checkpoints.load(tiny("llama"))
    for name, weight in model.state_dict().items():
        if (scales := stored.get(name.replace(".weight", ".scales"))) is not None:
            biases = stored.get(name.replace(".weight", ".biases"))
            values = mx.dequantize(stored[name], scales, biases, group, bits, mode, dtype=mx.float32)
            weight.copy_(torch.from_numpy(np.array(values)))
    assert kept in {None, *agree(folder, model, rtol=2e-7)}


@pytest.mark.parametrize(
    ("layout", "bits", "symmetric", "kept"),
    [("auto_gptq", 4, True, "Q4_0"), ("auto_gptq", 3, True, None), ("auto_awq", 4, False, "Q4_1")],
)
def test_auto_round(agree, tiny, layout, bits, symmetric, kept, tmp_path):
    import auto_round  # it is slow to load

    def rounder():
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
        model = checkpoints.load(tiny("llama"))
        settings = {"bits": bits, "sym": symmetric, "group_size": 64, "iters": 0, "disable_opt_rtn": True}
        return auto_round.AutoRound(model, tokenizer, amp=False, enable_torch_compile=False, **settings)

    rounder().quantize_and_save(str(tmp_path / "packed"), format=layout)
    folder = next((tmp_path / "packed").rglob("config.json")).parent
    assert kept in {None, *agree(folder, rounder().quantize()[0], rtol=2**-10)}


@pytest.mark.parametrize(
    ("preset", "kept"), [("W4A16", "Q4_0"), ("W4A16_ASYM", "Q4_1"), ("W8A16", "Q8_0"), ("FP8_BLOCK", None)]
)
def test_compressed_tensors(agree, tiny, preset, kept, tmp_path):
    model, wanted = checkpoints.load(tiny("llama")), checkpoints.load(tiny("llama"))
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            rows, columns = module.weight_scale.shape
            tiles = module.weight.data.view(rows, -1, columns, module.in_features // columns)
            scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
            module.weight_scale.data.copy_(scale)
            module.weight_zero_point.data.copy_(zero)
            wanted.get_submodule(name).weight.data = quantization.fake_quantize(
                module.weight.data, scale, zero, scheme.weights
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder = without_weights(tiny("llama"), tmp_path / "packed")
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    compressor.update_config(folder)
    assert kept in {None, *agree(folder, wanted, rtol=2e-7)}


@pytest.mark.parametrize(
    ("architecture", "settings", "kept"),
    [
        ("llama", {"bnb_4bit_quant_type": "nf4"}, "F16"),
        ("llama", {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True}, "F16"),
        ("gpt2", {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"}, None),
        ("qwen2", {"load_in_4bit": False, "load_in_8bit": True}, "Q8_0"),
    ],
)
def test_bitsandbytes(agree, tiny, architecture, settings, kept, tmp_path):
    wanted = checkpoints.quantize(tiny(architecture), tmp_path / "packed", **{"load_in_4bit": True} | settings)
    assert any(
        name.endswith(("absmax", "SCB")) for name in safetensors.torch.load_file(tmp_path / "packed/model.safetensors")
    )
    assert kept in {None, *agree(tmp_path / "packed", wanted, rtol=2e-7)}


def test_a_trainers_folder_of_a_wrapped_model_with_a_stale_config(agree, tiny, tmp_path):
    model, folder = checkpoints.load(tiny("llama")), without_weights(tiny("llama"), tmp_path / "checkpoint-9")
    wrapped = copy.deepcopy(model)
    wrapped.model.layers[0] = torch.compile(wrapped.model.layers[0])
    wrapped.model.layers[1].mlp = CheckpointWrapper(wrapped.model.layers[1].mlp)
    wrapped = torch.compile(torch.nn.DataParallel(wrapped))
    torch.save({name: value.data for name, value in wrapped.named_parameters()}, folder / "pytorch_model_fsdp.bin")
    torch.save(torch.optim.AdamW(model.parameters()).state_dict(), folder / "optimizer.pt")
    torch.save(transformers.TrainingArguments(folder), folder / "training_args.bin")
    torch.save({"numpy": np.random.get_state()}, folder / "rng_state.pth")
    model.config.quantization_config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    model.config.save_pretrained(folder)
    assert agree(folder, checkpoints.load(tiny("llama"))) == {"F32"}


def adapted(folder):
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(2)
    return peft.get_peft_model(checkpoints.load(folder), config)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_llama_cpp_applies_a_converted_adapter(zq, llama, tiny, architecture, tmp_path):
    adapted(tiny(architecture)).save_pretrained(tmp_path / "adapter")
    base = zq.convert(tiny(architecture), tmp_path / "base.gguf")
    adapter = zq.convert(tmp_path / "adapter", tmp_path / "adapter.gguf")
    zq("convert", base, "--lora", f"{adapter}:1", "--type", "f32", "-o", tmp_path / "merged.gguf")
    plain, merged, laid = (
        llama.log_probabilities(model, PROSE, 64, tmp_path, *flags)[1]
        for model, flags in [(base, []), (tmp_path / "merged.gguf", []), (base, ["--lora", adapter])]
    )
    assert np.abs(merged - plain).max() > 1
    np.testing.assert_allclose(laid, merged, atol=2e-3)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_mlx_adapter_is_merged(agree, tiny, kind, tmp_path):
    model, _ = mlx_lm.load(str(tiny("llama")))
    settings = {"rank": 4, "scale": 3.0, "dropout": 0.0}
    model.freeze()
    tuner.linear_to_lora_layers(model, 1, settings, use_dora=kind == "dora")
    mx.random.seed(1)
    trained = {name: mx.random.normal(value.shape) / 20 for name, value in tree_flatten(model.trainable_parameters())}
    model.load_weights(list(trained.items()), strict=False)
    (tmp_path / "adapter").mkdir()
    mx.save_safetensors(str(tmp_path / "adapter/adapters.safetensors"), trained)
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"num_layers": 1, "lora_parameters": settings}))
    wanted = checkpoints.load(tiny("llama"))
    for name, module in model.named_modules():
        if hasattr(module, "fuse"):
            wanted.get_submodule(name).weight.data = torch.from_numpy(np.array(module.fuse().weight))
    agree(tiny("llama"), wanted, "--lora", tmp_path / "adapter", rtol=1e-6)
