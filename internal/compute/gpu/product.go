package gpu

import (
	"cmp"

	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
)

const (
	tileSlots = 8
	wideSlots = 4 * tileSlots
	chunk     = 256
)

// Rows is a float vector for each token, and with GroupStride for each head too. Strides are in floats.
type Rows struct {
	Memory
	Stride, GroupStride int
}

type rowsArgument struct {
	start               cuda.Address
	stride, groupStride int32
}

func (r Rows) argument() rowsArgument {
	return rowsArgument{r.at, int32(r.Stride), int32(r.GroupStride)}
}

// Norm is an RMS norm of the first Width values, or if Centered a layer norm. The zero value is none.
type Norm struct {
	Weight, Bias Memory
	Epsilon      float32
	Width        int
	Centered     bool
}

type normArgument struct {
	weight, bias      cuda.Address
	epsilon           float32
	width, centred, _ int32
}

func (n Norm) argument() normArgument {
	return normArgument{
		weight: n.Weight.at, bias: n.Bias.at,
		epsilon: n.Epsilon, width: int32(n.Width), centred: flag(n.Centered),
	}
}

// Activation is a nonlinearity.
type Activation int32

// The activations. GELU is the tanh form.
const (
	SiLU Activation = iota + 1
	GELU
	ExactGELU
	SquaredReLU
	ClampedSiLU
	ClampedPlusOne
)

// Input is what products multiply: Rows through Norm and Activation, times Factor, which lies as they do.
type Input struct {
	Rows
	Tokens     int
	Norm       Norm
	Activation Activation
	Factor     Memory
	// FactorActivation is applied to the Factor first.
	FactorActivation Activation
	// Heads, if not 0, is the number of groups, each of which has its own matrix in a stack.
	Heads int
	// With Routing, Tokens is not used, and the outputs have a row for each slot. So does the
	// input, unless Gather says that it has one for each token.
	Routing *Routing
	Gather  bool
}

// Output is where a product goes, with its bias, which has the rows of each matrix of a stack in turn.
type Output struct {
	Weights *Weights
	Bias    Memory
	Rows
	Add bool
}

type slots struct{ padded, count int32 }

type feedArgument struct {
	factor                       cuda.Address
	norm                         normArgument
	columns                      int32
	activation, factorActivation Activation
	aligned                      int32
}

// isAligned reports whether the kernels can read 8 columns at a time.
func (in Input) isAligned(columns int) bool {
	starts := in.at | in.Factor.at | in.Norm.Weight.at | in.Norm.Bias.at
	return starts%16 == 0 && (in.Stride|in.GroupStride)%4 == 0 && (columns|in.Norm.Width)%8 == 0
}

func (in Input) feed(columns int) feedArgument {
	return feedArgument{
		in.Factor.at, in.Norm.argument(), int32(columns), in.Activation, in.FactorActivation,
		flag(in.isAligned(columns)),
	}
}

type prepareArguments struct {
	x          rowsArgument
	picks, out cuda.Address
	feed       feedArgument
	slots      slots
	size, _    int32
}

type jobArgument struct {
	weights, bias cuda.Address
	out           rowsArgument
	rows, add     int32
}

type productArguments struct {
	jobs           [3]jobArgument
	input, choices cuda.Address
	slots          slots
	blocks, _      int32
	levels         levels
}

// bundleSlots returns how many slots a block should take, where a matrix has about that many tokens.
func bundleSlots(tokens int) int {
	if tokens > 2*tileSlots {
		return wideSlots
	}
	return tileSlots
}

// Multiply computes products of one input. Neighbours of one type share a launch.
func (q *Queue) Multiply(in Input, outputs ...Output) {
	bundle, choices := bundleSlots(in.Tokens), Memory{}
	if r := in.Routing; r != nil {
		in.Tokens, bundle, choices = r.Slots(), r.bundleSlots, r.choices.Memory
	}
	padded, columns := ceilDivide(in.Tokens, bundle)*bundle, outputs[0].Weights.columns
	s, total, prepared := slots{int32(padded), int32(in.Tokens)}, padded*cmp.Or(in.Heads, 1), -1
	for len(outputs) > 0 {
		l := outputs[0].Weights.layout
		var jobs [3]jobArgument
		count, rows := 0, 0
		for ; count < min(len(jobs), len(outputs)) && outputs[count].Weights.layout == l; count++ {
			o := outputs[count]
			jobs[count] = jobArgument{o.Weights.memory.at, o.Bias.at, o.argument(), int32(o.Weights.rows), flag(o.Add)}
			rows = max(rows, o.Weights.rows)
		}
		outputs = outputs[count:]
		if q.multiplyLone(in, l, jobs, columns) {
			continue
		}
		if l.rounding != prepared {
			prepared = l.rounding
			q.prepare(in, s, total, columns, prepared)
		}
		k, shape := q.productLaunch(l, bundle, total/bundle, ceilDivide(rows, panel.Rows), count, columns)
		launch(q, k, shape, productArguments{
			jobs: jobs, input: q.input.at, choices: choices.at, slots: s,
			blocks: int32(ceilDivide(columns, l.columns)), levels: l.levels,
		})
	}
}

func (q *Queue) prepare(in Input, s slots, total, columns, rounding int) {
	floats := ceilDivide(columns, panel.Unit) * panel.Unit
	if rounding > 0 {
		floats = columns / rounding * inputBytes(rounding, tileSlots) / tileSlots / 4
	}
	q.prepareInto(q.Grow(&q.input, total*floats), in, s, total, columns, rounding)
}

// plainRows is the rounding that leaves floats in rows, and not in a product's tiles.
const plainRows = -1

func (q *Queue) prepareInto(out Memory, in Input, s slots, total, columns, rounding int) {
	const threads = 256
	a := prepareArguments{x: in.argument(), out: out.at, feed: in.feed(columns), slots: s, size: int32(rounding)}
	if in.Gather {
		a.picks = in.Routing.picks.at
	}
	blockThreads := min(threads, ceilDivide(columns, chunk)*lanes)
	shape := grid(total, ceilDivide(columns, 8*threads), 1, blockThreads, reductionFloats)
	launch(q, kernel{"rows", "prepare"}, shape, a)
}
