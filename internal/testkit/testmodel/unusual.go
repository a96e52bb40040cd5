package testmodel

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Unusual are the decoders whose blocks differ from Llama's.
var Unusual = []string{"qwen3_moe", "deepseek_v3", "gemma3_text", "phi3", "smollm3", "granite", "granitemoe"}

// EachArchitecture returns a small model of each, with the optional parts that it can have.
func EachArchitecture() []Options {
	all := []Options{
		{Architecture: "llama", Biases: true, DType: "BF16"},
		{Architecture: "qwen2", Tied: true},
		{Architecture: "qwen3", HeadWidth: 32},
		{Architecture: "gpt2", Tied: true},
		{Architecture: "bert"},
	}
	for _, architecture := range slices.Concat(Unusual, Recent, Hybrids) {
		all = append(all, Options{Architecture: architecture})
	}
	return all
}

// PlacingImages are the architectures that treat an image's tokens otherwise than a text's. Qwen3.5 turns them by
// their rows and columns, and in a Gemma they see each other.
var PlacingImages = []string{"qwen3_5_text", "gemma3_text", "gemma4_text"}

// Experts is how many a model with experts has. It takes two digits to number them.
const Experts = 11

// The sizes of latent attention.
const rank, plainWidth, ropeWidth, valueWidth = 32, 32, 8, 16

var graniteMultipliers = map[string]any{
	"embedding_multiplier": 3, "attention_multiplier": 0.15, "residual_multiplier": 0.6, "logits_scaling": 1.5,
}

var unusualConfigs = map[string]map[string]any{
	"qwen3_moe": {
		"num_experts": Experts, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": true,
	},
	"deepseek_v3": {
		"n_routed_experts": Experts, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
		"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
		"q_lora_rank": rank, "kv_lora_rank": rank,
		"qk_nope_head_dim": plainWidth, "qk_rope_head_dim": ropeWidth, "v_head_dim": valueWidth,
	},
	"gemma3_text": {"sliding_window": 21, "sliding_window_pattern": 2},
	"granite":     graniteMultipliers,
	"granitemoe":  with(graniteMultipliers, map[string]any{"num_local_experts": Experts, "num_experts_per_tok": 3}),
	"bert":        {"hidden_act": "gelu"},
}

func with(config, more map[string]any) map[string]any {
	config = maps.Clone(config)
	maps.Copy(config, more)
	return config
}

// ForLlama returns a model that the linked llama.cpp runs too. That has a fixed period for Gemma's windows.
func ForLlama(architecture string) Options {
	if architecture == "gemma3_text" {
		return Options{Architecture: architecture, Layers: 6, Config: map[string]any{"sliding_window_pattern": 6}}
	}
	if architecture == "qwen3_5_text" {
		rope := map[string]any{"rope_type": "default", "rope_theta": 10000, "mrope_section": []int{1, 1, 1}}
		return Options{Architecture: architecture, Config: map[string]any{"rope_parameters": rope}}
	}
	return Options{Architecture: architecture}
}

// vary turns the blocks of a Llama into those of the architecture.
func (g *generator) vary(o Options) {
	for i := range o.Layers {
		layer := fmt.Sprintf("model.layers.%d.", i)
		drop := func(start string) {
			maps.DeleteFunc(g.tensors, func(name string, _ *Tensor) bool {
				return strings.HasPrefix(name, layer+start)
			})
		}
		switch o.Architecture {
		case "gemma3_text":
			g.norm(layer+"pre_feedforward_layernorm", o.Width, false)
			g.norm(layer+"post_feedforward_layernorm", o.Width, false)
		case "gemma4_text":
			g.gemma4Layer(i, o)
		case "gpt_oss":
			drop("mlp.")
			g.gptOSSLayer(layer, o)
		case "glm4_moe":
			if i > 0 {
				drop("mlp.")
				g.deepSeekExperts(layer+"mlp.", o.Width)
			}
		case "phi3":
			for _, start := range []string{"self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"} {
				drop(start)
			}
			g.linear(layer+"self_attn.qkv_proj", (o.Heads+2*o.KVHeads)*o.HeadWidth, o.Width, false)
			g.linear(layer+"mlp.gate_up_proj", 2*o.FeedForward, o.Width, false)
		case "qwen3_moe":
			drop("mlp.")
			g.experts(layer+"mlp.", o.Width)
		case "granitemoe":
			drop("mlp.")
			moe := layer + "block_sparse_moe."
			g.linear(moe+"router.layer", Experts, o.Width, false)
			g.add(moe+"input_linear.weight", 0, spread(o.Width), Experts, 2*o.FeedForward, o.Width)
			g.add(moe+"output_linear.weight", 0, spread(o.FeedForward), Experts, o.Width, o.FeedForward)
		case "deepseek_v3":
			drop("self_attn.")
			g.latent(layer+"self_attn.", o)
			if i > 0 {
				drop("mlp.")
				g.deepSeekExperts(layer+"mlp.", o.Width)
			}
		}
	}
}

func (g *generator) experts(prefix string, width int) {
	g.linear(prefix+"gate", Experts, width, false)
	for expert := range Experts {
		g.network(fmt.Sprintf("%sexperts.%d.", prefix, expert), width)
	}
}

func (g *generator) deepSeekExperts(prefix string, width int) {
	g.experts(prefix, width)
	g.network(prefix+"shared_experts.", width)
	g.add(prefix+"gate.e_score_correction_bias", 0, 0.05, Experts)
}

func (g *generator) network(prefix string, width int) {
	g.linear(prefix+"gate_proj", 32, width, false)
	g.linear(prefix+"up_proj", 32, width, false)
	g.linear(prefix+"down_proj", width, 32, false)
}

func (g *generator) latent(prefix string, o Options) {
	g.linear(prefix+"q_a_proj", rank, o.Width, false)
	g.norm(prefix+"q_a_layernorm", rank, false)
	g.linear(prefix+"q_b_proj", o.Heads*(plainWidth+ropeWidth), rank, false)
	g.linear(prefix+"kv_a_proj_with_mqa", rank+ropeWidth, o.Width, false)
	g.norm(prefix+"kv_a_layernorm", rank, false)
	g.linear(prefix+"kv_b_proj", o.Heads*(plainWidth+valueWidth), rank, false)
	g.linear(prefix+"o_proj", o.Width, o.Heads*valueWidth, false)
}

func (g *generator) bert(o Options) {
	g.add("embeddings.word_embeddings.weight", 0, 1, o.Vocabulary, o.Width)
	g.add("embeddings.position_embeddings.weight", 0, 0.5, o.Context, o.Width)
	g.add("embeddings.token_type_embeddings.weight", 0, 0.5, 2, o.Width)
	g.norm("embeddings.LayerNorm", o.Width, true)
	for i := range o.Layers {
		layer := fmt.Sprintf("encoder.layer.%d.", i)
		for _, part := range []string{"self.query", "self.key", "self.value", "output.dense"} {
			g.linear(layer+"attention."+part, o.Width, o.Width, true)
		}
		g.norm(layer+"attention.output.LayerNorm", o.Width, true)
		g.linear(layer+"intermediate.dense", o.FeedForward, o.Width, true)
		g.linear(layer+"output.dense", o.Width, o.FeedForward, true)
		g.norm(layer+"output.LayerNorm", o.Width, true)
	}
}
