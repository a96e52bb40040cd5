package nn

import "github.com/zenlm/zq/internal/model/graph"

// Rows begins a block that takes rows from outside the graph: a tower's patches, or its projector's input.
func (m *Model) Rows(width int) Value {
	m.previous, m.carried = nil, nil
	m.nodes = []*graph.Node{{Op: graph.Input{}, Width: width}}
	return Value{model: m, node: m.nodes[0], block: len(m.ended)}
}

// Block ends one that Rows began after States.
func (m *Model) Block(x Value) *graph.Block { return graph.NewBlock(m.nodes, m.local(x)) }

// Parameter declares a tensor under its whole GGUF name, and its forms within the scope.
// It returns the name, or "" for an optional one that is absent.
func (s Scope) Parameter(t Tensor, forms ...Form) string {
	t.Name = s.prefix + t.Name
	for _, form := range forms {
		t.Forms = append(t.Forms, s.forms(form)...)
	}
	return s.model.declare(t)
}

// Vector is Parameter for a vector that every model has.
func (s Scope) Vector(name, stored string, width int) string {
	return s.bare(name, stored, width, false)
}

// Apply adds an operation on v whose tensors are declared already, and which makes rows of some width.
func (v Value) Apply(op graph.Op, width int) Value { return v.model.add(op, width, v) }
