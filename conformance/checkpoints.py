"""The models under test: some from the hub, and small seeded ones that transformers makes and saves."""

import copy
import io
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import torch
import transformers
from transformers.integrations.bitsandbytes import dequantize_bnb_weight

from programs import PROSE

GPT2 = "openai-community/gpt2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"

ARCHITECTURES = ["llama", "mistral", "qwen2", "qwen3", "gpt2"]
VOCABULARY = 512

EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 256}
LATENT = EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "routed_scaling_factor": 1.5,
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.07, "residual_multiplier": 0.6, "logits_scaling": 1.5}
DEEPSEEK_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 256}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 5000.0,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 200,
    "short_factor": [1 + i / 50 for i in range(24)],
    "long_factor": [1 + i / 3 for i in range(24)],
}
DELTA_NET = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
QWEN_EXPERTS = EXPERTS | {"num_experts": 11, "shared_expert_intermediate_size": 512}
SHORT_CONV = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "tie_word_embeddings": True}
GRANITE_4 = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 512,
}
NEMOTRON = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "mamba_num_heads": 16,
    "mamba_head_dim": 48,
    "ssm_state_size": 32,
    "n_groups": 4,
    "chunk_size": 32,
}
HYBRIDS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", DELTA_NET | QWEN_EXPERTS),
    "lfm2": ("lfm2", SHORT_CONV | {"intermediate_size": 700}),
    "lfm2_moe": ("lfm2_moe", SHORT_CONV | EXPERTS | {"num_experts": 11, "num_dense_layers": 1}),
    "granite_hybrid": ("granitemoehybrid", GRANITE_4),
    "granite_hybrid_moe": (
        "granitemoehybrid",
        GRANITE_4 | {"num_local_experts": 5, "num_experts_per_tok": 2, "shared_intermediate_size": 256},
    ),
    "granite_4_without_mamba": (
        "granitemoehybrid",
        GRANITE_4 | {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron_h_moe": (
        "nemotron_h",
        NEMOTRON
        | EXPERTS
        | {"hybrid_override_pattern": "ME*M", "n_routed_experts": 11, "routed_scaling_factor": 2.5}
        | {"moe_shared_expert_intermediate_size": 512, "moe_latent_size": 128},
    ),
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA_4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 37,
    "final_logit_softcapping": 4.0,
    "tie_word_embeddings": True,
    "layer_types": [SLIDING, FULL],
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5e4},
        SLIDING: {"rope_type": "default", "rope_theta": 3e3},
    },
}
KEY_IS_VALUE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GLM = {"n_routed_experts": 12, "n_shared_experts": 2, "routed_scaling_factor": 1.5, "pad_token_id": 0}
# The families of today whose layers all have attention.
DECODERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma4": (
        "gemma4_text",
        GEMMA_4
        | {"num_hidden_layers": 6, "layer_types": [FULL, SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA_4
        | KEY_IS_VALUE
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 11, "top_k_experts": 3, "moe_intermediate_size": 256},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA_4 | KEY_IS_VALUE),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 37, "num_local_experts": 11, "num_experts_per_tok": 3}
        | {"intermediate_size": 288, "rope_parameters": DEEPSEEK_YARN | {"beta_fast": 32.0, "beta_slow": 1.0}},
    ),
    "glm4_moe": (
        "glm4_moe",
        EXPERTS | GLM | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "n_group": 3, "topk_group": 2},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | GLM | {"q_lora_rank": 64, "rms_norm_eps": 1e-6}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 32,
            "rope_parameters": DEEPSEEK_YARN
            | {"original_max_position_embeddings": 48, "beta_fast": 4.0, "beta_slow": 1.0}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
    ),
}
# Models that differ from Llama in more than their sizes: the model_type, and its settings.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts": 11, "norm_topk_prob": True}),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 32,
            "sliding_window": 37,
            "query_pre_attn_scalar": 48,
            "tie_word_embeddings": True,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "phi3": ("phi3", {"pad_token_id": 0}),
    "phi3_long": ("phi3", {"pad_token_id": 0, "original_max_position_embeddings": 200, "rope_parameters": LONG_ROPE}),
    "smollm3": ("smollm3", {"pad_token_id": 0, "num_hidden_layers": 5}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "granitemoe_shared": ("granitemoeshared", GRANITE | {"num_local_experts": 4, "shared_intermediate_size": 256}),
    "deepseek_v2": ("deepseek_v2", LATENT | {"q_lora_rank": None}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 64, "n_group": 4, "topk_group": 2}
        | {"rope_parameters": DEEPSEEK_YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    **HYBRIDS,
    **DECODERS,
}
# llama.cpp stops on some tokens because of their spelling. These are not among them.
SPECIAL = ["<|first|>", "<|second|>", "<|third|>"]

# Each stretches a context of 256 tokens, so that 2,048 positions lie far beyond it.
ROPES: dict[str, dict[str, Any]] = {
    "linear": {"rope_type": "linear", "factor": 8.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    },
    "yarn": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256},
}


def build(architecture: str, layers: int = 2, rope: str | None = None) -> Any:
    """Returns a model of width 256, which every block format divides."""
    settings: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "max_position_embeddings": 2048,
        "bos_token_id": 1 if architecture == "mistral" else 0,
        "eos_token_id": 2 if architecture == "mistral" else 0,
    }
    if architecture != "gpt2":
        settings |= {
            "intermediate_size": 512,
            "num_key_value_heads": 2,
            "tie_word_embeddings": architecture == "qwen2",
            "rope_parameters": {"rope_theta": 5000.0, **(ROPES[rope] if rope else {"rope_type": "default"})},
        }
    if architecture == "mistral":
        settings["sliding_window"] = None
    if architecture == "qwen3":
        settings["head_dim"] = 128  # not width / heads
    kind, own = VARIANTS.get(architecture, (architecture, {}))
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings | own))
    return scramble(transformers.AutoModelForCausalLM.from_config(config))


def scramble(model: Any) -> Any:
    """The default weights would hide mistakes: norms of 1, biases of 0 and uniform attention."""
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # some heads remember for a token, and some for hundreds
            weight.data.normal_(-2.5, 1.5)
        elif name.endswith(("conv1d.weight", "conv.conv.weight")):
            weight.data.normal_(0, 0.4)
        elif name.endswith("q_norm.weight") and "gemma4" in model.config.model_type:  # its scores have no scale
            weight.data.normal_(0.25, 0.05)
        elif name.endswith("gate_up_proj_bias"):  # some reach gpt-oss's clamps
            weight.data.normal_(0, 3)
        elif name.endswith("experts.down_proj") and model.config.model_type == "gpt_oss":
            weight.data.normal_(0, 0.02)
        elif weight.ndim > 1:
            weight.data.normal_(0, 0.08)
        else:
            weight.data.normal_(0 if name.endswith("bias") else 1, 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.1)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1)
    return model.eval()


def teach(model: Any, chains: Sequence[Sequence[int]]) -> None:
    """Makes an untied model follow each token of a chain with the next, by a margin that 2 bits keep."""
    embedding, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    embedding *= 200  # outweighs what the blocks add
    for chain in chains:
        for token, following in itertools.pairwise(chain):
            head[following] += embedding[token] / 100


def scripted(folder: Path, template: str, *scripts: Sequence[str]) -> Path:
    """Saves a model that follows each phrase of a script with the next, and then stops."""
    model = build("llama", layers=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(save(model, folder))
    tokenizer.add_tokens([tokenizers.AddedToken(phrase, normalized=False) for script in scripts for phrase in script])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    teach(scramble(model), [[*tokenizer.convert_tokens_to_ids(script), 0] for script in scripts])
    tokenizer.chat_template, model.config.max_position_embeddings = template, 65536
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save(model: Any, folder: Path) -> Path:
    model.save_pretrained(folder)
    if model.config.model_type == "mistral":
        _write_sentencepiece(folder)
    else:
        _write_byte_level(folder, qwen=model.config.model_type.startswith("qwen"))
    return folder


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def quantize(source: Path, folder: Path, **settings: Any) -> Any:
    """Has bitsandbytes quantize and save a model, and returns one with the values that it dequantizes."""
    config = transformers.BitsAndBytesConfig(**settings)
    packed = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    save(packed, folder)
    model = load(source)
    for name, layer in packed.named_modules():
        if type(layer).__module__.startswith("bitsandbytes"):
            plain = model.get_submodule(name)
            values = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None)).float()
            plain.weight.data = values if isinstance(plain, torch.nn.Linear) else values.T.contiguous()
    return model


def logits(folder: Path, tokens: Sequence[int]) -> Any:
    with torch.no_grad():
        return load(folder)(torch.tensor([tokens])).logits[0].numpy()


def _write_byte_level(folder: Path, qwen: bool) -> None:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(PROSE)], trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    # The class brings its family's own normalizer and split rules.
    family = transformers.Qwen2Tokenizer if qwen else transformers.GPT2Tokenizer
    family(
        vocab=trained["vocab"],
        merges=[tuple(pair) for pair in trained["merges"]],
        extra_special_tokens=SPECIAL[1:],
        **dict.fromkeys(["bos_token", "eos_token", "unk_token", "pad_token"], SPECIAL[0]),
    ).save_pretrained(folder)


def _write_sentencepiece(folder: Path) -> None:
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=PROSE,
        model_writer=trained,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
