package gpu

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
)

// CheckKernels compares with plain arithmetic those that a short pass through a block does not reach.
func (q *Queue) CheckKernels() error {
	random := rand.New(rand.NewPCG(3, 3))
	checks := []func(*rand.Rand) error{
		q.checkSums, q.checkMoves, q.checkHadamard, q.checkActivations, q.checkFactor, q.checkScores, q.checkGradients,
	}
	for _, t := range matmul.CacheTypes {
		checks = append(checks, func(random *rand.Rand) error { return q.checkAttention(random, t) })
	}
	for _, check := range checks {
		wrong := check(random)
		if err := cmp.Or(q.Err(), wrong); err != nil {
			return err
		}
	}
	return nil
}

func agreeIn(what any, got, want []float32, share float64) error {
	if err := Agree(got, want, share); err != nil {
		return fmt.Errorf("in %v, %w", what, err)
	}
	return nil
}

// square is a Panels of one panel, with its spare row.
func square(random *rand.Rand) []float32 { return ExactInputs(random, (side+1)*side) }

// gram returns leftᵀ right.
func gram(left, right []float32) []float32 {
	product := make([]float32, (side+1)*side)
	for i := range side * side {
		for k := range side {
			product[i] += left[k*side+i/side] * right[k*side+i%side]
		}
	}
	return product
}

// checkSums takes its sum out of a larger matrix, which also checks the copying of rows.
func (q *Queue) checkSums(random *rand.Rand) error {
	left, right, got := square(random), square(random), square(random)
	a, b, sum := q.NewPanels(side, side), q.NewPanels(side, side), q.NewPanels(2*side, side).Part(side, 2*side, 0, side)
	q.Put(a, left)
	q.Put(b, right)
	q.AddProduct(sum, a, b, 3, Replaced)
	q.AddProduct(sum, a, b, -2, Whole)
	q.Get(got, sum)
	want, rounded := gram(left, right)[:side*side], square(random)
	q.Clear(sum.memory, 4*side*side)
	q.AddRoundedProduct(sum, a, b, Whole)
	q.Get(rounded, sum)
	return cmp.Or(agreeIn("a sum of products", got, want, 1e-4), agreeIn("a covariance", rounded, want, roundedShare))
}

// checkMoves exposes two rows, adds the second to the first, and gathers them into panels.
func (q *Queue) checkMoves(random *rand.Rand) error {
	const width = side + 5
	x, rows, picks := ExactInputs(random, 2*width), q.Zeros(4*2*width), q.Zeros(4*2)
	Upload(q, picks, []int32{1, 0})
	q.Expose(rows, Input{Rows: Rows{Memory: q.Constant(x), Stride: width}, Tokens: 2}, width)
	q.Add(rows, picks.Plus(1), All(rows.Plus(width), 1, width).Times(3))
	both, panels := All(rows, 2, width), q.NewPanels(side, 2*side)
	both.Picks, both.Scales = picks, q.Constant([]float32{2, -1})
	q.GatherPanels(panels, both)

	got, want, squares := make([]float32, (side+1)*2*side), make([]float32, (side+1)*2*side), make([]float32, 2)
	for column, second := range x[width:] {
		first, at := x[column]+3*second, column/side*(side+1)*side+column%side
		want[at], want[at+side] = 2*second, -first
		squares[0], squares[1] = squares[0]+first*first, squares[1]+second*second
	}
	q.Get(got, panels)
	return cmp.Or(agreeIn("gathered rows", got, want, 1e-5),
		agreeIn("rows' norms", q.Squares(rows, 2, width), squares, 1e-5))
}

func (q *Queue) checkHadamard(random *rand.Rand) error {
	const block, width = 64, 128
	want, signs := ExactInputs(random, width), ExactInputs(random, width)
	rows := q.Constant(want)
	q.Hadamard(rows, q.Constant(signs), 1, width, block)
	simd.Multiply(want, signs)
	simd.Hadamard(want, block)
	return agreeIn("a rotation", q.Rows(All(rows, 1, width)), want, 1e-5)
}

// checkActivations takes those that a block's check lacks, on values past their limits.
func (q *Queue) checkActivations(random *rand.Rand) error {
	plain := map[Activation]func([]float32){
		GELU: simd.GELU, ExactGELU: simd.ExactGELU, SquaredReLU: simd.SquaredReLU, ClampedSiLU: simd.ClampedSiLU,
	}
	for _, activation := range slices.Sorted(maps.Keys(plain)) {
		x := ExactInputs(random, 2*side)
		simd.Affine(x, x, 0, 8)
		rows, out := q.Constant(x), q.Zeros(4*side)
		q.Expose(out, Input{
			Rows: Rows{Memory: rows}, Tokens: 1, Activation: activation,
			Factor: rows.Plus(side), FactorActivation: ClampedPlusOne,
		}, side)
		want, factor := x[:side], x[side:]
		plain[activation](want)
		simd.ClampedPlusOne(factor)
		simd.Multiply(want, factor)
		if err := agreeIn("an activation", q.Rows(All(out, 1, side)), want, 1e-4); err != nil {
			return err
		}
	}
	return nil
}

func (q *Queue) checkFactor(random *rand.Rand) error {
	x, identity := square(random), make([]float32, side*side)
	want := gram(x, x)
	for i := range side {
		want[i*side+i] += side
		identity[i*side+i] = 1
	}
	factor, inverse, u, v := q.NewPanels(side, side), q.NewPanels(side, side), square(random), square(random)
	q.Put(factor, want)
	q.FactorSquare(factor, inverse)
	q.Get(u, factor)
	q.Get(v, inverse)
	return cmp.Or(agreeIn("a factor", gram(u, u), want[:side*side], 1e-4),
		agreeIn("a factor's inverse", gram(v, gram(want, v)), identity, 1e-4))
}

func logSoftmax(x []float32) []float32 {
	var total float64
	for _, v := range x {
		total += math.Exp(float64(v))
	}
	logs := make([]float32, len(x))
	for i, v := range x {
		logs[i] = v - float32(math.Log(total))
	}
	return logs
}

func exp(x float32) float32 { return float32(math.Exp(float64(x))) }

func (q *Queue) checkScores(random *rand.Rand) error {
	const vocabulary, target, top = 700, 3, 601
	logits, base := ExactInputs(random, vocabulary), ExactInputs(random, vocabulary)
	logits[top], base[top+1] = 2, 2
	s := q.Compare(q.Constant(logits), q.Constant(base), []int32{target}, vocabulary)[0]
	own, wanted := logSoftmax(logits), logSoftmax(base)
	var divergence float32
	for i, v := range wanted {
		divergence += exp(v) * (v - own[i])
	}
	got := []float32{
		float32(s.Loss), float32(s.BaseLoss), float32(s.Divergence), float32(s.Top - top), float32(s.BaseTop - top),
	}
	return agreeIn("a KL divergence", got, []float32{-own[target], -wanted[target], divergence, 0, 1}, 1e-4)
}

// The checks of attention have one head.
const (
	checkedWidth = 32
	checkedScale = 0.2
)

// plainAttention appends one query's result.
func plainAttention(out, query, keys, values []float32) []float32 {
	scores, result := make([]float32, len(keys)/checkedWidth), make([]float32, checkedWidth)
	for i, key := range keys {
		scores[i/checkedWidth] += checkedScale * key * query[i%checkedWidth]
	}
	for position, score := range logSoftmax(scores) {
		for i := range result {
			result[i] += exp(score) * values[position*checkedWidth+i]
		}
	}
	return append(out, result...)
}

// checkAttention fills some positions on both sides of a segment's end, and leaves zeros between them and the first.
// It goes there with a thread block for all segments, and with one for each.
func (q *Queue) checkAttention(random *rand.Rand, t gguf.Type) error {
	const tokens, late = 4, segmentPositions - 2
	c := Cache{Type: t, Heads: 1, Group: 1, KeyWidth: checkedWidth, ValueWidth: checkedWidth}
	var pages []Memory
	for range ceilDivide(late+tokens, matmul.PagePositions) {
		pages = append(pages, q.Zeros(c.PageBytes()))
	}
	const size = tokens * checkedWidth
	keys, values := make([]float32, (late+tokens)*checkedWidth), make([]float32, (late+tokens)*checkedWidth)
	var b Batch
	for step, position := range []int{0, late, late} {
		at, queries := position*checkedWidth, ExactInputs(random, size)
		copy(keys[at:], ExactInputs(random, size))
		copy(values[at:], ExactInputs(random, size))
		q.Set(&b, Caches{c}, []Span{{Pages: pages, Position: position, Tokens: tokens}}, nil, nil)
		b.Shape.segments[0], b.Shape.few[0] = step/2*2, step == 1
		h := Heads{
			Queries: q.Constant(queries), Keys: q.Constant(keys[at:][:size]), Values: q.Constant(values[at:][:size]),
			Cache: c, Out: q.Zeros(4 * size), Scale: checkedScale,
		}
		q.Attend(&b, h)
		got := make([]float32, size)
		Download(q, got, h.Out)
		var want []float32
		for first := 0; first < size; first += checkedWidth {
			end := at + first + checkedWidth
			want = plainAttention(want, queries[first:], keys[:end], values[:end])
		}
		if err := agreeIn("attention in "+t.String(), got, want, 2e-2); err != nil {
			return err
		}
	}
	return nil
}

// checkGradients holds them to differences.
func (q *Queue) checkGradients(random *rand.Rand) error {
	const size, step = 3 * checkedWidth, 0.05
	g := Gradients{
		Cache: Cache{Heads: 1, Group: 1, KeyWidth: checkedWidth, ValueWidth: checkedWidth}, Scale: checkedScale,
		Queries: ExactInputs(random, size), Keys: ExactInputs(random, size), Values: ExactInputs(random, size),
		AtOut:     ExactInputs(random, size),
		AtQueries: make([]float32, size), AtKeys: make([]float32, size), AtValues: make([]float32, size),
	}
	loss := func() (sum float32) {
		g.Out = g.Out[:0]
		for end := checkedWidth; end <= size; end += checkedWidth {
			g.Out = plainAttention(g.Out, g.Queries[end-checkedWidth:], g.Keys[:end], g.Values[:end])
		}
		for i, v := range g.Out {
			sum += v * g.AtOut[i]
		}
		return sum
	}
	var want []float32
	for _, x := range [][]float32{g.Queries, g.Keys, g.Values} {
		for i, v := range x {
			x[i] = v + step
			above := loss()
			x[i] = v - step
			want = append(want, (above-loss())/(2*step))
			x[i] = v
		}
	}
	loss()
	q.Differentiate(g)
	return agreeIn("attention's gradients", slices.Concat(g.AtQueries, g.AtKeys, g.AtValues), want, 1e-2)
}
