"""Small random checkpoints with a vision tower, and what transformers makes of their images."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageOps

import checkpoints

SIGLIP = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA_4 = SIGLIP | {"num_key_value_heads": 2, "head_dim": 32, "patch_size": 8, "position_embedding_size": 256}
HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
ROWS_AND_COLUMNS = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]


@dataclass(frozen=True)
class Family:
    model_type: str
    text: str  # as checkpoints.build takes it
    vision: dict[str, Any]
    processor: str
    settings: dict[str, Any]
    # The first token stands for a soft token. The template prints the placeholder for an image.
    tokens: list[str]
    placeholder: str


GEMMA_4_TOKENS = ["<|image|>", "<|image>", "<image|>"]
GEMMA_4_SETTINGS = {"patch_size": 8, "max_soft_tokens": 70}
FAMILIES = {
    "idefics3": Family(
        "idefics3",
        "llama",
        SIGLIP | {"image_size": 64, "patch_size": 8},
        "Idefics3ImageProcessorPil",
        HALVES | {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}},
        ["<image>", "<fake_token_around_image>", "<global-img>", *ROWS_AND_COLUMNS],
        "<image>",
    ),
    "gemma3": Family(
        "gemma3",
        "gemma3",
        SIGLIP | {"image_size": 224, "patch_size": 7, "vision_use_head": False},
        "Gemma3ImageProcessorPil",
        HALVES | {"size": {"height": 224, "width": 224}},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
    ),
    "gemma4": Family(
        "gemma4",
        "gemma4",
        GEMMA_4 | {"use_clipped_linears": True},
        "Gemma4ImageProcessorPil",
        GEMMA_4_SETTINGS,
        GEMMA_4_TOKENS,
        "<|image|>",
    ),
    "gemma4_moe": Family(
        "gemma4",
        "gemma4_moe",
        GEMMA_4 | {"standardize": True},
        "Gemma4ImageProcessorPil",
        GEMMA_4_SETTINGS,
        GEMMA_4_TOKENS,
        "<|image|>",
    ),
    "qwen3_5": Family(
        "qwen3_5",
        "qwen3_5",
        {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "patch_size": 8}
        | {"out_hidden_size": 256, "num_position_embeddings": 36},
        "Qwen2VLImageProcessorPil",
        HALVES | {"patch_size": 8, "size": {"shortest_edge": 64 * 64, "longest_edge": 160 * 160}},
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save(name: str, folder: Path) -> Path:
    family = FAMILIES[name]
    text = checkpoints.build(family.text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.save(text, folder))
    tokenizer.add_tokens(family.tokens, special_tokens=True)
    tokenizer.add_tokens(["\n\n"])  # llama.cpp looks it up
    tokenizer.chat_template = TEMPLATE.replace("PLACEHOLDER", family.placeholder)
    tokenizer.save_pretrained(folder)

    text_config = text.config.to_dict() | {"vocab_size": len(tokenizer), "architectures": None, "pad_token_id": 0}
    own: dict[str, Any] = {"image_token_id": tokenizer.convert_tokens_to_ids(family.tokens[0])}
    if name == "gemma3":
        own = {"image_token_index": own["image_token_id"], "mm_tokens_per_image": 64}
    elif name == "gemma4":
        text_config["vocab_size_per_layer_input"] = len(tokenizer)
    elif name == "gemma4_moe":
        text_config["use_bidirectional_attention"] = "vision"
    elif name == "qwen3_5":
        pairs = int(text_config["head_dim"] * text_config["rope_parameters"]["partial_rotary_factor"]) // 2
        text_config["rope_parameters"]["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    own["tie_word_embeddings"] = text.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(
        family.model_type, text_config=text_config, vision_config=copy.deepcopy(family.vision), **own
    )
    model = checkpoints.scramble(transformers.AutoModelForImageTextToText.from_config(config))
    for key, buffer in model.named_buffers():
        if key.endswith(("put_min", "put_max")):  # some values reach these limits
            buffer.uniform_(1, 2).mul_(-1 if key.endswith("min") else 1)
        elif key.endswith(("std_bias", "std_scale")):
            buffer.normal_(1, 0.3)
    model.save_pretrained(folder)
    getattr(transformers, family.processor)(**family.settings).save_pretrained(folder)
    return folder


def inputs(name: str, folder: Path, images: Sequence[Path], question: str) -> dict[str, Any]:
    """Does the work of the family's processor, whose class needs torchvision for its videos."""
    family = FAMILIES[name]
    processor = getattr(transformers, family.processor).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    pictures = [ImageOps.exif_transpose(Image.open(path)) for path in images]
    if name == "idefics3":
        whole = transformers.Idefics3Processor(processor, tokenizer, image_seq_len=16)
        return dict(whole(text=[text], images=[pictures], return_tensors="pt"))

    found, soft = dict(processor(pictures, return_tensors="pt")), family.tokens[0]
    if name == "gemma3":
        del found["num_crops"]
        expanded = [f"\n\n<start_of_image>{soft * 64}<end_of_image>\n\n"] * len(images)
    elif name == "qwen3_5":
        counts = found["image_grid_thw"].prod(1) // 4
        expanded = [family.placeholder.replace(soft, soft * int(count)) for count in counts]
    else:
        expanded = [f"<|image>{soft * int(count)}<image|>" for count in found.pop("num_soft_tokens_per_image")]
    pieces = text.split(family.placeholder)
    text = "".join(piece + image for piece, image in zip(pieces, [*expanded, ""], strict=True))
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    kinds = (ids == tokenizer.convert_tokens_to_ids(soft)).long()
    return found | {"input_ids": ids, "token_type_ids" if name == "gemma3" else "mm_token_type_ids": kinds}


def load(folder: Path) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def draw(width: int, height: int, seed: int = 0) -> Image.Image:
    """Returns discs on a gradient, which look different under any turn or mirror."""
    random = np.random.default_rng(seed)
    rows, columns = np.mgrid[:height, :width]
    shades = np.stack([255 * rows / height, 255 * columns / width, np.full_like(rows, 90)], -1)
    image = Image.fromarray(shades.astype(np.uint8))
    for _ in range(12):
        centre, colour = random.uniform(0, (width, height)).tolist(), tuple(random.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).circle(centre, random.uniform(2, max(min(width, height) / 4, 3)), colour)
    return image
