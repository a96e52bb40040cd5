package testmodel

import (
	"fmt"
	"maps"
	"strings"
)

// Hybrids are the models with recurrent layers. The second of their three layers has attention.
// That of Qwen3.5 also has an MTP head. DeepSeek V4 is among them, since its windows are a recurrent state.
var Hybrids = []string{"qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "deepseek_v4"}

// The sizes of the recurrent layers.
const stateHeads, stateKeyHeads, stateWidth, taps = 4, 2, 32, 4

func layerTypes(recurrent string) []string { return []string{recurrent, "full_attention", recurrent} }

var deltaNetConfig = map[string]any{
	"layer_types": layerTypes("linear_attention"), "linear_num_key_heads": stateKeyHeads,
	"linear_num_value_heads": stateHeads, "linear_key_head_dim": stateWidth, "linear_value_head_dim": stateWidth,
}

var hybridConfigs = map[string]map[string]any{
	"qwen3_5_text": deltaNetConfig,
	"deepseek_v4":  deepSeek4Config,
	"qwen3_next": with(deltaNetConfig, map[string]any{
		"num_experts": Experts, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
		"shared_expert_intermediate_size": 32,
	}),
	"lfm2": {"layer_types": layerTypes("conv"), "conv_L_cache": taps, "block_auto_adjust_ff_dim": false},
	"granitemoehybrid": with(graniteMultipliers, map[string]any{
		"layer_types": layerTypes("mamba"), "num_local_experts": 0, "shared_intermediate_size": 32,
		"mamba_n_heads": stateHeads, "mamba_n_groups": stateKeyHeads, "mamba_d_state": stateWidth,
	}),
	"nemotron_h": {
		"hybrid_override_pattern": "M*E", "mamba_num_heads": stateHeads, "mamba_head_dim": stateWidth,
		"n_groups": stateKeyHeads, "ssm_state_size": stateWidth, "n_routed_experts": Experts,
		"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "moe_latent_size": 32,
	},
}

func (g *generator) hybrid(o Options) {
	embedding, norm, layer := "embed_tokens", "norm", g.qwenLayer
	switch o.Architecture {
	case "lfm2":
		norm, layer = "embedding_norm", g.lfm2Layer
	case "granitemoehybrid":
		layer = g.graniteLayer
	case "nemotron_h":
		embedding, norm, layer = "embeddings", "norm_f", g.nemotronLayer
	}
	g.add("model."+embedding+".weight", 0, 2*spread(o.Width), o.Vocabulary, o.Width)
	for i := range o.Layers {
		layer(fmt.Sprintf("model.layers.%d.", i), i, o)
	}
	g.norm("model."+norm, o.Width, false)
	if o.Architecture == "qwen3_5_text" {
		g.qwenLayer("mtp.layers.0.", 1, o)
		g.linear("mtp.fc", o.Width, 2*o.Width, false)
		for _, name := range []string{"pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"} {
			g.norm("mtp."+name, o.Width, false)
		}
	}
}

func (g *generator) attention(prefix string, o Options, queries int, output string) {
	g.linear(prefix+"q_proj", queries*o.Heads*o.HeadWidth, o.Width, false)
	g.linear(prefix+"k_proj", o.KVHeads*o.HeadWidth, o.Width, false)
	g.linear(prefix+"v_proj", o.KVHeads*o.HeadWidth, o.Width, false)
	g.linear(prefix+output, o.Width, o.Heads*o.HeadWidth, false)
}

// scan adds what Mamba-2 and DeltaNet share. The states last for some tens of tokens.
func (g *generator) scan(prefix string, o Options, normWidth int) {
	g.add(prefix+"conv1d.weight", 0, 0.5, (2*stateKeyHeads+stateHeads)*stateWidth, 1, taps)
	g.add(prefix+"dt_bias", 0, 0.5, stateHeads)
	g.add(prefix+"A_log", -3, 1, stateHeads)
	g.norm(prefix+"norm", normWidth, false)
	g.linear(prefix+"out_proj", o.Width, stateHeads*stateWidth, false)
}

func (g *generator) mamba(prefix string, o Options) {
	g.linear(prefix+"in_proj", 2*(stateKeyHeads+stateHeads)*stateWidth+stateHeads, o.Width, false)
	g.scan(prefix, o, stateHeads*stateWidth)
	g.add(prefix+"conv1d.bias", 0, 0.1, (2*stateKeyHeads+stateHeads)*stateWidth)
	g.add(prefix+"D", 1, 0.2, stateHeads)
}

func (g *generator) qwenLayer(prefix string, index int, o Options) {
	const mixed, gates = (2*stateKeyHeads + stateHeads) * stateWidth, stateHeads * stateWidth
	g.norm(prefix+"input_layernorm", o.Width, false)
	g.norm(prefix+"post_attention_layernorm", o.Width, false)
	switch own := prefix + "linear_attn."; {
	case index == 1:
		g.attention(prefix+"self_attn.", o, 2, "o_proj")
		g.norm(prefix+"self_attn.q_norm", o.HeadWidth, false)
		g.norm(prefix+"self_attn.k_norm", o.HeadWidth, false)
	case o.Architecture == "qwen3_next":
		g.linear(own+"in_proj_qkvz", mixed+gates, o.Width, false)
		g.linear(own+"in_proj_ba", 2*stateHeads, o.Width, false)
		g.scan(own, o, stateWidth)
	default:
		g.linear(own+"in_proj_qkv", mixed, o.Width, false)
		g.linear(own+"in_proj_z", gates, o.Width, false)
		g.linear(own+"in_proj_b", stateHeads, o.Width, false)
		g.linear(own+"in_proj_a", stateHeads, o.Width, false)
		g.scan(own, o, stateWidth)
	}
	if o.Architecture == "qwen3_next" {
		g.experts(prefix+"mlp.", o.Width)
		g.network(prefix+"mlp.shared_expert.", o.Width)
		g.linear(prefix+"mlp.shared_expert_gate", 1, o.Width, false)
		return
	}
	g.linear(prefix+"mlp.gate_proj", o.FeedForward, o.Width, false)
	g.linear(prefix+"mlp.up_proj", o.FeedForward, o.Width, false)
	g.linear(prefix+"mlp.down_proj", o.Width, o.FeedForward, false)
}

func (g *generator) lfm2Layer(prefix string, index int, o Options) {
	g.norm(prefix+"operator_norm", o.Width, false)
	g.norm(prefix+"ffn_norm", o.Width, false)
	if index == 1 {
		g.attention(prefix+"self_attn.", o, 1, "out_proj")
		g.norm(prefix+"self_attn.q_layernorm", o.HeadWidth, false)
		g.norm(prefix+"self_attn.k_layernorm", o.HeadWidth, false)
	} else {
		g.linear(prefix+"conv.in_proj", 3*o.Width, o.Width, false)
		g.add(prefix+"conv.conv.weight", 0, 0.5, o.Width, 1, taps)
		g.linear(prefix+"conv.out_proj", o.Width, o.Width, false)
	}
	g.linear(prefix+"feed_forward.w1", o.FeedForward, o.Width, false)
	g.linear(prefix+"feed_forward.w3", o.FeedForward, o.Width, false)
	g.linear(prefix+"feed_forward.w2", o.Width, o.FeedForward, false)
}

func (g *generator) graniteLayer(prefix string, index int, o Options) {
	g.norm(prefix+"input_layernorm", o.Width, false)
	g.norm(prefix+"post_attention_layernorm", o.Width, false)
	if index == 1 {
		g.attention(prefix+"self_attn.", o, 1, "o_proj")
	} else {
		g.mamba(prefix+"mamba.", o)
	}
	g.linear(prefix+"shared_mlp.input_linear", 64, o.Width, false)
	g.linear(prefix+"shared_mlp.output_linear", o.Width, 32, false)
}

func (g *generator) nemotronLayer(prefix string, index int, o Options) {
	g.norm(prefix+"norm", o.Width, false)
	prefix += "mixer."
	switch index {
	case 0:
		g.mamba(prefix, o)
	case 1:
		g.attention(prefix, o, 1, "o_proj")
	default:
		g.experts(prefix, 32)
		g.network(prefix+"shared_experts.", o.Width)
		maps.DeleteFunc(g.tensors, func(name string, _ *Tensor) bool { return strings.Contains(name, "gate_proj") })
		g.linear(prefix+"gate", Experts, o.Width, false)
		g.add(prefix+"gate.e_score_correction_bias", 0, 0.05, Experts)
		g.linear(prefix+"fc1_latent_proj", 32, o.Width, false)
		g.linear(prefix+"fc2_latent_proj", o.Width, 32, false)
	}
}

// Echoing returns a Qwen3.5 whose layers add little, so that the next token nearly follows from the last. Its MTP
// head passes on the embedding, and so guesses right often, but not always.
func Echoing() Options {
	return Options{Architecture: "qwen3_5_text", Context: 4096, Edit: func(tensors map[string]*Tensor) {
		for name, tensor := range tensors {
			for i := range tensor.Values {
				switch {
				case name == "mtp.fc.weight" && i%tensor.Shape[1] == i/tensor.Shape[1]:
					tensor.Values[i] = 1
				case name == "mtp.fc.weight" || strings.Contains(name, "out_proj") ||
					strings.Contains(name, "o_proj") || strings.Contains(name, "down_proj"):
					tensor.Values[i] /= 64
				}
			}
		}
	}}
}
