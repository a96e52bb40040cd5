package offload

import (
	"cmp"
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
	block *graph.Block
	err   error
}

// Compile returns an error if the block has something that the kernels lack. It can then
// still run in package cpu, with the GPU for its products.
func Compile(b *graph.Block) (*Program, error) {
	return compile(lower.Whole(b), func(c *compiler) { c.Need(b.Output) })
}

func compile(part lower.Part, emit func(c *compiler)) (*Program, error) {
	c := &compiler{block: part.Block}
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
	switch op := n.Op.(type) {
	case graph.Activation, graph.Mul:
		if in, ok := c.gated(n); ok {
			c.expose(n, in)
		} else {
			c.inPlace(n, multiplyRows{n})
		}
	case graph.RoPE:
		if op.Group != 0 || op.Inverse {
			c.refuse(n)
		}
		c.inPlace(n, rotate{n})
	case graph.Keep:
		c.inPlace(n, keep{n})
	case graph.Recall:
		c.Emit(recall{n}, nil, lower.Write{Node: n})
	case graph.Gate, graph.Gain, graph.Scale:
		c.inPlace(n, multiplyRows{n})
	case graph.Norm:
		switch {
		case !isWhole(n):
			c.inPlace(n, normalizeGroups{n})
		case !c.residual(n):
			c.expose(n, input{Feed: lower.Feed{Value: n.Inputs[0], Norm: n}})
		}
	case graph.GroupNorm:
		c.inPlace(n, normalizeGroups{n})
	case graph.Combine:
		c.Emit(combine{n}, n.Inputs, lower.Write{Node: n})
	case graph.Conv, graph.Scan:
		if scan, _ := op.(graph.Scan); scan.KeyWidth > gpu.WidestScanKey {
			c.refuse(n)
		}
		c.Emit(recur{c.block, slices.Index(c.block.Recurrent, n)}, n.Inputs, lower.Write{Node: n})
	case graph.Hadamard:
		if op.Inverse || op.Block > gpu.LargestHadamard {
			c.refuse(n)
		}
		c.inPlace(n, hadamard{n})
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
		if op.SqrtSoftplus || len(n.Inputs) > 1 {
			c.refuse(n)
		}
		c.Emit(route{n}, nil, lower.Write{Node: n, From: n.Inputs[0]})
	case graph.Slice:
		c.Emit(slice{n}, n.Inputs, lower.Write{Node: n})
	default:
		if !c.residual(n) {
			c.refuse(n)
		}
	}
}

// inPlace emits a kernel that turns a node's first input into its value.
func (c *compiler) inPlace(n *graph.Node, k Kernel) {
	c.Emit(k, n.Inputs[1:], lower.Write{Node: n, From: n.Inputs[0]})
}

// expose emits a norm or an activation that no product takes in.
func (c *compiler) expose(n *graph.Node, in input) {
	c.Emit(expose{input: in, node: n, width: n.Width, routed: n.Routed}, in.reads(), lower.Write{Node: n})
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

func (c *compiler) attention(n *graph.Node) {
	op, in := n.Op.(graph.Attention), c.AttentionInputs(n)
	turnsApart := in.Keys.RoPE != nil && ropeOf(in.Queries.RoPE) != ropeOf(in.Keys.RoPE)
	if turnsApart || len(n.Inputs) > 2 && op.ValueWidth != op.KeyWidth {
		c.refuse(n)
		return
	}
	c.Need(in.Queries.Value, in.Keys.Value)
	c.Emit(&attend{node: n, queries: in.Queries, keys: in.Keys}, in.Reads, append(in.Writes, lower.Write{Node: n})...)
}

// ropeOf leaves out the number of heads, and the temperature.
func ropeOf(n *graph.Node) graph.RoPE {
	if n == nil {
		return graph.RoPE{}
	}
	op := n.Op.(graph.RoPE)
	op.Heads, op.Temperature = 0, graph.Temperature{}
	return op
}

// residual matches the end of a sublayer: a dense network's output and the experts', their scale, norm and
// ablation, the addition to the stream, and then a norm and a shift. Only the addition and one output are needed.
// It emits nothing unless it reports a match.
func (c *compiler) residual(n *graph.Node) bool {
	k, sum := &residual{node: n}, n
	if graph.Is[graph.Shift](sum) {
		k.shift, sum = sum, sum.Inputs[0]
	}
	if graph.Is[graph.Norm](sum) && (sum == n || c.Private(sum)) {
		k.streamNorm, sum = sum, sum.Inputs[0]
	}
	if !graph.Is[graph.Add](sum) || sum != n && !c.Private(sum) {
		return false
	}
	k.ablate, k.branch = lower.Peel[graph.Ablate](c.Patterns, sum.Inputs[1])
	k.branchNorm, k.branch = lower.Peel[graph.Norm](c.Patterns, k.branch)
	if !c.Private(k.branch) || !isWhole(k.streamNorm) || !isWhole(k.branchNorm) {
		return false
	}
	if !c.takeTerms(k) {
		k.dense, k.combine, k.given, k.scale = nil, nil, k.branch, 1
	}
	stream := sum.Inputs[0]
	c.Need(stream)
	if k.isPlainAddition() {
		k.dense.outputs, k.dense.add = []*graph.Node{n}, true
		c.Emit(k.dense, k.dense.reads(), lower.Write{Node: n, From: stream})
		return true
	}
	var reads []*graph.Node
	if k.combine != nil {
		reads = slices.Clone(k.combine.Inputs)
	}
	if k.dense != nil {
		reads, k.dense.add = append(reads, k.dense.reads()...), k.given != nil
	}
	writes := []lower.Write{{Node: n, From: stream}}
	if k.given == k.branch { // which nothing else reads, so the kernel may change it
		reads = append(reads, k.branch)
	} else {
		writes = slices.Insert(writes, 0, lower.Write{Node: k.branch, From: k.given})
	}
	c.Emit(k, reads, writes...)
	return true
}

// isWhole reports whether a norm, which may be nil, covers whole rows.
func isWhole(n *graph.Node) bool { return n == nil || n.Op.(graph.Norm).Width == n.Width }

// takeTerms reports whether the branch is at most one product, one Combine and one other value, under one scale.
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
		case term.Node != k.branch && k.given == nil:
			k.given = term.Node
		default:
			return false
		}
	}
	return true
}
