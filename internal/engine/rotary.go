package engine

import (
	"math"

	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
)

// rotary keeps the rotary embedding's cosines and sines for the positions seen so far.
type rotary struct {
	kind        model.RopeKind
	frequencies []float32
	magnitude   float32
	width       int       // of one position's share of a table
	cos, sin    []float32 // in the form that package simd takes for the kind
}

func newRotary(rope model.Rope, factors []float32) rotary {
	r := rotary{kind: rope.Kind, width: rope.Width}
	if rope.Kind != model.RopeNone {
		r.frequencies, r.magnitude = rope.Frequencies(factors)
	}
	if rope.Kind == model.RopeHalves {
		r.width /= 2
	}
	return r
}

func (r *rotary) reserve(positions int) {
	if r.kind == model.RopeNone {
		return
	}
	for position := len(r.cos) / r.width; position < positions; position++ {
		for _, frequency := range r.frequencies {
			// The angle is rounded to float32, as it was in training.
			sin, cos := math.Sincos(float64(float32(position) * frequency))
			s, c := float32(sin)*r.magnitude, float32(cos)*r.magnitude
			if r.kind == model.RopeAdjacent {
				r.cos, r.sin = append(r.cos, c), append(r.sin, -s)
			}
			r.cos, r.sin = append(r.cos, c), append(r.sin, s)
		}
	}
}

func (r *rotary) rotate(head []float32, position int) {
	switch at := position * r.width; r.kind {
	case model.RopeAdjacent:
		simd.RotateAdjacent(head[:r.width], r.cos[at:], r.sin[at:])
	case model.RopeHalves:
		simd.RotateHalves(head[:r.width], head[r.width:], r.cos[at:], r.sin[at:])
	}
}
