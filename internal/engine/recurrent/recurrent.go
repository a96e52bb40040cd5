// Package recurrent computes the operations that carry a state from token to token, and their
// gradients. A prompt is scanned token by token, as an answer is, since the papers' chunked form sums in
// another order. Threads share out the heads, the channels and the sequences.
package recurrent

import (
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
)

// Layout names the order of the floats in a state. It changes when stored states would be misread.
const Layout = "state 1"

// Memory is one sequence's state in one block.
type Memory struct {
	// A pass reads State and writes Next, which may be the same.
	State, Next []float32
	// Records says that a pass keeps its inputs, so that Replay can stop after any of its tokens.
	Records bool

	recorded []Span // for each of the block's Recurrent nodes
}

// Span is some tokens of one sequence at one node.
type Span struct {
	Node    *graph.Node
	Weights *weights.Recurrence
	Tokens  int
	// Bias is a Pool's.
	Bias []float32
	// Position is the first token's. At 0 the state is zeros whatever it holds.
	Position int
	// Inputs are the node's Remembered ones. They and Out begin at the first token's row. Out may be nil.
	Inputs [3][]float32
	Out    []float32

	state, next []float32
}

// Runner collects spans, and computes them in one round of the threads.
type Runner struct {
	spans []Span
	parts int // the most that a span has
}

// Offset returns where the state of one of a block's Recurrent nodes begins in a Memory.
func Offset(block *graph.Block, index int) (offset int) {
	for _, before := range block.Recurrent[:index] {
		offset += before.StateSize()
	}
	return offset
}

// Add takes a span of the node that has some index among a block's Recurrent.
func (r *Runner) Add(s Span, block *graph.Block, index int, m *Memory) {
	if s.Tokens == 0 {
		return
	}
	offset := Offset(block, index)
	s.state, s.next = m.State[offset:], m.Next[offset:]
	r.spans, r.parts = append(r.spans, s), max(r.parts, partsOf(s.Node))
	if m.Records {
		m.record(s, index)
	}
}

func (m *Memory) record(s Span, index int) {
	for len(m.recorded) <= index {
		m.recorded = append(m.recorded, Span{})
	}
	for i, input := range s.Node.Remembered() {
		s.Inputs[i] = append(m.recorded[index].Inputs[i][:0], s.Inputs[i][:s.Tokens*input.Width]...)
	}
	s.Out = nil
	m.recorded[index] = s
}

// Replay adds the first tokens of a memory's last pass, which it recorded. They go from the same state to the
// same place as then. That takes no matrix product, and less memory than a state for each token would.
func (r *Runner) Replay(m *Memory, tokens int) {
	for _, s := range m.recorded {
		s.Tokens = tokens
		r.spans, r.parts = append(r.spans, s), max(r.parts, partsOf(s.Node))
	}
}

// Run computes the spans that were added, and forgets them.
func (r *Runner) Run(pool *parallel.Pool) {
	pool.Do(len(r.spans)*r.parts, (*round)(r))
	r.spans, r.parts = slices.Delete(r.spans, 0, len(r.spans)), 0
}

// partsOf returns the number of tasks in a span of a node.
func partsOf(n *graph.Node) int {
	switch op := n.Op.(type) {
	case graph.Scan:
		return op.Heads
	case graph.Pool:
		return (n.Width + poolChannels - 1) / poolChannels
	case graph.CompressedAttention:
		return 1
	}
	return (n.Width + convChannels - 1) / convChannels
}

type round Runner

func (r *round) Task(_, index int) {
	s, part := &r.spans[index/r.parts], index%r.parts
	if part >= partsOf(s.Node) {
		return
	}
	switch op := s.Node.Op.(type) {
	case graph.Conv:
		s.convolve(op, part*convChannels)
	case graph.Scan:
		s.scan(op, part)
	case graph.Pool:
		s.pool(op, part*poolChannels)
	case graph.CompressedAttention:
		s.slide(op)
	}
}
