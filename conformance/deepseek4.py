"""Checkpoints in DeepSeek V4's own layout, with random weights or as holes in a file.

deepseek4.py FOLDER EXPERTS TOKENS writes a model of V4 Flash's widths with so many experts and tokens.
It has two layers, one for each ratio of compression.
"""

import json
import math
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from programs import PROSE

Config = dict[str, Any]
Entry = tuple[str, str, list[int]]  # a tensor's name, type and shape

FLASH: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-6,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_hash_layers": 3,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "num_nextn_predict_layers": 1,
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
}
SPECIAL = [f"<\uff5c{name}\uff5c>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")]
ADDED = ["<think>", "</think>", "\uff5cDSML\uff5c"]
VALUE_BYTES = {"I64": 8, "F32": 4, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1}


def entries(c: Config) -> Iterator[Entry]:
    """Lists the tensors as DeepSeek ships them."""
    width, drafts = c["hidden_size"], c["num_nextn_predict_layers"]
    for name in ("embed", "head"):
        yield f"{name}.weight", "BF16", [c["vocab_size"], width]
    for layer in range(c["num_hidden_layers"]):
        yield from _attention(c, f"layers.{layer}.", c["compress_ratios"][layer])
        yield from _experts(c, f"layers.{layer}.", layer < c["num_hash_layers"])
    for prefix in ["", "mtp.0."][: 1 + drafts]:
        yield from _connections(c, prefix + "hc_head_", 4, 1)
        yield prefix + "norm.weight", "BF16", [width]
    if drafts:
        yield from _attention(c, "mtp.0.", 0)
        yield from _experts(c, "mtp.0.", False)
        for part in "eh":
            yield f"mtp.0.{part}norm.weight", "BF16", [width]
            yield from _fp8(f"mtp.0.{part}_proj", width, width)


def _fp8(module: str, rows: int, columns: int) -> Iterator[Entry]:
    yield module + ".weight", "F8_E4M3", [rows, columns]
    yield module + ".scale", "F8_E8M0", [math.ceil(rows / 128), math.ceil(columns / 128)]


def _connections(c: Config, prefix: str, weights: int, parts: int) -> Iterator[Entry]:
    yield prefix + "fn", "F32", [weights, 4 * c["hidden_size"]]
    yield prefix + "base", "F32", [weights]
    yield prefix + "scale", "F32", [parts]


def _compressor(c: Config, prefix: str, ratio: int, width: int) -> Iterator[Entry]:
    outputs = 2 * width if ratio == 4 else width
    yield prefix + "compressor.ape", "F32", [ratio, outputs]
    yield prefix + "compressor.norm.weight", "BF16", [width]
    for name in ("wkv", "wgate"):
        yield f"{prefix}compressor.{name}.weight", "BF16", [outputs, c["hidden_size"]]


def _attention(c: Config, prefix: str, ratio: int) -> Iterator[Entry]:
    own, width, rank = prefix + "attn.", c["hidden_size"], c["q_lora_rank"]
    queries, outputs = c["num_attention_heads"] * c["head_dim"], c["o_groups"] * c["o_lora_rank"]
    yield from _connections(c, prefix + "hc_attn_", 24, 3)
    yield prefix + "attn_norm.weight", "BF16", [width]
    yield own + "attn_sink", "F32", [c["num_attention_heads"]]
    yield own + "q_norm.weight", "BF16", [rank]
    yield own + "kv_norm.weight", "BF16", [c["head_dim"]]
    yield from _fp8(own + "wq_a", rank, width)
    yield from _fp8(own + "wq_b", queries, rank)
    yield from _fp8(own + "wkv", c["head_dim"], width)
    yield from _fp8(own + "wo_a", outputs, queries // c["o_groups"])
    yield from _fp8(own + "wo_b", width, outputs)
    if ratio:
        yield from _compressor(c, own, ratio, c["head_dim"])
    if ratio == 4:
        yield from _compressor(c, own + "indexer.", ratio, c["index_head_dim"])
        yield from _fp8(own + "indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank)
        yield own + "indexer.weights_proj.weight", "BF16", [c["index_n_heads"], width]


def _experts(c: Config, prefix: str, by_token: bool) -> Iterator[Entry]:
    width, inner, count = c["hidden_size"], c["moe_intermediate_size"], c["n_routed_experts"]
    yield from _connections(c, prefix + "hc_ffn_", 24, 3)
    yield prefix + "ffn_norm.weight", "BF16", [width]
    yield prefix + "ffn.gate.weight", "BF16", [count, width]
    if by_token:
        yield prefix + "ffn.gate.tid2eid", "I64", [c["vocab_size"], c["num_experts_per_tok"]]
    else:
        yield prefix + "ffn.gate.bias", "F32", [count]
    for name, rows, columns in (("w1", inner, width), ("w3", inner, width), ("w2", width, inner)):
        yield from _fp8(f"{prefix}ffn.shared_experts.{name}", rows, columns)
        for expert in range(count):
            yield f"{prefix}ffn.experts.{expert}.{name}.weight", "I8", [rows, columns // 2]
            yield f"{prefix}ffn.experts.{expert}.{name}.scale", "F8_E8M0", [rows, columns // 32]


def _draw(random: np.random.Generator, c: Config, entry: Entry) -> NDArray[Any]:
    """Returns a tensor's stored values. A matrix's outputs are about as large as its inputs."""
    name, kind, shape = entry
    if kind == "I64":
        return np.argsort(random.random((shape[0], c["n_routed_experts"])))[:, : shape[1]].astype("<i8")
    if kind == "I8":
        return random.integers(256, size=shape, dtype=np.uint8)
    if kind == "F8_E4M3":  # with either sign, from 2 to 30
        return random.integers(256, size=shape, dtype=np.uint8) & 0x9F | 0x40
    if kind == "F8_E8M0":
        columns, size = (32 * shape[1], 3) if ".experts." in name else (128 * shape[1], 13)
        return (127 - round(math.log2(size * columns**0.5)) - random.integers(2, size=shape)).astype(np.uint8)
    values = random.standard_normal(shape, np.float32)
    if len(shape) == 1:
        values = 0.2 * values + (not name.endswith("bias"))
    elif not name.endswith(("ape", "embed.weight")):
        values /= shape[1] ** 0.5
    return values if kind == "F32" else (values.view("<u4") >> 16).astype("<u2")


def write(folder: Path, config: Config, sparse: bool = False) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder)
    header, end = {}, 0
    for name, kind, shape in entries(config):
        start, end = end, end + math.prod(shape) * VALUE_BYTES[kind]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text, random = json.dumps(header).encode(), np.random.default_rng(1)
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in [] if sparse else entries(config):
            file.write(_draw(random, config, entry).tobytes())
        file.truncate(8 + len(text) + end)
    return folder


def _write_tokenizer(folder: Path) -> None:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=512 - len(ADDED), special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(PROSE)], trainer)
    tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in ADDED])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": SPECIAL[0], "eos_token": SPECIAL[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    cut = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1, "num_nextn_predict_layers": 0}
    write(Path(sys.argv[1]), FLASH | cut | {"n_routed_experts": int(sys.argv[2]), "vocab_size": int(sys.argv[3])})
