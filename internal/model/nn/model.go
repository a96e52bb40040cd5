// Package nn builds a model's graph. Each call names its tensor in GGUF and its module in a checkpoint,
// so an architecture's forward pass is also its conversion table.
//
// GGUF names are given without ".weight" or ".bias". A module may list alternatives, as "a|b".
package nn

import (
	"fmt"
	"iter"

	"github.com/zenlm/zq/internal/model/graph"
)

// Names of the tensors that other packages treat specially.
const (
	Embedding = "token_embd.weight"
	Positions = "position_embd.weight"
	Output    = "output.weight"
)

// Model is a graph that is being built. Its own Scope is for what lies outside the layers.
type Model struct {
	Scope
	Options
	// NormShift is added to each norm's weights on conversion. Gemma stores their distance from 1.
	NormShift float32
	// Tensors are all that the model may have, in the order in which a GGUF has them.
	Tensors []Tensor

	graph    graph.Model
	declared map[string]bool
	// nodes is the block that is being built. carried is the value of the last block that is its input.
	nodes   []*graph.Node
	carried *graph.Node
	// previous is the last block, until one of its values is used and so shows its output.
	previous []*graph.Node
	ended    []*graph.Block
}

// Options is what all architectures build on.
type Options struct {
	Layers, Width, Vocabulary int
	Epsilon                   float32
	// LayerPrefix comes before "blk." in the names of a layer's tensors.
	LayerPrefix string
	// Pools says that the model embeds or ranks, and so does not use its head.
	Pools bool
	// Has reports whether an optional tensor is present. If it is nil, none is.
	Has func(name string) bool
}

// New returns a model without nodes.
func New(o Options) *Model {
	if o.Has == nil {
		o.Has = func(string) bool { return false }
	}
	m := &Model{Options: o, declared: map[string]bool{}}
	m.Scope = Scope{model: m, modules: []string{""}}
	return m
}

// Graph returns what was built, once States or Head has been called.
func (m *Model) Graph() *graph.Model { return &m.graph }

// Blocks yields a scope for each layer, whose modules are numbered within the given one.
// The one value that a layer takes from the code before it is the residual stream.
func (m *Model) Blocks(module string) iter.Seq[Scope] {
	return func(yield func(Scope) bool) {
		for index := range m.Layers {
			m.beginBlock()
			scope := m.In(module).In(fmt.Sprint(index))
			scope.Index = index
			scope.prefix = fmt.Sprintf("%sblk.%d.", m.LayerPrefix, index)
			if !yield(scope) {
				return
			}
		}
		m.beginBlock()
	}
}

func (m *Model) beginBlock() {
	m.previous, m.nodes, m.carried = m.nodes, nil, nil
}

// local returns the node of the current block that stands for a value.
func (m *Model) local(v Value) *graph.Node {
	if m.previous != nil {
		m.ended = append(m.ended, graph.NewBlock(m.previous, v.node))
		m.previous, m.carried = nil, v.node
		m.nodes = append([]*graph.Node{{Op: graph.Input{}, Width: v.node.Width}}, m.nodes...)
	}
	switch {
	case v.node == m.carried:
		return m.nodes[0]
	case v.block != len(m.ended):
		panic(fmt.Sprintf("nn: %s crosses into a later block, which only the stream may", v.node))
	}
	return v.node
}

func (m *Model) add(op graph.Op, width int, inputs ...Value) Value {
	n := &graph.Node{Op: op, Width: width}
	for _, input := range inputs {
		n.Inputs = append(n.Inputs, m.local(input))
	}
	switch op.(type) {
	case graph.Dispatch:
		n.Routed = true
	case graph.Combine, graph.Embed, graph.Recall:
	default:
		n.Routed = n.Inputs[0].Routed
	}
	m.nodes = append(m.nodes, n)
	return Value{model: m, node: n, block: len(m.ended)}
}

// Embed looks up each token's row.
func (m *Model) Embed(module string) Value {
	m.module(Tensor{Name: "token_embd", Shape: []int{m.Width, m.Vocabulary}}, module, NoBias)
	return m.add(graph.Embed{Table: Embedding}, m.Width)
}

// EmbedPositions looks up a learned row for each position.
func (m *Model) EmbedPositions(module string, count int) Value {
	m.module(Tensor{Name: "position_embd", Shape: []int{m.Width, count}, Float32: true}, module, NoBias)
	return m.add(graph.Embed{Table: Positions, By: graph.ByPosition}, m.Width)
}

// EmbedSegments looks up BERT's token types. It returns the zero Value for a model without them.
func (m *Model) EmbedSegments(module string, count int) Value {
	table, _ := m.module(Tensor{Name: "token_types", Shape: []int{m.Width, count}, Float32: true, Optional: true},
		module, NoBias)
	if table == "" {
		return Value{}
	}
	return m.add(graph.Embed{Table: table, By: graph.BySegment}, m.Width)
}

// States ends the graph with its final states.
func (m *Model) States(x Value) {
	output := m.local(x)
	m.graph.Embedding, m.graph.Layers = m.ended[0], m.ended[1:]
	m.graph.Final = graph.NewBlock(m.nodes, output)
}

// Head ends the graph with the logits of x. Without an output matrix the embedding makes them.
func (m *Model) Head(x Value) { m.NamedHead(x, "lm_head") }

// NamedHead is Head for another module.
func (m *Model) NamedHead(x Value, module string) {
	m.States(x)
	weight, _ := m.module(Tensor{Name: "output", Shape: []int{m.Width, m.Vocabulary}, Optional: true, Spare: m.Pools},
		module, NoBias)
	if weight == "" {
		weight = Embedding
	}
	if !m.Pools {
		m.graph.Head = &graph.Linear{Weight: weight, Rows: m.Vocabulary, Columns: m.Width}
	}
}

// Classify gives an encoder BERT's classification head, with some outputs.
func (m *Model) Classify(pooler, classifier string, labels int) {
	r := &graph.Ranker{}
	r.Pooler, r.PoolerBias = m.module(Tensor{Name: "cls", Shape: []int{m.Width, m.Width}, Optional: true},
		pooler, OptionalBias)
	r.Weight, r.Bias = m.module(Tensor{Name: "cls.output", Shape: []int{m.Width, labels}, Float32: true},
		classifier, OptionalBias)
	m.graph.Ranker = r
}

// RankByAnswer lets a decoder have rows of its head for some answers, which no checkpoint stores
// on their own. A model that does not rank may have them too, unread.
func (m *Model) RankByAnswer(ranks bool, labels int) {
	rows := m.declare(Tensor{Name: "cls.output.weight", Shape: []int{m.Width, labels}, Optional: true, Spare: !ranks})
	if ranks {
		m.graph.Ranker = &graph.Ranker{Weight: rows}
	}
}

// Computed declares an optional vector that conversion makes from the config. It returns "" if that is absent.
func (m *Model) Computed(name string, width int) string {
	return m.declare(Tensor{Name: name, Shape: []int{width}, Optional: true})
}

// declare returns a tensor's name, or "" if it is optional and absent.
func (m *Model) declare(t Tensor) string {
	if !m.declared[t.Name] {
		m.declared[t.Name] = true
		m.Tensors = append(m.Tensors, t)
	}
	if t.Optional && !m.Options.Has(t.Name) {
		return ""
	}
	return t.Name
}
