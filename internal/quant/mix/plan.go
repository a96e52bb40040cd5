package mix

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// Choice is what becomes of one tensor.
type Choice struct {
	// Type is what the tensor is written as.
	Type gguf.Type
	// Wanted is what the mix or an override asked for. It differs from Type when
	// the rows are not whole blocks of it.
	Wanted gguf.Type
	// Quantized is false for a tensor that is copied as it is, and true for one whose
	// type was chosen, even if that is a float type or the one it already has.
	Quantized bool
	// Fixed says that a runtime demands the type. It holds whatever is measured, and even for a source in MXFP4.
	Fixed bool
}

// Options adjusts a mix.
type Options struct {
	// Pure gives every quantizable tensor the mix's base type.
	Pure bool
	// Importance says that an importance matrix will be used, which some rules ask.
	Importance bool
	// Overrides beat the mix and Pure. The first that matches a tensor decides.
	Overrides []Override
}

// Plan returns one choice for each tensor, in the order given, on which the choices
// do not depend. An override changes only the tensors that it matches.
func (m Mix) Plan(meta *gguf.Metadata, tensors []gguf.TensorInfo, o Options) ([]Choice, error) {
	if m.Name == "" {
		return nil, errors.New("no mix was chosen: name one, such as Q4_K_M")
	}
	model, err := readTraits(meta, tensors)
	if err != nil {
		return nil, err
	}
	if model.architecture == wan {
		m, err = m.forWan(o)
		if err != nil {
			return nil, err
		}
	}
	for _, override := range o.Overrides {
		if err := override.check(model.architecture, tensors); err != nil {
			return nil, err
		}
	}
	if m.others != 0 && model.experts < 2 {
		return nil, fmt.Errorf("%s is for a mixture of experts, and this model has none: "+
			"choose another type, such as %s", m.Name, m.forDense)
	}
	model.importance = o.Importance
	choices := make([]Choice, len(tensors))
	for i, p := range model.places(tensors) {
		t := tensors[i]
		fixed := m.servesDS4(model.architecture) && !o.Pure
		half := fixed && isHalfInDS4(t)
		if !half && !Quantizable(model.architecture, t) {
			if model.architecture == wan {
				t.Type = m.keptInWan(t)
			}
			choices[i] = Choice{Type: t.Type, Wanted: t.Type}
			continue
		}
		wanted := m.Base
		if n := slices.IndexFunc(o.Overrides, func(o Override) bool { return o.Pattern.MatchString(t.Name) }); n >= 0 {
			wanted = o.Overrides[n].Type
		} else if half {
			wanted = gguf.F16
		} else if !o.Pure && m.Base.BlockSize() > 1 {
			wanted = m.choose(p, t.Name)
		}
		choices[i] = Choice{Type: Fit(wanted, t.Columns()), Wanted: wanted, Quantized: true, Fixed: fixed}
	}
	return choices, nil
}

// narrower maps a type with blocks of 256 to one with blocks of 32 and no less precision.
var narrower = map[gguf.Type]gguf.Type{
	gguf.Q2_K: gguf.Q4_0,
	gguf.Q3_K: gguf.Q4_0,
	gguf.Q4_K: gguf.Q5_0,
	gguf.Q5_K: gguf.Q5_1,
	gguf.Q6_K: gguf.Q8_0,

	gguf.IQ1_S:   gguf.IQ4_NL,
	gguf.IQ1_M:   gguf.IQ4_NL,
	gguf.IQ2_XXS: gguf.IQ4_NL,
	gguf.IQ2_XS:  gguf.IQ4_NL,
	gguf.IQ2_S:   gguf.IQ4_NL,
	gguf.IQ3_XXS: gguf.IQ4_NL,
	gguf.IQ3_S:   gguf.IQ4_NL,
	gguf.IQ4_XS:  gguf.IQ4_NL,
}

// Fit returns wanted if rows of that many columns are whole blocks of it, and
// otherwise its fallback: a type with blocks of 32, or failing that F16.
func Fit(wanted gguf.Type, columns int) gguf.Type {
	if size := wanted.BlockSize(); size > 0 && columns%size == 0 {
		return wanted
	}
	if next, ok := narrower[wanted]; ok {
		return Fit(next, columns)
	}
	return gguf.F16
}

// traits are the facts about a whole model that rules ask for.
type traits struct {
	architecture    string
	layers, experts int
	heads, kvHeads  int // of the first layer
	importance      bool
}

func readTraits(meta *gguf.Metadata, tensors []gguf.TensorInfo) (*traits, error) {
	t := &traits{}
	t.architecture, _ = meta.String("general.architecture")
	var err error
	// count reads a number, or the first of one for each layer.
	count := func(suffix string, otherwise int) int {
		name := t.architecture + "." + suffix
		if _, present := meta.Get(name); !present {
			return otherwise
		}
		n, ok := meta.Int(name)
		if list, _ := meta.Ints(name); len(list) > 0 {
			n, ok = int(list[0]), true
		}
		if !ok || n < 0 {
			err = fmt.Errorf("the key %q is not a count: convert the model again", name)
		}
		return n
	}
	for _, tensor := range tensors {
		t.layers = max(t.layers, layerOf(tensor.Name)+1)
	}
	t.layers = count("block_count", t.layers)
	t.experts = count("expert_count", 0)
	t.heads = count("attention.head_count", 0)
	t.kvHeads = count("attention.head_count_kv", t.heads)
	return t, err
}

// places finds each tensor's role and depth. Depth is counted among the tensors of
// a role, since a hybrid model has attention in only some layers.
func (t *traits) places(tensors []gguf.TensorInfo) []place {
	tied := !slices.ContainsFunc(tensors, func(t gguf.TensorInfo) bool { return t.Name == outputName })
	places := make([]place, len(tensors))
	layers := make([]int, len(tensors))
	byRole := map[role][]int{}
	for i, tensor := range tensors {
		places[i] = place{traits: t, role: roleOf(tensor.Name, tied)}
		layers[i] = layerOf(tensor.Name)
		if Quantizable(t.architecture, tensor) {
			byRole[places[i].role] = append(byRole[places[i].role], i)
		}
	}
	for r, members := range byRole {
		slices.SortFunc(members, func(a, b int) int {
			return cmp.Or(cmp.Compare(layers[a], layers[b]), strings.Compare(tensors[a].Name, tensors[b].Name))
		})
		for index, i := range members {
			p := &places[i]
			p.index, p.rank, p.count, p.columns = index, index, len(members), tensors[i].Columns()
			if r == down || r == gate || r == up {
				p.count = t.layers
				// A layer of experts may have several such matrices, which go together.
				if t.experts > 1 && layers[i] >= 0 {
					p.index = layers[i]
				}
			}
		}
	}
	return places
}

// layerOf is the N of a name that begins with blk.N., or as in Wan with blocks.N., or -1.
func layerOf(name string) int {
	rest, inLayer := strings.CutPrefix(strings.Replace(name, "blocks.", "blk.", 1), "blk.")
	digits, _, _ := strings.Cut(rest, ".")
	n, err := strconv.ParseUint(digits, 10, 24)
	if !inLayer || err != nil {
		return -1
	}
	return int(n)
}
