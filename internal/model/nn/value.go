package nn

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/graph"
)

// Value is a row of floats for each token. The zero Value is one that a model lacks.
type Value struct {
	model *Model
	node  *graph.Node
	block int
}

// Width returns the number of floats in a row.
func (v Value) Width() int { return v.node.Width }

// Add returns v + x, or v if x is the zero Value.
func (v Value) Add(x Value) Value {
	if x.node == nil {
		return v
	}
	return v.binary(graph.Add{}, x)
}

// Mul returns v × x, value by value.
func (v Value) Mul(x Value) Value { return v.binary(graph.Mul{}, x) }

func (v Value) binary(op graph.Op, x Value) Value {
	if v.Width() != x.Width() {
		panic(fmt.Sprintf("nn: %s has %d values, and %s has %d", v.node, v.Width(), x.node, x.Width()))
	}
	return v.model.add(op, v.Width(), v, x)
}

// Gate returns v × sigmoid(x). x has as many values as v, or one.
func (v Value) Gate(x Value) Value { return v.model.add(graph.Gate{}, v.Width(), v, x) }

// Scale returns v times a constant.
func (v Value) Scale(factor float32) Value {
	if factor == 1 {
		return v
	}
	return v.model.add(graph.Scale{Factor: factor}, v.Width(), v)
}

// Activate applies a nonlinearity.
func (v Value) Activate(f graph.Activation) Value { return v.model.add(f, v.Width(), v) }

// Normalize applies an RMS norm without weights to each of some heads.
func (v Value) Normalize(heads int) Value {
	return v.model.add(graph.Norm{Heads: heads, Width: v.Width() / heads, Epsilon: v.model.Epsilon}, v.Width(), v)
}

// Rotate applies RoPE to each of some heads. A rope of the kind RopeNone changes nothing.
func (v Value) Rotate(op graph.RoPE, heads int) Value {
	if op.Kind == graph.RopeNone {
		return v
	}
	op.Heads = heads
	return v.model.add(op, v.Width(), v)
}

// Part is a range of each of a value's heads.
type Part struct {
	Of           Value
	First, Width int
}

// Join makes each of some heads from parts, one after another.
func Join(heads int, parts ...Part) Value {
	op := graph.Slice{Heads: heads}
	var inputs []Value
	width := 0
	for _, part := range parts {
		op.Ranges = append(op.Ranges, graph.Range{First: part.First, Width: part.Width})
		inputs = append(inputs, part.Of)
		width += heads * part.Width
	}
	return inputs[0].model.add(op, width, inputs...)
}
