package model

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Conversion is what a checkpoint's config.json says about its GGUF form.
type Conversion struct {
	Spec Spec
	// Tied says that the embedding also serves as the output matrix.
	Tied bool
	// Warnings are sentences on where the GGUF will not behave like the original.
	Warnings []string

	architecture *architecture
	ropeFactors  []float32
}

// FromConfig reads a decoded config.json. The error wraps ErrUnsupported for a
// model that zq cannot convert faithfully.
func FromConfig(values map[string]any) (*Conversion, error) {
	var err error
	c := &config{values: values, err: &err}
	a, f := findFamily(c)
	if err != nil {
		return nil, err
	}
	// MLX writes the second key.
	for _, key := range []string{"quantization_config", "quantization"} {
		if q, _ := values[key].(map[string]any); len(q) > 0 {
			method, _ := q["quant_method"].(string)
			return nil, fmt.Errorf("a quantized checkpoint (%s %.60q) is %w: start from the model's F32, F16 or BF16 weights", key, cmp.Or(method, "unnamed"), ErrUnsupported)
		}
	}
	v := &Conversion{Spec: a.newSpec(), architecture: a}
	if f.read(c, v); err != nil {
		return nil, err
	}
	if err := v.Spec.check(); err != nil {
		return nil, err
	}
	return v, nil
}

// findFamily goes by model_type, as transformers does, and without a known one
// by the class. Either way a class with some other head or code is refused.
func findFamily(c *config) (*architecture, *family) {
	modelType, classes := c.text("model_type", ""), c.texts("architectures")
	var (
		found       *architecture
		foundFamily *family
		knownClass  bool
		supported   []string
	)
	for _, a := range architectures {
		for i, f := range a.families {
			supported = append(supported, f.classes[0])
			ofClass := len(classes) > 0 && slices.Contains(f.classes, classes[0])
			knownClass = knownClass || ofClass
			if f.modelType == modelType || ofClass && found == nil {
				found, foundFamily = a, &a.families[i]
			}
		}
	}
	switch {
	case modelType == "" && len(classes) == 0:
		c.fail(errors.New("it has neither model_type nor architectures, so it describes no transformers model"))
	case found == nil || len(classes) > 0 && !knownClass:
		c.fail(fmt.Errorf("architecture %.80q is %w: zq converts %s", append(classes, modelType)[0], ErrUnsupported, strings.Join(supported, ", ")))
	}
	return found, foundFamily
}

func (v *Conversion) warnf(format string, args ...any) {
	v.Warnings = append(v.Warnings, fmt.Sprintf(format, args...))
}

func (v *Conversion) ignoreWindow(window int) {
	if window < v.Spec.Context {
		v.warnf("the model attends to a sliding window of %d tokens, which llama.cpp and zq ignore for %s: results match the original's only up to %d tokens of its context of %d",
			window, v.Spec.Architecture, window, v.Spec.Context)
	}
}

// Match pairs the model's tensors, in the order to write them, with those of a
// checkpoint, whose shapes are in PyTorch's order. Every stored tensor must be
// used or be a known buffer. A tied model's stored head is among the results:
// only its values can tell whether it is needed.
func (v *Conversion) Match(stored map[string][]int) ([]Slot, error) {
	a := v.architecture
	unused := map[string]string{} // from the name without its prefix to the stored name
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		if slices.ContainsFunc(a.buffers, func(end string) bool { return strings.HasSuffix(name, end) }) {
			continue
		}
		short := strings.TrimPrefix(name, a.prefix)
		if other, twice := unused[short]; twice {
			return nil, fmt.Errorf("tensors %.120q and %.120q are the same weight: remove one", other, name)
		}
		unused[short] = name
	}
	wanted := a.slots(&v.Spec)
	var slots, absent []Slot
	if v.ropeFactors != nil {
		slots = append(slots, Slot{Name: RopeFactors, Shape: []int{len(v.ropeFactors)}, Float32: true, Values: v.ropeFactors})
	}
	for _, slot := range wanted {
		short := strings.TrimPrefix(slot.Source, a.prefix)
		if slot.Name == Embedding && v.Tied && unused[short] == "" {
			// Saving a tied pair once may keep either name.
			short = wanted[slices.IndexFunc(wanted, isOutput)].Source
		}
		name, present := unused[short]
		if !present {
			absent = append(absent, slot)
			continue
		}
		delete(unused, short)
		shape := slices.Clone(slot.Shape)
		if !slot.Transposed {
			slices.Reverse(shape)
		}
		if !slices.Equal(stored[name], shape) {
			return nil, fmt.Errorf("tensor %q has shape %v, but config.json calls for %v: use the config that was saved with these weights", name, stored[name], shape)
		}
		slot.Source = name
		slots = append(slots, slot)
	}
	if len(unused) > 0 {
		names := slices.Sorted(maps.Values(unused))
		return nil, fmt.Errorf("tensor %.120q%s is %w: a %s model of %d layers has no place for it, and leaving it out could change the results",
			names[0], andMore(len(names)-1), ErrUnsupported, a.name, v.Spec.Layers)
	}
	if err := v.checkAbsent(absent, slots); err != nil {
		return nil, err
	}
	return slots, nil
}

func isOutput(slot Slot) bool { return slot.Name == Output }

// checkAbsent allows an optional tensor to be absent only from all layers at once.
func (v *Conversion) checkAbsent(absent, present []Slot) error {
	role := func(slot Slot) string { return strings.TrimLeft(strings.TrimPrefix(slot.Name, "blk."), "0123456789") }
	roles := map[string]bool{}
	for _, slot := range present {
		roles[role(slot)] = true
	}
	missing := slices.DeleteFunc(slices.Clone(absent), func(slot Slot) bool { return slot.optional && !roles[role(slot)] })
	if len(missing) > 0 {
		return fmt.Errorf("tensor %q%s is missing: download or save the whole model again", missing[0].Source, andMore(len(missing)-1))
	}
	if i := slices.IndexFunc(absent, isOutput); i >= 0 && !v.Tied {
		return fmt.Errorf("tensor %q is missing, and the embeddings are not tied: save the model with its head, or set tie_word_embeddings in config.json if they are", absent[i].Source)
	}
	return nil
}

func andMore(count int) string {
	if count == 0 {
		return ""
	}
	return fmt.Sprintf(" (with %d more)", count)
}
