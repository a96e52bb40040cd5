package arch

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// LFM2 has a gated short convolution in the place of attention in most layers.
var (
	lfm2    = liquid("lfm2", family{"lfm2", []string{"Lfm2ForCausalLM", "LFM2ForCausalLM", "Lfm2Model"}, readLFM2})
	lfm2MoE = liquid("lfm2moe", family{"lfm2_moe", []string{"Lfm2MoeForCausalLM", "Lfm2MoeModel"}, readLFM2MoE})
)

type shortConv struct{ taps int }

func liquid(name string, f family) architecture {
	router := graph.Router{Sigmoid: true, Normalized: true, Scale: 1}
	return architecture{
		name: name, families: []family{f},
		fixed:     Spec{Rope: graph.Rope{Kind: graph.RopeHalves}, Experts: Experts{Router: router}},
		layerKeys: []string{keyKVHeads},
		keys: func(s *Spec, k keys) {
			k.layerSizes(keyKVHeads, s, s.KVHeads, &s.attends)
			k.count("shortconv.l_cache", &own[shortConv](s).taps, 0)
			if k.has(keyExperts, s.Experts.Count > 0) {
				expertKeys(s, k)
				k.count("leading_dense_block_count", &s.Experts.DenseLayers, 0)
				gatingKey(&s.Experts, k)
			}
		},
		check: func(s *Spec) error { return cmp.Or(checkTaps(own[shortConv](s).taps), checkHybrid(s)) },
		build: buildLFM2,
	}
}

func readLiquid(c *config, v *Conversion, width, feedForward int) {
	s := &v.Spec
	v.Tied, s.Rope.Base = true, 1e6
	readDecoder(c, v, Spec{Vocabulary: 65536, Width: width, FeedForward: feedForward, KVHeads: 8, Context: 128000})
	v.Tied = c.flag("tie_embedding", v.Tied)
	s.Epsilon = float32(c.positive("norm_eps", 1e-5))
	c.requireFlag("conv_bias", false)
	own[shortConv](s).taps = c.size("conv_L_cache", 3)
	if !readLayerTypes(c, s, "conv") {
		attending := lookup[[]any](c, "full_attn_idxs", nil, "a list")
		s.attends = s.eachLayer(func(layer int) bool {
			return attending == nil || slices.Contains(attending, any(float64(layer)))
		})
	}
	if s.Heads*s.HeadWidth != s.Width {
		c.fail(fmt.Errorf("%d heads of %d in a width of %d are %w: llama.cpp loads no such LFM2",
			s.Heads, s.HeadWidth, s.Width, ErrUnsupported))
	}
}

func readLFM2(c *config, v *Conversion) {
	readLiquid(c, v, 2560, 12288)
	width := c.size("block_ff_dim", v.Spec.FeedForward)
	if c.flag("block_auto_adjust_ff_dim", true) {
		width = 2 * width / 3
		const key = "block_ffn_dim_multiplier"
		if _, stated := c.values[key]; c.has(key) || !stated { // null turns the rounding off too
			unit := c.size("block_multiple_of", 256)
			width = (int(min(c.positive(key, 1)*float64(width), maxSize)) + unit - 1) / unit * unit
		}
	}
	v.Spec.FeedForward = max(width, 1)
}

func readLFM2MoE(c *config, v *Conversion) {
	readLiquid(c, v, 2048, 7168)
	e := &v.Spec.Experts
	e.Count, e.Used = c.size("num_experts", 32), c.size("num_experts_per_tok", 4)
	e.FeedForward, e.DenseLayers = c.size("moe_intermediate_size", 1792), c.count("num_dense_layers", 2)
	c.requireFlag("use_expert_bias", true)
	c.requireFlag("norm_topk_prob", true)
	if c.number("routed_scaling_factor", 1) != 1 {
		c.fail(fmt.Errorf("a routed_scaling_factor other than 1 is %w: llama.cpp ignores it in LFM2", ErrUnsupported))
	}
}

func buildLFM2(m *nn.Model, s *Spec) {
	experts := s.Experts.routed()
	experts.ScoreBias = "expert_bias"
	dense := nn.FeedForward{Width: s.FeedForward, Gate: "w1", Up: "w3", Down: "w2"}
	h := m.Embed("model.embed_tokens")
	for b := range m.Blocks("model.layers") {
		x := b.RMSNorm(h, "attn_norm", "operator_norm")
		if s.Attends(b.Index) {
			heads := s.heads(m, b.Index)
			heads.QKNorm = true
			h = h.Add(nn.Attention(b, x, heads))
		} else {
			h = h.Add(nn.ShortConv(b.In("conv"), x, own[shortConv](s).taps))
		}
		x = b.RMSNorm(h, "ffn_norm", "ffn_norm")
		if s.Experts.In(b.Index) {
			h = h.Add(nn.MoE(b.In("feed_forward"), x, experts))
		} else {
			h = h.Add(nn.GLU(b.In("feed_forward"), x, dense))
		}
	}
	m.Head(m.RMSNorm(h, "token_embd_norm", "model.embedding_norm")) // despite its names, it comes last
}
