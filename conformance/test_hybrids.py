"""The hybrids' files are those of llama.cpp's converter, and their MTP heads guess as transformers' layers do.

Their logits and gradients are among the VARIANTS of test_logits.py and test_gradients.py.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import checkpoints
from checkpoints import HYBRIDS, VOCABULARY
from programs import PROSE, ROOT, Llama, run

TOLERANCE = 1e-3
DRAFTING = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h_moe"]
# llama.cpp's converter fuses these, which its older builds do not load. So zq reads both forms, and writes the parts.
FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
# Its converter writes these for parts that the model does not have.
UNUSED = {
    "granite_hybrid": "expert_shared",
    "granite_4_without_mamba": "expert_|ssm|head_count_kv|finetuned",
    "nemotron_h": r"expert_group|rope\.(freq_base|dimension_count)",
    "nemotron_h_moe": r"rope\.(freq_base|dimension_count)",
}


def peer(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} does not name today's llama.cpp")
    return Path(os.environ[variable])


def head_of(architecture, stored):
    """Returns the tensors of an MTP head, whose layer is a copy of the last with attention."""
    if architecture.startswith("nemotron"):
        copied = {".layers.2.": "mtp.layers.0.", ".layers.1.": "mtp.layers.1."}
        names = ["layers.0.eh_proj", "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm"]
    else:
        copied = {".layers.3.": "mtp.layers.0."}
        names = ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    head = {
        new + name.split(old)[1]: tensor.clone()
        for old, new in copied.items()
        for name, tensor in stored.items()
        if old in name
    }
    torch.manual_seed(2)
    head[f"mtp.{names[0]}.weight"] = 0.08 * torch.randn(256, 512)
    return head | {f"mtp.{name}.weight": 0.3 * torch.randn(256) for name in names[1:]}


def as_released(architecture, config):
    """Released configs spell some settings as older versions of transformers did."""
    if architecture.startswith("granite"):
        names = {"full_attention": "attention", "linear_attention": "mamba"}
        config["layer_types"] = [names.get(kind, kind) for kind in config["layer_types"]]
    if architecture.startswith("nemotron"):
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        kinds = config.pop("layers_block_type")
        config |= {"hybrid_override_pattern": "".join(letters[kind] for kind in kinds), "num_hidden_layers": len(kinds)}
        config["num_nextn_predict_layers"] = int(architecture in DRAFTING)
    if architecture == "nemotron_h":
        config = {key: value for key, value in config.items() if "expert" not in key}
    return config


@pytest.fixture(scope="module")
def released(tiny, tmp_path_factory):
    """Gives each hybrid's folder, with an MTP head where the family has one."""
    folders = {}
    for architecture in HYBRIDS:
        folder = shutil.copytree(tiny(architecture), tmp_path_factory.mktemp("released") / "model")
        config = as_released(architecture, json.loads((folder / "config.json").read_text()))
        (folder / "config.json").write_text(json.dumps(config))
        if architecture in DRAFTING:
            stored = safetensors.torch.load_file(folder / "model.safetensors")
            stored |= head_of(architecture, stored)
            safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
        folders[architecture] = folder
    return folders


@pytest.fixture(scope="module")
def theirs(released):
    run(sys.executable, ROOT / "conformance/llama_convert.py", peer("ZQ_TEST_LLAMA_SOURCE"), *released.values())
    return {architecture: folder / "theirs.gguf" for architecture, folder in released.items()}


def contents(path):
    reader = gguf.GGUFReader(path)
    prefix = reader.fields["general.architecture"].contents() + "."
    keys = {name: field.contents() for name, field in reader.fields.items() if name.startswith(prefix)}
    return keys, {tensor.name: tensor.data.squeeze() for tensor in reader.tensors}


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_the_keys_and_tensors_are_the_converters(zq, released, theirs, architecture, tmp_path):
    keys, tensors = contents(zq.convert(released[architecture], tmp_path / "model.gguf"))
    wanted_keys, wanted = contents(theirs[architecture])
    for name in wanted:
        block, _, role = name.removesuffix(".weight").rpartition(".")
        if role in FUSED:
            tensors[name] = np.concatenate([tensors.pop(f"{block}.{part}.weight") for part in FUSED[role]])
    assert tensors.keys() == wanted.keys()
    for name, values in wanted.items():
        # PyTorch's exponential is not always the nearest float.
        np.testing.assert_allclose(tensors[name], values, rtol=2e-7 * name.endswith("ssm_a"), err_msg=name)
    differing = {key: (keys.get(key), value) for key, value in wanted_keys.items() if keys.get(key) != value}
    assert not {key: pair for key, pair in differing.items() if not re.search(UNUSED.get(architecture, "^$"), key)}


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_each_runs_the_others_file(zq, probe, tiny, released, theirs, architecture, tmp_path):
    ours = zq.convert(released[architecture], tmp_path / "model.gguf")
    tokens, got = Llama(peer("ZQ_TEST_LLAMA_NATIVE")).log_probabilities(ours, PROSE, 256, tmp_path)
    logits = checkpoints.logits(tiny(architecture), tokens)
    wanted = torch.from_numpy(logits[128:-1]).log_softmax(-1).numpy()
    stored = wanted > wanted.max(-1, keepdims=True) - 15
    np.testing.assert_allclose(got[stored], wanted[stored], rtol=0, atol=TOLERANCE)
    swept = probe.sweep(theirs[architecture], probe.levels()[-1], tokens)
    np.testing.assert_allclose(swept, logits, rtol=0, atol=TOLERANCE)


def test_the_text_part_of_a_checkpoint_with_a_tower(probe, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    whole = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text}
    whole["vision_config"] = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    (folder / "config.json").write_text(json.dumps(whole))
    model = checkpoints.transformers.AutoModelForImageTextToText.from_config(
        checkpoints.transformers.AutoConfig.from_pretrained(folder)
    )
    checkpoints.scramble(model).save_pretrained(folder)
    tokens = list(range(3, 90))
    with torch.no_grad():
        wanted = model(torch.tensor([tokens])).logits[0].numpy()
    np.testing.assert_allclose(probe.sweep(folder, probe.levels()[-1], tokens), wanted, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_next"])
def test_the_mtp_head_guesses_as_transformers_layer_does(installed, tiny, released, architecture):
    run("go", "install", "./conformance/guesses", cwd=ROOT, GOBIN=str(installed), CGO_ENABLED="0")
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=24).tolist()
    got = json.loads(run(installed / "guesses", released[architecture], stdin=json.dumps(tokens).encode())[0])

    model = checkpoints.load(tiny(architecture)).requires_grad_(False)
    stored, trunk = safetensors.torch.load_file(released[architecture] / "model.safetensors"), model.model
    states = torch.cat([torch.zeros(1, 256), trunk(torch.tensor([tokens])).last_hidden_state[0]])
    # What is left of the model is the head's layer and its norm.
    trunk.layers, trunk.config.num_hidden_layers, trunk.config.layer_types = trunk.layers[3:], 1, ["full_attention"]
    trunk.norm.weight.data = stored["mtp.norm.weight"]

    def normalized(x, name):
        return torch.nn.functional.rms_norm(x, [256], 1 + stored[f"mtp.pre_fc_norm_{name}.weight"], 1e-6)

    for seen, guesses in enumerate(got, 1):
        ids, before = tokens[: seen + 1], states[: seen + 1]
        assert len(guesses) == 2
        for guess in guesses:
            parts = [normalized(trunk.embed_tokens(torch.tensor(ids)), "embedding"), normalized(before, "hidden")]
            joined = torch.cat(parts, -1) @ stored["mtp.fc.weight"].T
            state = trunk(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
            assert guess == model.lm_head(state).argmax()
            ids, before = [*ids, guess], torch.cat([before, state])
