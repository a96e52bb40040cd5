package nn

import (
	"cmp"
	"math"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
)

// FeedForward describes a gated network. With the zero Activation it is a SwiGLU.
type FeedForward struct {
	Width      int
	Activation graph.Activation
	Bias       Presence
	// Limit, if not 0, is the most that the gate's outputs count for, and the up matrix's in either direction.
	Limit float32
	// Suffix ends the GGUF names, as "_shexp" does those of shared experts.
	Suffix string
	// Gate, Up and Down are the modules, where they are not Llama's.
	Gate, Up, Down string
	// GateUp, if not "", is a module with the rows of the gate and then those of the up matrix.
	// It is the usual form unless Gate is given too.
	GateUp string
}

// GLU is a gated feed-forward network, in the scope of its own module.
func GLU(b Scope, x Value, f FeedForward) Value {
	half := func(name, module, usual string, first int) Value {
		m := Matrix{Bias: f.Bias}
		if module != "" {
			m.Forms = []Form{{Name: weightOf(module), Shape: []int{f.Width, x.Width()}}}
		}
		if f.GateUp != "" {
			m.Forms = append(m.Forms, Form{
				Name: f.GateUp + ".weight", Shape: []int{2 * f.Width, x.Width()},
				Period: 2 * f.Width, First: first, Take: f.Width,
			})
		}
		return b.Linear(x, name+f.Suffix, cmp.Or(module, usual), f.Width, m)
	}
	gate := half("ffn_gate", f.Gate, "gate_proj", 0)
	up := half("ffn_up", f.Up, "up_proj", f.Width)
	return f.down(b, gated(gate, up, f.Activation, f.Limit), x.Width())
}

// weightOf returns the name of a module's weight, in each of its spellings.
func weightOf(module string) string { return strings.ReplaceAll(module, "|", ".weight|") + ".weight" }

func gated(gate, up Value, f graph.Activation, limit float32) Value {
	if limit != 0 {
		gate = gate.model.add(graph.Clamp{Low: float32(math.Inf(-1)), High: limit}, gate.Width(), gate)
		up = up.model.add(graph.Clamp{Low: -limit, High: limit}, up.Width(), up)
	}
	return gate.Activate(f).Mul(up)
}

// MLP is a feed-forward network without a gate, in the scope of its own module.
func MLP(b Scope, x Value, f FeedForward) Value {
	up := b.Linear(x, "ffn_up"+f.Suffix, cmp.Or(f.Up, "up_proj"), f.Width, Matrix{Bias: f.Bias})
	return f.down(b, up.Activate(f.Activation), x.Width())
}

func (f FeedForward) down(b Scope, x Value, width int) Value {
	return b.Linear(x, "ffn_down"+f.Suffix, cmp.Or(f.Down, "down_proj"), width, Matrix{Bias: f.Bias})
}

// GateShared scales the output y of a shared expert by a gate that reads x. Like a router, that is never rounded.
func GateShared(b Scope, x, y Value, module string) Value {
	form := Form{Name: module + ".weight", Shape: []int{1, x.Width()}}
	t := Tensor{Name: "ffn_gate_inp_shexp", Shape: []int{x.Width()}, Forms: b.forms(form)}
	weight, _ := b.module(t, module, NoBias)
	return y.Gate(b.model.add(graph.Linear{Weight: weight, Rows: 1, Columns: x.Width(), Router: true}, 1, x))
}

// Experts describes a mixture of networks. With the zero Activation they are SwiGLUs.
type Experts struct {
	graph.Router
	// Width is that of one expert.
	Width int
	// RouterModule is "gate" unless it is given.
	RouterModule string
	// GateUp and Down, if given, are further names of the tensors that hold all experts, with gate and up fused.
	GateUp, Down string
	// ScoreBias, if not "", is the stored name of an optional bias on the choice.
	ScoreBias string
	// Scales, if not "", is the stored name of an optional factor on each expert's output.
	Scales string
	// Fused says that conversion keeps the gate and the up matrix in one tensor. Either form is always read.
	Fused bool
	// Clamped experts are gpt-oss's. They and their router have biases.
	Clamped bool
	// Ungated experts are down(Activation(up(x))).
	Ungated    bool
	Activation graph.Activation
	// Limit is as in FeedForward.
	Limit float32
	// Fixed, if given, takes the place of the choice by scores.
	Fixed FixedExperts
	// Input, if given, is what the experts read in place of the router's input.
	Input Value
}

// MoE is a mixture of experts, in the scope of its own module.
func MoE(b Scope, x Value, e Experts) Value {
	m, width := b.model, x.Width()
	if e.RouterModule == "" {
		e.RouterModule = "gate"
	}
	router, bias := graph.Linear{Rows: e.Count, Columns: width, Router: true}, NoBias
	if e.Clamped {
		bias = Bias
	}
	router.Weight, router.Bias = b.module(Tensor{Name: "ffn_gate_inp", Shape: []int{width, e.Count}, Float32: true},
		e.RouterModule, bias)
	rule := graph.Route{Router: e.Router}
	inputs := []Value{m.add(router, e.Count, x)}
	if e.Fixed != (FixedExperts{}) {
		inputs = append(inputs, e.Fixed.chosen(b.In(e.RouterModule)))
	}
	route := m.add(rule, e.Count, inputs...)
	if e.Input.node != nil {
		x, width = e.Input, e.Input.Width()
	}
	x = m.add(graph.Dispatch{}, width, x, route)

	var outputs Value
	if e.Clamped {
		outputs = e.clampedExperts(b, x)
	} else {
		down := Form{Name: either("experts.down_proj", e.Down), Shape: []int{e.Count, width, e.Width}}
		outputs = e.linear(b, e.activations(b, x), "down", "w2", width, down)
	}

	// A GGUF has these after the experts.
	if e.ScoreBias != "" {
		rule.Bias = b.bare("exp_probs_b.bias", e.ScoreBias, e.Count, true)
	}
	if e.Scales != "" {
		rule.Scales = b.bare("ffn_down_exps.scale", e.Scales, e.Count, true)
	}
	route.node.Op = rule
	return m.add(graph.Combine{}, width, outputs, route)
}

func (e Experts) activations(b Scope, x Value) Value {
	if e.Ungated {
		stack := Form{Name: "experts.up_proj", Shape: []int{e.Count, e.Width, x.Width()}}
		return e.linear(b, x, "up", "w3", e.Width, stack).Activate(e.Activation)
	}
	gateUp := Form{
		Name:  either("experts.gate_up_proj", e.GateUp),
		Shape: []int{e.Count, 2 * e.Width, x.Width()}, Period: 2 * e.Width, Take: e.Width,
	}
	if b.Has("ffn_gate_up_exps") && (e.Fused || !b.Has("ffn_gate_exps")) {
		t := Tensor{Name: "ffn_gate_up_exps", Shape: []int{x.Width(), 2 * e.Width, e.Count}}
		t.Forms = b.forms(Form{Name: gateUp.Name, Shape: gateUp.Shape})
		op := graph.Linear{Rows: 2 * e.Width, Columns: x.Width(), Experts: e.Count}
		op.Weight, _ = b.module(t, "", NoBias)
		both := b.model.add(op, op.Rows, x)
		gate, up := Join(1, Part{Of: both, Width: e.Width}), Join(1, Part{Of: both, First: e.Width, Width: e.Width})
		return gated(gate, up, e.Activation, e.Limit)
	}
	gate := e.linear(b, x, "gate", "w1", e.Width, gateUp)
	gateUp.First = e.Width
	up := e.linear(b, x, "up", "w3", e.Width, gateUp)
	return gated(gate, up, e.Activation, e.Limit)
}

func either(usual, other string) string {
	if other == "" {
		return usual
	}
	return usual + "|" + other
}

// linear adds one of the experts' three stacks. Checkpoints store those an expert at a time under Qwen's
// or Mixtral's names, fused as transformers 5 holds them, or stacked as MLX does.
func (e Experts) linear(b Scope, x Value, part, mixtralName string, rows int, fused Form) Value {
	t := Tensor{Name: "ffn_" + part + "_exps", Shape: []int{x.Width(), rows, e.Count}}
	separate := Form{
		Name:  "experts.%d." + part + "_proj.weight|experts.%d." + mixtralName + ".weight",
		Count: e.Count, Shape: []int{rows, x.Width()},
	}
	t.Forms = append(b.forms(separate), b.forms(fused)...)
	weight, _ := b.module(t, "switch_mlp."+part+"_proj", NoBias)
	return b.model.add(graph.Linear{Weight: weight, Rows: rows, Columns: x.Width(), Experts: e.Count}, rows, x)
}
