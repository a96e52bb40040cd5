// Package autograd takes a gradient back through a block. It runs the block again, keeps the values
// that the gradients need, and walks the nodes backwards. Its results do not depend on the thread count.
package autograd

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// Tape keeps its buffers from block to block.
type Tape struct {
	*cpu.Runner
	pass      Pass
	tokens    int
	gradients [][]float32 // by node ID, until the node has passed its own on
	free      [][]float32
	caches    cpu.Caches
	tiles     []attentionTiles // for each thread
	scan      recurrent.ScanGradient
}

// Pass is one chunk at one block.
type Pass struct {
	// Weights must have their transposes: see Repacker.
	Weights *weights.Block
	// These are as in package cpu.
	Images    []cpu.Given
	Layout    softtoken.Layout
	Rows      []float32
	IDs       []int32
	Separator int32
	Long      bool
	// Carried are the floats of Keep and Recall after the last block. AtCarried is the gradient at them so far.
	Carried, AtCarried []float32
	// AtInput, if not nil, gets the gradient at the block's input, which may be wider than its output. It may be Rows.
	AtInput []float32
	// Queue, if not nil, takes the gradients of attention.
	Queue *gpu.Queue
	// Observe sees the gradient at the output of each matrix but a router, and of the tokens' embedding.
	Observe func(Gradient)
	// Learn, if not nil, sees what the gradients of the weights are made from: those of each norm,
	// and of each matrix but a router.
	Learn func(Factors)
}

// Factors are a node's first input, and the gradient at its output. They may be neither kept nor changed.
type Factors struct {
	Node            *graph.Node
	Input, AtOutput []float32
	// Starts has, for a Routed node, each expert's first row, and then the number of rows.
	Starts []int
}

func (t *Tape) showFactors(n *graph.Node, g []float32) {
	if t.pass.Learn != nil {
		t.pass.Learn(Factors{n, t.Value(n.Inputs[0]), g, t.Routing.Starts})
	}
}

// Gradient is that at the output of one tensor. It may be neither kept nor changed.
type Gradient struct {
	Tensor string
	Values []float32 // [rows][Width]
	Width  int
	// Tokens, if not nil, says which token each row belongs to, in a stack of experts.
	Tokens []int32
}

// New returns a tape that runs blocks on a runner.
func New(r *cpu.Runner) *Tape {
	return &Tape{
		Runner: r, caches: cpu.Caches{}, tiles: make([]attentionTiles, r.Pool.Threads()),
	}
}

// Backward replaces g, the gradient at a block's output, with that at its input if it has one.
func (t *Tape) Backward(p Pass, g []float32) error {
	block := p.Weights.Graph
	t.pass, t.tokens = p, len(g)/block.Output.Width
	defer func() { t.pass = Pass{} }() // so that the weights can be freed
	if err := t.recompute(block); err != nil {
		return err
	}
	t.gradients = make([][]float32, len(block.Nodes))
	t.accumulate(block.Output, t.clone(g))
	for _, n := range slices.Backward(block.Nodes) {
		if t.gradients[n.ID] != nil && n != block.Input {
			t.through(n)
		}
	}
	if block.Input != nil {
		atInput := t.take(block.Input)
		if p.AtInput != nil {
			g = p.AtInput
		}
		copy(g, atInput)
		t.release(atInput)
	}
	return nil
}

// recompute leaves out whatever only leads to the block's output, such as its last product.
func (t *Tape) recompute(block *graph.Block) error {
	part := lower.Part{Block: block}
	if block.Input != nil {
		part.Given = []*graph.Node{block.Input}
	}
	for _, n := range block.Nodes {
		part.Wanted = append(part.Wanted, neededBy(n)...)
		if t.pass.Learn != nil && graph.Is[graph.Linear](n) {
			part.Wanted = append(part.Wanted, n.Inputs[0])
		}
	}
	// The cache is unrounded even for a quantized model, or the outputs would not fit the weights.
	span := cpu.Span{Span: matmul.Span{Cache: t.caches.For(block, gguf.F32), Tokens: t.tokens}, Long: t.pass.Long}
	p := t.pass
	span.Layout = p.Layout
	t.Run(cpu.Compile(part, cpu.Options{Images: p.Images != nil}), cpu.Pass{
		Weights: p.Weights, Rows: p.Rows, IDs: p.IDs, Carried: p.Carried, Separator: p.Separator,
		Spans: []cpu.Span{span}, Images: p.Images,
	})
	return t.Err()
}

// neededBy returns the values that a node's gradient is made from.
func neededBy(n *graph.Node) []*graph.Node {
	switch n.Op.(type) {
	case graph.Norm, graph.GroupNorm, graph.Activation, graph.Gate, graph.Scan, graph.Pool, graph.Clamp,
		graph.StreamWeights, graph.Collapse, graph.Expand:
		return n.Inputs
	case graph.Mul:
		if isGated(n) {
			return n.Inputs[1:]
		}
		return n.Inputs
	case graph.Attention, graph.CompressedAttention:
		return append(slices.Clone(n.Inputs), n)
	case graph.Route:
		return []*graph.Node{n}
	case graph.Combine:
		return n.Inputs[0].Inputs
	}
	return nil
}

// through passes a node's gradient on to its inputs.
func (t *Tape) through(n *graph.Node) {
	switch op := n.Op.(type) {
	case graph.Linear:
		t.throughLinears(n)
	case graph.Add:
		g := t.take(n)
		t.accumulate(n.Inputs[1], t.clone(g))
		t.accumulate(n.Inputs[0], g)
	case graph.Scale:
		t.inPlace(n, func(_ int, g []float32, _ int) { simd.Affine(g, g, 0, op.Factor) })
	case graph.Gain:
		factor := t.pass.Weights.Of(n).Scales[0]
		t.inPlace(n, func(_ int, g []float32, _ int) { simd.Affine(g, g, 0, factor) })
	case graph.Keep:
		t.throughKeep(n, op)
	case graph.Recall:
		t.throughRecall(n, op)
	case graph.Shift:
		t.accumulate(n.Inputs[0], t.take(n))
	case graph.Ablate: // it is its own transpose
		t.inPlace(n, func(thread int, g []float32, _ int) { t.Ablate(thread, g, op) })
	case graph.Hadamard: // its transpose is its inverse
		op.Inverse = !op.Inverse
		t.inPlace(n, func(_ int, g []float32, _ int) { op.Apply(g) })
	case graph.Norm:
		t.showFactors(n, t.gradients[n.ID])
		t.throughNorm(n, op)
	case graph.Activation:
		t.throughActivation(n, n, nil)
	case graph.Mul:
		t.throughMul(n)
	case graph.Gate:
		t.throughGate(n)
	case graph.GroupNorm:
		t.throughGroupNorm(n, op)
	case graph.Conv:
		t.throughConv(n)
	case graph.Scan:
		t.throughScan(n)
	case graph.Pool:
		t.throughPool(n)
	case graph.CompressedAttention:
		t.throughCompressed(n, op)
	case graph.StreamWeights:
		t.throughStreamWeights(n, op)
	case graph.Collapse:
		t.throughCollapse(n)
	case graph.Expand:
		t.throughExpand(n)
	case graph.Clamp:
		t.throughClamp(n, op)
	case graph.Slice:
		t.throughSlice(n, op)
	case graph.RoPE:
		t.throughRoPE(n, op)
	case graph.Attention:
		t.throughAttention(n, op)
	case graph.Route:
		t.throughRoute(n)
	case graph.Dispatch:
		t.throughDispatch(n)
	case graph.Combine:
		t.throughCombine(n)
	case graph.Embed:
		g := t.take(n)
		if op.By == graph.ByToken && op.Experts == 0 {
			t.pass.Observe(Gradient{Tensor: op.Table, Values: g, Width: n.Width})
		}
		t.release(g)
	default:
		panic(fmt.Sprintf("autograd: %s has no gradient", n))
	}
}

// inPlace is for a node of one input whose rows' gradients can be changed where they lie.
func (t *Tape) inPlace(n *graph.Node, change func(thread int, g []float32, row int)) {
	g := t.take(n)
	t.eachRow(g, n.Width, change)
	t.accumulate(n.Inputs[0], g)
}

func (t *Tape) eachRow(x []float32, width int, body func(thread int, x []float32, row int)) {
	t.Pool.Ranges(len(x)/width, cpu.RowsPerTask, func(thread, first, end int) {
		for row := first; row < end; row++ {
			body(thread, x[row*width:][:width], row)
		}
	})
}

// take returns a node's gradient, whose buffer is then the caller's.
func (t *Tape) take(n *graph.Node) []float32 {
	g := t.gradients[n.ID]
	t.gradients[n.ID] = nil
	return g
}

// accumulate adds to a node's gradient, and takes over the buffer.
func (t *Tape) accumulate(n *graph.Node, g []float32) {
	sum := t.gradients[n.ID]
	if sum == nil {
		t.gradients[n.ID] = g
		return
	}
	t.eachRow(sum, n.Width, func(_ int, x []float32, row int) { simd.Add(x, g[row*n.Width:]) })
	t.release(g)
}

// soFar returns a node's gradient to add to, which starts as zeros.
func (t *Tape) soFar(n *graph.Node) []float32 {
	if t.gradients[n.ID] == nil {
		t.gradients[n.ID] = t.bufferFor(n)
		clear(t.gradients[n.ID])
	}
	return t.gradients[n.ID]
}

func (t *Tape) bufferFor(n *graph.Node) []float32 {
	if n.Routed {
		return t.buffer(len(t.Routing.Tokens) * n.Width)
	}
	return t.buffer(t.tokens * n.Width)
}

// buffer returns the smallest free one that is large enough, or else a new one. Its contents are undefined.
func (t *Tape) buffer(size int) []float32 {
	at := slices.IndexFunc(t.free, func(free []float32) bool { return cap(free) >= size })
	if at < 0 {
		return matmul.Grow(nil, size)
	}
	found := t.free[at][:size]
	t.free = slices.Delete(t.free, at, at+1)
	return found
}

func (t *Tape) clone(x []float32) []float32 {
	clone := t.buffer(len(x))
	copy(clone, x)
	return clone
}

func (t *Tape) release(x []float32) {
	at, _ := slices.BinarySearchFunc(t.free, cap(x), func(free []float32, size int) int { return cap(free) - size })
	t.free = slices.Insert(t.free, at, x)
}
