"""Writes the small files that the Go tests read, each with its format's own library.

Run it as `python conformance/fixtures.py`. It leaves alone every file that is there already.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bitsandbytes
import mlx.core as mx
import numpy as np
import peft
import safetensors.torch
import torch
import transformers
from auto_round.export.export_to_awq.utils import WQLinear_GEMM
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from programs import ROOT

# A quantized module's tensors, the config that describes them, and the values that the library means.
Quantized = tuple[dict[str, Any], dict[str, Any], Any]


def weight(rows: int = 8, columns: int = 64) -> Any:
    return torch.randn(rows, columns) / 10


def four_bit(values: Any, **settings: Any) -> Quantized:
    codes, state = bitsandbytes.functional.quantize_4bit(values, **settings)
    tensors = {"weight": codes} | {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    config = {"quantization_config": {"quant_method": "bitsandbytes"}}
    return tensors, config, bitsandbytes.functional.dequantize_4bit(codes, state)


def int8() -> Quantized:
    layer = bitsandbytes.nn.Linear8bitLt(64, 8, bias=False, has_fp16_weights=False).to("cpu")
    tensors = layer.state_dict()
    config = {"quantization_config": {"quant_method": "bitsandbytes"}}
    return tensors, config, bitsandbytes.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])


def mlx(bits: int, group: int, mode: str) -> Quantized:
    parts = mx.quantize(mx.array(weight().numpy()), group, bits, mode)
    values = mx.dequantize(*parts, group_size=group, bits=bits, mode=mode, dtype=mx.float32)
    tensors = dict(zip(["weight", "scales", "biases"], (torch.from_numpy(np.array(p)) for p in parts), strict=False))
    config = {"quantization": {"bits": bits, "group_size": group, "mode": mode}}
    return tensors, config, torch.from_numpy(np.array(values))


def on_a_grid(bits: int) -> tuple[Any, Any, Any]:
    """Returns a layer whose weights are integers in groups of 32, with their scales and zero points."""
    scales = (torch.rand(32, 2) / 20 + 0.01).half().float()
    zeros = torch.randint(1, 2**bits, (32, 2)).float()
    layer = torch.nn.Linear(64, 32, bias=False)
    codes = torch.randint(0, 2**bits, (32, 2, 32))
    layer.weight.data = ((codes - zeros[..., None]) * scales[..., None]).reshape(32, 64)
    return layer, scales, zeros


def gptq(bits: int, version: str) -> Quantized:
    layer, scales, zeros = on_a_grid(bits)
    packer = {"gptq": qlinear_torch_zp, "gptq_v2": qlinear_torch}[version].QuantLinear(bits, 32, 64, 32, False)
    packer.pack(layer, scales, zeros, None, "cpu")
    config = {"quantization_config": {"quant_method": "gptq", "checkpoint_format": version, "group_size": 32}}
    return packer.state_dict(), config, layer.weight.data


def awq() -> Quantized:
    layer, scales, zeros = on_a_grid(4)
    packer = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    config = {"quantization_config": {"quant_method": "awq", "version": "gemm", "group_size": 32}}
    return packer.state_dict(), config, layer.weight.data


def compressed(**settings: Any) -> Quantized:
    model = torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False))
    arguments = quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"all": scheme}))
    layer = model[0]
    rows, columns = layer.weight_scale.shape
    tiles = layer.weight.data.view(rows, -1, columns, 64 // columns)
    scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
    layer.weight_scale.data.copy_(scale)
    layer.weight_zero_point.data.copy_(zero)
    values = quantization.fake_quantize(layer.weight.data, scale, zero, arguments)
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    groups = {"all": {"weights": json.loads(arguments.model_dump_json(exclude_none=True))}}
    config = {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}
    return model[0].state_dict(), config, values


def gpt_oss() -> Quantized:
    blocks = torch.randint(256, (3, 6, 2, 16), dtype=torch.uint8)
    scales = torch.randint(118, 126, (3, 6, 2), dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    return {"_blocks": blocks, "_scales": scales}, {"quantization_config": {"quant_method": "mxfp4"}}, values


QUANTIZED: dict[str, Callable[[], Quantized]] = {
    "nf4": lambda: four_bit(weight(), quant_type="nf4"),
    "nf4-odd-shape": lambda: four_bit(weight(5, 37), quant_type="nf4"),
    "nf4-double-bf16": lambda: four_bit(
        weight(65, 128).bfloat16(), quant_type="nf4", blocksize=32, compress_statistics=True
    ),
    "nf4-stored-as-bf16": lambda: four_bit(weight().bfloat16(), quant_type="nf4", quant_storage=torch.bfloat16),
    "fp4-f16": lambda: four_bit(weight().half(), quant_type="fp4", blocksize=128),
    "fp4-double-stored-as-f32": lambda: four_bit(
        weight(), quant_type="fp4", compress_statistics=True, quant_storage=torch.float32
    ),
    "int8": int8,
    "mlx-3": lambda: mlx(3, 32, "affine"),
    "mlx-5": lambda: mlx(5, 64, "affine"),
    "mlx-mxfp4": lambda: mlx(4, 32, "mxfp4"),
    "mlx-nvfp4": lambda: mlx(4, 16, "nvfp4"),
    "mlx-mxfp8": lambda: mlx(8, 32, "mxfp8"),
    "gpt-oss": gpt_oss,
    "gptq-4": lambda: gptq(4, "gptq"),
    "gptq-3-v2": lambda: gptq(3, "gptq_v2"),
    "awq": awq,
    "compressed-4": lambda: compressed(num_bits=4, strategy="group", group_size=32),
    "compressed-4-zeros": lambda: compressed(num_bits=4, strategy="group", group_size=32, symmetric=False),
    "compressed-fp8-tiles": lambda: compressed(num_bits=8, type="float", strategy="block", block_structure=[4, 32]),
}


def write_quantized(folder: Path) -> None:
    """Each file has the tensors of a module named "layer", and beside them "wanted" and "config"."""
    for name, make in QUANTIZED.items():
        path = folder / f"{name}.safetensors"
        if path.exists():
            continue
        torch.manual_seed(1)
        parts, config, values = make()
        tensors = {"layer" + (part if part.startswith("_") else f".{part}"): tensor for part, tensor in parts.items()}
        tensors |= {"wanted": values, "config": torch.tensor(list(json.dumps(config).encode()), dtype=torch.uint8)}
        safetensors.torch.save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path)


QUERIES = ["q_proj", "down_proj"]
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def lora(targets: list[str], **settings: Any) -> Any:
    return peft.LoraConfig(r=2, lora_alpha=5, target_modules=targets, **settings)


# The model_type, and the config.
ADAPTERS: dict[str, tuple[str, Any]] = {
    "lora": ("llama", lora([*QUERIES, *ENDS], alpha_pattern={r"layers\.0\..*": 1, "down_proj": 9})),
    "rslora": ("llama", lora(QUERIES, use_rslora=True, rank_pattern={"down_proj": 3})),
    "dora": ("llama", lora([*QUERIES, *ENDS], use_dora=True)),
    "biases": ("llama", lora(["q_proj"], lora_bias=True, bias="all")),
    "saved": ("llama", lora(["up_proj"], modules_to_save=["k_proj", "norm"], trainable_token_indices=[7, 2])),
    "block-diagonal": ("llama", lora(QUERIES, use_bdlora=peft.BdLoraConfig(["down_proj"], ["q_proj"], nblocks=2))),
    "transposed": ("gpt2", lora(["c_attn"], fan_in_fan_out=True, use_dora=True, modules_to_save=["c_fc"])),
    "experts": ("mixtral", lora([], target_parameters=EXPERTS, alpha_pattern={"down_proj": 2})),
    "adalora": ("llama", peft.AdaLoraConfig(init_r=3, target_modules=QUERIES, total_step=9)),
    "ia3": ("llama", peft.IA3Config(target_modules=QUERIES, feedforward_modules=["down_proj"])),
    "loha": ("llama", peft.LoHaConfig(r=2, target_modules=QUERIES)),
    "lokr": ("llama", peft.LoKrConfig(r=1, target_modules=QUERIES, rank_pattern={"q_proj": 4})),
    "oft": ("llama", peft.OFTConfig(oft_block_size=4, target_modules=QUERIES)),
    "vera": ("llama", peft.VeraConfig(r=4, target_modules=QUERIES)),
    "hira": ("llama", peft.HiraConfig(r=2, target_modules=QUERIES)),
    "ln-tuning": ("gpt2", peft.LNTuningConfig()),
}


def write_adapters(parent: Path) -> None:
    """Each folder has an adapter, and of each tensor that it changes the values before and after PEFT's merge."""
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_local_experts": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_bias": True}
    for name, (kind, config) in ADAPTERS.items():
        folder = parent / name
        if folder.exists():
            continue
        torch.manual_seed(1)
        base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **heads))
        for parameter in base.parameters():
            parameter.data.normal_()
        before = {key: value.clone() for key, value in base.state_dict().items()}
        model = peft.get_peft_model(base, config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += torch.randn_like(parameter) / 5
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        after = model.merge_and_unload().state_dict()
        changed = [key for key in before if not torch.equal(before[key], after[key])]
        for file, tensors in {"before": before, "after": after}.items():
            safetensors.torch.save_file(
                {key: tensors[key].contiguous() for key in changed}, folder / f"{file}.safetensors"
            )


if __name__ == "__main__":
    write_adapters(ROOT / "internal/storage/adapter/testdata")
    write_quantized(ROOT / "internal/storage/checkpoint/quantized/testdata")
