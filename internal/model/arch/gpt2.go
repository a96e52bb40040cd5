package arch

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

var gpt2 = architecture{
	name:      "gpt2",
	families:  []family{{"gpt2", []string{"GPT2LMHeadModel", "GPT2Model"}, readGPT2}},
	layerNorm: true,
	build:     buildGPT2,
}

func readGPT2(c *config, v *Conversion) {
	s := &v.Spec
	s.Vocabulary = c.size("vocab_size", 50257)
	// transformers takes the usual names of these four as well, and prefers them.
	s.Context = c.size("max_position_embeddings", c.size("n_positions", 1024))
	s.Layers = c.size("num_hidden_layers", c.size("n_layer", 12))
	s.Width = c.size("hidden_size", c.size("n_embd", 768))
	s.Heads = c.size("num_attention_heads", c.size("n_head", 12))
	s.KVHeads, s.HeadWidth = s.Heads, s.Width/s.Heads
	s.FeedForward = c.size("n_inner", 4*s.Width)
	s.Epsilon = float32(c.positive("layer_norm_epsilon", 1e-5))
	v.Tied = c.flag("tie_word_embeddings", true)
	if s.Width%s.Heads != 0 {
		c.fail(fmt.Errorf("n_embd %d is no multiple of n_head %d", s.Width, s.Heads))
	}
	c.requireText("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
	c.requireFlag("scale_attn_weights", true)
	c.requireFlag("scale_attn_by_inverse_layer_idx", false)
	c.requireFlag("add_cross_attention", false)
}

func buildGPT2(m *nn.Model, s *Spec) {
	conv1D := nn.Matrix{Bias: nn.Bias, Conv1D: true}
	h := m.Embed("transformer.wte").Add(m.EmbedPositions("transformer.wpe", s.Context))
	for b := range m.Blocks("transformer.h") {
		heads := s.heads(m, b.Index)
		x := b.LayerNorm(h, "attn_norm", "ln_1")
		qkv := b.FusedLinear(x, "attn_qkv", "attn.c_attn", heads.Widths(), conv1D)
		x = heads.Attend(qkv[0], qkv[1], qkv[2])
		h = h.Add(b.Linear(x, "attn_output", "attn.c_proj", s.Width, conv1D))

		x = b.LayerNorm(h, "ffn_norm", "ln_2")
		x = b.Linear(x, "ffn_up", "mlp.c_fc", s.FeedForward, conv1D).Activate(graph.GELU)
		h = h.Add(b.Linear(x, "ffn_down", "mlp.c_proj", s.Width, conv1D))
	}
	m.Head(m.LayerNorm(h, "output_norm", "transformer.ln_f"))
}
