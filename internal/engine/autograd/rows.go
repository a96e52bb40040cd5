package autograd

import (
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
)

func (t *Tape) throughNorm(n *graph.Node, op graph.Norm) {
	norm, inputs := t.pass.Weights.Of(n).Norm, t.Value(n.Inputs[0])
	stride, all := n.Width/op.Heads, t.take(n)
	t.eachRow(all, stride, func(thread int, g []float32, head int) {
		throughOneNorm(norm, g[:op.Width], inputs[head*stride:][:op.Width], t.Scratch(thread, op.Width))
	})
	t.accumulate(n.Inputs[0], all)
}

// throughOneNorm takes g back through the norm of one vector x.
func throughOneNorm(norm *weights.Norm, g, x, scratch []float32) {
	perWidth := 1 / float32(len(x))
	simd.Multiply(g, norm.Weight)
	if norm.Centered {
		simd.Affine(g, g, -simd.Sum(g)*perWidth, 1)
		simd.Affine(scratch, x, -simd.Sum(x)*perWidth, 1)
		x = scratch
	}
	// The output does not change with the length of x, so g loses its part along x.
	variance := simd.Dot(x, x)*perWidth + norm.Epsilon
	simd.Affine(scratch, x, 0, -simd.Dot(g, x)*perWidth/variance)
	simd.Add(g, scratch)
	simd.Affine(g, g, 0, float32(1/math.Sqrt(float64(variance))))
}

// isGated reports whether a Mul's first input is an activation that nothing else reads. Its value is then not kept.
func isGated(n *graph.Node) bool {
	return graph.Is[graph.Activation](n.Inputs[0]) && len(n.Inputs[0].Readers) == 1
}

func (t *Tape) throughMul(n *graph.Node) {
	if isGated(n) {
		t.throughActivation(n, n.Inputs[0], n.Inputs[1])
		return
	}
	g := t.take(n)
	for i, input := range n.Inputs {
		own, other := t.clone(g), t.Value(n.Inputs[1-i])
		t.eachRow(own, n.Width, func(_ int, x []float32, row int) { simd.Multiply(x, other[row*n.Width:]) })
		t.accumulate(input, own)
	}
	t.release(g)
}

// throughActivation is for a node that is an activation, times up unless that is nil.
func (t *Tape) throughActivation(n, activation, up *graph.Node) {
	gate := activation.Inputs[0]
	g := t.take(n)
	arguments, atGate := t.Value(gate), t.bufferFor(gate)
	t.eachRow(atGate, n.Width, func(thread int, x []float32, row int) {
		y, g := t.Scratch(thread, n.Width), g[row*n.Width:][:n.Width]
		copy(x, arguments[row*n.Width:])
		copy(y, x)
		cpu.Activate(activation, y)
		toSlopes(activation.Op.(graph.Activation), x, y)
		simd.Multiply(x, g)
		if up != nil {
			simd.Multiply(x, t.Value(up)[row*n.Width:])
			simd.Multiply(g, y)
		}
	})
	t.accumulate(gate, atGate)
	if up == nil {
		t.release(g)
	} else {
		t.accumulate(up, g)
	}
}

// toSlopes replaces each x with the slope there of a nonlinearity, whose value is y.
func toSlopes(f graph.Activation, x, y []float32) {
	switch f {
	case graph.SiLU:
		toSigmoidSlopes(x, y, 1, 0)
	case graph.GELU:
		linear := float32(2 * math.Sqrt2 / math.SqrtPi)
		toSigmoidSlopes(x, y, linear, linear*0.044715)
	case graph.ClampedSiLU:
		for i, v := range x {
			toSigmoidSlopes(x[i:i+1], y[i:], simd.SwiGLUAlpha, 0)
			if v > simd.SwiGLULimit {
				x[i] = 0
			}
		}
	case graph.ClampedPlusOne:
		for i, v := range x {
			x[i] = 1
			if v*v > simd.SwiGLULimit*simd.SwiGLULimit {
				x[i] = 0
			}
		}
	case graph.SquaredReLU:
		for i, v := range x {
			x[i] = 2 * max(v, 0)
		}
	case graph.ExactGELU:
		for i, v := range x {
			z := float64(v) / math.Sqrt2
			x[i] = float32(math.Erfc(-z)/2 + z*math.Exp(-z*z)/math.SqrtPi)
		}
	}
}

// toSigmoidSlopes is for y = x × sigmoid(linear × x + cubic × x³).
func toSigmoidSlopes(x, y []float32, linear, cubic float32) {
	y, cubic = y[:len(x)], 3*cubic
	for i, v := range x {
		square := v * v
		if square < 0x1p-60 {
			x[i] = 0.5
			continue
		}
		sigmoid := y[i] / v
		x[i] = sigmoid + y[i]*(1-sigmoid)*(linear+cubic*square)
	}
}

func (t *Tape) throughClamp(n *graph.Node, op graph.Clamp) {
	t.inPlace(n, func(_ int, g []float32, row int) {
		for i, v := range t.rowOf(n.Inputs[0], row) {
			if v < op.Low || v > op.High {
				g[i] = 0
			}
		}
	})
}

func (t *Tape) throughSlice(n *graph.Node, op graph.Slice) {
	g := t.take(n)
	offset := 0
	for i, input := range n.Inputs {
		part := op.Ranges[i]
		t.eachRow(t.soFar(input), input.Width/op.Heads, func(_ int, x []float32, head int) {
			simd.Add(x[part.First:][:part.Width], g[head*n.Width/op.Heads+offset:])
		})
		offset += part.Width
	}
	t.release(g)
}

func (t *Tape) throughRoPE(n *graph.Node, op graph.RoPE) {
	back := t.pass.Weights.Of(n).RopeFor(t.pass.Long).Transposed(t.tokens)
	t.inPlace(n, func(_ int, g []float32, token int) {
		for head := range slices.Chunk(g, n.Width/op.Heads) {
			cpu.Rotate(back, &op, head, token, t.pass.Layout)
		}
	})
}
