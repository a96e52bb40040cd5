package model

import (
	"fmt"
	"slices"
	"strconv"
)

// bert is an encoder, to embed or to rank. It covers MiniLM, E5, BGE and DistilBERT.
var bert = architecture{
	name: "bert",
	families: []family{
		{"bert", []string{"BertModel", "BertForMaskedLM", "BertForPreTraining", bertRanker}, readBERT},
		{"distilbert", []string{"DistilBertModel", "DistilBertForMaskedLM"}, readBERT},
	},
	fixed:   Spec{LayerNorm: true, Activation: ExactGELU, Encoder: true, Pooling: Mean},
	keys:    func(s *Spec, k keys) { k.count("tokenizer.ggml.token_type_count", &s.TokenTypes, 1) },
	tensors: bertTensors,
}

const bertRanker = "BertForSequenceClassification"

// readBERT takes DistilBERT's names for the keys too.
func readBERT(c *config, v *Conversion) {
	s := &v.Spec
	s.Vocabulary, s.Context = c.size("vocab_size", 30522), c.size("max_position_embeddings", 512)
	s.Width, s.FeedForward = c.size("hidden_size", c.size("dim", 768)), c.size("intermediate_size", c.size("hidden_dim", 3072))
	s.Layers, s.Heads = c.size("num_hidden_layers", c.size("n_layers", 12)), c.size("num_attention_heads", c.size("n_heads", 12))
	s.KVHeads, s.HeadWidth, s.TokenTypes = s.Heads, s.Width/s.Heads, c.size("type_vocab_size", 2)
	s.Epsilon = float32(c.positive("layer_norm_eps", 1e-12))
	if s.Width%s.Heads != 0 {
		c.fail(fmt.Errorf("the width %d is no multiple of the %d heads", s.Width, s.Heads))
	}
	c.requireText("hidden_act", "gelu")
	c.requireText("activation", "gelu")
	c.requireText("position_embedding_type", "absolute")
	c.requireFlag("is_decoder", false)
	if !slices.Contains(c.texts("architectures"), bertRanker) {
		return
	}
	labels := c.object("id2label")
	count := len(labels.values)
	if count == 0 {
		count = min(c.size("num_labels", 2), maxHeads)
	}
	s.Pooling = Rank
	for i := range count {
		s.Labels = append(s.Labels, labels.text(strconv.Itoa(i), fmt.Sprint("LABEL_", i)))
	}
}

func bertTensors(s *Spec, l *layout) {
	l.linear("token_embd", "embeddings.word_embeddings", s.Width, s.Vocabulary, never)
	l.module(Slot{Name: "token_types", Shape: []int{s.Width, s.TokenTypes}, Float32: true, optional: true}, never, "embeddings.token_type_embeddings")
	l.module(Slot{Name: "position_embd", Shape: []int{s.Width, s.Context}, Float32: true}, never, "embeddings.position_embeddings")
	l.norm("token_embd_norm", "embeddings.LayerNorm", s.Width, always)
	for i := range s.Layers {
		to, from := blockNames(i, "encoder.layer")
		add := func(name, source, distilled string, shape ...int) {
			l.module(Slot{Name: to + name, Shape: shape}, always, from+source, fmt.Sprintf("layer.%d.%s", i, distilled))
		}
		add("attn_q", "attention.self.query", "attention.q_lin", s.Width, s.Width)
		add("attn_k", "attention.self.key", "attention.k_lin", s.Width, s.Width)
		add("attn_v", "attention.self.value", "attention.v_lin", s.Width, s.Width)
		add("attn_output", "attention.output.dense", "attention.out_lin", s.Width, s.Width)
		add("attn_output_norm", "attention.output.LayerNorm", "sa_layer_norm", s.Width)
		add("ffn_up", "intermediate.dense", "ffn.lin1", s.Width, s.FeedForward)
		add("ffn_down", "output.dense", "ffn.lin2", s.FeedForward, s.Width)
		add("layer_output_norm", "output.LayerNorm", "output_layer_norm", s.Width)
	}
	if s.Pooling == Rank {
		l.module(Slot{Name: "cls", Shape: []int{s.Width, s.Width}, optional: true}, maybe, "pooler.dense")
		l.module(Slot{Name: "cls.output", Shape: []int{s.Width, max(len(s.Labels), 1)}, Float32: true}, maybe, "classifier")
	}
}
