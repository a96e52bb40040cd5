package model

import "fmt"

var gpt2 = architecture{
	name:     "gpt2",
	families: []family{{"gpt2", []string{"GPT2LMHeadModel", "GPT2Model"}, readGPT2}},
	fixed:    Spec{LayerNorm: true, Activation: GELU},
	tensors:  gpt2Tensors,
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

func gpt2Tensors(s *Spec, l *layout) {
	conv1D := func(name, source string, inputs, outputs int) {
		l.linear(name, source, inputs, outputs, always)
		l.slots[len(l.slots)-2].Forms = []Form{{Name: source + ".weight", Shape: []int{inputs, outputs}, Transposed: true}}
	}
	l.linear("token_embd", "transformer.wte", s.Width, s.Vocabulary, never)
	l.module(Slot{Name: "position_embd", Shape: []int{s.Width, s.Context}, Float32: true}, never, "transformer.wpe")
	for i := range s.Layers {
		to, from := blockNames(i, "transformer.h")
		l.norm(to+"attn_norm", from+"ln_1", s.Width, always)
		conv1D(to+"attn_qkv", from+"attn.c_attn", s.Width, (s.Heads+2*s.KVHeads)*s.HeadWidth)
		conv1D(to+"attn_output", from+"attn.c_proj", s.Heads*s.HeadWidth, s.Width)
		l.norm(to+"ffn_norm", from+"ln_2", s.Width, always)
		conv1D(to+"ffn_up", from+"mlp.c_fc", s.Width, s.FeedForward)
		conv1D(to+"ffn_down", from+"mlp.c_proj", s.FeedForward, s.Width)
	}
	l.norm("output_norm", "transformer.ln_f", s.Width, always)
	l.head(s)
}
