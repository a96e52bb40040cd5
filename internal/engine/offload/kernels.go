package offload

import (
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/model/graph"
)

// input is a Feed, or a value through an activation and times a factor, which may have an activation too.
type input struct {
	lower.Feed
	activation, factor, factorActivation *graph.Node
}

func (in input) reads() []*graph.Node { return append(in.Reads(), in.factor) }

// on returns the input in the current block, for a product without groups.
func (in input) on(d *Device) gpu.Input {
	own := gpu.Input{Rows: d.rows(in.Value), Tokens: d.tokens(), Norm: d.norm(in.Norm)}
	own.Activation, own.FactorActivation = activationOf(in.activation), activationOf(in.factorActivation)
	if in.factor != nil {
		own.Factor = d.values[in.factor.ID]
	}
	return own
}

var activations = map[graph.Activation]gpu.Activation{
	graph.SiLU: gpu.SiLU, graph.GELU: gpu.GELU, graph.ExactGELU: gpu.ExactGELU, graph.SquaredReLU: gpu.SquaredReLU,
	graph.ClampedSiLU: gpu.ClampedSiLU, graph.ClampedPlusOne: gpu.ClampedPlusOne,
}

// activationOf returns none for nil.
func activationOf(n *graph.Node) gpu.Activation {
	if n == nil {
		return 0
	}
	return activations[n.Op.(graph.Activation)]
}

// expose writes an input as a node's rows, or without one to Device.exposed.
type expose struct {
	input
	node   *graph.Node
	width  int
	routed bool
}

func (k expose) String() string { return lower.Describe("expose", k.Norm, k.activation, k.factor) }

func (k expose) launch(d *Device) {
	in, to := k.on(d), d.exposed
	if k.routed {
		in.Routing = &d.routing
	}
	if k.node != nil {
		to = d.values[k.node.ID]
	}
	d.Expose(to, in, k.width)
}

// multiplyRows is a Mul, a Gate, a Gain or a Scale.
type multiplyRows struct{ node *graph.Node }

func (k multiplyRows) String() string { return lower.Describe(k.node.String(), k.node.Inputs...) }

func (k multiplyRows) launch(d *Device) {
	n, factors := k.node, gpu.Rows{Memory: d.constantsOf(k.node).weight}
	if len(n.Inputs) > 1 {
		factors = d.rows(n.Inputs[1])
	}
	d.MultiplyRows(d.rows(n), factors, d.count(n), graph.Is[graph.Gate](n))
}

type keep struct{ node *graph.Node }

func (k keep) String() string { return lower.Describe("keep", k.node.Inputs[1]) }

func (k keep) launch(d *Device) {
	from := k.node.Inputs[1]
	d.Copy(d.carriedFrom(k.node.Op.(graph.Keep).First), d.rows(from), d.tokens(), from.Width)
}

type recall struct{ node *graph.Node }

func (recall) String() string { return "recall" }

func (k recall) launch(d *Device) {
	d.Copy(d.rows(k.node), d.carriedFrom(k.node.Op.(graph.Recall).First), d.tokens(), k.node.Width)
}

func (d *Device) carriedFrom(first int) gpu.Rows {
	return gpu.Rows{Memory: d.running.Carried().Plus(first), Stride: d.carried}
}

// normalizeGroups is a GroupNorm, or a Norm of each head.
type normalizeGroups struct{ node *graph.Node }

func (k normalizeGroups) String() string { return lower.Describe("normalize groups", k.node) }

func (k normalizeGroups) launch(d *Device) {
	n, x := k.node, d.rows(k.node)
	switch op := n.Op.(type) {
	case graph.Norm:
		x.GroupStride = n.Width / op.Heads
		d.NormalizeGroups(x, d.count(n), d.norm(n), 0)
	case graph.GroupNorm:
		x.GroupStride = n.Width / op.Groups
		norm := gpu.Norm{Weight: d.constantsOf(n).weight, Epsilon: op.Epsilon, Width: x.GroupStride}
		d.NormalizeGroups(x, d.count(n), norm, norm.Width)
	}
}

// combine is a Combine whose sum does not go to the stream.
type combine struct{ node *graph.Node }

func (k combine) String() string { return lower.Describe("combine", k.node.Inputs[0]) }

func (k combine) launch(d *Device) {
	d.AddResidual(gpu.Residual{
		Out: d.values[k.node.ID], Tokens: d.tokens(), Width: k.node.Width,
		Routing: &d.routing, Experts: d.values[k.node.Inputs[0].ID], Scale: 1,
	})
}

type hadamard struct{ node *graph.Node }

func (hadamard) String() string { return "hadamard" }

func (k hadamard) launch(d *Device) {
	n := k.node
	d.Hadamard(d.values[n.ID], d.constantsOf(n).weight, d.count(n), n.Width, n.Op.(graph.Hadamard).Block)
}

// multiply is products of one input. Each goes to one of outputs, or with add onto it.
type multiply struct {
	input
	linears, outputs []*graph.Node
	add              bool
}

func (k *multiply) String() string {
	name := "multiply"
	if k.add {
		name = "multiply and add"
	}
	return lower.Describe(name, k.covered()...)
}

func (k *multiply) covered() []*graph.Node {
	return append([]*graph.Node{k.Norm, k.Dispatch, k.activation, k.factor, k.factorActivation}, k.linears...)
}

func (k *multiply) launch(d *Device) {
	op := k.linears[0].Op.(graph.Linear)
	in := k.on(d)
	in.Heads = op.Heads
	if op.Experts > 0 {
		in.Routing, in.Gather = &d.routing, k.Dispatch != nil
	}
	var outputs []gpu.Output
	for i, n := range k.linears {
		w := d.block.weights.Linear(n)
		out := gpu.Output{
			Weights: gpu.Of(w.Matrix), Bias: d.constantsOf(n).bias, Rows: d.rows(k.outputs[i]), Add: k.add,
		}
		if op.Heads > 0 {
			in.GroupStride, out.GroupStride = w.Matrix.Columns, w.Matrix.Rows
		}
		outputs = append(outputs, out)
	}
	d.Multiply(in, outputs...)
}

// turning returns none for nil.
func (d *Device) turning(rope *graph.Node) gpu.Turning {
	if rope == nil {
		return gpu.Turning{}
	}
	op, tables := rope.Op.(graph.RoPE), d.constantsOf(rope)
	return gpu.Turning{
		Usual: tables.rope, Stretched: tables.longRope, At: op.Offset, Adjacent: op.Kind == graph.RopeAdjacent,
		Growth: op.Temperature.Growth, Period: op.Temperature.Period,
	}
}

// rotate is a RoPE whose value is needed on its own.
type rotate struct{ node *graph.Node }

func (k rotate) String() string { return lower.Describe("rotate", k.node.Inputs...) }

func (k rotate) launch(d *Device) {
	heads := k.node.Op.(graph.RoPE).Heads
	d.Rotate(d.running, d.values[k.node.ID], heads, k.node.Width/heads, d.turning(k.node))
}

type attend struct {
	node          *graph.Node
	queries, keys lower.Placed
}

func (k *attend) String() string {
	return lower.Describe("attend", k.queries.Norm, k.queries.RoPE, k.keys.Norm, k.keys.RoPE)
}

func (k *attend) launch(d *Device) {
	op := k.node.Op.(graph.Attention)
	h := gpu.Heads{
		Cache: CacheOf(d.block.graph(), d.running.CacheType()), PageAt: d.block.PageAt, Out: d.values[k.node.ID],
		Queries: d.values[k.node.Inputs[0].ID], Keys: d.values[k.node.Inputs[1].ID],
		QueryNorm: d.norm(k.queries.Norm), KeyNorm: d.norm(k.keys.Norm),
		Turning: d.turning(k.queries.RoPE), KeysAreTurned: k.keys.RoPE == nil,
		Scale: op.Scale, Window: op.Window, Bidirectional: op.Bidirectional, Sinks: d.constantsOf(k.node).bias,
		WholeImages: op.WholeImages,
	}
	if len(k.node.Inputs) > 2 {
		h.Values = d.values[k.node.Inputs[2].ID]
	}
	d.Attend(d.running, h)
}

type route struct{ node *graph.Node }

func (route) String() string { return "route" }

func (k route) launch(d *Device) {
	op := k.node.Op.(graph.Route)
	d.Route(&d.routing, gpu.Router{
		Count: op.Count, Used: op.Used, Groups: op.Groups, GroupsUsed: op.GroupsUsed,
		Sigmoid: op.Sigmoid, Normalized: op.Normalized, Scale: op.Scale,
		Bias: d.constantsOf(k.node).bias, Scales: d.constantsOf(k.node).weight,
	}, d.values[k.node.ID], d.tokens())
}

type slice struct{ node *graph.Node }

func (k slice) String() string { return lower.Describe("slice", k.node.Inputs...) }

func (k slice) launch(d *Device) {
	op := k.node.Op.(graph.Slice)
	to := gpu.Rows{Memory: d.values[k.node.ID], Stride: k.node.Width / op.Heads}
	for i, input := range k.node.Inputs {
		part := op.Ranges[i]
		from := gpu.Rows{Memory: d.values[input.ID].Plus(part.First), Stride: input.Width / op.Heads}
		d.Copy(to, from, d.count(k.node)*op.Heads, part.Width)
		to.Memory = to.Plus(part.Width)
	}
}

// residual is the steps from a sublayer's last products to the stream. All but node and branch may be nil.
type residual struct {
	node, branch       *graph.Node
	dense              *multiply
	combine, given     *graph.Node // the second is a term that earlier steps make, or the whole branch
	scale              float32
	branchNorm, ablate *graph.Node
	streamNorm, shift  *graph.Node
}

func (k *residual) isPlainAddition() bool {
	return *k == residual{node: k.node, branch: k.branch, dense: k.dense, scale: 1}
}

func (k *residual) String() string {
	var nodes []*graph.Node
	if k.dense != nil {
		nodes = k.dense.covered()
	}
	nodes = append(nodes, k.given, k.combine, k.branchNorm, k.ablate, k.streamNorm, k.shift)
	return lower.Describe("residual", nodes...)
}

func (k *residual) launch(d *Device) {
	e := gpu.Residual{
		Out: d.values[k.branch.ID], Hidden: d.values[k.node.ID], Tokens: d.tokens(), Width: k.node.Width,
		Dense: k.dense != nil || k.given != nil, Scale: k.scale,
		Output: d.norm(k.branchNorm), Stream: d.norm(k.streamNorm), Add: d.constantsOf(k.shift).weight,
	}
	if k.dense != nil {
		k.dense.launch(d)
	}
	if k.combine != nil {
		e.Routing, e.Experts = &d.routing, d.values[k.combine.Inputs[0].ID]
	}
	if k.ablate != nil {
		e.Remove, e.RemoveScale = d.constantsOf(k.ablate).weight, k.ablate.Op.(graph.Ablate).Scale
	}
	d.AddResidual(e)
}
