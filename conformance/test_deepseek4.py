"""DeepSeek V4 agrees with transformers and llama.cpp, and MOE_IQ2 has the layout that the runtime ds4 checks."""

import itertools
import json
import math
import re
import shutil
import sys

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import checkpoints
import deepseek4
from deepseek4 import FLASH
from programs import PROSE, ROOT, Llama, run
from test_gradients import backward, squared  # noqa: F401 (a fixture)
from test_hybrids import contents, peer
from test_templates import CALLS, QUESTION, TOOLS, calling, results, templates  # noqa: F401 (a fixture)

TOLERANCE = 1e-3
# It has each ratio and both kinds of routing. The indexer leaves out most rows, and some values reach the clamps.
SMALL = FLASH | {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_attention_heads": 4,
    "head_dim": 64,  # llama.cpp divides by zero if this is the indexer's
    "qk_rope_head_dim": 32,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 40,
    "index_n_heads": 32,
    "index_topk": 12,
    "max_position_embeddings": 4096,
    "rope_scaling": FLASH["rope_scaling"] | {"original_max_position_embeddings": 256},
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 256,
    "num_hash_layers": 2,
    "swiglu_limit": 1.5,
}
TOKENS = np.random.default_rng(1).integers(512, size=600).tolist()
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def dequantized(stored):
    plain = {}
    for name, tensor in stored.items():
        scale = stored.get(name.removesuffix("weight") + "scale") if name.endswith(".weight") else None
        if scale is not None and tensor.dtype == torch.int8:
            codes = tensor.view(torch.uint8).long()
            values = E2M1[torch.stack([codes % 16, codes // 16], -1).flatten(1)]
            plain[name] = values * scale.float().repeat_interleave(32, 1)
        elif scale is not None:
            tiles = scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
            plain[name] = tensor.float() * tiles[: tensor.shape[0], : tensor.shape[1]]
        elif not name.endswith(".scale"):
            plain[name] = tensor.float() if tensor.is_floating_point() else tensor
    return plain


def saved(like, folder, tensors, **changes):
    """Saves tensors with another checkpoint's tokenizer."""
    shutil.copytree(like, folder, dirs_exist_ok=True)
    config = {key: value for key, value in SMALL.items() if key not in ("quantization_config", "expert_dtype")}
    (folder / "config.json").write_text(json.dumps(config | changes))
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def tensors_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return deepseek4.write(tmp_path_factory.mktemp("shipped"), SMALL)


@pytest.fixture(scope="module")
def plain(shipped, tmp_path_factory):
    return saved(shipped, tmp_path_factory.mktemp("plain"), dequantized(tensors_of(shipped)))


@pytest.fixture(scope="module")
def wanted(plain):
    return checkpoints.logits(plain, TOKENS)


def test_the_logits_are_those_of_transformers(probe, plain, wanted):
    for level in probe.levels():
        np.testing.assert_allclose(probe.sweep(plain, level, TOKENS), wanted, rtol=0, atol=TOLERANCE, err_msg=level)
    decoded = probe.session(plain, probe.levels()[-1], TOKENS, 100)
    np.testing.assert_allclose(decoded, wanted[-100:], rtol=0, atol=TOLERANCE)


def test_the_checkpoint_as_shipped_and_as_transformers_saves_it(zq, probe, shipped, plain, wanted, tmp_path):
    models = [zq.convert(shipped, tmp_path / "model.gguf")]
    for original in (True, False):
        models.append(shutil.copytree(plain, tmp_path / str(original)))
        checkpoints.load(plain).save_pretrained(models[-1], save_original_format=original)
    for model in models:
        got = probe.sweep(model, probe.levels()[-1], TOKENS)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=TOLERANCE, err_msg=str(model))


def test_the_gradients_are_those_of_pytorch(backward, plain):  # noqa: F811
    model, tokens, outputs = checkpoints.load(plain), TOKENS[:280], {}
    roles = {
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_proj": "attn_kv",
        "self_attn.compressor.kv_proj": "attn_compressor_kv",
        "self_attn.compressor.gate_proj": "attn_compressor_gate",
        "self_attn.o_a_proj": "attn_output_a",
        "self_attn.o_b_proj": "attn_output_b",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
    }
    watched = {"embedding": model.get_input_embeddings()}
    for name, module in model.model.layers.named_modules():
        layer, _, own = name.partition(".")
        if own in roles:
            watched[f"blk.{layer}.{roles[own]}.weight"] = module
    for name, module in watched.items():
        module.register_forward_hook(lambda _module, _x, y, name=name: outputs.update({name: y}))
    labels = TOKENS[1:281]
    loss = torch.nn.functional.cross_entropy(model(torch.tensor([tokens])).logits[0], torch.tensor(labels))
    got = backward(plain, tokens, labels)
    for name, gradient in zip(outputs, torch.autograd.grad(len(tokens) * loss, list(outputs.values())), strict=True):
        squares = squared(gradient, tokens)
        np.testing.assert_allclose(got[name], squares, rtol=2e-3, atol=1e-6 * squares.mean(), err_msg=name)


def test_the_mtp_head_guesses_as_transformers_layer_does(installed, plain, tmp_path):
    run("go", "install", "./conformance/guesses", cwd=ROOT, GOBIN=str(installed), CGO_ENABLED="0")
    tokens, stored = TOKENS[:50], tensors_of(plain)
    got = json.loads(run(installed / "guesses", plain, stdin=json.dumps(tokens).encode())[0])

    # The head becomes a model of one layer, whose streams are given.
    own = {name.removeprefix("mtp.0."): tensor for name, tensor in stored.items() if name.startswith("mtp.0.")}
    renamed = {name: stored[name] for name in ("embed.weight", "head.weight")}
    for name, tensor in own.items():
        if not re.match("[eh](norm|_proj)", name):
            renamed[name if re.match("norm|hc_head", name) else "layers.0." + name] = tensor
    folder = saved(plain, tmp_path, renamed, num_hidden_layers=1, compress_ratios=[0], num_hash_layers=0)
    trunk, head, seen = checkpoints.load(plain), checkpoints.load(folder), {}
    for model in (trunk, head):
        model.requires_grad_(False).model.layers[-1].register_forward_hook(lambda _m, _x, y: seen.update(out=y[0]))
    head.model.layers[0].register_forward_pre_hook(lambda _module, _x: (seen["in"][None],))
    trunk(torch.tensor([tokens]))
    states = torch.cat([torch.zeros(1, 4, 256), seen["out"]])

    def projected(x, part):
        return torch.nn.functional.rms_norm(x, [256], own[f"{part}norm.weight"], 1e-6) @ own[f"{part}_proj.weight"].T

    for count in range(1, len(tokens), 4):
        ids, before = tokens[: count + 1], states[: count + 1]
        assert len(got[count - 1]) == 2
        for guess in got[count - 1]:
            seen["in"] = projected(stored["embed.weight"][ids], "e")[:, None] + projected(before, "h")
            assert guess == head(torch.tensor([ids])).logits[0, -1].argmax()
            ids, before = [*ids, guess], torch.cat([before, seen["out"][-1:]])


@pytest.fixture(scope="module")
def theirs(shipped, plain, tmp_path_factory):
    """Gives the converter's files of the model and of its head. Only the experts are quantized, as it demands."""
    tensors = tensors_of(plain) | {name: t for name, t in tensors_of(shipped).items() if ".experts." in name}
    model = saved(plain, tmp_path_factory.mktemp("theirs") / "model", tensors)
    head = shutil.copytree(model, model.with_name("mtp"))
    run(sys.executable, ROOT / "conformance/llama_convert.py", peer("ZQ_TEST_LLAMA_SOURCE"), model, head)
    return {"model": model / "theirs.gguf", "head": head / "theirs.gguf"}


@pytest.mark.parametrize(("part", "flags"), [("model", []), ("head", ["--only-mtp"])])
def test_the_keys_and_tensors_are_the_converters(zq, theirs, part, flags, tmp_path):
    zq("convert", theirs[part].parent, "-o", tmp_path / "model.gguf", *flags)
    (keys, tensors), (wanted_keys, wanted) = contents(tmp_path / "model.gguf"), contents(theirs[part])
    assert tensors.keys() == wanted.keys()
    for name, values in wanted.items():
        if "eh_proj" in name:  # it rounds that one
            rounded = gguf.dequantize(values, gguf.GGMLQuantizationType.Q8_0)
            np.testing.assert_allclose(tensors[name], rounded, atol=np.abs(rounded).max() / 200)
        else:
            np.testing.assert_array_equal(tensors[name], values, err_msg=name)
    ratios = "deepseek4.attention.compress_ratios"
    wanted_keys[ratios] = wanted_keys[ratios][: keys["deepseek4.block_count"]]
    assert {key: keys.get(key) for key in wanted_keys} == wanted_keys


def test_each_runs_the_others_file(zq, probe, plain, theirs, wanted, tmp_path):
    ours = zq.convert(plain, tmp_path / "ours.gguf")
    tokens, got = Llama(peer("ZQ_TEST_LLAMA_NATIVE")).log_probabilities(ours, PROSE, 600, tmp_path)
    expected = torch.from_numpy(checkpoints.logits(plain, tokens)[300:-1]).log_softmax(-1).numpy()
    stored = expected > expected.max(-1, keepdims=True) - 15
    np.testing.assert_allclose(got[stored], expected[stored], rtol=0, atol=TOLERANCE)
    # A quantized product rounds its inputs, so the experts are first made floats.
    swept = probe.sweep(zq.convert(theirs["model"], tmp_path / "theirs.gguf"), probe.levels()[-1], TOKENS)
    np.testing.assert_allclose(swept, wanted, rtol=0, atol=TOLERANCE)


def test_the_built_in_template_prints_what_llama_cpps_does(probe, templates):  # noqa: F811
    named = {template.name: template for template in templates}
    ours, reference = named["deepseek4"], named["deepseek-ai-DeepSeek-V4"]
    system, said = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "At noon."}
    reasoned = said | {"reasoning_content": "The moon."}
    histories = [[QUESTION], [system, QUESTION, reasoned, system, QUESTION, QUESTION], [QUESTION, said, reasoned]]
    for calls in CALLS.values():
        histories.append([system, QUESTION, calling(calls, reasoning_content="Ask."), *results(len(calls)), QUESTION])
    settings = [{}, {"enable_thinking": True}, {"thinking": True, "reasoning_effort": "max", "drop_thinking": False}]
    settings.append({"response_format": {"type": "object"}})
    cases, wanted = [], []
    for messages, tools, variables in itertools.product(histories, [None, TOOLS], settings):
        wanted.append(reference.render(messages, tools, variables, add_generation_prompt=True))
        assert wanted[-1]
        assert ours.render(messages, tools, variables, add_generation_prompt=True) == wanted[-1]
        request = {"messages": messages, "tools": tools, "variables": variables, "add_generation_prompt": True}
        cases.append({"request": request, "plain": True})
    assert [case["prompt"] for case in probe.chat([ours.job(cases, True)])[0]["cases"]] == wanted


def ds4_layout():
    """Returns the type and shape that ds4's loader demands of each tensor."""
    wanted = {"token_embd": ("F16", 4096, 129280), "output": ("Q8_0", 4096, 129280), "output_norm": ("F32", 4096)}
    wanted |= {"output_hc_fn": ("F16", 16384, 4), "output_hc_base": ("F32", 4), "output_hc_scale": ("F32", 1)}
    for layer in range(43):
        own = {"attn_sinks": ("F32", 64), "attn_q_a_norm": ("F32", 1024), "attn_kv_a_norm": ("F32", 512)}
        own |= {"attn_q_a": ("Q8_0", 4096, 1024), "attn_q_b": ("Q8_0", 1024, 32768), "attn_kv": ("Q8_0", 4096, 512)}
        own |= {"attn_output_a": ("Q8_0", 4096, 8192), "attn_output_b": ("Q8_0", 8192, 4096)}
        own |= {"ffn_gate_inp": ("F16", 4096, 256)}
        own |= {"ffn_gate_tid2eid": ("I32", 6, 129280)} if layer < 3 else {"exp_probs_b": ("F32", 256)}
        for part in ("attn", "ffn"):
            own |= {f"hc_{part}_fn": ("F16", 16384, 24), f"hc_{part}_base": ("F32", 24)}
            own |= {f"hc_{part}_scale": ("F32", 3), f"{part}_norm": ("F32", 4096)}
        for part, kind in (("gate", "IQ2_XXS"), ("up", "IQ2_XXS"), ("down", "Q2_K")):
            shape = (2048, 4096) if part == "down" else (4096, 2048)
            own |= {f"ffn_{part}_exps": (kind, *shape, 256), f"ffn_{part}_shexp": ("Q8_0", *shape)}
        compressors = [("attn", 128, 512, 512)] * (layer > 1)
        if layer > 1 and layer % 2 == 0:
            compressors = [("attn", 4, 512, 1024), ("indexer", 4, 128, 256)]
            own |= {"indexer.attn_q_b": ("F16", 1024, 8192), "indexer.proj": ("F16", 4096, 64)}
        for part, ratio, width, outputs in compressors:
            own |= {f"{part}_compressor_{name}": ("F16", 4096, outputs) for name in ("kv", "gate")}
            own |= {f"{part}_compressor_ape": ("F16", outputs, ratio), f"{part}_compressor_norm": ("F32", width)}
        wanted |= {f"blk.{layer}.{name}": layout for name, layout in own.items()}
    return wanted


def test_the_real_config_plans_the_file_that_ds4_takes(zq, tmp_path):
    # These are the totals in the released checkpoint's index.
    sizes = [math.prod(shape) * deepseek4.VALUE_BYTES[kind] for _, kind, shape in deepseek4.entries(FLASH)]
    assert (len(sizes), sum(sizes)) == (69187, 159_609_485_896)
    folder = deepseek4.write(tmp_path / "flash", FLASH, sparse=True)
    plan = zq("quantize", folder, "--type", "MOE_IQ2", "--dry-run", "-o", tmp_path / "model.gguf")
    (folder / "model.safetensors").unlink()
    assert {t["name"].rpartition(".")[0]: (t["type"], *t["shape"]) for t in plan["tensors"]} == ds4_layout()
    assert plan["tensor_bytes"] == pytest.approx(81 * 2**30, rel=0.02)


@pytest.mark.slow
def test_best_beats_rounding_to_nearest_and_llama_cpp_runs_it(zq, shipped, tmp_path):
    text, divergences = ["--calibration", PROSE, "--chunks", 6], {}
    zq("imatrix", shipped, "-f", PROSE, "--chunks", 6, "-o", tmp_path / "imatrix.gguf")
    for method, flags in (("rtn", ["--imatrix", tmp_path / "imatrix.gguf"]), ("best", text)):
        output = tmp_path / f"{method}.gguf"
        zq("quantize", shipped, "--type", "MOE_IQ2", "--method", method, "--no-eval", "-o", output, *flags)
        report = zq("eval", output, "--base", shipped, "-f", PROSE, "--chunks", 4, "--ctx", 256)
        divergences[method] = report["kld_mean"]
    assert divergences["best"] < divergences["rtn"]
    perplexity = Llama(peer("ZQ_TEST_LLAMA_NATIVE")).perplexity(output, PROSE, 256, 4)
    assert perplexity == pytest.approx(report["ppl"], rel=0.02)
