package arch

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// bert is an encoder, to embed or to rank. It covers MiniLM, E5, BGE, DistilBERT, RoBERTa and XLM-RoBERTa.
var bert = architecture{
	name: "bert",
	families: []family{
		{"bert", []string{"BertModel", "BertForMaskedLM", "BertForPreTraining", "Bert" + ranker}, readBERT},
		{"distilbert", []string{"DistilBertModel", "DistilBertForMaskedLM"}, readBERT},
		{"roberta", []string{"RobertaModel", "RobertaForMaskedLM", "Roberta" + ranker}, readRoBERTa},
		{"xlm-roberta", []string{"XLMRobertaModel", "XLMRobertaForMaskedLM", "XLMRoberta" + ranker}, readRoBERTa},
	},
	fixed:     Spec{Encoder: true, Pooling: Mean},
	layerNorm: true,
	keys: func(s *Spec, k keys) {
		k.count("tokenizer.ggml.token_type_count", &own[bertSettings](s).tokenTypes, 1)
	},
	build: buildBERT,
}

type bertSettings struct {
	tokenTypes int
	// firstPosition is the checkpoint's row for position 0. A GGUF has no rows before it.
	firstPosition int
}

// ranker ends the name of a class that has a classification head.
const ranker = "ForSequenceClassification"

// readRoBERTa reads a BERT whose positions are counted from the one after the padding token's id.
func readRoBERTa(c *config, v *Conversion) {
	readBERT(c, v)
	first := 1 + c.count("pad_token_id", 1)
	if first >= v.Spec.Context {
		c.fail(fmt.Errorf("max_position_embeddings is %d, but positions start at %d, after pad_token_id",
			v.Spec.Context, first))
	}
	own[bertSettings](&v.Spec).firstPosition = first
	v.Spec.Context -= first
}

// readBERT takes DistilBERT's names for the keys too.
func readBERT(c *config, v *Conversion) {
	s := &v.Spec
	s.Vocabulary, s.Context = c.size("vocab_size", 30522), c.size("max_position_embeddings", 512)
	s.Width = c.size("hidden_size", c.size("dim", 768))
	s.FeedForward = c.size("intermediate_size", c.size("hidden_dim", 3072))
	s.Layers = c.size("num_hidden_layers", c.size("n_layers", 12))
	s.Heads = c.size("num_attention_heads", c.size("n_heads", 12))
	s.KVHeads, s.HeadWidth = s.Heads, s.Width/s.Heads
	own[bertSettings](s).tokenTypes = c.size("type_vocab_size", 2)
	s.Epsilon = float32(c.positive("layer_norm_eps", 1e-12))
	if s.Width%s.Heads != 0 {
		c.fail(fmt.Errorf("the width %d is no multiple of the %d heads", s.Width, s.Heads))
	}
	c.requireText("hidden_act", "gelu")
	c.requireText("activation", "gelu")
	c.requireText("position_embedding_type", "absolute")
	c.requireFlag("is_decoder", false)
	ranks := func(class string) bool { return strings.HasSuffix(class, ranker) }
	if !slices.ContainsFunc(c.texts("architectures"), ranks) {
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

// buildBERT gives each module's name in BERT, and then in DistilBERT or RoBERTa.
func buildBERT(m *nn.Model, s *Spec) {
	h := m.Embed("embeddings.word_embeddings")
	h = h.Add(m.EmbedSegments("embeddings.token_type_embeddings", own[bertSettings](s).tokenTypes))
	h = h.Add(m.EmbedPositions("embeddings.position_embeddings", s.Context))
	if first := own[bertSettings](s).firstPosition; first > 0 {
		form := &m.Tensors[len(m.Tensors)-1].Forms[0]
		form.Shape = []int{first + s.Context, s.Width}
		form.Period, form.First, form.Take = first+s.Context, first, s.Context
	}
	h = m.LayerNorm(h, "token_embd_norm", "embeddings.LayerNorm")
	for b := range m.Blocks("encoder.layer|layer") {
		heads := s.heads(m, b.Index)
		q, k, v := nn.QKV(b, h, heads.Widths(), [3]string{
			"attention.self.query|attention.q_lin", "attention.self.key|attention.k_lin",
			"attention.self.value|attention.v_lin",
		}, nn.Bias, 0)
		x := b.Linear(heads.Attend(q, k, v), "attn_output", "attention.output.dense|attention.out_lin", s.Width, biased)
		h = b.LayerNorm(h.Add(x), "attn_output_norm", "attention.output.LayerNorm|sa_layer_norm")

		x = b.Linear(h, "ffn_up", "intermediate.dense|ffn.lin1", s.FeedForward, biased).Activate(graph.ExactGELU)
		x = b.Linear(x, "ffn_down", "output.dense|ffn.lin2", s.Width, biased)
		h = b.LayerNorm(h.Add(x), "layer_output_norm", "output.LayerNorm|output_layer_norm")
	}
	m.States(h)
	if s.Pooling == Rank {
		m.Classify("pooler.dense|classifier.dense", "classifier|classifier.out_proj", max(len(s.Labels), 1))
	}
}
