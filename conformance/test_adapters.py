"""Whatever PEFT saves gives, merged into a checkpoint or a GGUF, the logits of the model that was trained."""

import copy
import functools
import json
import shutil

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from peft.tuners.lora import config as lora_config

import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MORE, FEWER = checkpoints.VOCABULARY + 3, checkpoints.VOCABULARY - 5


def lora(target_modules=("q_proj", "down_proj"), **settings):
    targets = target_modules if isinstance(target_modules, str) else list(target_modules)
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets} | settings)


def tune(folder, config, rows=None):
    """Returns a model with an adapter, all of whose trainable parameters have moved."""
    torch.manual_seed(2)
    base = checkpoints.load(folder)
    if rows:
        base.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(base, copy.deepcopy(config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 25
    return model.eval()


def tensors(path):
    return {t.name: np.array(t.data) for t in gguf.GGUFReader(path).tensors}


def field(path, key):
    return gguf.GGUFReader(path).get_field(key).contents()


@pytest.fixture(scope="session")
def converted(zq, tmp_path_factory):
    return functools.cache(lambda folder: zq.convert(folder, tmp_path_factory.mktemp("base") / "base.gguf"))


@pytest.fixture
def same_logits(probe):
    def check(file, model):
        rows = model.get_input_embeddings().weight.shape[0]
        tokens = [*range(rows - 6, rows), *range(3, 400, 17)]
        with torch.no_grad():
            wanted = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        got = probe.sweep(file, probe.levels()[-1], tokens)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-4 * np.abs(wanted).max())

    return check


@pytest.fixture
def merged(zq, converted, tmp_path):
    """Merges an adapter into a checkpoint and into its GGUF, which must agree, and returns the second file."""

    def merge(folder, adapter):
        first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
        zq("convert", folder, "--lora", adapter, "--type", "f32", "-o", first)
        zq("convert", converted(folder), "--lora", adapter, "--type", "f32", "--verify", "-o", second)
        np.testing.assert_equal(tensors(first), tensors(second))
        return second

    return merge


# The architecture (qwen2, gemma3 and gpt2 are tied), the config, and the size that the embedding is given.
CASES = {
    "all linear": ("llama", lora("all-linear"), None),
    "rsLoRA": ("phi3", lora("all-linear", use_rslora=True, rank_pattern={"o_proj": 2}), None),
    "patterns": (
        "llama",
        lora(
            ATTENTION,
            rank_pattern={r"^model\.layers\.1\..*q_proj": 2, "v_proj": 6},
            alpha_pattern={"layers.0.self_attn.q_proj": 20, "[kq]_proj": 1.5, "proj": 100},
        ),
        None,
    ),
    "some layers": ("llama", lora(layers_to_transform=[1], layers_pattern="layers"), None),
    "excluded": ("llama", lora(r".*\.(q|up)_proj", exclude_modules=["layers.0.mlp.up_proj"]), None),
    "fan_in_fan_out": ("gpt2", lora("all-linear", fan_in_fan_out=True), None),
    "DoRA": ("llama", lora([*ATTENTION, *ENDS], use_dora=True), None),
    "DoRA, transposed": ("gpt2", lora(["c_attn", "c_proj"], use_dora=True), None),
    "DoRA, latent attention": ("deepseek_v3", lora(["kv_b_proj", "q_b_proj"], use_dora=True), None),
    "all biases": ("gpt2", lora(["c_attn"], bias="all"), None),
    "LoRA's biases": ("qwen2", lora(bias="lora_only"), None),
    "lora_bias": ("qwen2", lora(["q_proj", "v_proj"], lora_bias=True, bias="lora_only"), None),
    "lora_bias without a bias": ("llama", lora(lora_bias=True), None),
    "embedding and head": ("llama", lora(ENDS), None),
    "embedding, tied": ("gemma3", lora(["embed_tokens"]), None),
    "head, tied": ("qwen2", lora(["lm_head"]), None),
    "embedding, kept tied": ("qwen2", lora(["embed_tokens"], ensure_weight_tying=True), None),
    "positions": ("gpt2", lora(["wte", "wpe"]), None),
    "saved modules": ("llama", lora(["up_proj"], modules_to_save=["self_attn", "norm", "lm_head"]), None),
    "saved norms": ("gemma3", lora(modules_to_save=["norm"]), None),
    "saved transposed": ("gpt2", lora(["c_attn"], modules_to_save=["mlp", "wpe"]), None),
    "saved experts": ("qwen3_moe", lora(["q_proj"], modules_to_save=["mlp"]), None),
    "saved embedding, tied": ("qwen2", lora(modules_to_save=["embed_tokens"]), None),
    "saved head, tied": ("qwen2", lora(modules_to_save=["lm_head"]), None),
    "saved and kept tied": ("qwen2", lora(modules_to_save=ENDS, ensure_weight_tying=True), None),
    "resized": ("llama", lora(), MORE),
    "resized, tied": ("qwen2", lora(), MORE),
    "resized and saved": ("llama", lora(modules_to_save=ENDS), MORE),
    "resized, saved embedding, tied": ("qwen2", lora(modules_to_save=["embed_tokens"]), MORE),
    "resized, saved head, tied": ("qwen2", lora(modules_to_save=["lm_head"]), MORE),
    "resized and adapted": ("llama", lora(ENDS), MORE),
    "resized and adapted, tied": ("qwen2", lora(["embed_tokens"]), MORE),
    "shrunk": ("llama", lora(modules_to_save=ENDS), FEWER),
    "tokens": ("llama", lora(trainable_token_indices=[20, 3]), None),
    "tokens, tied": ("gemma3", lora(trainable_token_indices=[20, 3]), None),
    "tokens, resized": ("llama", lora(trainable_token_indices={end: [MORE - 1, 3] for end in ENDS}), MORE),
    "tokens that differ, tied": ("qwen2", lora(trainable_token_indices={"embed_tokens": [3], "lm_head": [7]}), None),
    "replicated layers": ("llama", lora(layer_replication=[(0, 2), (1, 2), (0, 1)]), None),
    "experts": ("qwen3_moe", lora([], target_parameters=EXPERTS, alpha_pattern={"experts.down_proj": 20}), None),
    "some experts": ("mixtral", lora(["q_proj"], target_parameters=[EXPERTS[0], "mlp.gate.weight"]), None),
    "experts by their old names": ("qwen3_moe", lora(["gate_proj", "up_proj", "down_proj"]), None),
    "all linear, with experts": ("deepseek_v3", lora("all-linear"), None),
    "a parameter": ("llama", lora([], target_parameters=["q_proj.weight"], alpha_pattern={"q_proj.weight": 9}), None),
    "orthogonal start": ("llama", lora(init_lora_weights="orthogonal"), None),
    "MiCA": ("llama", lora(init_lora_weights="mica"), None),
    "VeLoRA": ("llama", lora(velora_config=lora_config.VeloraConfig()), None),
    "MonteCLoRA": ("llama", lora(monteclora_config=lora_config.MontecloraConfig(buffer_size=2)), None),
    "BD-LoRA": ("llama", lora(use_bdlora=lora_config.BdLoraConfig(["down_proj"], ["q_proj"], nblocks=2)), None),
    "AdaLoRA": ("llama", peft.AdaLoraConfig(init_r=6, target_modules=ATTENTION, total_step=9), None),
    "IA3": (
        "qwen2",
        peft.IA3Config(target_modules=["k_proj", "o_proj", "down_proj"], feedforward_modules=["down_proj"]),
        None,
    ),
    "IA3, transposed": ("gpt2", peft.IA3Config(), None),
    "LoHa": ("llama", peft.LoHaConfig(r=4, alpha=200, target_modules=ATTENTION, alpha_pattern={"v_proj": 90}), None),
    "LoKr": ("llama", peft.LoKrConfig(r=2, target_modules=ATTENTION, rank_pattern={"v_proj": 16}), None),
    "LoKr, both factored": (
        "llama",
        peft.LoKrConfig(r=2, alpha=90, target_modules=ATTENTION, decompose_both=True),
        None,
    ),
    "OFT": ("llama", peft.OFTConfig(oft_block_size=16, target_modules=ATTENTION), None),
    "OFT, exact and shared": (
        "llama",
        peft.OFTConfig(target_modules=ATTENTION, use_cayley_neumann=False, block_share=True, coft=True, eps=0.5),
        None,
    ),
    "VeRA": ("llama", peft.VeraConfig(r=16, target_modules=["q_proj", "v_proj", "down_proj"], d_initial=9), None),
    "HiRA": ("llama", peft.HiraConfig(r=8, target_modules=[*ATTENTION, "embed_tokens"]), None),
    "LN tuning": ("gpt2", peft.LNTuningConfig(), None),
    "only tokens": ("qwen2", peft.TrainableTokensConfig(token_indices=[20, 3]), None),
}


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_gives_pefts_logits(merged, same_logits, tiny, case, tmp_path):
    architecture, config, rows = CASES[case]
    model = tune(tiny(architecture), config, rows)
    model.save_pretrained(tmp_path / "adapter")
    same_logits(merged(tiny(architecture), tmp_path / "adapter"), model)


def test_an_adapter_in_a_pickle_under_wrappers(merged, same_logits, tiny, tmp_path):
    model = tune(tiny("llama"), lora(modules_to_save=["lm_head"], use_dora=True))
    model.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    file = tmp_path / "adapter/adapter_model.bin"
    wrapped = {
        "_orig_mod." + name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."): tensor
        for name, tensor in torch.load(file).items()
    }
    torch.save(wrapped, file)
    same_logits(merged(tiny("llama"), tmp_path / "adapter"), model)


def test_the_state_dict_of_a_wrapped_model(zq, same_logits, tiny, tmp_path):
    model = tune(tiny("llama"), lora(modules_to_save=["lm_head", "norm"], trainable_token_indices=[3]))
    folder = shutil.copytree(tiny("llama"), tmp_path / "saved", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(torch.compile(model).state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(RuntimeError, match=r"no adapter_config\.json"):
        zq.convert(folder, tmp_path / "model.gguf")
    model.peft_config["default"].save_pretrained(folder)
    same_logits(zq.convert(folder, tmp_path / "model.gguf"), model)


def test_rows_that_were_not_saved_are_those_that_peft_loads(merged, same_logits, tiny, tmp_path):
    added = list(range(checkpoints.VOCABULARY, MORE))
    model = tune(tiny("llama"), lora(trainable_token_indices=added), MORE)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    base = checkpoints.load(tiny("llama"))
    base.resize_token_embeddings(MORE)
    same_logits(merged(tiny("llama"), tmp_path / "adapter"), peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_the_adapters_tokenizer_template_and_stop_token_are_used(zq, merged, tiny, architecture, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(architecture))
    tokenizer.add_special_tokens({"eos_token": "<over>", "pad_token": "<gap>"})
    tokenizer.add_tokens(["tidewater"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    tune(tiny(architecture), lora(modules_to_save=ENDS), len(tokenizer)).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    file = merged(tiny(architecture), tmp_path / "adapter")
    text = "The tidewater rises.<over><gap>"
    assert zq("tokenize", file, stdin=text.encode()) == tokenizer.encode(text)
    assert field(file, "tokenizer.chat_template") == tokenizer.chat_template
    assert field(file, "tokenizer.ggml.eos_token_id") == tokenizer.eos_token_id
    base_stop = transformers.GenerationConfig.from_pretrained(tiny(architecture)).eos_token_id
    assert field(file, "tokenizer.ggml.eos_token_ids") == [tokenizer.eos_token_id, base_stop]


def test_added_words_amid_spaces_in_a_sentencepiece_tokenizer_that_transformers_saved(zq, merged, tiny, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("mistral"))
    tokenizer.add_tokens(["tidewater", " ebb", "neap tide"])
    tune(tiny("mistral"), lora(modules_to_save=ENDS), len(tokenizer)).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    file = merged(tiny("mistral"), tmp_path / "adapter")
    parts = ["tidewater", "ebb", "neap tide", " ", " ", "the", ",", "\n", "</s>"]
    rng = np.random.default_rng(1)
    for length in [*range(1, 9), *[5] * 30, 40000]:
        text = "".join(rng.choice(parts, length))
        assert zq("tokenize", file, stdin=text.encode()) == tokenizer.encode(text), text[:80]


def test_an_adapter_over_bitsandbytes(merged, same_logits, tiny, tmp_path):
    floats = checkpoints.quantize(tiny("llama"), tmp_path / "nf4", load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = tune(checkpoints.save(floats, tmp_path / "floats"), lora("all-linear"))
    model.save_pretrained(tmp_path / "adapter")
    same_logits(merged(tmp_path / "nf4", tmp_path / "adapter"), model)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lora(init_lora_weights="pissa"), "pissa"),
        (lora(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
        (lora(kasa_config=lora_config.KasaConfig()), "kasa_config"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PROMPT_TUNING"),
        (peft.FourierFTConfig(target_modules=["q_proj"]), "FOURIERFT"),
    ],
)
def test_the_rest_is_refused_by_name(merged, tiny, config, named, tmp_path):
    tune(tiny("llama"), config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(RuntimeError, match=f"{named}.* PEFT"):
        merged(tiny("llama"), tmp_path / "adapter")


def test_an_unknown_setting_is_refused_by_name(merged, tiny, tmp_path):
    tune(tiny("llama"), lora()).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_something_new": True}))
    with pytest.raises(RuntimeError, match="use_something_new"):
        merged(tiny("llama"), tmp_path / "adapter")
