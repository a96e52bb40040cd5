package mix

import (
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// These name the matrices that are copied as they are: small ones that steer a whole layer,
// and ones that no matrix product reads. The names are those that llama-quantize leaves alone.
// A part matches anywhere in a name, or only at its start if it begins with ^.
var (
	keptNames = []string{"position_embd.weight", "token_types.weight", "cls.output.weight"}
	keptParts = []string{
		"_norm.weight", "attn_rel_b.weight",
		// Routers, gates and indexers
		"ffn_gate_inp.weight", "ffn_gate_tid2eid.weight", "engram_gate.weight",
		"indexer.k_proj.weight", "indexer.q_proj.weight",
		// Gemma 3n
		"altup", "laurel", "per_layer_model_proj",
		// Convolutions
		"ssm_conv1d", "shortconv.conv.weight", "conv2d_spatial.weight", "conv_dw", "^a.conv1d.",
		// RWKV
		"time_mix_first.weight", "time_mix_lerp_fused.weight", "time_mix_decay_w1.weight", "time_mix_decay_w2.weight",
		"time_mix_a0.weight", "time_mix_a1.weight", "time_mix_a2.weight", "time_mix_g1.weight", "time_mix_g2.weight",
		"time_mix_v0.weight", "time_mix_v1.weight", "time_mix_v2.weight",
		"time_mix_w0.weight", "time_mix_w1.weight", "time_mix_w2.weight",
		// Vision encoders
		".position_embd", ".rel_pos", ".patch_embd", ".patch_merger", "sam.pos_embd", "sam.neck.", "sam.net_",
		// Audio codebooks
		"^a.gen.wav.quant.", "a.rvq.codebook", "mm.a.code_embd",
	}
	inklingParts       = []string{"_conv.weight", "_clip.weight", "_res_query.weight", "attn_rel_bias.weight", ".loop_"}
	keptByArchitecture = map[string][]string{
		"clip": {"mm.input_projection"}, // llama.cpp transposes Gemma 3's as it runs
		// llama-quantize rounds these, but they choose what a token attends to, and how its streams mix.
		"deepseek4": {"hc_", "indexer", "_ape.weight"},
		"glm5-next": {
			"hc_", "indexer.attn_q_b", "indexer.attn_k", "indexer.proj",
			"indexer_compressor_gate", "indexer_compressor_ape",
			"ssm_f_a.weight", "ssm_f_b.weight", "ssm_g_a.weight", "ssm_g_b.weight", "ssm_beta.weight",
			"attn_kv_a_mqa.weight", "attn_k_b.weight", "attn_v_b.weight",
		},
		"inkling2":       inklingParts,
		"inkling2_loop":  inklingParts,
		"kimi-k31":       {"indexer.attn_q_b", "indexer.attn_k", "indexer.proj"},
		"limite":         {"attn_gate.weight", "attn_ve_gate.weight", "mudd_"},
		"metis16":        {"^depth_mem_", "^cont_", "stream_embd", "attn_pass_lora", "ffn_exp_embd", "hc_"},
		"vllm-decision2": {"^decision."},
		"xing4_0":        {"hc_"},
		"zaya1":          {"ffn_router_", "cca_conv_grp"},
	}
	integerTypes = []gguf.Type{gguf.I8, gguf.I16, gguf.I32, gguf.I64}
)

// eightBitsByArchitecture names the matrices that are Q8_0 in every mix.
var eightBitsByArchitecture = map[string][]string{
	"glm5-next":  {"attn_q_a", "attn_q_b", "nextn.eh_proj"},
	"muse-spark": {"ffn_latent", "attn_gate.weight"},
}

// inName returns a test of whether a name has a part.
func inName(name string) func(part string) bool {
	return func(part string) bool { return strings.Contains("^"+name, part) }
}

// Quantizable reports whether a mix chooses a tensor's type. Others, such as routers, are copied.
func Quantizable(architecture string, t gguf.TensorInfo) bool {
	if architecture == wan {
		return isWanBlockMatrix(t)
	}
	isMatrix := len(t.Shape) > 1 && t.Rows() > 1 && !slices.Contains(integerTypes, t.Type)
	kept := slices.Contains(keptNames, t.Name) || slices.ContainsFunc(keptParts, inName(t.Name)) ||
		slices.ContainsFunc(keptByArchitecture[architecture], inName(t.Name))
	return isMatrix && strings.HasSuffix(t.Name, "weight") && !kept
}
