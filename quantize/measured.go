package quantize

import (
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/quant/layerwise"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/quant/mix/allocate"
)

// The families of tensor types. A file keeps to that of its named mix, since a user
// may have chosen it for what some runtime supports or runs quickly.
var (
	legacyFamily = []gguf.Type{gguf.Q4_0, gguf.Q4_1, gguf.Q5_0, gguf.Q5_1, gguf.Q8_0}
	kFamily      = []gguf.Type{gguf.Q2_K, gguf.Q3_K, gguf.Q4_K, gguf.Q5_K, gguf.Q6_K, gguf.Q8_0}
	// These need no codebook, and so run at about the speed of K types. The last two round their inputs
	// in blocks of 32, which can matter more than the weights' error where some channels are huge.
	besideK  = []gguf.Type{gguf.IQ4_XS, gguf.IQ4_NL, gguf.Q5_0}
	iqFamily = slices.Concat(kFamily, besideK, []gguf.Type{
		gguf.IQ1_S, gguf.IQ1_M, gguf.IQ2_XXS, gguf.IQ2_XS, gguf.IQ2_S,
		gguf.IQ3_XXS, gguf.IQ3_S,
	})
)

// isRepacked reports whether people choose a type for llama.cpp's repacked ARM and x86 kernels.
func isRepacked(base gguf.Type) bool { return base == gguf.Q4_0 || base == gguf.IQ4_NL }

// family returns the types that a named mix may give a matrix with rows of some length.
func family(base gguf.Type, columns int) []gguf.Type {
	switch {
	case isRepacked(base): // a fallback would bring in a type without such kernels
		misfits := func(t gguf.Type) bool { return columns%t.BlockSize() != 0 }
		return slices.DeleteFunc([]gguf.Type{base, gguf.Q5_K, gguf.Q6_K, gguf.Q8_0}, misfits)
	case base == gguf.MXFP4:
		return []gguf.Type{base}
	case slices.Contains(legacyFamily, base):
		return legacyFamily
	case slices.Contains(kFamily, base):
		return slices.Concat(kFamily, besideK)
	}
	return iqFamily
}

// budget is what a measured mix chooses from.
type budget struct {
	choices    []mix.Choice // the stock mix, which the fixed tensors keep
	candidates map[string][]gguf.Type
	free       []int               // the tensors with candidates
	options    [][]allocate.Option // their sizes in the file
	bytes      int64               // for all of those together
	time       float64             // likewise, as decodeTime counts it
}

// tooSmall is the error for a budget below the least.
type tooSmall struct {
	error
	least int64
}

// planBudget lists each tensor's candidates, and turns MaxBytes from the stock
// mix's size into the budget.
func (r *run) planBudget(choices []mix.Choice) error {
	b := &budget{choices: choices, candidates: map[string][]gguf.Type{}}
	alignment, ok := r.source.Meta.Int("general.alignment")
	if !ok {
		alignment = 32
	}
	var most int64
	var stockTime, freeTime float64
	fixed, header, measurable := r.MaxBytes, r.MaxBytes, layerwise.Measurable(r.engine.Spec)
	for i, choice := range choices {
		t := r.source.Tensors[i]
		padded := func(typ gguf.Type) int64 { return (bytesAs(t, typ) + int64(alignment) - 1) &^ int64(alignment-1) }
		header -= padded(choice.Type)
		stockTime += r.decodeTime(t.TensorInfo, choice.Type)
		var types []gguf.Type
		for _, typ := range slices.Concat(family(r.mix.Base, t.Columns()), r.allowed) {
			types = append(types, mix.Fit(typ, t.Columns()))
		}
		if types == nil || !isRepacked(r.mix.Base) {
			types = append(types, choice.Type)
		}
		slices.Sort(types)
		types = slices.Compact(types)
		pinned := !choice.Quantized || choice.Fixed || r.overridden(t.Name) ||
			!measurable[t.Name] || r.mix.Keeps(t.Name)
		if pinned || !slices.ContainsFunc(types, quantblock.Calibrated) {
			continue
		}
		options := make([]allocate.Option, len(types))
		var largest int64
		for j, typ := range types {
			options[j] = allocate.Option{Bytes: padded(typ), Time: r.decodeTime(t.TensorInfo, typ)}
			largest = max(largest, padded(typ))
		}
		most += largest
		fixed -= padded(choice.Type)
		freeTime += r.decodeTime(t.TensorInfo, choice.Type)
		b.candidates[t.Name] = types
		b.free = append(b.free, i)
		b.options = append(b.options, options)
	}

	least := fixed + allocate.Least(b.options)
	bare, err := r.bareBytes()
	if err != nil {
		return err
	}
	switch o := r.options; {
	case o.MaxBytes != 0:
		r.MaxBytes = o.MaxBytes
	case o.BitsPerWeight != 0:
		r.MaxBytes = header + int64(o.BitsPerWeight*float64(r.Parameters)/8)
	case bare >= least:
		r.MaxBytes = bare
	}
	if r.MaxBytes < least {
		err := fmt.Errorf("the budget is %d bytes, and the smallest file of the types of %s has %d: "+
			"raise it, or add smaller types with --type or --allow-types", r.MaxBytes, r.mix.Name, least)
		return tooSmall{err, least}
	}
	b.bytes = r.MaxBytes - fixed
	if err := r.planSpeed(b, stockTime, stockTime-freeTime); err != nil {
		return err
	}
	r.budget, r.Exact, r.largest = b, false, fixed+most
	if r.options.DryRun {
		r.noteFallbacks(choices)
		r.notef("the types shown are the stock mix: the run measures the tensors, and then chooses")
	}
	return nil
}

// allocate measures the tensors, and adopts the types that lose least within the budget.
func (r *run) allocate(ctx context.Context, work *layerwise.Run) error {
	b := r.budget
	costs, err := work.Measure(ctx, b.candidates)
	if err != nil {
		return err
	}
	for item, i := range b.free {
		for j, cost := range costs[r.source.Tensors[i].Name] {
			b.options[item][j].Cost = float64(cost)
		}
	}
	for item, option := range allocate.SolveInTime(b.options, b.bytes, b.time) {
		i := b.free[item]
		typ := b.candidates[r.source.Tensors[i].Name][option]
		b.choices[i] = mix.Choice{Type: typ, Wanted: typ, Quantized: true}
	}
	if err := r.adopt(b.choices); err != nil {
		return err
	}
	r.Exact = true
	r.MaxBytes, err = gguf.Size(r.keys(), write.Infos(r.tensors))
	return err
}
