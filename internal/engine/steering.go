package engine

import (
	"crypto/sha256"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/simd"
)

// Steering changes the residual stream in each block. The zero value changes nothing.
// Directions are [Layers][Width], with nil for a block that is left alone.
type Steering struct {
	Directions [][]float32
	Scale      float32
	// Without Remove, Scale times the direction is added after the block. With it, Scale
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

// nudge is one block's share of a Steering.
type nudge struct {
	direction, step []float32
	scale           float32
	onCard          gpu.Memory // the direction to take off, or the step to add
}

func (s Steering) lay(w *layer, c *card) {
	if s.Scale == 0 || s.Directions[w.index] == nil {
		return
	}
	n := &nudge{direction: s.Directions[w.index], step: slices.Clone(s.Directions[w.index]), scale: s.Scale}
	switch {
	case !s.Remove:
		simd.Affine(n.step, n.step, 0, s.Scale)
		w.feedForwardEnd.add = n
	case s.Attention:
		w.attentionEnd.remove = n
	default:
		w.feedForwardEnd.remove = n
	}
	n.onCard = c.constant(n.step)
}

func (n *nudge) removeFrom(x []float32) {
	for ; n != nil && len(x) > 0; x = x[len(n.step):] {
		simd.Affine(n.step, n.direction, 0, -n.scale*simd.Dot(n.direction, x))
		simd.Add(x[:len(n.step)], n.step)
	}
}

func (n *nudge) addTo(x []float32) {
	for ; n != nil && len(x) > 0; x = x[len(n.step):] {
		simd.Add(x[:len(n.step)], n.step)
	}
}
