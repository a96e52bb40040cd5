package nn

import (
	"cmp"

	"github.com/zenlm/zq/internal/model/graph"
)

// FeedForward describes a gated network. With the zero Activation it is a SwiGLU.
type FeedForward struct {
	Width      int
	Activation graph.Activation
	Bias       Presence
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
			m.Forms = []Form{{Name: module + ".weight", Shape: []int{f.Width, x.Width()}}}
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
	return f.down(b, gate.Activate(f.Activation).Mul(up), x.Width())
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
	// Ungated experts are down(Activation(up(x))).
	Ungated    bool
	Activation graph.Activation
	// Input, if given, is what the experts read in place of the router's input.
	Input Value
}

// MoE is a mixture of experts, in the scope of its own module.
func MoE(b Scope, x Value, e Experts) Value {
	m, width := b.model, x.Width()
	if e.RouterModule == "" {
		e.RouterModule = "gate"
	}
	router, _ := b.module(Tensor{Name: "ffn_gate_inp", Shape: []int{width, e.Count}, Float32: true},
		e.RouterModule, NoBias)
	logits := m.add(graph.Linear{Weight: router, Rows: e.Count, Columns: width, Router: true}, e.Count, x)
	route := m.add(graph.Route{Router: e.Router}, e.Count, logits)
	if e.Input.node != nil {
		x, width = e.Input, e.Input.Width()
	}
	x = m.add(graph.Dispatch{}, width, x, route)

	down := Form{Name: either("experts.down_proj", e.Down), Shape: []int{e.Count, width, e.Width}}
	outputs := e.linear(b, e.activations(b, x), "down", "w2", width, down)

	if e.ScoreBias != "" { // a GGUF has it after the experts
		shape := []int{e.Count}
		bias := m.declare(Tensor{
			Name: b.prefix + "exp_probs_b.bias", Shape: shape, Forms: b.forms(Form{Name: e.ScoreBias, Shape: shape}),
			Float32: true, Optional: true,
		})
		route.node.Op = graph.Route{Router: e.Router, Bias: bias}
	}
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
	gate := e.linear(b, x, "gate", "w1", e.Width, gateUp)
	gateUp.First = e.Width
	up := e.linear(b, x, "up", "w3", e.Width, gateUp)
	return gate.Activate(e.Activation).Mul(up)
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
