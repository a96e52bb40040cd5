package model

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
)

// The limits keep every product of two sizes within an int64, and the list of
// tensors small.
const (
	maxSize      = 1 << 30
	maxLayers    = 4096
	maxHeadWidth = 1 << 16
	maxHeads     = 1 << 12
	maxExperts   = 1 << 12
)

// Activation is the feed-forward network's nonlinearity.
type Activation int

// The activations. GELU is the tanh form.
const (
	SiLU Activation = iota
	GELU
	ExactGELU
)

// Pooling is how a model makes one result of a text. The values are llama.cpp's.
type Pooling int

// A model with NoPooling predicts tokens, one with Rank scores a document for a query,
// and the rest embed.
const (
	NoPooling Pooling = iota
	Mean
	FirstToken
	LastToken
	Rank
)

// Spec holds what the forward pass needs besides tensors. Biases, head norms,
// gates and the like show in which tensors the model has.
type Spec struct {
	Architecture string
	Layers       int
	Width        int
	Heads        int
	KVHeads      int
	HeadWidth    int
	FeedForward  int
	Vocabulary   int
	Context      int
	// LayerNorm says that norms subtract the mean; otherwise they are RMS norms.
	LayerNorm  bool
	Epsilon    float32
	Activation Activation
	Rope       Rope
	// ScaledEmbedding multiplies a token's embedding by the root of Width.
	ScaledEmbedding bool
	// Encoder says that each token sees all others, and that a norm follows each addition
	// to the residual stream in place of coming before the layer.
	Encoder    bool
	TokenTypes int
	Window     Window
	Experts    Experts
	Latent     Latent
	Pooling    Pooling
	// Labels name the outputs of Classifier.
	Labels []string
}

// ValueWidth returns that of a head's values in the cache.
func (s *Spec) ValueWidth() int { return cmp.Or(s.Latent.Rank, s.HeadWidth) }

// ScoreScale returns what attention's scores are multiplied by.
func (s *Spec) ScoreScale() float32 {
	width, gain := s.HeadWidth, 1.0
	switch {
	case s.Latent.Rank > 0:
		width = s.Latent.KeyWidth
	case s.Architecture == "gemma3" && s.Layers == 62: // llama.cpp knows the 27B by its depth
		width = s.Width / s.Heads
	}
	if y := s.Rope.YaRN; y != nil {
		gain = yarnMagnitude(float64(s.Rope.Factor), 10*float64(y.ScoreGrowth))
	}
	return float32(gain * gain / math.Sqrt(float64(max(width, 1))))
}

func (s *Spec) check(a *architecture) error {
	if err := cmp.Or(s.Experts.check(), s.Latent.check(s)); err != nil {
		return err
	}
	r := s.Rope
	switch {
	case s.Layers > maxLayers:
		return fmt.Errorf("%d layers are past the limit of %d", s.Layers, maxLayers)
	case s.HeadWidth < 1 || s.HeadWidth > maxHeadWidth:
		return fmt.Errorf("a head width of %d is outside the limits of 1 and %d", s.HeadWidth, maxHeadWidth)
	case s.Heads > maxHeads:
		return fmt.Errorf("%d attention heads are past the limit of %d", s.Heads, maxHeads)
	case s.Heads%s.KVHeads != 0:
		return fmt.Errorf("%d attention heads cannot be shared out among %d key-value heads", s.Heads, s.KVHeads)
	case r.Kind == RopeNone:
		return nil
	case r.Width != s.HeadWidth && !a.partialRope || r.Width > s.HeadWidth || r.Width < 2:
		return fmt.Errorf("rotating %d of a head's %d values is %w", r.Width, s.HeadWidth, ErrUnsupported)
	case r.Width%2 != 0:
		return fmt.Errorf("the rotated width %d is odd, but rope turns pairs of values", r.Width)
	case r.YaRN != nil && r.Base <= 1:
		return fmt.Errorf("YaRN needs a rope base above 1, not %g", r.Base)
	case r.Gain != 0 && !isPositive(float64(r.Gain)):
		return fmt.Errorf("the rope's attention factor %g is not a finite number above 0", r.Gain)
	}
	return nil
}

// Read checks a GGUF model's keys, and the presence and shape of each tensor.
// The error wraps ErrUnsupported if zq could not run the model exactly.
func Read(meta *gguf.Metadata, tensors []gguf.TensorInfo) (*Spec, error) {
	name, ok := meta.String("general.architecture")
	if !ok {
		return nil, errors.New("the file has no general.architecture, so it is not a model")
	}
	if kind, _ := meta.String("general.type"); kind == "adapter" || kind == "imatrix" || kind == "mmproj" {
		return nil, fmt.Errorf("running a file of type %s is %w: give the model that it belongs to", kind, ErrUnsupported)
	}
	a, err := findArchitecture(name)
	if err != nil {
		return nil, err
	}
	s := a.newSpec()
	if err := s.readKeys(a, meta); err != nil {
		return nil, err
	}
	if err := s.check(a); err != nil {
		return nil, err
	}
	shapes := make(map[string][]int, len(tensors))
	for _, tensor := range tensors {
		shapes[tensor.Name] = tensor.Shape
	}
	if embedding := shapes[Embedding]; len(embedding) > 1 {
		s.Vocabulary = embedding[1]
	}
	if s.Vocabulary < 1 {
		return nil, fmt.Errorf("the matrix %s is missing: the file holds no weights, or not all of them", Embedding)
	}
	if tokens, ok := meta.Strings("tokenizer.ggml.tokens"); ok && len(tokens) != s.Vocabulary {
		return nil, fmt.Errorf("the vocabulary has %d tokens, but %s has %d rows: convert the model again", len(tokens), Embedding, s.Vocabulary)
	}
	slots := a.slots(&s)
	for _, name := range a.factors {
		slots = append(slots, Slot{Name: name, Shape: []int{s.Rope.Width / 2}, optional: true})
	}
	if s.Pooling == Rank && shapes[Classifier] == nil {
		return nil, fmt.Errorf("a ranking model without %s is %w", Classifier, ErrUnsupported)
	}
	known := make(map[string]bool, len(slots))
	for _, slot := range slots {
		known[slot.Name] = true
	}
	for _, tensor := range tensors {
		if !known[tensor.Name] {
			return nil, fmt.Errorf("tensor %.80q is %w: zq knows no such part of a %s model of %d layers", tensor.Name, ErrUnsupported, name, s.Layers)
		}
	}
	for _, slot := range slots {
		shape, present := shapes[slot.Name]
		if !present && !slot.optional {
			return nil, fmt.Errorf("tensor %s is missing: convert the model again", slot.Name)
		}
		if present && !slices.Equal(trimOnes(shape), trimOnes(slot.Shape)) {
			return nil, fmt.Errorf("tensor %s has shape %v, but the model's keys call for %v: convert the model again", slot.Name, shape, slot.Shape)
		}
	}
	return &s, nil
}

// trimOnes drops the last dimensions of size 1, which some writers store.
func trimOnes(shape []int) []int {
	for len(shape) > 0 && shape[len(shape)-1] == 1 {
		shape = shape[:len(shape)-1]
	}
	return shape
}
