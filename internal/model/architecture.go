// Package model describes architectures as data: their keys in config.json and
// in GGUF, and their tensors' names and shapes in both. It reads no files, and
// of this module imports only gguf and rows.
//
// An architecture is one file, and one entry in the list below.
package model

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

var architectures = []*architecture{&llama, &qwen2, &qwen3, &qwen3MoE, &gemma3, &phi3, &deepSeek2, &gpt2, &bert}

// ErrUnsupported is wrapped by the error for a model that may be sound, but
// that zq cannot convert or run exactly.
var ErrUnsupported = errors.New("not supported")

// Names of the tensors that other packages treat specially.
const (
	Embedding   = "token_embd.weight"
	Output      = "output.weight"
	RopeFactors = "rope_freqs.weight"
	// LongRoPE has one set of factors for contexts up to the original one, and another beyond.
	ShortRopeFactors = "rope_factors_short.weight"
	Positions        = "position_embd.weight"
	LongRopeFactors  = "rope_factors_long.weight"
	// Classifier makes a ranking model's scores, from the output of Pooler if there is one.
	Classifier = "cls.output.weight"
	Pooler     = "cls.weight"
)

// architecture is one value of general.architecture.
type architecture struct {
	name     string
	families []family

	// fixed has what all its models share, and no key says.
	fixed Spec
	// factors are the tensors of rope factors that llama.cpp loads for it.
	factors []string
	// partialRope lets a head have values that are not rotated.
	partialRope bool
	// mayUseWindow lets a model have a sliding window, though llama.cpp gives it none.
	mayUseWindow bool
	// keys, if not nil, lists those that only it has, or only it heeds.
	keys func(s *Spec, k keys)
	// tensors lists every tensor that the model may have, in the order written.
	tensors func(s *Spec, l *layout)
}

// family is one model_type of transformers.
type family struct {
	modelType string
	classes   []string
	// read fills in the conversion's sizes, with the defaults of transformers.
	read func(c *config, v *Conversion)
}

// Slot is a tensor's place in a model, and how a checkpoint stores it.
type Slot struct {
	Name string
	// Shape is in ggml's order.
	Shape []int
	// Forms are the ways in which checkpoints store it, the usual one first.
	Forms []Form
	// Interleave, if not 0, is the number of rows in a head whose two halves
	// must be interleaved: rows i and Interleave/2+i become 2i and 2i+1.
	Interleave int
	// Float32 says that llama.cpp needs the tensor in F32.
	Float32 bool
	// Shift is added to each stored value, and the sum is multiplied by Scale unless that is 0.
	Shift, Scale float32
	// Values, if not nil, are computed from the config and have no Forms.
	Values []float32

	optional bool
}

type presence int

const (
	never presence = iota
	maybe
	always
)

// layout collects slots. Names are given without ".weight" or ".bias".
type layout struct {
	slots []Slot
}

// module adds a weight and, as bias says, a bias with one value an output. A checkpoint
// has them under one of sources, unless the weight has Forms already.
func (l *layout) module(weight Slot, bias presence, sources ...string) {
	offset := Slot{Name: weight.Name + ".bias", Shape: weight.Shape[len(weight.Shape)-1:], Interleave: weight.Interleave, Float32: true, optional: bias == maybe}
	weight.Name, weight.Float32 = weight.Name+".weight", weight.Float32 || len(weight.Shape) == 1
	for _, source := range sources {
		weight.Forms = append(weight.Forms, Form{Name: source + ".weight", Shape: reversed(weight.Shape)})
		offset.Forms = append(offset.Forms, Form{Name: source + ".bias", Shape: offset.Shape})
	}
	if l.slots = append(l.slots, weight); bias != never {
		l.slots = append(l.slots, offset)
	}
}

func reversed(shape []int) []int {
	shape = slices.Clone(shape)
	slices.Reverse(shape)
	return shape
}

func (l *layout) norm(name, source string, width int, bias presence) {
	l.module(Slot{Name: name, Shape: []int{width}}, bias, source)
}

func (l *layout) linear(name, source string, inputs, outputs int, bias presence) {
	l.module(Slot{Name: name, Shape: []int{inputs, outputs}}, bias, source)
}

// head adds the output matrix, which a model with tied embeddings lacks.
func (l *layout) head(s *Spec) {
	l.module(Slot{Name: "output", Shape: []int{s.Width, s.Vocabulary}, optional: true}, never, "lm_head")
}

// blockNames returns the starts of one block's names in GGUF and in a checkpoint.
func blockNames(layer int, stored string) (to, from string) {
	return fmt.Sprintf("blk.%d.", layer), fmt.Sprintf("%s.%d.", stored, layer)
}

func (a *architecture) slots(s *Spec) []Slot {
	var l layout
	a.tensors(s, &l)
	return l.slots
}

func (a *architecture) newSpec() Spec {
	s := a.fixed
	s.Architecture = a.name
	return s
}

func findArchitecture(name string) (*architecture, error) {
	var names []string
	for _, a := range architectures {
		if a.name == name {
			return a, nil
		}
		names = append(names, a.name)
	}
	return nil, fmt.Errorf("architecture %.80q is %w: zq runs %s", name, ErrUnsupported, strings.Join(names, ", "))
}
