package engine

import (
	"cmp"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

// run is consecutive tokens of a pass that have one variant's weights.
type run struct {
	*layer
	tokens int
}

// varies reports whether any span's weights are other than a plain w.
func (p pass) varies(w *layer) bool {
	for _, s := range p.spans {
		if s.weights != nil && s.weights != w {
			return true
		}
	}
	return w.changed
}

// findRuns fills the buffer with the runs of all tokens, or of the wanted ones.
func (m *Model) findRuns(w *layer, p pass, wanted bool) {
	runs := m.buffers.runs[:0]
	for _, s := range p.spans {
		next := run{cmp.Or(s.weights, w), s.Tokens}
		if wanted {
			next.tokens -= s.unwanted
		}
		if last := len(runs) - 1; last >= 0 && runs[last].layer == next.layer {
			runs[last].tokens += next.tokens
		} else if next.tokens > 0 {
			runs = append(runs, next)
		}
	}
	m.buffers.runs = runs
}

// forwardVariants is forward for a dense block, without the fused steps: those would come between a base's
// product and its change.
func (m *Model) forwardVariants(w *layer, p pass) []float32 {
	b := &m.buffers
	m.findRuns(w, p, false)
	x := m.normedRuns(p.hidden, func(w *layer) *norm { return w.attentionNorm })
	m.addTerms(x, &b.queries, func(w *layer) *linear { return w.query })
	m.addTerms(x, &b.keys, func(w *layer) *linear { return w.key })
	m.addTerms(x, &b.values, func(w *layer) *linear { return w.value })
	m.multiplyTerms(b.terms)
	m.remember(w, p)
	attended := m.attend(w, p)
	hidden := p.gather(p.hidden, m.Spec.Width)
	if m.findRuns(w, p, true); len(hidden) == 0 {
		return hidden
	}
	m.endRuns(attended, hidden, func(w *layer) *linear { return w.output }, func(w *layer) ending { return w.attentionEnd })

	x = m.normedRuns(hidden, func(w *layer) *norm { return w.feedForwardNorm })
	if m.addTerms(x, &b.gated, func(w *layer) *linear { return cmp.Or(w.gate, w.up) }); w.gate != nil {
		m.addTerms(x, &b.output, func(w *layer) *linear { return w.up })
	}
	m.multiplyTerms(b.terms)
	m.eachRow(b.gated, w.up.rows(), func(row []float32, offset int) {
		if nonlinearities[m.Spec.Activation](row); w.gate != nil {
			simd.Multiply(row, b.output[offset:])
		}
	})
	m.endRuns(b.gated, hidden, func(w *layer) *linear { return w.down }, func(w *layer) ending { return w.feedForwardEnd })
	return hidden
}

// normedRuns returns hidden under each run's own norm, and begins a list of terms.
func (m *Model) normedRuns(hidden []float32, of func(*layer) *norm) []float32 {
	b, at := &m.buffers, 0
	b.terms, b.normed = b.terms[:0], matrix.Grow(b.normed, len(hidden))
	for _, r := range b.runs {
		size := r.tokens * m.Spec.Width
		m.normalizeInto(b.normed[at:][:size], hidden[at:][:size], of(r.layer))
		at += size
	}
	return b.normed
}

// addTerms lists each run's product for one of a block's matrices.
func (m *Model) addTerms(x []float32, buffer *[]float32, of func(*layer) *linear) {
	b, size := &m.buffers, 0
	for _, r := range b.runs {
		size += r.tokens * of(r.layer).rows()
	}
	*buffer = matrix.Grow(*buffer, size)
	out := *buffer
	for _, r := range b.runs {
		l := of(r.layer)
		b.terms = append(b.terms, term{l, r.tokens, x, out})
		x, out = x[r.tokens*l.matrix.Columns:], out[r.tokens*l.rows():]
	}
}

// endRuns takes hidden through the last product of half a block, and what follows it.
func (m *Model) endRuns(x, hidden []float32, of func(*layer) *linear, endOf func(*layer) ending) {
	b, at := &m.buffers, 0
	b.terms = b.terms[:0]
	m.addTerms(x, &b.output, of)
	m.multiplyTerms(b.terms)
	for _, r := range b.runs {
		e, size := endOf(r.layer), r.tokens*m.Spec.Width
		out, own := b.output[at:][:size], hidden[at:][:size]
		if !e.apart() {
			simd.Add(own, out)
		}
		m.end(e, out, own)
		at += size
	}
}
