package nn

import "github.com/zenlm/zq/internal/model/graph"

// FeedForward describes a gated network. With the zero Activation it is a SwiGLU.
type FeedForward struct {
	Width      int
	Activation graph.Activation
	Bias       Presence
	// Suffix ends the GGUF names, as "_shexp" does those of shared experts.
	Suffix string
	// GateUp, if not "", is a module with the rows of the gate and then those of the up matrix.
	// Down is then the module of the down matrix.
	GateUp, Down string
}

// GLU is a gated feed-forward network, in the scope of its own module.
func GLU(b Scope, x Value, f FeedForward) Value {
	gateMatrix, upMatrix, downModule := Matrix{Bias: f.Bias}, Matrix{Bias: f.Bias}, "down_proj"
	if f.GateUp != "" {
		half := Form{
			Name: f.GateUp + ".weight", Shape: []int{2 * f.Width, x.Width()},
			Period: 2 * f.Width, Take: f.Width,
		}
		gateMatrix.Forms = []Form{half}
		half.First = f.Width
		upMatrix.Forms = []Form{half}
		downModule = f.Down
	}
	gate := b.Linear(x, "ffn_gate"+f.Suffix, "gate_proj", f.Width, gateMatrix)
	up := b.Linear(x, "ffn_up"+f.Suffix, "up_proj", f.Width, upMatrix)
	activations := gate.Activate(f.Activation).Mul(up)
	return b.Linear(activations, "ffn_down"+f.Suffix, downModule, x.Width(), Matrix{Bias: f.Bias})
}

// Experts describes a mixture of SwiGLU networks.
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
	x = m.add(graph.Dispatch{}, width, x, route)

	gateUp := Form{
		Name:  either("experts.gate_up_proj", e.GateUp),
		Shape: []int{e.Count, 2 * e.Width, width}, Period: 2 * e.Width, Take: e.Width,
	}
	gate := e.linear(b, x, "gate", "w1", e.Width, gateUp)
	gateUp.First = e.Width
	up := e.linear(b, x, "up", "w3", e.Width, gateUp)
	down := Form{Name: either("experts.down_proj", e.Down), Shape: []int{e.Count, width, e.Width}}
	outputs := e.linear(b, gate.Activate(graph.SiLU).Mul(up), "down", "w2", width, down)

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
