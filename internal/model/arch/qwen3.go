package arch

import (
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
)

// qwen3 is Qwen2 with QK-norm, a norm on each head of Q and K, and a head width that
// need not follow from the model's.
var qwen3 = architecture{
	name: "qwen3",
	families: []family{
		{"qwen3", []string{"Qwen3ForCausalLM", "Qwen3Model"}, func(c *config, v *Conversion) {
			readQwen(c, v, 128)
			// llama.cpp has no place for the output bias that this would add.
			c.requireFlag("attention_bias", false)
		}},
	},
	fixed:        Spec{Rope: graph.Rope{Kind: graph.RopeHalves}},
	mayUseWindow: true,
	build: func(m *nn.Model, s *Spec) {
		decoder{qkNorm: true}.build(m, s)
		m.RankByAnswer(s.Pooling == Rank, max(len(s.Labels), 1))
	},
}

// RankingLabels are the tokens with which Qwen3-Reranker answers.
var RankingLabels = []string{"yes", "no"}

// RankingTemplate is the prompt that its model card prescribes, with the places that llama.cpp fills.
const RankingTemplate = "<|im_start|>system\n" +
	"Judge whether the Document meets the requirements based on the Query and the Instruct provided. " +
	"Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n" +
	"<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n" +
	"<Query>: {query}\n<Document>: {document}<|im_end|>\n" +
	"<|im_start|>assistant\n<think>\n\n</think>\n\n"
