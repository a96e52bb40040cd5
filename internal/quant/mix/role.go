package mix

import (
	"strings"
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
	{"attn_qkv_gate.weight", value},
	{"attn_kv_b.weight", value},
	{"attn_output.weight", attentionOutput},
	{"ffn_up", up},
	{"ffn_gate", gate},
	{"ffn_down", down},
	// Wan
	{"_attn.v.weight", value},
	{".ffn.2.weight", down},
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
