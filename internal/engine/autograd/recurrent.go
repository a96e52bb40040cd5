package autograd

import (
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/model/graph"
)

func (t *Tape) throughConv(n *graph.Node) {
	g, atInput := t.take(n), t.bufferFor(n)
	recurrent.ConvGradient(t.Pool, n, t.pass.Weights.Of(n).Recurrence, atInput, g)
	t.release(g)
	t.accumulate(n.Inputs[0], atInput)
}

func (t *Tape) throughScan(n *graph.Node) {
	span := recurrent.Span{Node: n, Weights: t.pass.Weights.Of(n).Recurrence, Tokens: t.tokens}
	var atInputs [3][]float32
	for i, input := range n.Inputs {
		span.Inputs[i], atInputs[i] = t.Value(input), t.soFar(input)
	}
	g := t.take(n)
	t.scan.Add(t.Pool, &span, atInputs, g)
	t.release(g)
}

func (t *Tape) throughGate(n *graph.Node) {
	inputs, logits, width := t.Value(n.Inputs[0]), t.Value(n.Inputs[1]), n.Inputs[1].Width
	atLogits := t.bufferFor(n.Inputs[1])
	t.inPlace(n, func(thread int, g []float32, row int) {
		x, slopes, factors := inputs[row*n.Width:][:n.Width], atLogits[row*width:][:width], t.Scratch(thread, width)
		simd.Sigmoid(factors, logits[row*width:])
		cpu.Gate(g, factors)
		simd.Affine(slopes, factors, -1, -1)
		if width == 1 {
			slopes[0] *= simd.Dot(g, x)
		} else {
			simd.Multiply(slopes, g)
			simd.Multiply(slopes, x)
		}
	})
	t.accumulate(n.Inputs[1], atLogits)
}

func (t *Tape) throughGroupNorm(n *graph.Node, op graph.GroupNorm) {
	norms, inputs, width := t.pass.Weights.Of(n).GroupNorms, t.Value(n.Inputs[0]), n.Width/op.Groups
	all := t.take(n)
	t.eachRow(all, width, func(thread int, g []float32, group int) {
		throughOneNorm(&norms[group%op.Groups], g, inputs[group*width:][:width], t.Scratch(thread, width))
	})
	t.accumulate(n.Inputs[0], all)
}
