package arch

import (
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// deepSeek4 is DeepSeek V4. A module's first name is DeepSeek's own, and its second that of transformers.
// Its settings are read in deepseek4_config.go.
var deepSeek4 = architecture{
	name:     "deepseek4",
	families: []family{{"deepseek_v4", []string{"DeepseekV4ForCausalLM"}, readDeepSeekV4}},
	fixed: Spec{
		Rope: graph.Rope{Kind: graph.RopeAdjacent}, Experts: Experts{Router: graph.Router{SqrtSoftplus: true}},
	},
	partialRope: true,
	readsBetas:  true,
	draftModule: "mtp.0",
	keys:        deepSeek4Keys,
	check:       checkDeepSeek4,
	build:       buildDeepSeek4,
}

// The ratios of compression. An indexer chooses among the rows of the first.
const indexedRatio, heavyRatio = 4, 128

type deepSeek4Settings struct {
	queryRank, groups, outputRank int
	indexer                       graph.Indexer
	connections                   nn.HyperConnections
	// hashLayers are the first ones, in which a table gives each token its experts.
	hashLayers int
	// ropeBase is that of the layers that compress. Only those stretch their positions.
	ropeBase float32
	// These have a value for each layer, and perhaps one for an MTP head.
	ratios               []int32
	limits, sharedLimits []float32
}

func buildDeepSeek4(m *nn.Model, s *Spec) {
	d := own[deepSeek4Settings](s)
	if s.draftAlone {
		m.StreamsDraft("mtp.0", d.connections, func(b nn.Scope, h nn.Value) nn.Value {
			return d.layer(b, h, s, nil)
		})
		return
	}
	h, fixed := m.EmbedExperts(d.connections.Spread(m.Embed("embed|embed_tokens")), d.hashLayers, s.Experts.Router)
	for b := range m.Blocks("layers") {
		h = d.layer(b, h, s, fixed)
	}
	m.NamedHead(m.RMSNorm(d.connections.Merge(m.Scope, h), "output_norm", "norm"), "head|lm_head")
}

func (d *deepSeek4Settings) layer(b nn.Scope, h nn.Value, s *Spec, fixed []nn.FixedExperts) nn.Value {
	h = d.connections.Around(b, h, "attn", func(x nn.Value) nn.Value {
		x = b.RMSNorm(x, "attn_norm", "attn_norm|input_layernorm")
		return nn.CompressedAttention(b.In("attn|self_attn"), x, d.attention(s, b.Index))
	})
	return d.connections.Around(b, h, "ffn", func(x nn.Value) nn.Value {
		x = b.RMSNorm(x, "ffn_norm", "ffn_norm|post_attention_layernorm")
		experts := s.Experts.routed()
		experts.Limit = d.limits[b.Index]
		if b.Index < len(fixed) {
			experts.Fixed = fixed[b.Index]
		} else {
			experts.ScoreBias = "gate.bias|gate.e_score_correction_bias"
		}
		routed := nn.MoE(b.In("ffn|mlp"), x, experts)
		return routed.Add(nn.GLU(b.In("ffn|mlp").In("shared_experts"), x, nn.FeedForward{
			Width: s.Experts.Shared * s.Experts.FeedForward, Limit: d.sharedLimits[b.Index], Suffix: "_shexp",
			Gate: "w1|gate_proj", Up: "w3|up_proj", Down: "w2|down_proj",
		}))
	})
}

func (d *deepSeek4Settings) attention(s *Spec, layer int) nn.Compressed {
	c := nn.Compressed{QueryRank: d.queryRank, Groups: d.groups, OutputRank: d.outputRank}
	c.Heads, c.Width, c.Window, c.Ratio = s.Heads, s.HeadWidth, s.Window.Size, int(d.ratios[layer])
	c.Rope = graph.Rope{Kind: s.Rope.Kind, Width: s.Rope.Width, Base: s.Rope.Base}
	if c.Ratio > 0 {
		c.Rope.Base, c.Rope.Factor, c.Rope.YaRN, c.Rope.Gain = d.ropeBase, s.Rope.Factor, s.Rope.YaRN, unitGain(s.Rope)
	}
	if c.Ratio == indexedRatio {
		c.Indexer = d.indexer
	}
	return c
}

// unitGain returns the gain that cancels YaRN's magnitude, which this model does not use.
func unitGain(r graph.Rope) float32 {
	if r.YaRN == nil {
		return 1
	}
	return float32(1 / graph.YaRNMagnitude(float64(r.Factor), 1))
}
