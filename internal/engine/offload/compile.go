package offload

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/model/graph"
)

// Program is a block, or a part of one, as launches.
type Program = lower.Program[Kernel]

// Kernel is the work of one step.
type Kernel interface {
	fmt.Stringer
	launch(d *Device)
}

type compiler struct {
	*lower.Builder[Kernel]
	err error
}

// Compile returns an error if the block has something that the kernels lack. It can then
// still run in package cpu, with the GPU for its products.
func Compile(b *graph.Block) (*Program, error) {
	if b.Attention == nil {
		return nil, errors.New("the GPU runs no block without attention")
	}
	return compile(lower.Whole(b), func(c *compiler) { c.Need(b.Output) })
}

func compile(part lower.Part, emit func(c *compiler)) (*Program, error) {
	c := &compiler{}
	c.Builder = lower.NewBuilder[Kernel](part, c.lower)
	emit(c)
	if c.err != nil {
		return nil, c.err
	}
	return c.Finish(), nil
}

func (c *compiler) refuse(n *graph.Node) {
	c.err = cmp.Or(c.err, fmt.Errorf("the GPU has no kernel for %s in this place", n))
}

func (c *compiler) lower(n *graph.Node) {
	if c.err != nil {
		return
	}
	if in, ok := c.standalone(n); ok {
		c.Emit(expose{input: in, node: n, width: n.Width, routed: n.Routed}, in.reads(), lower.Write{Node: n})
		return
	}
	switch op := n.Op.(type) {
	case graph.Hadamard:
		if op.Inverse || op.Block > gpu.LargestHadamard {
			c.refuse(n)
		}
		c.Emit(hadamard{n}, nil, lower.Write{Node: n, From: n.Inputs[0]})
	case graph.Linear:
		linears := slices.DeleteFunc(c.Siblings(n), c.Done)
		m := &multiply{input: c.input(n), linears: linears}
		var writes []lower.Write
		for _, linear := range linears {
			m.outputs = append(m.outputs, linear)
			writes = append(writes, lower.Write{Node: linear})
		}
		c.Emit(m, m.reads(), writes...)
	case graph.Attention:
		c.attention(n)
	case graph.Route:
		if op.Scales != "" || len(n.Inputs) > 1 {
			c.refuse(n)
		}
		c.Emit(route{n}, nil, lower.Write{Node: n, From: n.Inputs[0]})
	case graph.Slice:
		if n.Routed {
			c.refuse(n)
		}
		c.Emit(slice{n}, n.Inputs, lower.Write{Node: n})
	default:
		c.residual(n)
	}
}

// input returns what a Linear's product does on the way in. The GPU applies the activation there,
// and not on the way out of the product before it.
func (c *compiler) input(linear *graph.Node) input {
	x := linear.Inputs[0]
	if in, ok := c.gated(x); ok && c.Private(x) && linear.Op.(graph.Linear).Heads == 0 {
		return in
	}
	return input{Feed: c.Feed(x)}
}

func (c *compiler) gated(x *graph.Node) (input, bool) {
	gated, ok := c.Gated(x)
	in := input{Feed: lower.Feed{Value: gated.Gate}, activation: gated.Activation}
	if ok && gated.Up != nil {
		in.factorActivation, in.factor = lower.Peel[graph.Activation](c.Patterns, gated.Up)
	}
	return in, ok
}

// standalone matches a norm or an activation that no product takes in, since a rotation comes between.
func (c *compiler) standalone(n *graph.Node) (input, bool) {
	if !slices.ContainsFunc(n.Readers, graph.Is[graph.Hadamard]) {
		return input{}, false
	}
	if graph.Is[graph.Norm](n) && isWhole(n) {
		return input{Feed: lower.Feed{Value: n.Inputs[0], Norm: n}}, true
	}
	return c.gated(n)
}

func (c *compiler) attention(n *graph.Node) {
	op, in := n.Op.(graph.Attention), c.AttentionInputs(n)
	unusual := op.Shared || op.Bidirectional && op.Window > 0
	if unusual || ropeOf(in.Queries) != ropeOf(in.Keys) || len(n.Inputs) > 2 && op.ValueWidth != op.KeyWidth {
		c.refuse(n)
		return
	}
	c.Need(in.Queries.Value, in.Keys.Value)
	c.Emit(&attend{node: n, queries: in.Queries, keys: in.Keys}, in.Reads, append(in.Writes, lower.Write{Node: n})...)
}

// ropeOf leaves out the number of heads, and the temperature.
func ropeOf(p lower.Placed) graph.RoPE {
	if p.RoPE == nil {
		return graph.RoPE{}
	}
	op := p.RoPE.Op.(graph.RoPE)
	op.Heads, op.Temperature = 0, graph.Temperature{}
	return op
}

// residual matches the end of a sublayer: a dense network's output and the experts', their scale, norm and
// ablation, the addition to the stream, and then a norm and a shift. Only the addition and one output are needed.
func (c *compiler) residual(n *graph.Node) {
	k, sum := &residual{node: n}, n
	if graph.Is[graph.Shift](sum) {
		k.shift, sum = sum, sum.Inputs[0]
	}
	if graph.Is[graph.Norm](sum) && (sum == n || c.Private(sum)) {
		k.streamNorm, sum = sum, sum.Inputs[0]
	}
	if !graph.Is[graph.Add](sum) || sum != n && !c.Private(sum) {
		c.refuse(n)
		return
	}
	k.ablate, k.branch = lower.Peel[graph.Ablate](c.Patterns, sum.Inputs[1])
	k.branchNorm, k.branch = lower.Peel[graph.Norm](c.Patterns, k.branch)
	if !c.Private(k.branch) || !isWhole(k.streamNorm) || !isWhole(k.branchNorm) || !c.takeTerms(k) {
		c.refuse(n)
		return
	}
	stream := sum.Inputs[0]
	c.Need(stream)
	if k.isPlainAddition() {
		k.dense.outputs, k.dense.add = []*graph.Node{n}, true
		c.Emit(k.dense, k.dense.reads(), lower.Write{Node: n, From: stream})
		return
	}
	var reads []*graph.Node
	if k.combine != nil {
		reads = slices.Clone(k.combine.Inputs)
	}
	if k.dense != nil {
		reads = append(reads, k.dense.reads()...)
	}
	c.Emit(k, reads, lower.Write{Node: k.branch}, lower.Write{Node: n, From: stream})
}

// isWhole reports whether a norm, which may be nil, covers whole rows.
func isWhole(n *graph.Node) bool { return n == nil || n.Op.(graph.Norm).Width == n.Width }

// takeTerms reports whether the branch is at most one product and one Combine, under one scale.
func (c *compiler) takeTerms(k *residual) bool {
	terms := c.Terms(k.branch)
	k.scale = terms[0].Scale
	for _, term := range terms {
		op, isLinear := term.Node.Op.(graph.Linear)
		switch {
		case term.Scale != k.scale || !c.Private(term.Node) || c.Done(term.Node):
			return false
		case isLinear && op.Groups() == 0 && k.dense == nil:
			k.dense = &multiply{
				input: c.input(term.Node), linears: []*graph.Node{term.Node}, outputs: []*graph.Node{k.branch},
			}
		case graph.Is[graph.Combine](term.Node) && k.combine == nil:
			k.combine = term.Node
		default:
			return false
		}
	}
	return true
}
