package nn

import (
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/graph"
)

// Scope adds the operations that have weights, and says where their names begin.
type Scope struct {
	// Index is the layer's.
	Index int

	model   *Model
	prefix  string   // in GGUF
	modules []string // in a checkpoint, the usual one first
}

// In returns the scope of a module within this one. GGUF names do not change.
func (s Scope) In(module string) Scope {
	s.modules = s.stored(module, ".")
	return s
}

// Has reports whether the model has a weight of the scope. In a conversion it has all that it may.
func (s Scope) Has(name string) bool { return s.model.Options.Has(s.prefix + name + ".weight") }

// stored returns all the spellings of a module, each with a suffix.
func (s Scope) stored(module, suffix string) []string {
	var names []string
	for _, start := range s.modules {
		for name := range strings.SplitSeq(module, "|") {
			names = append(names, start+name+suffix)
		}
	}
	return names
}

// forms returns a form under each spelling of its name.
func (s Scope) forms(form Form) []Form {
	var forms []Form
	for _, form.Name = range s.stored(form.Name, "") {
		forms = append(forms, form)
	}
	return forms
}

// Presence says whether a matrix or a norm has a bias.
type Presence int

// An OptionalBias is in all layers or in none.
const (
	NoBias Presence = iota
	OptionalBias
	Bias
)

// module declares a weight, which a checkpoint has in its Forms or else in the module, and a bias with
// one value for each output. It returns their names, with "" for an absent one.
func (s Scope) module(weight Tensor, module string, bias Presence) (weightName, biasName string) {
	name := s.prefix + weight.Name
	weight.Name = name + ".weight"
	weight.Float32 = weight.Float32 || len(weight.Shape) == 1
	offset := Tensor{
		Name: name + ".bias", Shape: weight.Shape[len(weight.Shape)-1:], Interleave: weight.Interleave,
		Float32: true, Optional: bias == OptionalBias,
	}
	// A form that is the module's own weight takes the place of the plain one.
	isOwn := func(f Form) bool { return f.Name == s.stored(module, ".weight")[0] }
	plain := module != "" && !slices.ContainsFunc(weight.Forms, isOwn)
	for _, stored := range s.stored(module, "") {
		if plain {
			weight.Forms = append(weight.Forms, Form{Name: stored + ".weight", Shape: reversed(weight.Shape)})
		}
		offset.Forms = append(offset.Forms, Form{Name: stored + ".bias", Shape: offset.Shape})
	}
	weightName = s.model.declare(weight)
	if bias != NoBias {
		biasName = s.model.declare(offset)
	}
	return weightName, biasName
}

func reversed(shape []int) []int {
	shape = slices.Clone(shape)
	slices.Reverse(shape)
	return shape
}

// RMSNorm normalizes whole rows.
func (s Scope) RMSNorm(x Value, name, module string) Value {
	return s.Norm(x, name, module, graph.Norm{Heads: 1, Width: x.Width(), Epsilon: s.model.Epsilon})
}

// LayerNorm is RMSNorm after the mean is taken off, with a bias.
func (s Scope) LayerNorm(x Value, name, module string) Value {
	return s.Norm(x, name, module, graph.Norm{Heads: 1, Width: x.Width(), Epsilon: s.model.Epsilon, Centered: true})
}

// Norm adds a norm whose shape is given. It fills in the names.
func (s Scope) Norm(x Value, name, module string, op graph.Norm) Value {
	bias := NoBias
	if op.Centered {
		bias = Bias
	}
	op.Weight, op.Bias = s.module(Tensor{Name: name, Shape: []int{op.Width}, Shift: s.model.NormShift}, module, bias)
	return s.model.add(op, x.Width(), x)
}

// bare declares a vector that is no module's weight, under its whole names. It returns "" if that is absent.
func (s Scope) bare(name, stored string, width int, optional bool) string {
	shape := []int{width}
	return s.model.declare(Tensor{
		Name: s.prefix + name, Shape: shape, Forms: s.forms(Form{Name: stored, Shape: shape}),
		Float32: true, Optional: optional,
	})
}

// table is bare for a small matrix, which every model has.
func (s Scope) table(name, stored string, columns, rows int) string {
	return s.model.declare(Tensor{
		Name: s.prefix + name, Shape: []int{columns, rows}, Float32: true,
		Forms: s.forms(Form{Name: stored, Shape: []int{rows, columns}}),
	})
}

// BareRMSNorm is RMSNorm for weights whose names do not end in ".weight".
func (s Scope) BareRMSNorm(x Value, name, stored string) Value {
	op := graph.Norm{Weight: s.bare(name, stored, x.Width(), false), Heads: 1, Width: x.Width()}
	op.Epsilon = s.model.Epsilon
	return s.model.add(op, x.Width(), x)
}

// Gain multiplies by a stored number, if the model has it.
func (s Scope) Gain(x Value, name, stored string) Value {
	weight := s.bare(name+".weight", stored, 1, true)
	if weight == "" {
		return x
	}
	return s.model.add(graph.Gain{Weight: weight}, x.Width(), x)
}

// Unused declares a weight that a file may have, but that nothing needs. Conversion leaves it out.
func (s Scope) Unused(name, module string, shape ...int) {
	s.module(Tensor{Name: name, Shape: shape, Optional: true, Spare: true, LeftOut: true}, module, NoBias)
}

// Matrix is what is unusual about a Linear. The zero value is a plain matrix without a bias.
type Matrix struct {
	Bias Presence
	// Interleave is as in Tensor.
	Interleave int
	// Order is that of the module's rows or columns.
	Order Order
	// Conv1D says that a checkpoint has a row for each input, as GPT-2's has.
	Conv1D bool
	// Heads, if not 0, gives each of so many parts of a row its own matrix.
	Heads int
	// Flat says that those matrices are stored as one, with the rows of all.
	Flat bool
	// Router is as in graph.Linear.
	Router bool
	// Forms are other ways to store it than the module's weight, and are tried first. Their names lie in the scope.
	Forms []Form
}

// Linear multiplies x by a matrix with some outputs, or with so many for each head.
func (s Scope) Linear(x Value, name, module string, outputs int, m Matrix) Value {
	return s.FusedLinear(x, name, module, []int{outputs}, m)[0]
}

// FusedLinear is several Linears of x whose rows lie in one tensor, in order.
func (s Scope) FusedLinear(x Value, name, module string, outputs []int, m Matrix) []Value {
	op := graph.Linear{Columns: x.Width() / max(m.Heads, 1), Heads: m.Heads, Router: m.Router}
	t := Tensor{Name: name, Shape: []int{op.Columns, 0}, Interleave: m.Interleave}
	for _, rows := range outputs {
		t.Shape[1] += rows
	}
	if m.Flat {
		t.Shape[1] *= m.Heads
	} else if m.Heads > 0 {
		t.Shape = append(t.Shape, m.Heads)
	}
	if m.Conv1D {
		t.Forms = s.forms(Form{Name: module + ".weight", Shape: t.Shape, Transposed: true})
	}
	if m.Order.Runs != nil {
		t.Forms = s.forms(Form{Name: module + ".weight", Shape: reversed(t.Shape), Order: m.Order})
	}
	for _, form := range m.Forms {
		t.Forms = append(t.Forms, s.forms(form)...)
		t.NoAdapters = t.NoAdapters || form.Beside != ""
	}
	op.Weight, op.Bias = s.module(t, module, m.Bias)
	var parts []Value
	for _, op.Rows = range outputs {
		parts = append(parts, s.model.add(op, op.Rows*max(m.Heads, 1), x))
		op.First += op.Rows
	}
	return parts
}
