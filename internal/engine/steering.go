package engine

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

// Steering changes the residual stream in each block. The zero value changes nothing.
// Directions are [Layers][Width], with nil for a block that is left alone.
type Steering struct {
	Directions [][]float32
	Scale      float32
	// Without Remove, Scale times the direction is added to each stream after the block. With it, Scale
	// times the part along the direction is taken off the feed-forward network's output,
	// or with Attention off the attention's.
	Remove, Attention bool
}

// Fingerprint is "" for no steering.
func (s Steering) Fingerprint() string {
	if s.Scale == 0 {
		return ""
	}
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, s)))
}

// apply returns a layer's graph with the steering's operation in it.
func (s Steering) apply(b *graph.Block, index int) *graph.Block {
	if s.Scale == 0 || s.Directions[index] == nil {
		return b
	}
	direction := s.Directions[index]
	if !s.Remove {
		vector := make([]float32, len(direction))
		simd.Affine(vector, direction, 0, s.Scale)
		return b.Insert(b.Output, graph.Shift{Vector: slices.Repeat(vector, b.Output.Width/len(vector))})
	}
	sublayers := b.Sublayers()
	sublayer := sublayers[min(1, len(sublayers)-1)] // a third one adds a per-layer input
	if s.Attention {
		sublayer = sublayers[0]
	}
	return b.Insert(sublayer.Branch, graph.Ablate{Direction: direction, Scale: s.Scale})
}
