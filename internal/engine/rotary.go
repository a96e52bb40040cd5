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
	offset      int       // of the rotated values in a head
	width       int       // of one position's share of a table
	cos, sin    []float32 // in the form that package simd takes for the kind
}

// rotaries is the usual one, that of a sliding window, and that of a LongRoPE's long sequences.
type rotaries [3]rotary

func (l *loader) rotaries() rotaries {
	spec, factors := l.model.Spec, l.vector(model.RopeFactors)
	short, long := l.vector(model.ShortRopeFactors), l.vector(model.LongRopeFactors)
	if short != nil {
		factors = short
	}
	if long == nil {
		long = factors
	}
	sliding := model.Rope{Kind: spec.Rope.Kind, Width: spec.Rope.Width, Base: spec.Window.RopeBase}
	return rotaries{newRotary(spec, spec.Rope, factors), newRotary(spec, sliding, nil), newRotary(spec, spec.Rope, long)}
}

func (all *rotaries) of(slides, long bool) *rotary {
	switch {
	case slides:
		return &all[1]
	case long:
		return &all[2]
	}
	return &all[0]
}

// IsLong reports whether a sequence of some length is rotated otherwise than a short one.
func (m *Model) IsLong(tokens int) bool {
	return m.Spec.Rope.ShortContext > 0 && tokens > m.Spec.Rope.ShortContext
}

func newRotary(spec *model.Spec, rope model.Rope, factors []float32) rotary {
	r := rotary{kind: rope.Kind, offset: spec.Latent.Rank, width: rope.Width}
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
	head = head[r.offset:]
	switch at := position * r.width; r.kind {
	case model.RopeAdjacent:
		simd.RotateAdjacent(head[:r.width], r.cos[at:], r.sin[at:])
	case model.RopeHalves:
		simd.RotateHalves(head[:r.width], head[r.width:][:r.width], r.cos[at:], r.sin[at:])
	}
}
