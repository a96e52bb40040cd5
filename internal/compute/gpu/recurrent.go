package gpu

import (
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/simd"
)

// State is where a sequence has its recurrent state on one GPU, in the CPU's layout.
type State struct {
	// A step reads Before, unless it begins the sequence, and writes After, which may be none. The two must differ.
	Before, After Memory
	// Record, if not none, takes what Queue.Record is given.
	Record Memory
}

// Conv is a causal convolution of each channel. X and Out are [tokens][Width], and Out may be none.
type Conv struct {
	X, Out Memory
	// Weights is [Taps][Width]. Bias may be none.
	Weights, Bias Memory
	Width, Taps   int
}

// Convolve takes the batch's states, from some float on, past its tokens.
func (q *Queue) Convolve(b *Batch, c Conv, stateAt int) {
	threads := rowThreads(c.Width)
	shape := grid(b.Shape.Tokens, ceilDivide(c.Width, threads), 1, threads, 0)
	launch(q, kernel{"recurrent", "convolve"}, shape, struct {
		tokens, spans, x, out, weights, bias cuda.Address
		stateAt                              int64
		width, taps                          int32
	}{
		b.tokens.at, b.spans.at, c.X.at, c.Out.at, c.Weights.at, c.Bias.at,
		int64(stateAt), int32(c.Width), int32(c.Taps),
	})
}

// Scan is Mamba-2, or with Rates gated DeltaNet. Its fields are those of graph.Scan. Out and Skip may be none.
type Scan struct {
	X                     Rows
	Steps, Rates, Out     Memory
	Decay, StepBias, Skip Memory
	Queries, Keys, Values int
	Heads, KeyHeads       int
	Tiled                 bool
	KeyWidth, ValueWidth  int
}

const scanThreads = 4 * lanes

// WidestScanKey is the largest KeyWidth whose strip of a state fits in shared memory.
const WidestScanKey = (maxSharedFloats - 2*scanThreads) / simd.ScanStrip

// Scan takes the batch's states, from some float on, past its tokens.
func (q *Queue) Scan(b *Batch, s Scan, stateAt int) {
	strips, shared := ceilDivide(s.ValueWidth, simd.ScanStrip), 2*scanThreads+s.KeyWidth*simd.ScanStrip
	launch(q, kernel{"recurrent", "scan"}, grid(b.Shape.spans, s.Heads, strips, scanThreads, shared), struct {
		spans, x, steps, rates, out, decay, stepBias, skip   cuda.Address
		stateAt                                              int64
		width, queries, keys, values                         int32
		heads, keyHeads, tiled, keyWidth, valueWidth, unused int32
	}{
		b.spans.at, s.X.at, s.Steps.at, s.Rates.at, s.Out.at, s.Decay.at, s.StepBias.at, s.Skip.at, int64(stateAt),
		int32(s.X.Stride), int32(s.Queries), int32(s.Keys), int32(s.Values),
		int32(s.Heads), int32(s.KeyHeads), flag(s.Tiled), int32(s.KeyWidth), int32(s.ValueWidth), 0,
	})
}

// Record copies each span's rows of x to its State.Record, if it has one. They go after so many floats for
// each of its tokens.
func (q *Queue) Record(b *Batch, x Rows, before int) {
	if !b.Shape.records {
		return
	}
	launch(q, kernel{"recurrent", "record"}, grid(b.Shape.Tokens, 1, 1, rowThreads(x.Stride), 0), struct {
		tokens, spans, x cuda.Address
		width, before    int32
	}{b.tokens.at, b.spans.at, x.at, int32(x.Stride), int32(before)})
}
