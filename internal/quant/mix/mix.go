// Package mix chooses a type for each tensor of a model as llama.cpp's named mixes
// (Q4_K_M and the rest, as of 1.0.0) do. It works from names, shapes and metadata
// alone, for any architecture.
package mix

import (
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// Mix is a named recipe: a base type, and rules that spend more on some tensors.
type Mix struct {
	Name string
	// FileType is the value of general.file_type.
	FileType uint32
	// Base is the type of every quantizable tensor that no rule speaks of.
	Base gguf.Type
	// NeedsImportance marks a mix that llama-quantize writes only with an importance
	// matrix. Plan does not enforce it.
	NeedsImportance bool

	rules []rule
	alone bool // sharedRules do not hold
	// others, if not 0, is the type of all but routed experts, which a measured mix keeps too.
	others gguf.Type
	// forDense is then a mix of a like size, for a model without experts.
	forDense string
}

// mixes is ordered as Names lists it. Of the rules that apply to a tensor, the
// last decides; sharedRules come after those of the mix.
var mixes = append([]Mix{
	{Name: "F32", FileType: 0, Base: gguf.F32},
	{Name: "F16", FileType: 1, Base: gguf.F16},
	{Name: "BF16", FileType: 32, Base: gguf.BF16},
	{Name: "Q8_0", FileType: 7, Base: gguf.Q8_0},
	{Name: "Q4_0", FileType: 2, Base: gguf.Q4_0, rules: []rule{
		give(down, gguf.Q4_1, firstPart(8), calibrated),
	}},
	{Name: "Q4_1", FileType: 3, Base: gguf.Q4_1},
	{Name: "Q5_0", FileType: 8, Base: gguf.Q5_0, rules: []rule{
		give(down, gguf.Q5_1, firstPart(8), calibrated),
	}},
	{Name: "Q5_1", FileType: 9, Base: gguf.Q5_1},
	{Name: "Q2_K", FileType: 10, Base: gguf.Q2_K, rules: []rule{
		give(value, gguf.Q3_K),
		give(value, gguf.Q4_K, grouped),
		give(attentionOutput, gguf.Q3_K, notFalcon),
		eightExpertsOutput,
		give(down, gguf.Q3_K),
	}},
	{Name: "Q2_K_S", FileType: 21, Base: gguf.Q2_K, NeedsImportance: true, rules: []rule{
		give(value, gguf.Q4_K, grouped),
		give(down, gguf.Q4_K, firstPart(8)),
	}},
	{Name: "Q3_K_S", FileType: 11, Base: gguf.Q3_K, rules: []rule{
		eightExpertsOutput,
	}},
	{Name: "Q3_K_M", FileType: 12, Base: gguf.Q3_K, rules: []rule{
		give(value, gguf.Q4_K),
		give(value, gguf.Q5_K, first(2)),
		give(attentionOutput, gguf.Q4_K, notFalcon),
		eightExpertsOutput,
		give(down, gguf.Q4_K, notFalcon),
		give(down, gguf.Q4_K, favoured),
		give(down, gguf.Q5_K, firstPart(16)),
	}},
	{Name: "Q3_K_L", FileType: 13, Base: gguf.Q3_K, rules: []rule{
		give(value, gguf.Q5_K),
		give(attentionOutput, gguf.Q5_K, not(eightExperts)),
		give(attentionOutput, gguf.Q4_K, falcon),
		give(down, gguf.Q5_K),
		give(down, gguf.Q4_K, falcon),
	}},
	{Name: "Q4_K_S", FileType: 14, Base: gguf.Q4_K, rules: []rule{
		give(value, gguf.Q5_K, first(4)),
		eightExpertsOutput,
		give(down, gguf.Q5_K, notFalcon, firstPart(8)),
	}},
	{Name: "Q4_K_M", FileType: 15, Base: gguf.Q4_K, rules: []rule{
		give(value, gguf.Q6_K, favoured),
		eightExpertsOutput,
		give(down, gguf.Q6_K, favoured),
		give(down, gguf.Q5_K, favoured, falcon, not(firstPart(16))),
	}},
	{Name: "Q5_K_S", FileType: 16, Base: gguf.Q5_K},
	{Name: "Q5_K_M", FileType: 17, Base: gguf.Q5_K, rules: []rule{
		give(value, gguf.Q6_K, favoured),
		give(down, gguf.Q6_K, favoured),
	}},
	{Name: "Q6_K", FileType: 18, Base: gguf.Q6_K},
}, append(iqMixes, microscaledMix, expertsMix)...)

// microscaledMix has the types in which gpt-oss was released.
var microscaledMix = Mix{
	Name: "MXFP4_MOE", FileType: 38, Base: gguf.MXFP4, alone: true, others: gguf.Q8_0, forDense: "IQ4_XS",
}

// expertsMix is zq's own. It spends the loss where most of the bytes are.
var expertsMix = Mix{
	Name: "MOE_IQ2", FileType: 19, Base: gguf.IQ2_XXS, NeedsImportance: true, alone: true, others: gguf.Q8_0,
	forDense: "IQ2_M", rules: []rule{give(down, gguf.Q2_K)},
}

// Keeps reports whether the mix fixes a tensor's type, whatever is measured.
func (m Mix) Keeps(name string) bool {
	return m.others != 0 && !strings.Contains(name, "_exps.") && !strings.Contains(name, "_chexps.")
}

var eightExpertsOutput = give(attentionOutput, gguf.Q5_K, notFalcon, eightExperts)

// sharedRules hold in every mix whose base is a block type, unless it stands alone.
var sharedRules = []rule{
	give(head, gguf.Q6_K, not(soFar(gguf.Q8_0)), not(ruled)),
	give(head, gguf.Q8_0, falcon),
	// In these models keys and values are a tiny share of the bytes.
	give(value, gguf.Q5_K, class70B, soFar(gguf.Q3_K, gguf.Q4_K)),
	give(value, gguf.Q8_0, eightExperts),
	give(key, gguf.Q8_0, eightExperts),
}

var aliases = map[string]string{"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

// unsupported are llama.cpp's other mixes.
var unsupported = []string{"TQ1_0", "TQ2_0", "Q1_0", "Q2_0"}

// Names lists the mixes that Parse accepts, without aliases.
func Names() []string {
	names := make([]string, len(mixes))
	for i, m := range mixes {
		names[i] = m.Name
	}
	return names
}

// Parse returns the mix of a name in any letter case. Q3_K, Q4_K and Q5_K stand
// for their _M mixes.
func Parse(name string) (Mix, error) {
	upper := strings.ToUpper(strings.TrimSpace(name))
	if full, ok := aliases[upper]; ok {
		upper = full
	}
	for _, m := range mixes {
		if m.Name == upper {
			return m, nil
		}
	}
	choices := strings.Join(Names(), ", ")
	if slices.Contains(unsupported, upper) {
		return Mix{}, fmt.Errorf("the type %s is not supported by this release: choose one of %s", upper, choices)
	}
	return Mix{}, fmt.Errorf("unknown type %q: choose one of %s", name, choices)
}
