package arch

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/nn"
)

// Conversion is what a checkpoint's config.json says about its GGUF form.
type Conversion struct {
	Spec Spec
	// Tied says that the embedding also serves as the output matrix.
	Tied bool
	// Warnings are sentences on where the GGUF will not behave like the original.
	Warnings []string

	architecture *architecture
	factors      map[string][]float32 // of the rope, by tensor
	// queryScale, if not 0, goes into the norms of queries.
	queryScale float32
	// ropeShare, if not 0, is the family's default for partial_rotary_factor.
	ropeShare float64
	// leavesDraft says that a layer past the last, which drafts tokens, is left out.
	leavesDraft bool
}

// FromConfig reads a decoded config.json. The error wraps ErrUnsupported for a
// model that zq cannot convert faithfully.
func FromConfig(values map[string]any) (*Conversion, error) {
	var err error
	c := &config{values: values, err: &err}
	if text := c.object("text_config"); len(text.values) > 0 || c.text("model_type", "") == "gemma3" {
		c = textPart(c, text)
	}
	a, f := findFamily(c)
	if err != nil {
		return nil, err
	}
	v := &Conversion{Spec: a.newSpec(), architecture: a}
	f.read(c, v)
	if err != nil {
		return nil, err
	}
	if err := v.Spec.check(v.architecture); err != nil {
		return nil, err
	}
	return v, nil
}

// DraftNeedsNewRuntime reports whether the model has an MTP head that older builds of llama.cpp refuse.
// It follows Match.
func (v *Conversion) DraftNeedsNewRuntime() bool {
	return v.Spec.DraftLayers > 0 && v.architecture.newDraft
}

// Tensors lists all that the model may have, in the order of a GGUF.
func (v *Conversion) Tensors() []nn.Tensor { return v.architecture.tensors(&v.Spec) }

// textPart returns the config of the language model within one that also sees or hears.
func textPart(whole, text *config) *config {
	values := map[string]any{"model_type": whole.values["model_type"]}
	if whole.text("model_type", "") == "gemma3" {
		values["model_type"] = "gemma3_text"
	}
	maps.Copy(values, text.values)
	if slices.Contains(idefics3Tower.modelTypes, whole.text("model_type", "")) {
		values["model_type"] = text.text("model_type", "llama")
		delete(values, "architectures") // SmolVLM names a class from its training
	}
	if whole.has("tie_word_embeddings") && !text.has("tie_word_embeddings") {
		values["tie_word_embeddings"] = whole.values["tie_word_embeddings"]
	}
	return &config{values: values, path: text.path, err: text.err}
}

const throughLlamaCpp = "convert it with llama.cpp's convert_hf_to_gguf.py, and give zq the GGUF. " +
	"Any build of zq quantizes that by rounding to nearest, with your --imatrix if you have one; " +
	"to calibrate, evaluate, run or serve it takes llama.cpp's library"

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
		c.fail(fmt.Errorf("architecture %.80q is %w: %s. zq itself converts %s",
			append(classes, modelType)[0], ErrUnsupported, throughLlamaCpp, strings.Join(supported, ", ")))
	}
	return found, foundFamily
}

func (v *Conversion) warnf(format string, args ...any) {
	v.Warnings = append(v.Warnings, fmt.Sprintf(format, args...))
}
