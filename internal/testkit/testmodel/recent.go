package testmodel

import "fmt"

// Recent are more decoders like those in Unusual. The linked llama.cpp is too old for some of them.
var Recent = []string{"gemma4_text", "gpt_oss", "glm4_moe", "ministral3"}

// The sizes of Gemma 4, whose five layers share the keys and values of the second and the third.
const gemma4Layers, gemma4Sharing, fullHeadWidth, inputWidth = 5, 2, 32, 32

var recentConfigs = map[string]map[string]any{
	"gemma4_text": {
		"layer_types": []string{
			"sliding_attention", "sliding_attention", "full_attention", "sliding_attention", "full_attention",
		},
		"sliding_window": 21, "global_head_dim": fullHeadWidth, "attention_k_eq_v": true,
		"num_kv_shared_layers": gemma4Sharing, "final_logit_softcapping": 3,
		"hidden_size_per_layer_input": inputWidth, "vocab_size_per_layer_input": Tokens,
	},
	"gpt_oss": {"sliding_window": 21, "num_local_experts": Experts, "num_experts_per_tok": 3},
	"glm4_moe": {
		"n_routed_experts": Experts, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
	},
	"ministral3": {"rope_parameters": map[string]any{
		"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 32,
		"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
	}},
}

func (g *generator) gemma4Layer(index int, o Options) {
	prefix, slides := fmt.Sprintf("model.layers.%d.", index), index != 2 && index != 4
	if index == 0 {
		g.add("model.embed_tokens_per_layer.weight", 0, spread(inputWidth), o.Vocabulary, o.Layers*inputWidth)
		g.linear("model.per_layer_model_projection", o.Layers*inputWidth, o.Width, false)
		g.norm("model.per_layer_projection_norm", inputWidth, false)
	}
	if !slides {
		o.HeadWidth = fullHeadWidth
	}
	own := prefix + "self_attn."
	g.attention(own, o, 1, "o_proj")
	g.add(own+"q_norm.weight", 0.3, 0.03, o.HeadWidth) // the scores have no scale
	if index < o.Layers-gemma4Sharing {
		g.norm(own+"k_norm", o.HeadWidth, false)
	} else {
		delete(g.tensors, own+"k_proj.weight")
	}
	if index >= o.Layers-gemma4Sharing || !slides {
		delete(g.tensors, own+"v_proj.weight")
	}
	for _, name := range []string{
		"pre_feedforward_layernorm", "post_feedforward_layernorm", "post_per_layer_input_norm",
	} {
		g.norm(prefix+name, o.Width, false)
	}
	g.linear(prefix+"per_layer_input_gate", inputWidth, o.Width, false)
	g.linear(prefix+"per_layer_projection", o.Width, inputWidth, false)
	g.add(prefix+"layer_scalar", 0.8, 0.1, 1)
}

func (g *generator) gptOSSLayer(prefix string, o Options) {
	g.add(prefix+"self_attn.sinks", 0, 1, o.Heads)
	g.linear(prefix+"mlp.router", Experts, o.Width, true)
	g.add(prefix+"mlp.experts.gate_up_proj", 0, spread(o.Width), Experts, o.Width, 2*o.FeedForward)
	g.add(prefix+"mlp.experts.gate_up_proj_bias", 0, 3, Experts, 2*o.FeedForward)
	g.add(prefix+"mlp.experts.down_proj", 0, spread(o.FeedForward)/8, Experts, o.FeedForward, o.Width)
	g.add(prefix+"mlp.experts.down_proj_bias", 0, 0.1, Experts, o.Width)
}
