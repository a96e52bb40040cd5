package arch

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

func TestAKeyThatIsNotAppliedIsRefusedByName(t *testing.T) {
	for _, c := range []struct {
		key     string
		value   any
		refused bool
	}{
		{"prism.other.version", uint32(1), true},
		{"llama.attention.max_alibi_bias", float32(8), true},
		{"llama.attention.clamp_kqv", float32(8), true},
		{"llama.attention.scale", float32(0.5), true},
		{"llama.final_logit_softcapping", float32(30), true},
		{"llama.logit_scale", float32(0.25), true},
		{"llama.expert_weights_scale", float32(2), true},
		{"llama.expert_weights_norm", false, true},
		{"llama.rope.dimension_sections", []int32{16, 24, 24}, true},
		{"llama.not_invented_yet", "yes", true},
		{"zq.attention.sliding_layers", []bool{true}, true},

		{"llama.logit_scale", float32(1), false},
		{"llama.attention.max_alibi_bias", float32(0), false},
		{"llama.rope.scaling.finetuned", true, false},
		{"llama.tensor_data_layout", "Meta AI original pth", false},
		{"publisher.note", "anything", false},
	} {
		meta, tensors := asGGUF(accepted(t, `"num_hidden_layers": 2`))
		meta.Set(c.key, c.value)
		_, err := Read(meta, tensors)
		if (err != nil) != c.refused || err != nil && !strings.Contains(err.Error(), c.key) {
			t.Errorf("%s = %v gives %v", c.key, c.value, err)
		}
		if c.refused && !strings.HasPrefix(c.key, "zq.") && !errors.Is(err, ErrUnsupported) {
			t.Errorf("%s is not passed on to the second engine: %v", c.key, err)
		}
	}
}

func TestAWindowSurvivesConversion(t *testing.T) {
	const qwen = `"model_type": "qwen2", "use_sliding_window": true, `
	for fields, want := range map[string][]bool{
		`"model_type": "mistral"`:                         {true, true},
		`"model_type": "phi3"`:                            {true, true},
		`"model_type": "qwen2"`:                           {false, false},
		qwen + `"max_window_layers": 1`:                   {false, true},
		qwen + `"layer_types": ["sliding_attention", ""]`: {true, false},
	} {
		s, err := Read(asGGUF(accepted(t, fields+`, "num_hidden_layers": 2, "sliding_window": 16`)))
		if err != nil {
			t.Fatal(err)
		}
		var slides []bool
		for _, layer := range s.Graph.Layers {
			slides = append(slides, layer.Attention.Op.(graph.Attention).Window == 16)
		}
		if !slices.Equal(slides, want) {
			t.Errorf("%s gives %+v", fields, s.Window)
		}
	}
}

func TestTheWindowOfLlamaCppsPhi3FilesIsApplied(t *testing.T) {
	meta, tensors := asGGUF(accepted(t, `"model_type": "phi3", "num_hidden_layers": 2`))
	meta.Set("phi3.attention.sliding_window", uint32(2047))
	s, err := Read(meta, tensors)
	if err != nil || s.Window.Size != 2047 || !s.Window.Slides(1) {
		t.Errorf("got %+v, %v", s, err)
	}
}

func TestATensorThatIsNamedButNotReadIsRefused(t *testing.T) {
	careless := llama
	careless.name = "careless"
	careless.build = func(m *nn.Model, s *Spec) {
		h := m.Embed("embed")
		for b := range m.Blocks("layers") {
			b.RMSNorm(h, "ffn_norm", "unused")
			h = h.Add(nn.Attention(b, h, s.heads(m, b.Index)))
		}
		m.Head(h)
	}
	architectures = append(architectures, &careless)
	defer func() { architectures = architectures[:len(architectures)-1] }()
	v := accepted(t, `"num_hidden_layers": 1`)
	v.architecture, v.Spec.Architecture = &careless, careless.name
	_, err := Read(asGGUF(v))
	if !errors.Is(err, ErrUnsupported) || !strings.Contains(err.Error(), "blk.0.ffn_norm.weight") {
		t.Errorf("got %v", err)
	}
}
