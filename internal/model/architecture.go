// Package model describes architectures as data: their keys in config.json and
// in GGUF, and their tensors' names and shapes in both. It reads no files, and
// of this module imports only gguf.
//
// An architecture is one file, and one entry in the list below.
package model

import (
	"errors"
	"fmt"
	"strings"
)

var architectures = []*architecture{&llama, &qwen2, &qwen3, &gpt2}

// ErrUnsupported is wrapped by the error for a model that may be sound, but
// that zq cannot convert or run exactly.
var ErrUnsupported = errors.New("not supported")

// Names of the tensors that other packages treat specially.
const (
	Embedding   = "token_embd.weight"
	Output      = "output.weight"
	RopeFactors = "rope_freqs.weight"
)

// architecture is one value of general.architecture.
type architecture struct {
	name     string
	families []family

	layerNorm  bool
	activation Activation
	rope       RopeKind
	// ropeFactors says that llama.cpp loads rope_freqs for this architecture.
	ropeFactors bool

	// prefix starts most tensor names in a checkpoint, unless the model was
	// saved without its head.
	prefix string
	// buffers are the endings of stored names that hold no weights.
	buffers []string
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
	// Source is the name in a checkpoint; Match gives it as it is stored.
	Source string
	// Transposed says that the checkpoint holds [inputs][outputs].
	Transposed bool
	// Interleave, if not 0, is the number of rows in a head whose two halves
	// must be interleaved: rows i and Interleave/2+i become 2i and 2i+1.
	Interleave int
	// Float32 says that llama.cpp needs the tensor in F32.
	Float32 bool
	// Values, if not nil, are computed from the config and have no Source.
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

// module adds a weight and, as bias says, a bias with one value an output.
func (l *layout) module(weight Slot, bias presence) {
	name, source := weight.Name, weight.Source
	weight.Name, weight.Source = name+".weight", source+".weight"
	weight.Float32 = weight.Float32 || len(weight.Shape) == 1
	l.slots = append(l.slots, weight)
	if bias != never {
		l.slots = append(l.slots, Slot{
			Name: name + ".bias", Source: source + ".bias", Shape: weight.Shape[len(weight.Shape)-1:],
			Interleave: weight.Interleave, Float32: true, optional: bias == maybe,
		})
	}
}

func (l *layout) norm(name, source string, width int, bias presence) {
	l.module(Slot{Name: name, Source: source, Shape: []int{width}}, bias)
}

func (l *layout) linear(name, source string, inputs, outputs int, bias presence) {
	l.module(Slot{Name: name, Source: source, Shape: []int{inputs, outputs}}, bias)
}

// head adds the output matrix, which a model with tied embeddings lacks.
func (l *layout) head(s *Spec) {
	l.module(Slot{Name: "output", Source: "lm_head", Shape: []int{s.Width, s.Vocabulary}, optional: true}, never)
}

func (a *architecture) slots(s *Spec) []Slot {
	var l layout
	a.tensors(s, &l)
	return l.slots
}

func (a *architecture) newSpec() Spec {
	return Spec{Architecture: a.name, LayerNorm: a.layerNorm, Activation: a.activation, Rope: Rope{Kind: a.rope}}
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
