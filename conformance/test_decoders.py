"""The files of Gemma 4, gpt-oss, GLM and Mistral 3 are those of llama.cpp's converter, and fused files are read.

Their logits and gradients are among the VARIANTS of test_logits.py and test_gradients.py.
"""

import json
import re
import shutil
import sys

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer, models

import checkpoints
from checkpoints import DECODERS, VOCABULARY
from programs import PROSE, ROOT, Llama, run
from test_hybrids import contents, peer

TOLERANCE = 1e-3
FUSED = ["llama", "qwen3_5_moe", "gemma4", "gpt_oss"]
# Released checkpoints have these, and the converter keeps them. Nothing needs them, so zq leaves them out.
LEFT_OUT = r"nextn\.(embed_tokens|shared_head_head)"
LEFT_OUT_OF_GEMMA = r"blk\.[345]\.attn_[kv]"


def rewrite(folder, config, tensors):
    """Lays settings over a checkpoint's config, and replaces its tensors with what a function makes of them."""
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    stored = tensors(safetensors.torch.load_file(folder / "model.safetensors"))
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})


def with_mtp_head(stored):
    """The head's layer is a copy of the last."""
    head = {name.split(".layers.1.")[1]: tensor.clone() for name, tensor in stored.items() if ".layers.1." in name}
    torch.manual_seed(2)
    head |= {f"{name}.weight": 1 + 0.3 * torch.randn(256) for name in ("enorm", "hnorm", "shared_head.norm")}
    head["eh_proj.weight"] = 0.08 * torch.randn(256, 512)
    head["embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
    head["shared_head.head.weight"] = stored["lm_head.weight"].clone()
    return stored | {f"model.layers.2.{name}": tensor for name, tensor in head.items()}


def with_unused_keys(stored):
    for layer, source in {3: 1, 4: 1, 5: 2}.items():
        for part in ("k_proj", "v_proj", "k_norm"):
            name = f"model.layers.{{}}.self_attn.{part}.weight"
            stored[name.format(layer)] = stored[name.format(source)].clone()
    return stored


def as_released(source, folder, architecture):
    shutil.copytree(source, folder)
    if architecture.startswith("glm"):
        # llama.cpp knows the sigmoid of GLM-4.7-Flash only by that model's sizes, or by scoring_func.
        rewrite(folder, {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid"}, with_mtp_head)
    if architecture == "gemma4":
        rewrite(folder, {}, with_unused_keys)
    if architecture == "gemma4_unified":  # the converter knows only the whole model's class
        text = json.loads((folder / "config.json").read_text())
        del text["architectures"]
        whole = {"model_type": "gemma4_unified", "architectures": ["Gemma4UnifiedForConditionalGeneration"]}
        (folder / "config.json").write_text(json.dumps(whole | {"text_config": text}))
    return folder


def in_mxfp4(stored):
    generator = torch.Generator().manual_seed(3)
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        stored[name + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        stored[name + "_scales"] = torch.randint(119, 122, shape, dtype=torch.uint8, generator=generator)
    return stored


@pytest.fixture(scope="module")
def released(tiny, tmp_path_factory):
    folders = {name: as_released(tiny(name), tmp_path_factory.mktemp("released") / "model", name) for name in DECODERS}
    folders["mxfp4"] = shutil.copytree(tiny("gpt_oss"), tmp_path_factory.mktemp("released") / "model")
    rewrite(folders["mxfp4"], {"quantization_config": {"quant_method": "mxfp4"}}, in_mxfp4)
    return folders


@pytest.fixture(scope="module")
def theirs(tiny, released, tmp_path_factory):
    source = peer("ZQ_TEST_LLAMA_SOURCE")
    fused = {f"fused {name}": as_released(tiny(name), tmp_path_factory.mktemp("all") / "fused", name) for name in FUSED}
    run(sys.executable, ROOT / "conformance/llama_convert.py", source, *released.values(), *fused.values())
    return {name: folder / "theirs.gguf" for name, folder in (released | fused).items()}


@pytest.mark.parametrize("architecture", [*DECODERS, "mxfp4"])
def test_the_keys_and_tensors_are_the_converters(zq, released, theirs, architecture, tmp_path):
    zq("convert", released[architecture], "-o", tmp_path / "model.gguf")
    keys, tensors = contents(tmp_path / "model.gguf")
    wanted_keys, wanted = contents(theirs[architecture])
    left_out = LEFT_OUT_OF_GEMMA if architecture == "gemma4" else LEFT_OUT
    assert tensors.keys() == {name for name in wanted if not re.search(left_out, name)}
    for name, values in tensors.items():
        np.testing.assert_array_equal(values, wanted[name], err_msg=name, strict=True)
    assert not {key: (keys.get(key), value) for key, value in wanted_keys.items() if keys.get(key) != value}


@pytest.mark.parametrize("architecture", DECODERS)
def test_each_runs_the_others_file(zq, probe, tiny, released, theirs, architecture, tmp_path):
    ours = zq.convert(released[architecture], tmp_path / "model.gguf")
    tokens, got = Llama(peer("ZQ_TEST_LLAMA_NATIVE")).log_probabilities(ours, PROSE, 256, tmp_path)
    logits = checkpoints.logits(tiny(architecture), tokens)
    wanted = torch.from_numpy(logits[128:-1]).log_softmax(-1).numpy()
    stored = wanted > wanted.max(-1, keepdims=True) - 15
    tolerance = 30 * TOLERANCE if "gemma" in architecture else TOLERANCE  # its GELU is a table of F16 values
    np.testing.assert_allclose(got[stored], wanted[stored], rtol=0, atol=tolerance)
    swept = probe.sweep(theirs[architecture], probe.levels()[-1], tokens)
    np.testing.assert_allclose(swept, logits, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("architecture", FUSED)
def test_a_file_with_fused_matrices_runs(probe, tiny, theirs, architecture):
    path, tokens = theirs[f"fused {architecture}"], list(range(3, 90))
    assert any(re.search("attn_qkv|gate_up_exps", tensor.name) for tensor in gguf.GGUFReader(path).tensors)
    wanted = checkpoints.logits(tiny(architecture), tokens)
    np.testing.assert_allclose(probe.sweep(path, probe.levels()[-1], tokens), wanted, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("method", ["rtn", "best"])
def test_mxfp4_experts_are_not_rounded_again(zq, released, method, tmp_path):
    zq("convert", released["mxfp4"], "-o", tmp_path / "stored.gguf")
    flags = ["--type", "MXFP4_MOE", "--method", method, "--chunks", 2, "--no-eval"]
    zq("quantize", released["mxfp4"], *flags, "-o", tmp_path / "quantized.gguf")
    stored, quantized = (contents(tmp_path / f"{name}.gguf")[1] for name in ("stored", "quantized"))
    experts = [name for name in stored if name.endswith("_exps.weight")]
    assert len(experts) == 6
    for name in experts:
        assert stored[name].dtype == np.uint8
        np.testing.assert_array_equal(quantized[name], stored[name], err_msg=name, strict=True)


TOWER = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}


@pytest.mark.parametrize(
    ("architecture", "kind", "towers"),
    [
        ("gemma4", "gemma4", {"vision_config": TOWER | {"num_key_value_heads": 2}, "audio_config": TOWER}),
        ("gemma4_unified", "gemma4_unified", {"vision_config": {"mm_embed_dim": 32, "output_proj_dims": 32}}),
        ("ministral3", "mistral3", {"vision_config": TOWER | {"model_type": "pixtral"}}),
    ],
)
def test_the_text_part_of_a_checkpoint_with_towers(probe, tiny, architecture, kind, towers, tmp_path):
    folder = shutil.copytree(tiny(architecture), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, tie_word_embeddings=text["tie_word_embeddings"], **towers
    )
    model = checkpoints.scramble(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    tokens = list(range(20, 107))
    with torch.no_grad():
        wanted = model(torch.tensor([tokens])).logits[0].numpy()
    np.testing.assert_allclose(probe.sweep(folder, probe.levels()[-1], tokens), wanted, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("architecture", ["glm4_moe", "glm4_moe_lite"])
def test_the_mtp_head_guesses_as_transformers_layer_does(installed, tiny, released, architecture):
    run("go", "install", "./conformance/guesses", cwd=ROOT, GOBIN=str(installed), CGO_ENABLED="0")
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=24).tolist()
    got = json.loads(run(installed / "guesses", released[architecture], stdin=json.dumps(tokens).encode())[0])

    model = checkpoints.load(tiny(architecture)).requires_grad_(False)
    stored, trunk = safetensors.torch.load_file(released[architecture] / "model.safetensors"), model.model
    head = {name.removeprefix("model.layers.2.").removesuffix(".weight"): tensor for name, tensor in stored.items()}
    states = torch.cat([torch.zeros(1, 256), trunk(torch.tensor([tokens])).last_hidden_state[0]])
    # What is left of the model is the head's layer and its norm.
    trunk.layers, trunk.config.num_hidden_layers = trunk.layers[1:], 1
    trunk.norm.weight.data = head["shared_head.norm"]
    for seen, guesses in enumerate(got, 1):
        ids, before = tokens[: seen + 1], states[: seen + 1]
        assert len(guesses) == 2
        for guess in guesses:
            parts = {"enorm": trunk.embed_tokens(torch.tensor(ids)), "hnorm": before}
            normed = [torch.rms_norm(x, [256], head[name], model.config.rms_norm_eps) for name, x in parts.items()]
            joined = torch.cat(normed, -1) @ head["eh_proj"].T
            state = trunk(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
            assert guess == model.lm_head(state).argmax()
            ids, before = [*ids, guess], torch.cat([before, state])


@pytest.fixture(scope="module")
def embedder(tiny, tmp_path_factory):
    """An EmbeddingGemma. Older builds of llama.cpp have a fixed period of 6 for its windows."""
    folder = shutil.copytree(tiny("gemma3"), tmp_path_factory.mktemp("embedder") / "text")
    config = json.loads((folder / "config.json").read_text())
    config |= {"use_bidirectional_attention": True, "sliding_window": 24, "query_pre_attn_scalar": 32}
    config |= {"num_hidden_layers": 6, "layer_types": [checkpoints.SLIDING] * 5 + [checkpoints.FULL]}
    config["rope_parameters"][checkpoints.FULL] = {"rope_type": "default", "rope_theta": 1e6}
    checkpoints.scramble(transformers.Gemma3TextModel(transformers.Gemma3TextConfig(**config))).save_pretrained(folder)
    steps = [models.Transformer(str(folder)), models.Pooling(256, "mean")]
    steps += [models.Dense(*sizes, False, torch.nn.Identity()) for sizes in [(256, 512), (512, 256)]]
    saved = folder.with_name("embedder")
    SentenceTransformer(modules=[*steps, models.Normalize()]).save(str(saved), create_model_card=False)
    return saved


def test_embeddinggemma_embeds_as_sentence_transformers(zq, llama, embedder, tmp_path):
    converted, encoder = zq.convert(embedder, tmp_path / "model.gguf"), SentenceTransformer(str(embedder))
    for length in (30, 1200):
        text = " ".join(PROSE.read_text("utf-8")[:length].split())
        wanted = encoder.encode(text)
        np.testing.assert_allclose(zq("run", converted, "-p", text)["embedding"], wanted, rtol=0, atol=1e-5)
        assert np.dot(llama.embed(converted, text, "-c", 1024, "-b", 1024, "-ub", 1024), wanted) > 0.9999


def test_embeddinggemmas_file_is_the_converters(zq, embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "model")
    run(sys.executable, ROOT / "conformance/llama_convert.py", peer("ZQ_TEST_LLAMA_SOURCE"), folder)
    ours, theirs = zq.convert(embedder, tmp_path / "ours.gguf"), folder / "theirs.gguf"
    (keys, tensors), (wanted_keys, wanted) = contents(ours), contents(theirs)
    np.testing.assert_equal(tensors, wanted)
    assert not {key: (keys.get(key), value) for key, value in wanted_keys.items() if keys.get(key) != value}
    assert zq("run", theirs, "-p", "a river")["embedding"] == zq("run", ours, "-p", "a river")["embedding"]


@pytest.mark.parametrize("architecture", DECODERS)
@pytest.mark.slow
def test_calibration_beats_rtn_and_runs_in_llama_cpp(zq, llama, tiny, architecture, tmp_path):
    output = tmp_path / "model.gguf"

    def loss(*flags):
        return zq("quantize", tiny(architecture), "--type", "Q3_K_M", "-o", output, *flags)["eval"]

    rtn = loss("--method", "rtn", "--chunks", 4)["kld_mean"]
    assert loss("--chunks", 4)["kld_mean"] < rtn
    assert loss("--effort", "max", "--chunks", 4)["kld_mean"] < rtn
    ours = zq("eval", output, "-f", PROSE, "--ctx", 256, "--chunks", 4)["ppl"]
    assert llama.perplexity(output, PROSE, 256, 4) == pytest.approx(ours, rel=0.03)
