package mix

import (
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// role is what a tensor does, as far as any rule cares.
type role int

const (
	other role = iota
	head       // the output matrix, or an embedding that serves as one
	embedding
	query
	key
	value // also a fused matrix that holds the values
	attentionOutput
	gate
	up
	down
	pooler // between a ranker's last state and its classifier
)

// roleParts maps a part of a name to a role. Parts match anywhere, so that
// ffn_down_exps and an encoder's enc.blk.0.attn_v get the role of their kind.
var roleParts = []struct {
	part string
	role role
}{
	{"attn_q.weight", query},
	{"attn_k.weight", key},
	{"attn_v.weight", value},
	{"attn_qkv.weight", value},
	{"attn_kv_b.weight", value},
	{"attn_output.weight", attentionOutput},
	{"ffn_up", up},
	{"ffn_gate", gate},
	{"ffn_down", down},
}

const outputName = "output.weight"

func roleOf(name string, tied bool) role {
	switch name {
	case outputName:
		return head
	case "cls.weight":
		return pooler
	case "token_embd.weight", "per_layer_token_embd.weight":
		if tied {
			return head
		}
		return embedding
	}
	for _, r := range roleParts {
		if strings.Contains(name, r.part) {
			return r.role
		}
	}
	return other
}

// keptNames and keptParts name the matrices that are copied as they are: small
// ones that steer a whole layer, and ones that no matrix product reads.
var (
	keptNames = []string{"position_embd.weight", "token_types.weight", "cls.output.weight"}
	keptParts = []string{
		"_norm.weight", "ffn_gate_inp.weight", "attn_rel_b.weight",
		// Gemma 3n
		"altup", "laurel", "per_layer_model_proj",
		// Convolutions
		"ssm_conv1d", "shortconv.conv.weight",
		// RWKV
		"time_mix_first.weight", "time_mix_lerp_fused.weight", "time_mix_decay_w1.weight", "time_mix_decay_w2.weight",
		"time_mix_a0.weight", "time_mix_a1.weight", "time_mix_a2.weight", "time_mix_g1.weight", "time_mix_g2.weight",
		"time_mix_v0.weight", "time_mix_v1.weight", "time_mix_v2.weight",
		"time_mix_w0.weight", "time_mix_w1.weight", "time_mix_w2.weight",
		// Vision encoders
		".position_embd", ".rel_pos", ".patch_embd", ".patch_merger", "sam.pos_embd", "sam.neck.", "sam.net_",
	}
	integerTypes = []gguf.Type{gguf.I8, gguf.I16, gguf.I32, gguf.I64}
)

func quantizable(t gguf.TensorInfo) bool {
	return len(t.Shape) > 1 && t.Rows() > 1 && strings.HasSuffix(t.Name, "weight") &&
		!slices.Contains(integerTypes, t.Type) && !slices.Contains(keptNames, t.Name) &&
		!slices.ContainsFunc(keptParts, func(part string) bool { return strings.Contains(t.Name, part) })
}
