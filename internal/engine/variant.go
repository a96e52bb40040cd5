package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/simd"
	"github.com/zenlm/zq/internal/source"
)

// change is what a fine-tune adds to a base's matrix: see source.Parts.
type change struct{ added, codes, down, up *matrix.Matrix }

// share names some rows of a base's tensor, which a model and its variants pack once.
type share struct {
	tensor       *source.Tensor
	first, count int
}

// splits reports whether the model can multiply the parts of its tensors apart. Otherwise it runs on their sums.
func (m *Model) splits() bool {
	return m.Spec.Experts.Count == 0 && m.Spec.Latent.Rank == 0 && m.Spec.Pooling == model.NoPooling
}

// Variant loads a view from source.Model.Vary, whose sessions m.Advance then takes beside its own. It must
// come before m's first session, so that they share the base's matrices. It needs no Close.
func (m *Model) Variant(ctx context.Context, view *source.Model) (*Model, error) {
	spec, err := Check(view)
	if err = cmp.Or(m.NeedsOwn("sharing a base"), err); err != nil {
		return nil, err
	}
	alike := *spec
	alike.Vocabulary, alike.Context = m.Spec.Vocabulary, m.Spec.Context
	if !m.splits() || !reflect.DeepEqual(&alike, m.Spec) {
		return nil, errors.New(`only a dense language model with its base's settings can share the base: write it out with "zq convert", and serve that`)
	}
	if m.shared == nil {
		m.shared = map[share]*matrix.Matrix{}
	}
	m.whole = false
	v := m.Twin(view)
	l := loader{model: v}
	v.Spec, v.CacheType, v.shared = spec, m.CacheType, m.shared
	if v.embedding, v.finalNorm = l.embedding(), l.norm("output_norm"); l.err != nil {
		return nil, l.err
	}
	if _, err := v.NewSession(ctx); err != nil {
		return nil, err
	}
	return v, v.loadHead()
}

// pack returns some rows of a tensor, or nil for none.
func (l *loader) pack(t *source.Tensor, first, count int) (packed *matrix.Matrix) {
	if t == nil || l.err != nil {
		return nil
	}
	m, key, brevity := l.model, share{t, first, count}, l.model.Brief
	if l.exact || l.card != nil {
		brevity = Exact
	}
	if packed = m.shared[key]; packed == nil {
		if packed, l.err = packRows(m.pool, t, first, count, brevity); m.shared != nil {
			m.shared[key] = packed
		}
	}
	return packed
}

// parts loads some rows of each. Only a head has added rows, and it is loaded whole.
func (l *loader) parts(w *linear, p *source.Parts, first, count int) {
	own := min(count, p.Base.Rows()-first)
	if own < count && first > 0 {
		l.err = fmt.Errorf("the delta gives %s more rows than a block can take: create it again", w.name)
	}
	w.matrix = l.pack(p.Base, first, own)
	w.change = change{added: l.pack(p.Added, 0, count-own), codes: l.pack(p.Codes, first, count), up: l.pack(p.Up, first, count)}
	if p.Down != nil {
		w.down = l.pack(p.Down, 0, p.Down.Rows())
	}
	l.changed = l.changed || w.change != change{}
}

func (l *linear) rows() int {
	if l.added != nil {
		return l.matrix.Rows + l.added.Rows
	}
	return l.matrix.Rows
}

// term is a product for some tokens. x and out go on to their buffers' ends.
type term struct {
	*linear
	tokens int
	x, out []float32
}

// multiplyTerms computes terms, of which neighbours with one base matrix lie next to each other in their
// buffers, and so share its product. A term without a change gets the bits of a fused product.
func (m *Model) multiplyTerms(terms []term) {
	b, lows := &m.buffers, 0
	for _, t := range terms {
		if t.down != nil {
			lows += t.tokens * t.down.Rows
		}
	}
	b.low = matrix.Grow(b.low, lows)
	batch := func(list *[]matrix.Batch, w *matrix.Matrix, tokens int, x, out []float32, stride int) {
		if w != nil {
			*list = append(*list, matrix.Batch{Product: matrix.Product{Matrix: w, Out: out, Stride: stride, Add: list == &b.changes}, Tokens: tokens, X: x, XStride: w.Columns})
		}
	}
	b.bases, b.changes = b.bases[:0], b.changes[:0]
	low, last := b.low, 0
	for i, t := range terms {
		if i > 0 && t.matrix == terms[i-1].matrix && t.rows() == terms[i-1].rows() {
			b.bases[last].Tokens += t.tokens
		} else {
			last = len(b.bases)
			batch(&b.bases, t.matrix, t.tokens, t.x, t.out, t.rows())
		}
		if t.added != nil && t.tokens > 0 {
			batch(&b.bases, t.added, t.tokens, t.x, t.out[t.matrix.Rows:], t.rows())
		}
		if batch(&b.changes, t.codes, t.tokens, t.x, t.out, 0); t.down != nil {
			batch(&b.bases, t.down, t.tokens, t.x, low, 0)
			batch(&b.changes, t.up, t.tokens, low, t.out, 0)
			low = low[t.tokens*t.down.Rows:]
		}
	}
	m.multiplier.MultiplyBatches(nil, b.bases)
	m.multiplier.MultiplyBatches(nil, b.changes)
	for _, t := range terms {
		for token := 0; token < t.tokens && t.bias != nil; token++ {
			simd.Add(t.out[token*t.rows():][:t.rows()], t.bias)
		}
	}
}

// LogitsOf is Logits for the states that Advance returned. Each step's rows have the size of its own model's vocabulary.
func (m *Model) LogitsOf(steps []Step, states, logits []float32) error {
	if m.guest != nil {
		return m.Logits(states, logits)
	}
	terms := m.buffers.terms[:0]
	for _, s := range steps {
		own := s.Session.model
		if err := own.loadHead(); err != nil {
			return err
		}
		if last := len(terms) - 1; last >= 0 && terms[last].linear == own.head {
			terms[last].tokens += s.Wanted
		} else if s.Wanted > 0 {
			terms = append(terms, term{own.head, s.Wanted, states, logits})
		}
		states, logits = states[s.Wanted*m.Spec.Width:], logits[s.Wanted*own.Spec.Vocabulary:]
	}
	m.buffers.terms = terms
	m.multiplyTerms(terms)
	return m.Err()
}
