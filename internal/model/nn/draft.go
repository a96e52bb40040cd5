package nn

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
)

// DraftModules are a checkpoint's names for what surrounds the layer of an MTP head.
type DraftModules struct{ EmbeddingNorm, StateNorm, Projection, FinalNorm string }

// Draft adds an MTP head if the model has its tensors, which are those of one more layer. It follows Head.
func (m *Model) Draft(modules DraftModules, layer func(b Scope, h Value) Value) {
	b := m.draftScope()
	if !b.Has("nextn.eh_proj") {
		return
	}
	d := m.joinDraft(b, modules, Matrix{})
	d.Layer = m.separate(m.Width, func(h Value) Value { return layer(b, h) })
	d.Final = m.separate(m.Width, func(h Value) Value {
		return b.RMSNorm(h, "nextn.shared_head_norm", modules.FinalNorm)
	})
}

// StreamsDraft makes the model an MTP head with hyper-connections, which lies in some module, and nothing else.
// llama.cpp wants the model's ends in its file too.
func (m *Model) StreamsDraft(module string, c HyperConnections, layer func(b Scope, h Value) Value) {
	ofTokens := []int{m.Width, m.Vocabulary}
	m.module(Tensor{Name: "token_embd", Shape: ofTokens, Spare: true}, "embed|embed_tokens", NoBias)
	b := m.draftScope().In(module)
	both := Form{Name: "e_proj.weight", Count: 2, Beside: module + ".h_proj.weight", Shape: []int{m.Width, m.Width}}
	d := m.joinDraft(b, DraftModules{EmbeddingNorm: "enorm", StateNorm: "hnorm"}, Matrix{Forms: []Form{both}})
	d.ReadsStreams = true
	d.Layer = m.separate(graph.Streams*m.Width, func(h Value) Value { return layer(b, h) })
	d.Final = m.separate(graph.Streams*m.Width, func(h Value) Value {
		return b.RMSNorm(c.Merge(b, h), "nextn.shared_head_norm", "norm")
	})
	m.module(Tensor{Name: "output_norm", Shape: []int{m.Width}, Spare: true}, "norm", NoBias)
	m.module(Tensor{Name: "output", Shape: ofTokens, Spare: true}, "head|lm_head", NoBias)
}

func (m *Model) draftScope() Scope {
	b := m.Scope
	b.Index, b.prefix = m.Layers, fmt.Sprintf("blk.%d.", m.Layers)
	return b
}

// joinDraft gives the model a draft, so far with only its Join.
func (m *Model) joinDraft(b Scope, modules DraftModules, projection Matrix) *graph.Draft {
	d := &graph.Draft{}
	d.Join = m.separate(2*m.Width, func(x Value) Value {
		embedding := b.RMSNorm(Join(1, Part{Of: x, Width: m.Width}), "nextn.enorm", modules.EmbeddingNorm)
		state := Join(1, Part{Of: x, First: m.Width, Width: m.Width})
		d.State = state.node
		state = b.RMSNorm(state, "nextn.hnorm", modules.StateNorm)
		x = Join(1, Part{Of: embedding, Width: m.Width}, Part{Of: state, Width: m.Width})
		return b.Linear(x, "nextn.eh_proj", modules.Projection, m.Width, projection)
	})
	m.graph.Draft = d
	return d
}

// separate builds a block that is no part of the chain from the embedding to the head.
func (m *Model) separate(width int, body func(x Value) Value) *graph.Block {
	input := &graph.Node{Op: graph.Input{}, Width: width}
	m.nodes, m.carried, m.previous = []*graph.Node{input}, nil, nil
	output := body(Value{model: m, node: input, block: len(m.ended)})
	return graph.NewBlock(m.nodes, output.node)
}
