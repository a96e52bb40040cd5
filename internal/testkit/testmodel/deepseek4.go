package testmodel

import (
	"fmt"
	"strings"
)

// The sizes of DeepSeek V4, whose three layers have the ratios 0, 4 and 128. The first routes by token.
const (
	streams, vectorWidth, outputGroups, usedExperts = 4, 64, 2, 3
	indexHeads, indexWidth                          = 20, 32
)

var deepSeek4Config = map[string]any{
	"compress_ratios": []int{0, 4, 128, 0}, "num_hash_layers": 1, "sliding_window": 21, "swiglu_limit": 1.5,
	"num_key_value_heads": 1, "head_dim": vectorWidth, "qk_rope_head_dim": ropeWidth,
	"q_lora_rank": rank, "o_groups": outputGroups, "o_lora_rank": rank,
	"index_n_heads": indexHeads, "index_head_dim": indexWidth, "index_topk": 5,
	"n_routed_experts": Experts, "num_experts_per_tok": usedExperts, "moe_intermediate_size": 32,
}

// deepSeek4 has DeepSeek's own names, and an MTP head.
func (g *generator) deepSeek4(o Options) {
	g.add("embed.weight", 0, 2*spread(o.Width), o.Vocabulary, o.Width)
	for layer, ratio := range []int{0, 4, 128} {
		g.deepSeek4Layer(fmt.Sprintf("layers.%d.", layer), ratio, o)
	}
	table := &Tensor{DType: "I64", Shape: []int{o.Vocabulary, usedExperts}}
	for i := range o.Vocabulary * usedExperts {
		table.Values = append(table.Values, float32(i*4%Experts))
	}
	g.tensors["layers.0.ffn.gate.tid2eid"] = table
	delete(g.tensors, "layers.0.ffn.gate.bias")
	g.linear("head", o.Vocabulary, o.Width, false)

	g.deepSeek4Layer("mtp.0.", 0, o)
	for _, part := range []string{"e", "h"} {
		g.norm("mtp.0."+part+"norm", o.Width, false)
		g.linear("mtp.0."+part+"_proj", o.Width, o.Width, false)
	}
	for _, prefix := range []string{"", "mtp.0."} {
		g.connections(prefix+"hc_head_", streams, 1, o)
		g.norm(prefix+"norm", o.Width, false)
	}
}

func (g *generator) connections(prefix string, weights, parts int, o Options) {
	g.add(prefix+"fn", 0, spread(streams*o.Width), weights, streams*o.Width)
	g.add(prefix+"base", 0, 0.5, weights)
	g.add(prefix+"scale", 1, 0.2, parts)
}

func (g *generator) deepSeek4Layer(prefix string, ratio int, o Options) {
	for _, part := range []string{"attn", "ffn"} {
		g.connections(prefix+"hc_"+part+"_", streams*(2+streams), 3, o)
		g.norm(prefix+part+"_norm", o.Width, false)
	}
	own := prefix + "attn."
	g.add(own+"attn_sink", 0, 1, o.Heads)
	g.linear(own+"wq_a", rank, o.Width, false)
	g.norm(own+"q_norm", rank, false)
	g.linear(own+"wq_b", o.Heads*vectorWidth, rank, false)
	g.linear(own+"wkv", vectorWidth, o.Width, false)
	g.norm(own+"kv_norm", vectorWidth, false)
	g.linear(own+"wo_a", outputGroups*rank, o.Heads*vectorWidth/outputGroups, false)
	g.linear(own+"wo_b", o.Width, outputGroups*rank, false)
	if ratio > 0 {
		g.compressor(own+"compressor.", ratio, vectorWidth, o)
	}
	if ratio == 4 {
		g.compressor(own+"indexer.compressor.", ratio, indexWidth, o)
		g.linear(own+"indexer.wq_b", indexHeads*indexWidth, rank, false)
		g.linear(own+"indexer.weights_proj", indexHeads, o.Width, false)
	}
	g.linear(prefix+"ffn.gate", Experts, o.Width, true)
	for expert := range Experts + 1 {
		module := fmt.Sprintf("%sffn.experts.%d.", prefix, expert)
		if expert == Experts {
			module = prefix + "ffn.shared_experts."
		}
		g.linear(module+"w1", 32, o.Width, false)
		g.linear(module+"w3", 32, o.Width, false)
		g.linear(module+"w2", o.Width, 32, false)
	}
}

func (g *generator) compressor(prefix string, ratio, width int, o Options) {
	g.norm(prefix+"norm", width, false)
	if ratio == 4 {
		width *= 2
	}
	g.add(prefix+"ape", 0, 0.5, ratio, width)
	g.linear(prefix+"wkv", width, o.Width, false)
	g.linear(prefix+"wgate", width, o.Width, false)
}

// EchoingDeepSeek is Echoing for DeepSeek V4.
func EchoingDeepSeek() Options {
	return Options{Architecture: "deepseek_v4", Context: 4096, Edit: func(tensors map[string]*Tensor) {
		for name, tensor := range tensors {
			for i := range tensor.Values {
				switch {
				case name == "mtp.0.e_proj.weight" && i%tensor.Shape[1] == i/tensor.Shape[1]:
					tensor.Values[i] = 1
				case strings.HasSuffix(name, "_proj.weight") || strings.Contains(name, "wo_b") ||
					strings.Contains(name, "w2"):
					tensor.Values[i] /= 64
				}
			}
		}
	}}
}
