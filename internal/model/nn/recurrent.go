package nn

import "github.com/zenlm/zq/internal/model/graph"

// StateSpace is the sizes of a Mamba-2 or a gated DeltaNet layer.
type StateSpace struct {
	// Heads of values, which are Inner numbers in all, share KeyHeads keys of KeyWidth numbers.
	Heads, Inner       int
	KeyHeads, KeyWidth int
	// Taps is the length of the convolution before the scan.
	Taps int
}

func (s StateSpace) keys() int { return s.KeyHeads * s.KeyWidth }

func (s StateSpace) scan() graph.Scan {
	return graph.Scan{Heads: s.Heads, KeyHeads: s.KeyHeads, KeyWidth: s.KeyWidth, ValueWidth: s.Inner / s.Heads}
}

// Conv is a causal convolution of each channel. order is that of the channels.
func (s Scope) Conv(x Value, name, module string, taps int, bias Presence, order Order) Value {
	form := Form{Name: module + ".weight", Shape: []int{x.Width(), 1, taps}, Order: order}
	op := graph.Conv{Taps: taps}
	weight := Tensor{Name: name, Shape: []int{taps, x.Width()}, Forms: s.forms(form), Float32: true}
	op.Weight, op.Bias = s.module(weight, module, bias)
	return s.model.add(op, x.Width(), x)
}

// vector declares a tensor that a checkpoint has as a bare vector, under its whole names.
func (s Scope) vector(t Tensor, stored string, order Order) string {
	size := 1
	for _, side := range t.Shape {
		size *= side
	}
	t.Name, t.Float32 = s.prefix+t.Name, true
	t.Forms = s.forms(Form{Name: stored, Shape: []int{size}, Order: order})
	return s.model.declare(t)
}

// ShortConv is LFM2's gated convolution, in the scope of its own module.
func ShortConv(b Scope, x Value, taps int) Value {
	width := x.Width()
	parts := b.FusedLinear(x, "shortconv.in_proj", "in_proj", []int{width, width, width}, Matrix{})
	x = b.Conv(parts[0].Mul(parts[2]), "shortconv.conv", "conv", taps, NoBias, Order{})
	return b.Linear(x.Mul(parts[1]), "shortconv.out_proj", "out_proj", width, Matrix{})
}

// Mamba2 is that layer, in the scope of its own module. Its B and C are the scan's keys and queries.
func Mamba2(b Scope, x Value, s StateSpace) Value {
	parts := b.FusedLinear(x, "ssm_in", "in_proj", []int{s.Inner, s.Inner + 2*s.keys(), s.Heads}, Matrix{})
	mixed := b.Conv(parts[1], "ssm_conv1d", "conv1d", s.Taps, OptionalBias, Order{}).Activate(graph.SiLU)

	op := s.scan()
	op.Keys, op.Queries = s.Inner, s.Inner+s.keys()
	op.StepBias = b.vector(Tensor{Name: "ssm_dt.bias", Shape: []int{s.Heads}}, "dt_bias", Order{})
	op.Decay = b.vector(Tensor{Name: "ssm_a", Shape: []int{1, s.Heads}, NegativeExp: true}, "A_log", Order{})
	op.Skip = b.vector(Tensor{Name: "ssm_d", Shape: []int{1, s.Heads}}, "D", Order{})
	y := parts[0].Activate(graph.SiLU).Mul(b.model.add(op, s.Inner, mixed, parts[2]))

	norm := graph.GroupNorm{Groups: s.KeyHeads, Epsilon: b.model.Epsilon}
	weight := Tensor{Name: "ssm_norm.weight", Shape: []int{s.Inner / s.KeyHeads, s.KeyHeads}}
	norm.Weight = b.vector(weight, "norm.weight", Order{})
	return b.Linear(b.model.add(norm, s.Inner, y), "ssm_out", "out_proj", x.Width(), Matrix{})
}

// DeltaNet describes a gated DeltaNet layer. A head's values are as many as its keys.
type DeltaNet struct {
	StateSpace
	// Grouped is the layout of Qwen3-Next, which stores all the projections of one key head together. Otherwise it
	// is that of Qwen3.5, whose heads llama.cpp reorders so that those of one key lie KeyHeads apart.
	Grouped bool
}

// headOrder returns GGUF's order of heads of some size, after so many runs that stay where they are.
func (d DeltaNet) headOrder(before, size int, across bool) Order {
	if d.Grouped || d.Heads == d.KeyHeads {
		return Order{}
	}
	o := Order{Size: size, Across: across}
	for run := range before {
		o.Runs = append(o.Runs, run)
	}
	for head := range d.Heads {
		o.Runs = append(o.Runs, before+head%d.KeyHeads*(d.Heads/d.KeyHeads)+head/d.KeyHeads)
	}
	return o
}

// deltaInputs are the projections of a layer's input. mixed has the queries, keys and values.
type deltaInputs struct{ mixed, gate, rate, step Value }

func (d DeltaNet) project(b Scope, x Value) (in deltaInputs) {
	widths := []int{2*d.keys() + d.Inner, d.Inner}
	// llama.cpp's converter now fuses each pair, which its older builds do not load.
	if b.Has("attn_qkv_gate") && !b.Has("attn_qkv") {
		parts := b.FusedLinear(x, "attn_qkv_gate", "", widths, Matrix{})
		in.mixed, in.gate = parts[0], parts[1]
	} else {
		in.mixed = b.Linear(x, "attn_qkv", "in_proj_qkv", widths[0],
			Matrix{Order: d.headOrder(2*d.KeyHeads, d.KeyWidth, false)})
		in.gate = b.Linear(x, "attn_gate", "in_proj_z", widths[1], Matrix{Order: d.headOrder(0, d.KeyWidth, false)})
	}
	if b.Has("ssm_beta_alpha") && !b.Has("ssm_beta") {
		parts := b.FusedLinear(x, "ssm_beta_alpha", "", []int{d.Heads, d.Heads}, Matrix{})
		in.rate, in.step = parts[0], parts[1]
	} else {
		in.rate = b.Linear(x, "ssm_beta", "in_proj_b", d.Heads, Matrix{Order: d.headOrder(0, 1, false)})
		in.step = b.Linear(x, "ssm_alpha", "in_proj_a", d.Heads, Matrix{Order: d.headOrder(0, 1, false)})
	}
	return in
}

func (d DeltaNet) projectGrouped(b Scope, x Value) (in deltaInputs) {
	share := d.Heads / d.KeyHeads
	// A key head has its query, its key, its heads' values and their gates.
	take := func(parts ...graph.Range) Matrix {
		f := Form{Name: "in_proj_qkvz.weight", Shape: []int{2*d.keys() + 2*d.Inner, x.Width()}}
		f.Order.Size = d.KeyWidth
		for _, part := range parts {
			for i := range d.KeyHeads * part.Width {
				f.Order.Runs = append(f.Order.Runs, i/part.Width*(2+2*share)+part.First+i%part.Width)
			}
		}
		return Matrix{Forms: []Form{f}}
	}
	in.mixed = b.Linear(x, "attn_qkv", "", 2*d.keys()+d.Inner,
		take(graph.Range{Width: 1}, graph.Range{First: 1, Width: 1}, graph.Range{First: 2, Width: share}))
	in.gate = b.Linear(x, "attn_gate", "", d.Inner, take(graph.Range{First: 2 + share, Width: share}))
	both := b.Linear(x, "ssm_ba", "in_proj_ba", 2*d.Heads, Matrix{})
	in.rate = Join(d.KeyHeads, Part{Of: both, Width: share})
	in.step = Join(d.KeyHeads, Part{Of: both, First: share, Width: share})
	return in
}

// GatedDeltaNet is that layer, in the scope of its own module.
func GatedDeltaNet(b Scope, x Value, d DeltaNet) Value {
	project := d.project
	if d.Grouped {
		project = d.projectGrouped
	}
	in := project(b, x)
	mixed := b.Conv(in.mixed, "ssm_conv1d", "conv1d", d.Taps, NoBias, d.headOrder(2*d.KeyHeads, d.KeyWidth, false))

	op, heads := d.scan(), d.headOrder(0, 1, true)
	op.Delta, op.Tiled, op.Keys, op.Values = true, !d.Grouped, d.keys(), 2*d.keys()
	op.StepBias = b.vector(Tensor{Name: "ssm_dt.bias", Shape: []int{d.Heads}}, "dt_bias", heads)
	op.Decay = b.vector(Tensor{Name: "ssm_a", Shape: []int{d.Heads}, NegativeExp: true}, "A_log", heads)
	y := b.model.add(op, d.Inner, mixed.Activate(graph.SiLU), in.step, in.rate)

	// This norm is stored as it is, whatever the model's NormShift.
	norm := graph.Norm{Heads: d.Heads, Width: op.ValueWidth, Epsilon: b.model.Epsilon}
	norm.Weight = b.vector(Tensor{Name: "ssm_norm.weight", Shape: []int{norm.Width}}, "norm.weight", Order{})
	y = in.gate.Activate(graph.SiLU).Mul(b.model.add(norm, d.Inner, y))
	return b.Linear(y, "ssm_out", "out_proj", x.Width(), Matrix{Order: d.headOrder(0, op.ValueWidth, true)})
}
