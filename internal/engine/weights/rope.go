package weights

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

// RopeTable keeps a rotary embedding's cosines and sines for the positions seen so far.
type RopeTable struct {
	Frequencies []float32
	Magnitude   float32

	kind        graph.RopeKind
	axes        string
	temperature graph.Temperature
	width       int       // of one position's share of a table
	cos, sin    []float32 // in the form that package simd takes for the kind
}

// RopeTables are those of a model, which its layers share.
type RopeTables map[ropeKey]*RopeTable

type ropeKey struct {
	graph.Rope
	factors string
}

// NewRopeTable returns one without positions. factors may be nil.
func NewRopeTable(rope graph.Rope, factors []float32) *RopeTable {
	t := &RopeTable{kind: rope.Kind, axes: rope.Axes, temperature: rope.Temperature, width: rope.Width}
	t.Frequencies, t.Magnitude = rope.Frequencies(factors)
	if rope.Kind == graph.RopeHalves {
		t.width /= 2
	}
	return t
}

// Reserve must come before Rotate, and beside no other call.
func (t *RopeTable) Reserve(positions int) {
	for position := len(t.cos) / t.width; position < positions; position++ {
		magnitude := t.Magnitude * t.temperature.At(position)
		for _, frequency := range t.Frequencies {
			// The angle is rounded to float32, as it was in training.
			sin, cos := math.Sincos(float64(float32(position) * frequency))
			s, c := float32(sin)*magnitude, float32(cos)*magnitude
			if t.kind == graph.RopeAdjacent {
				t.cos, t.sin = append(t.cos, c), append(t.sin, -s)
			}
			t.cos, t.sin = append(t.cos, c), append(t.sin, s)
		}
	}
}

// Rotate turns the first values of x by a position.
func (t *RopeTable) Rotate(x []float32, position int) {
	at := position * t.width
	if t.kind == graph.RopeAdjacent {
		simd.RotateAdjacent(x[:t.width], t.cos[at:], t.sin[at:])
	} else {
		simd.RotateHalves(x[:t.width], x[t.width:][:t.width], t.cos[at:], t.sin[at:])
	}
}

// RotateByAxes is Rotate for M-RoPE, whose kind is RopeHalves.
func (t *RopeTable) RotateByAxes(x []float32, place [3]int) {
	for pair, axis := range []byte(t.axes) {
		at := place[axis-graph.ByTime[0]]*t.width + pair
		first, second := x[pair], x[t.width+pair]
		x[pair] = first*t.cos[at] - second*t.sin[at]
		x[t.width+pair] = second*t.cos[at] + first*t.sin[at]
	}
}

// Transposed returns a table for some positions that turns the other way.
func (t *RopeTable) Transposed(positions int) *RopeTable {
	t.Reserve(positions)
	inverse := *t
	inverse.sin = slices.Clone(t.sin[:positions*t.width])
	simd.Affine(inverse.sin, inverse.sin, 0, -1)
	return &inverse
}
