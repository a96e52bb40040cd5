package nn

import "github.com/zenlm/zq/internal/model/graph"

// clampedExperts returns the outputs of gpt-oss's experts, whose SwiGLU is clamped and whose matrices have biases.
func (e Experts) clampedExperts(b Scope, x Value) Value {
	gate := e.biasedLinear(b, x, "gate", e.Width, EvenRows)
	up := e.biasedLinear(b, x, "up", e.Width, OddRows)
	return e.biasedLinear(b, gate.Activate(graph.ClampedSiLU).Mul(up.Activate(graph.ClampedPlusOne)),
		"down", x.Width(), AllRows)
}

// biasedLinear adds one of their three stacks. In a checkpoint the gate's outputs and the up matrix's take turns
// in one tensor, which has a row for each output in MXFP4, and for each input in floats. MLX has them apart.
func (e Experts) biasedLinear(b Scope, x Value, part string, rows int, taken Alternation) Value {
	own, columns := "experts."+part+"_proj", x.Width()
	module, outputs := own, rows
	if taken != AllRows {
		module, outputs = "experts.gate_up_proj", 2*rows
	}
	declare := func(suffix string, shape []int, forms ...Form) string {
		t := Tensor{Name: b.prefix + "ffn_" + part + "_exps" + suffix, Shape: shape, Float32: suffix == ".bias"}
		t.NoAdapters = true
		for _, form := range forms {
			form.Alternation = taken
			t.Forms = append(t.Forms, b.forms(form)...)
		}
		t.Forms = append(t.Forms, b.forms(Form{Name: own + suffix, Shape: reversed(shape)})...)
		return b.model.declare(t)
	}
	op := graph.Linear{Rows: rows, Columns: columns, Experts: e.Count}
	op.Weight = declare(".weight", []int{columns, rows, e.Count},
		Form{Name: module + ".weight", Shape: []int{e.Count, outputs, columns}},
		Form{Name: module, Shape: []int{e.Count, columns, outputs}, Period: columns, Take: columns, Transposed: true})
	op.Bias = declare(".bias", []int{rows, e.Count}, Form{Name: module + "_bias", Shape: []int{e.Count, outputs}})
	return b.model.add(op, rows, x)
}
