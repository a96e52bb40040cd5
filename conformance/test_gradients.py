"""The backward pass gives the gradients of PyTorch's autograd."""

import json
import re

import numpy as np
import pytest
import torch
import transformers

import checkpoints
from checkpoints import ARCHITECTURES, RANKER, SMOLLM2, VARIANTS, VOCABULARY
from programs import PROSE, ROOT, run

TOLERANCE = 2e-3  # of each token's squared norm
ROLES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_up",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.out_proj": "ssm_out",
    "mamba.in_proj": "ssm_in",
    "mamba.out_proj": "ssm_out",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "self_attn.out_proj": "attn_output",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "mixer.in_proj": "ssm_in",
    "mixer.out_proj": "ssm_out",
    "mixer.q_proj": "attn_q",
    "mixer.k_proj": "attn_k",
    "mixer.v_proj": "attn_v",
    "mixer.o_proj": "attn_output",
    "mixer.up_proj": "ffn_up",
    "mixer.down_proj": "ffn_down",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    "mixer.shared_experts.down_proj": "ffn_down_shexp",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


@pytest.fixture(scope="module")
def backward(installed):
    run("go", "install", "./conformance/gradients", cwd=ROOT, GOBIN=str(installed), CGO_ENABLED="0")

    def call(folder, tokens, labels, fast=False):
        request = json.dumps({"Tokens": tokens, "Labels": labels, "Fast": fast}).encode()
        result = json.loads(run(installed / "gradients", folder, stdin=request)[0])
        return result["Outputs"] | {"embedding": result["Embedding"], "head": result["Head"]}

    return call


def autograd(folder, tokens):
    """Returns labels sampled from the model, and what the backward pass should give for them."""
    model = checkpoints.load(folder).requires_grad_(False)
    outputs = {"embedding": model.get_input_embeddings()(torch.tensor([tokens])).requires_grad_()}
    for name, module in model.named_modules():
        parts = name.split(".", 3)
        if parts[-1] in ROLES:
            tensor = f"blk.{parts[2]}.{ROLES[parts[3]]}.weight"
            if getattr(model.config, "num_local_experts", None) == 0:  # Granite 4's one network is its shared expert
                tensor = tensor.replace("_shexp", "")
            module.register_forward_hook(lambda _module, _x, y, tensor=tensor: outputs.update({tensor: y}))
    log_p = model(inputs_embeds=outputs["embedding"]).logits[0].double().log_softmax(-1)
    p = log_p.detach().exp()
    labels = torch.multinomial(p, 1, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad(-log_p.gather(1, labels).sum(), list(outputs.values()))
    wanted = {name: squared(g, tokens) for name, g in zip(outputs, gradients, strict=True)}
    wanted["embedding"] *= float(getattr(model.get_input_embeddings(), "embed_scale", 1)) ** 2
    return labels[:, 0].tolist(), wanted | {"head": (1 - p.square().sum(-1)).numpy()}


def squared(gradient, tokens):
    return gradient.reshape(len(tokens), -1).square().sum(-1).numpy()


def compare(got, wanted):
    # transformers has no module for these. What lies before them shows their gradients.
    unseen = got.keys() - wanted.keys()
    assert wanted.keys() <= got.keys()
    fused = [name.replace("ssm_ba", part) for name in wanted if "ssm_ba" in name for part in ("attn_qkv", "attn_gate")]
    if not any("ffn_up" in name for name in wanted):
        fused += [name for name in unseen if re.search("ffn_(gate|up)", name)]
    assert all(re.search("_exps|^per_layer|attn_[kv]_b|ffn_(gate|up)_shexp", n) or n in fused for n in unseen)
    for name, squares in wanted.items():
        # The first query has one key to attend to, so its gradient is nothing but rounding.
        np.testing.assert_allclose(got[name], squares, rtol=TOLERANCE, atol=1e-6 * squares.mean(), err_msg=name)


@pytest.mark.parametrize(
    ("architecture", "options"), [*((name, {}) for name in [*ARCHITECTURES, *VARIANTS]), ("llama", {"rope": "yarn"})]
)
def test_each_architecture(backward, tiny, architecture, options):
    folder, tokens = tiny(architecture, **options), np.random.default_rng(1).integers(VOCABULARY, size=150).tolist()
    labels, wanted = autograd(folder, tokens)
    compare(backward(folder, tokens, labels), wanted)


def test_ranking_encoder(backward, download):
    folder = download(RANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    pair = transformers.AutoTokenizer.from_pretrained(folder)("a river", PROSE.read_text("utf-8")[:300])
    tokens = pair["input_ids"]
    rows = model.get_input_embeddings()(torch.tensor([tokens])).requires_grad_()
    model(inputs_embeds=rows, token_type_ids=torch.tensor([pair["token_type_ids"]])).logits.sum().backward()
    np.testing.assert_allclose(backward(folder, tokens, tokens)["embedding"], squared(rows.grad, tokens), rtol=1e-2)


@pytest.mark.slow
def test_real_model(backward, download):
    folder = download(SMOLLM2)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text("utf-8")[:2000])[:128]
    labels, wanted = autograd(folder, tokens)
    compare(backward(folder, tokens, labels), wanted)

    fast = backward(folder, tokens, labels, fast=True)
    errors = np.abs([np.sqrt(fast[name][1:] / squares[1:]) - 1 for name, squares in wanted.items()])
    assert np.median(errors) < 0.05
