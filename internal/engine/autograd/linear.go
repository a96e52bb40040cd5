package autograd

import (
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/model/graph"
)

// throughLinears waits until the walk reaches the first of the Linears that share an input, and
// then sums their transposed products in order.
func (t *Tape) throughLinears(n *graph.Node) {
	op, input := n.Op.(graph.Linear), n.Inputs[0]
	linears := n.Siblings()
	if n != linears[0] {
		return
	}
	if !op.Router {
		t.observe(linears)
	}
	sum := t.bufferFor(input)
	for i, linear := range linears {
		g := t.take(linear)
		if !op.Router {
			t.showFactors(linear, g)
		}
		t.multiplyTransposed(linear, g, sum, i > 0)
		t.release(g)
	}
	t.accumulate(input, sum)
}

func (t *Tape) multiplyTransposed(n *graph.Node, g, out []float32, add bool) {
	op, stack := n.Op.(graph.Linear), t.pass.Weights.Of(n).Matrices
	if op.Groups() == 0 {
		t.Multiplier.Multiply(g, matmul.Product{Matrix: stack[0].Transposed, Out: out, Add: add})
		return
	}
	var batches []matmul.Batch
	for group, w := range stack {
		batch := matmul.Batch{Product: matmul.Product{Matrix: w.Transposed, Out: out, Add: add}, X: g}
		if op.Heads > 0 {
			batches = append(batches, cpu.HeadBatch(batch, group, op.Heads))
		} else {
			batches = append(batches, t.Routing.Batch(batch, group, false))
		}
	}
	t.Multiplier.MultiplyBatches(nil, batches)
}

// observe shows the gradients of some Linears. Neighbours that are parts of one fused tensor are shown as one.
func (t *Tape) observe(linears []*graph.Node) {
	for len(linears) > 0 {
		name, count, width := linears[0].Op.(graph.Linear).Weight, 0, 0
		for count < len(linears) && linears[count].Op.(graph.Linear).Weight == name {
			width += linears[count].Width
			count++
		}
		parts := linears[:count]
		linears = linears[count:]
		if count == 1 {
			t.show(parts[0], t.gradients[parts[0].ID])
			continue
		}
		fused := t.buffer(t.tokens * width)
		t.eachRow(fused, width, func(_ int, x []float32, row int) {
			for _, part := range parts {
				x = x[copy(x, t.gradients[part.ID][row*part.Width:][:part.Width]):]
			}
		})
		t.pass.Observe(Gradient{Tensor: name, Values: fused, Width: width})
		t.release(fused)
	}
}

func (t *Tape) show(linear *graph.Node, g []float32) {
	shown := Gradient{Tensor: linear.Op.(graph.Linear).Weight, Values: g, Width: linear.Width}
	if linear.Routed {
		shown.Tokens = t.Routing.Tokens
	}
	t.pass.Observe(shown)
}
