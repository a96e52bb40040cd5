package cpu

import (
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
)

// multiply is products of one input, in one round of the threads.
type multiply struct {
	lower.Feed
	products []product
	deltas   bool
}

// product is a Linear, and the optional steps of a matmul.Product.
type product struct {
	out, linear        *graph.Node
	activation, factor *graph.Node
	scale              float32
	add                bool
}

func (k *multiply) String() string {
	name, nodes := "multiply", []*graph.Node{k.Norm, k.Dispatch}
	for _, p := range k.products {
		nodes = append(nodes, p.linear, p.activation, p.factor)
		if p.add {
			name = "multiply and add"
		}
	}
	return lower.Describe(name, nodes...)
}

func (k *multiply) run(r *Runner) {
	if r.tokens == 0 {
		return
	}
	var norm matmul.Normalizer
	if k.Norm != nil {
		norm = r.pass.Weights.Of(k.Norm).Norm
	}
	switch op := k.products[0].linear.Op.(graph.Linear); {
	case k.deltas:
		k.byRun(r)
	case op.Groups() > 0:
		k.byGroup(r, op, norm)
	default:
		s := &r.scratch
		for _, p := range k.products {
			s.products = append(s.products, p.of(r, 0))
		}
		r.Multiplier.MultiplyNormalized(r.Value(k.Value), norm, s.products...)
		clear(s.products) // so that the matrices can be freed
		s.products = s.products[:0]
	}
}

// of returns the product of one matrix of a stack.
func (p product) of(r *Runner, group int) matmul.Product {
	w := &r.pass.Weights.Of(p.linear).Matrices[group]
	product := matmul.Product{Matrix: w.Matrix, Bias: w.Bias, Out: r.Value(p.out), Scale: p.scale, Add: p.add}
	if p.activation != nil {
		product.Activation = activations[p.activation.Op.(graph.Activation)]
	}
	if p.factor != nil {
		factor := &r.pass.Weights.Of(p.factor).Matrices[group]
		product.Factor, product.FactorBias = factor.Matrix, factor.Bias
	}
	return product
}

func (k *multiply) byGroup(r *Runner, op graph.Linear, norm matmul.Normalizer) {
	s := &r.scratch
	for _, p := range k.products {
		for group := range op.Groups() {
			batch := matmul.Batch{Product: p.of(r, group), X: r.Value(k.Value)}
			if op.Heads > 0 {
				s.batches = append(s.batches, HeadBatch(batch, group, op.Heads))
			} else {
				s.batches = append(s.batches, r.Routing.Batch(batch, group, k.Dispatch != nil))
			}
		}
	}
	r.Multiplier.MultiplyBatches(norm, s.batches)
	clear(s.batches)
	s.batches = s.batches[:0]
}

// HeadBatch narrows a batch, whose X and Out are [tokens][heads][width], to one head.
func HeadBatch(b matmul.Batch, head, heads int) matmul.Batch {
	b.XStride, b.Stride = heads*b.Matrix.Columns, heads*b.Matrix.Rows
	b.Tokens = len(b.X) / b.XStride
	b.X, b.Out = b.X[head*b.Matrix.Columns:], b.Out[head*b.Matrix.Rows:]
	return b
}

// byRun multiplies each run of tokens by its own fine-tune's matrices.
func (k *multiply) byRun(r *Runner) {
	terms := r.scratch.terms[:0]
	for _, p := range k.products {
		x, out := r.Value(k.Value), r.Value(p.out)
		for _, run := range r.runs {
			terms = append(terms, Term{run.weights.Linear(p.linear), run.tokens, x, out})
			x, out = x[run.tokens*k.Value.Width:], out[run.tokens*p.out.Width:]
		}
	}
	r.MultiplyTerms(terms)
	clear(terms)
	r.scratch.terms = terms
}

// Term is a product for some tokens. X and Out go on to their buffers' ends.
type Term struct {
	*weights.Linear
	Tokens int
	X, Out []float32
}

// MultiplyTerms computes terms with their deltas. Neighbours with one base matrix must lie next to each
// other in their buffers, and share its product. A term without a delta gets the bits of a fused product.
func (r *Runner) MultiplyTerms(terms []Term) {
	s, size := &r.scratch, 0
	for _, t := range terms {
		if t.Down != nil {
			size += t.Tokens * t.Down.Rows
		}
	}
	s.lowRank = matmul.Grow(s.lowRank, size)
	lowRank, lastBase := s.lowRank, 0
	for i, t := range terms {
		if i > 0 && t.Matrix == terms[i-1].Matrix && t.Rows() == terms[i-1].Rows() {
			s.batches[lastBase].Tokens += t.Tokens
		} else {
			lastBase = len(s.batches)
			s.batches = t.appendBatch(s.batches, t.X, matmul.Product{Matrix: t.Matrix, Out: t.Out, Stride: t.Rows()})
		}
		if t.Added != nil && t.Tokens > 0 {
			added := matmul.Product{Matrix: t.Added, Out: t.Out[t.Matrix.Rows:], Stride: t.Rows()}
			s.batches = t.appendBatch(s.batches, t.X, added)
		}
		if t.Codes != nil {
			s.deltas = t.appendBatch(s.deltas, t.X, matmul.Product{Matrix: t.Codes, Out: t.Out, Add: true})
		}
		if t.Down != nil {
			s.batches = t.appendBatch(s.batches, t.X, matmul.Product{Matrix: t.Down, Out: lowRank})
			s.deltas = t.appendBatch(s.deltas, lowRank, matmul.Product{Matrix: t.Up, Out: t.Out, Add: true})
			lowRank = lowRank[t.Tokens*t.Down.Rows:]
		}
	}
	r.Multiplier.MultiplyBatches(nil, s.batches)
	r.Multiplier.MultiplyBatches(nil, s.deltas)
	clear(s.batches)
	clear(s.deltas)
	s.batches, s.deltas = s.batches[:0], s.deltas[:0]
	for _, t := range terms {
		for token := 0; token < t.Tokens && t.Bias != nil; token++ {
			simd.Add(t.Out[token*t.Rows():][:t.Rows()], t.Bias)
		}
	}
}

func (t Term) appendBatch(batches []matmul.Batch, x []float32, p matmul.Product) []matmul.Batch {
	return append(batches, matmul.Batch{Product: p, Tokens: t.Tokens, X: x, XStride: p.Matrix.Columns})
}
