package arch

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// Qwen3.5, and Qwen3-Next before it, have gated DeltaNet in three layers of four, and a gate on attention's output.
var (
	qwen35 = qwenHybrid("qwen35", family{"qwen3_5_text", []string{"Qwen3_5ForCausalLM", "Qwen3_5TextModel"},
		func(c *config, v *Conversion) {
			readQwenHybrid(c, v, Spec{Vocabulary: 248320, FeedForward: 12288, KVHeads: 4})
		}})
	qwen35MoE = qwenHybrid("qwen35moe", family{"qwen3_5_moe_text", []string{"Qwen3_5MoeForCausalLM"},
		func(c *config, v *Conversion) {
			readQwenHybrid(c, v, Spec{Vocabulary: 248320, Width: 2048, FeedForward: 512, Layers: 40, KVHeads: 2})
			readQwenExperts(c, &v.Spec, 256, 8)
		}})
	qwen3Next = qwenHybrid(qwen3NextName, family{"qwen3_next", []string{"Qwen3NextForCausalLM", "Qwen3NextModel"},
		func(c *config, v *Conversion) {
			readQwenHybrid(c, v, Spec{Vocabulary: 151936, Width: 2048, FeedForward: 5632, Layers: 48, KVHeads: 2})
			readQwenExperts(c, &v.Spec, 512, 10)
		}})
)

const qwen3NextName = "qwen3next"

func qwenHybrid(name string, f family) architecture {
	return architecture{
		name: name, families: []family{f},
		fixed:       Spec{Rope: graph.Rope{Kind: graph.RopeHalves}, Experts: normalizedSoftmax},
		partialRope: true, draftTensor: "mtp.fc.weight", newDraft: name == qwen3NextName,
		keys: qwenHybridKeys, check: checkQwenHybrid, build: buildQwenHybrid,
	}
}

type qwenHybridSettings struct {
	sharedWidth int
	// sections share out RoPE's pairs among an image's axes. A text has one position on all.
	sections []int32
}

func readQwenHybrid(c *config, v *Conversion, defaults Spec) {
	s := &v.Spec
	defaults.Context, defaults.Heads, defaults.HeadWidth = 32768, 16, 256
	v.ropeShare = 0.25
	readDecoder(c, v, defaults)
	c.requireFlag("attention_bias", false)
	c.requireFlag("attn_output_gate", true)
	c.requireText("output_gate_type", "silu", "swish")
	if !readLayerTypes(c, s, "linear_attention") {
		s.attendEvery(c.size("full_attention_interval", 4))
	}
	z := own[nn.StateSpace](s)
	z.Taps, z.KeyWidth = c.size("linear_conv_kernel_dim", 4), c.size("linear_key_head_dim", 128)
	z.KeyHeads, z.Heads = c.size("linear_num_key_heads", 16), c.size("linear_num_value_heads", 32)
	z.Inner = z.Heads * c.size("linear_value_head_dim", 128)

	sections := []int32{11, 11, 10, 0}
	if p := ropeSettings(c); p.has("mrope_section") {
		for i, count := range p.positives("mrope_section", 3) {
			sections[min(i, 2)] = int32(min(count, maxSize))
		}
	}
	own[qwenHybridSettings](s).sections = sections
}

func (s *Spec) attendEvery(interval int) {
	s.attends = s.eachLayer(func(layer int) bool { return interval > 0 && (layer+1)%interval == 0 })
}

func readQwenExperts(c *config, s *Spec, count, used int) {
	e := &s.Experts
	e.Count, e.Used = c.size("num_experts", c.size("num_local_experts", count)), c.size("num_experts_per_tok", used)
	e.FeedForward = c.size("moe_intermediate_size", 512)
	own[qwenHybridSettings](s).sharedWidth = c.size("shared_expert_intermediate_size", 512)
	c.requireFlag("norm_topk_prob", true)
	requireExpertsInAllLayers(c)
}

func qwenHybridKeys(s *Spec, k keys) {
	q := own[qwenHybridSettings](s)
	stateSpaceKeys(s, k)
	if s.Architecture != qwen3NextName {
		k.numbers("rope.dimension_sections", &q.sections)
	}
	if k.has(keyExperts, s.Experts.Count > 0) {
		expertKeys(s, k)
		k.count(keySharedWidth, &q.sharedWidth, s.FeedForward)
	}
	// Older builds of llama.cpp know only the interval.
	interval := slices.Index(s.attends, true) + 1
	k.count("full_attention_interval", &interval, 4)
	if s.attends == nil {
		s.attendEvery(interval)
	}
	recurrent := s.eachLayer(func(layer int) bool { return !s.Attends(layer) })
	k.layerFlags("attention.recurrent_layers", s, recurrent)
	s.attends = s.eachLayer(func(layer int) bool { return !recurrent[layer] })
}

func checkQwenHybrid(s *Spec) error {
	var err error
	if z := own[nn.StateSpace](s); z.Inner != z.Heads*z.KeyWidth {
		err = fmt.Errorf("DeltaNet heads whose keys and values differ in width are %w: llama.cpp loads none",
			ErrUnsupported)
	}
	return cmp.Or(checkStateSpace(s), err)
}

func buildQwenHybrid(m *nn.Model, s *Spec) {
	m.NormShift = 1
	deltaNet := nn.DeltaNet{StateSpace: *own[nn.StateSpace](s), Grouped: s.Architecture == qwen3NextName}
	layer := func(b nn.Scope, h nn.Value) nn.Value {
		x := b.RMSNorm(h, "attn_norm", "input_layernorm")
		if s.Attends(b.Index) {
			heads := s.heads(m, b.Index)
			heads.QKNorm, heads.Gated = true, true
			heads.Rope.Axes = interleavedAxes(own[qwenHybridSettings](s).sections, s.Rope.Width/2)
			h = h.Add(nn.Attention(b, x, heads))
		} else {
			h = h.Add(nn.GatedDeltaNet(b.In("linear_attn"), x, deltaNet))
		}
		x = b.RMSNorm(h, "post_attention_norm", "post_attention_layernorm")
		return h.Add(qwenFeedForward(b.In("mlp"), x, s))
	}
	h := m.Embed("model.embed_tokens")
	for b := range m.Blocks("model.layers") {
		h = layer(b, h)
	}
	m.Head(m.RMSNorm(h, "output_norm", "model.norm"))
	if s.DraftLayers > 0 {
		m.Draft(nn.DraftModules{
			EmbeddingNorm: "mtp.pre_fc_norm_embedding", StateNorm: "mtp.pre_fc_norm_hidden",
			Projection: "mtp.fc", FinalNorm: "mtp.norm",
		}, func(b nn.Scope, h nn.Value) nn.Value { return layer(b.In("mtp.layers.0"), h) })
	}
}

// interleavedAxes lets time, row and column take turns, the last two for as many pairs as their sections have.
func interleavedAxes(sections []int32, pairs int) string {
	if len(sections) < 3 {
		return ""
	}
	axes := []byte(strings.Repeat(graph.ByTime, pairs))
	for pair := range axes {
		if axis := pair % 3; pair/3 < int(sections[axis]) {
			axes[pair] += byte(axis)
		}
	}
	return string(axes)
}

func qwenFeedForward(b nn.Scope, x nn.Value, s *Spec) nn.Value {
	if s.Experts.Count == 0 {
		return nn.GLU(b, x, nn.FeedForward{Width: s.FeedForward})
	}
	routed := nn.MoE(b, x, s.Experts.routed())
	network := nn.FeedForward{Width: cmp.Or(own[qwenHybridSettings](s).sharedWidth, s.FeedForward), Suffix: "_shexp"}
	return routed.Add(nn.GateShared(b, x, nn.GLU(b.In("shared_expert"), x, network), "shared_expert_gate"))
}
