// Package arch has the architectures: their keys in config.json and in GGUF, and their forward
// pass, from which their tensors follow. It reads no files.
//
// An architecture is one file, and one line in the table below.
package arch

import (
	"errors"
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/model/nn"
)

var architectures = []*architecture{
	&llama,
	&qwen2,
	&qwen3,
	&qwen3MoE,
	&qwen35,
	&qwen35MoE,
	&qwen3Next,
	&gemma3,
	&gemmaEmbedding,
	&gemma4,
	&gptOSS,
	&glm4MoE,
	&mistral3,
	&phi3,
	&deepSeek2,
	&deepSeek4,
	&smolLM3,
	&granite,
	&graniteMoE,
	&graniteHybrid,
	&nemotronH,
	&nemotronHMoE,
	&lfm2,
	&lfm2MoE,
	&gpt2,
	&bert,
}

// ErrUnsupported is wrapped by the error for a model that may be sound, but
// that zq cannot convert or run exactly.
var ErrUnsupported = errors.New("not supported")

// Names of the tensors that other packages treat specially.
const (
	Embedding = nn.Embedding
	Positions = nn.Positions
	Output    = nn.Output
	// PerLayerEmbedding is a second table of tokens, which only Gemma 4 has.
	PerLayerEmbedding = nn.PerLayerEmbedding
	// Classifier makes a ranking model's scores, from the output of Pooler if there is one.
	Classifier = "cls.output.weight"
	Pooler     = "cls.weight"
)

// LongRoPE has one set of factors for contexts up to the original one, and another beyond.
const (
	ropeFactors      = "rope_freqs.weight"
	shortRopeFactors = "rope_factors_short.weight"
	longRopeFactors  = "rope_factors_long.weight"
)

// architecture is one value of general.architecture.
type architecture struct {
	name     string
	families []family

	// fixed has what all its models share, and no key says.
	fixed Spec
	// layerNorm says that its epsilon is a layer norm's, which has a key of its own.
	layerNorm bool
	// partialRope lets a head have values that are not rotated.
	partialRope bool
	// mayUseWindow lets a model have a sliding window, though llama.cpp gives it none.
	mayUseWindow bool
	// keys, if not nil, lists those that only it has, or only it heeds.
	keys func(s *Spec, k keys)
	// check, if not nil, refuses the values of those keys that build cannot take.
	check func(s *Spec) error
	// readsBetas says that llama.cpp takes YaRN's betas from the file.
	readsBetas bool
	// draftTensor, if not "", is the stored tensor that shows that a checkpoint has an MTP head, which is converted.
	// A %d in it stands for the number of layers.
	draftTensor string
	// draftModule, if not "", holds an MTP head in a checkpoint. Its GGUF is then a file of its own.
	draftModule string
	// newDraft says that older builds of llama.cpp, such as b9222, load no file with that head.
	newDraft bool
	// layerKeys are the sizes that a file may list by layer, with 0 for a layer that lacks the part.
	layerKeys []string
	// build is the forward pass.
	build func(m *nn.Model, s *Spec)
}

// family is one model_type of transformers.
type family struct {
	modelType string
	classes   []string
	// read fills in the conversion's sizes, with the defaults of transformers.
	read func(c *config, v *Conversion)
}

// model builds the graph of a model that has some of the optional tensors.
func (a *architecture) model(s *Spec, has func(name string) bool) *nn.Model {
	m := nn.New(nn.Options{
		Layers: s.Layers, Width: s.Width, Vocabulary: s.Vocabulary, Epsilon: s.Epsilon,
		Pools: s.Pooling != NoPooling, Has: has,
	})
	a.build(m, s)
	return m
}

// tensors lists every tensor that the model may have, in the order written.
func (a *architecture) tensors(s *Spec) []nn.Tensor {
	return a.model(s, hasAll).Tensors
}

func hasAll(string) bool { return true }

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
