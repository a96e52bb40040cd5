package arch

import (
	"fmt"
	"math"
	"reflect"

	"github.com/zenlm/zq/internal/model/graph"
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

// Spec is a model's keys, and the graph that follows from them.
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
	Epsilon      float32
	Rope         graph.Rope
	// Encoder says that each token sees all others.
	Encoder bool
	Window  Window
	Experts Experts
	Pooling Pooling
	// DraftLayers is 1 for a model whose keys announce an MTP head. Layers does not count it, but block_count does.
	DraftLayers int
	// Labels name the outputs of Classifier.
	Labels []string
	// Graph and Rotation are set by Read alone. Rotation is nil in most models.
	Graph    *graph.Model
	Rotation *Rotation

	// draftAlone says that the file has only the MTP head.
	draftAlone bool
	// valueWidth, if not 0, is that of a head's values where it differs from HeadWidth.
	valueWidth int
	// attends says which layers of a hybrid have attention, and is nil in other models.
	attends []bool
	// factors are the tensors of rope factors that llama.cpp loads for the architecture.
	factors []string
	own     map[reflect.Type]any
}

// own returns settings that only the model's architecture has. Its file declares them as a type T.
func own[T any](s *Spec) *T {
	if s.own == nil {
		s.own = map[reflect.Type]any{}
	}
	key := reflect.TypeFor[T]()
	if s.own[key] == nil {
		s.own[key] = new(T)
	}
	return s.own[key].(*T)
}

// scoreScale returns the usual factor on attention's scores, for keys of some width.
func (s *Spec) scoreScale(width int) float32 {
	gain := 1.0
	if y := s.Rope.YaRN; y != nil {
		gain = graph.YaRNMagnitude(float64(s.Rope.Factor), 10*float64(y.ScoreGrowth))
	}
	return float32(gain * gain / math.Sqrt(float64(max(width, 1))))
}

func (s *Spec) check(a *architecture) error {
	if err := s.Experts.check(); err != nil {
		return err
	}
	if s.Layers > maxLayers {
		return fmt.Errorf("%d layers are past the limit of %d", s.Layers, maxLayers)
	}
	if a.check != nil {
		if err := a.check(s); err != nil {
			return err
		}
	}
	r := s.Rope
	switch {
	case s.HeadWidth < 1 || s.HeadWidth > maxHeadWidth:
		return fmt.Errorf("a head width of %d is outside the limits of 1 and %d", s.HeadWidth, maxHeadWidth)
	case s.Heads > maxHeads:
		return fmt.Errorf("%d attention heads are past the limit of %d", s.Heads, maxHeads)
	case s.Heads%s.KVHeads != 0:
		return fmt.Errorf("%d attention heads cannot be shared out among %d key-value heads", s.Heads, s.KVHeads)
	case r.Kind == graph.RopeNone:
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
