package cpu

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/model/graph"
)

// Program is part of a block as steps. Whatever is fused, a value has the same bits.
type Program = lower.Program[Kernel]

// Kernel is the work of one step.
type Kernel interface {
	fmt.Stringer
	run(r *Runner)
}

// Options adjusts Compile.
type Options struct {
	// Observed are the sites whose inputs Pass.Observe sees.
	Observed []*graph.Site
	// Deltas lets each span have weights of its own, and a matrix have a Delta. Nothing is then
	// fused into a product, since that would come between a base's product and its delta's.
	Deltas bool
	// Images lets an embedding take Pass.Images.
	Images bool
}

type compiler struct {
	*lower.Builder[Kernel]
	Options
	block *graph.Block
	trim  *trim
}

// Compile lowers part of a block.
func Compile(part lower.Part, o Options) *Program {
	for _, site := range o.Observed {
		part.Visible = append(slices.Clip(part.Visible), site.Input)
	}
	if o.Images {
		part.Visible = append(slices.Clip(part.Visible), part.Block.TokenRows())
	}
	c := &compiler{Options: o, block: part.Block}
	c.Builder = lower.NewBuilder[Kernel](part, c.lower)
	for _, n := range part.Given {
		c.observe(n)
	}
	c.Need(part.Wanted...)
	if part.InPlace && c.trim == nil {
		c.emitTrim()
	}
	p := c.Finish()
	for i, step := range p.Steps {
		if t, ok := step.Kernel.(*trim); ok {
			t.live = p.LiveAfter(i)
		}
	}
	return p
}

func (c *compiler) observe(n *graph.Node) {
	for _, site := range c.Observed {
		if site.Input == n {
			c.Emit(observe{site}, []*graph.Node{n})
		}
	}
}

func (c *compiler) emitTrim() {
	c.trim = &trim{}
	c.Emit(c.trim, nil)
}

// lower emits the steps that make a value, with all that they can take in.
func (c *compiler) lower(n *graph.Node) {
	made := []*graph.Node{n}
	switch n.Op.(type) {
	case graph.Linear:
		made = c.products(n)
	case graph.Activation, graph.Mul:
		c.activation(n)
	case graph.Add, graph.Scale, graph.Combine:
		c.sum(n)
	case graph.Attention:
		c.attention(n)
	case graph.Conv, graph.Scan, graph.Pool, graph.CompressedAttention:
		c.recurrence(n)
	case graph.StreamWeights:
		c.inPlace(n, &byRow{n, weighStreams{n}})
	case graph.Collapse:
		c.Emit(&byRow{n, collapse{n}}, n.Inputs, lower.Write{Node: n})
	case graph.Expand:
		c.inPlace(n, &byRow{n, expand{n}})
	case graph.Clamp:
		c.inPlace(n, &byRow{n, clamp{n}})
	case graph.Gate:
		c.inPlace(n, &byRow{n, gate{n}})
	case graph.GroupNorm:
		c.inPlace(n, &byRow{n, normalizeGroups{n}})
	case graph.Embed:
		c.Emit(lookUp{n}, nil, lower.Write{Node: n})
	case graph.Keep:
		c.inPlace(n, keep{n})
	case graph.Recall:
		c.Emit(recall{n}, nil, lower.Write{Node: n})
	case graph.Gain:
		c.inPlace(n, &byRow{n, gain{n}})
	case graph.Slice:
		c.Emit(&byRow{n, slice{n}}, n.Inputs, lower.Write{Node: n})
	case graph.Dispatch:
		c.Emit(dispatch{n}, n.Inputs, lower.Write{Node: n})
	case graph.Route:
		c.inPlace(n, route{n})
	case graph.RoPE:
		c.inPlace(n, rotate{n})
	case graph.Norm:
		c.inPlace(n, &byRow{n, normalize{n}})
	case graph.Hadamard:
		c.inPlace(n, &byRow{n, hadamard{n}})
	case graph.Shift:
		c.inPlace(n, &byRow{n, shift{n}})
	case graph.Standardize:
		c.inPlace(n, &byRow{n, standardize{n}})
	case graph.Ablate:
		c.inPlace(n, &byRow{n, ablate{n}})
	default:
		panic(fmt.Sprintf("cpu: the value %s is neither given nor computed", n))
	}
	if c.Images && n == c.block.TokenRows() {
		c.Emit(placeImages{n}, made)
	}
	for _, n := range made {
		c.observe(n)
	}
}

// inPlace emits a kernel that turns a node's first input into its value.
func (c *compiler) inPlace(n *graph.Node, k Kernel) {
	c.Emit(k, n.Inputs[1:], lower.Write{Node: n, From: n.Inputs[0]})
}

func (c *compiler) feed(n *graph.Node) lower.Feed {
	if c.Deltas {
		return lower.Feed{Value: n.Inputs[0]}
	}
	return c.Feed(n.Inputs[0])
}

// fuses reports whether a value is a product that its reader's step can compute on the way.
func (c *compiler) fuses(n *graph.Node) bool {
	op, ok := n.Op.(graph.Linear)
	return ok && op.Heads == 0 && !c.Deltas && c.Private(n) && !c.Done(n)
}

// products computes n in one round with the other matrices of its input, and returns them all.
func (c *compiler) products(n *graph.Node) []*graph.Node {
	linears := slices.DeleteFunc(c.Siblings(n), func(sibling *graph.Node) bool {
		return sibling != n && (c.Done(sibling) || c.fuses(sibling) && takesInProducts(c.Readers(sibling)[0]))
	})
	m := &multiply{Feed: c.feed(n), deltas: c.Deltas}
	var writes []lower.Write
	for _, linear := range linears {
		m.products = append(m.products, product{out: linear, linear: linear})
		writes = append(writes, lower.Write{Node: linear})
	}
	c.Emit(m, m.Reads(), writes...)
	return linears
}

func takesInProducts(n *graph.Node) bool {
	switch n.Op.(type) {
	case graph.Activation, graph.Mul, graph.Add, graph.Scale:
		return true
	}
	return false
}

// activation takes in the products of a feed-forward network's gate and up matrices, where it can.
func (c *compiler) activation(n *graph.Node) {
	g, ok := c.Gated(n)
	switch {
	case ok && c.fuses(g.Gate) && (g.Up == nil || c.fuses(g.Up) && g.Up.Inputs[0] == g.Gate.Inputs[0]):
		m := &multiply{Feed: c.feed(g.Gate)}
		m.products = []product{{out: n, linear: g.Gate, activation: g.Activation, factor: g.Up}}
		c.Emit(m, m.Reads(), lower.Write{Node: n})
	case ok:
		c.Emit(&byRow{n, activate{g}}, []*graph.Node{g.Up}, lower.Write{Node: n, From: g.Gate})
	default:
		c.inPlace(n, &byRow{n, mul{n}})
	}
}

// sum adds up a value's terms in one buffer, which is the stream's own where that is the first.
func (c *compiler) sum(n *graph.Node) {
	terms := c.Terms(n)
	kernels := make([]Kernel, len(terms))
	reads := make([][]*graph.Node, len(terms))
	var from *graph.Node
	for i, term := range terms {
		switch x := term.Node; {
		case graph.Is[graph.Combine](x) && (x == n || c.Private(x)):
			kernels[i], reads[i] = &byRow{n, combine{term, i > 0}}, x.Inputs
		case c.fuses(x):
			m := &multiply{Feed: c.feed(x), products: []product{{out: n, linear: x, scale: term.Scale, add: i > 0}}}
			kernels[i], reads[i] = m, m.Reads()
		case i > 0:
			kernels[i], reads[i] = &byRow{n, add{term}}, []*graph.Node{x}
		default:
			from = x
			if term.Scale != 1 || len(terms) == 1 {
				kernels[i] = &byRow{n, scale{term.Scale}}
			}
		}
	}
	// All that the terms read comes first, since some of that reads the stream.
	c.Need(from)
	c.Need(slices.Concat(reads...)...)
	writes := []lower.Write{{Node: n, From: from}}
	for i, k := range kernels {
		if k == nil {
			continue
		}
		if writes == nil {
			reads[i] = append(slices.Clip(reads[i]), n)
		}
		c.Emit(k, reads[i], writes...)
		writes = nil
	}
}

// recurrence needs all of a span's tokens, so the unwanted ones go only after the block's last.
func (c *compiler) recurrence(n *graph.Node) {
	index := slices.Index(c.block.Recurrent, n)
	var k Kernel = recur{c.block, index}
	if n == c.block.Compressed() {
		k = attendCompressed{recur{c.block, index}}
	}
	c.Emit(k, n.Inputs, lower.Write{Node: n})
	if index == len(c.block.Recurrent)-1 && (c.block.Route == nil || !c.Done(c.block.Route)) {
		c.emitTrim()
	}
}

// attention stores keys and values in the round that normalizes and rotates them.
func (c *compiler) attention(n *graph.Node) {
	in := c.AttentionInputs(n)
	c.Need(in.Queries.Value, in.Keys.Value)
	c.Emit(&store{node: n, queries: in.Queries, keys: in.Keys}, in.Reads, in.Writes...)
	if c.block.Route == nil || !c.Done(c.block.Route) { // a routing cannot be trimmed
		c.emitTrim()
	}
	c.Emit(attend{n}, n.Inputs[:1], lower.Write{Node: n})
}
