package kld

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// LayerError is root mean squares, over tokens, of the residual stream's error as a share of its length.
type LayerError struct {
	// Attention and FeedForward are what each half of the block adds to the base's own
	// stream. Total is after the block, with all that came before.
	Attention, FeedForward, Total float64
}

// ByLayer returns the error before the first block, and then that of each.
func ByLayer(ctx context.Context, m, base *engine.Model, samples []Sample) ([]LayerError, error) {
	if err := cmp.Or(m.NeedsOwn("--by-layer"), base.NeedsOwn("--by-layer")); err != nil {
		return nil, err
	}
	width := m.Native().HiddenWidth()
	if m.Spec.Layers != base.Spec.Layers || m.Spec.Width != base.Spec.Width || width != base.Native().HiddenWidth() {
		return nil, fmt.Errorf("%s and its base differ in depth or width, so --by-layer cannot compare them",
			m.Source.Name)
	}
	var wanted, actual [][]float32
	for i, s := range samples {
		wanted = append(wanted, make([]float32, len(s.Tokens)*width))
		actual = append(actual, make([]float32, len(s.Tokens)*width))
		if err := base.Native().Embed(ctx, s.Tokens, wanted[i]); err != nil {
			return nil, err
		}
		if err := m.Native().Embed(ctx, s.Tokens, actual[i]); err != nil {
			return nil, err
		}
	}
	errors := []LayerError{{Total: relativeError(m.Native(), wanted, actual)}}
	for layer := range m.Spec.Layers {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		original, err := base.Native().LoadBlock(layer)
		if err != nil {
			return nil, err
		}
		own, err := m.Native().LoadBlock(layer)
		if err != nil {
			return nil, err
		}
		if len(own.Sublayers) != len(original.Sublayers) {
			return nil, fmt.Errorf("%s and its base differ in block %d, so --by-layer cannot compare them",
				m.Source.Name, layer)
		}
		// A block's first sublayer is its attention, and the rest its feed-forward network.
		part := func(first, end int) float64 {
			var alone [][]float32
			for i := range wanted {
				alone = append(alone, slices.Clone(wanted[i]))
				images, _ := softtoken.LayoutOf(samples[i].Tokens) // Embed has found them
				base.Native().Focus(images)
				m.Native().Focus(images)
				for sublayer := first; sublayer < end; sublayer++ {
					original.Complete(original.Sublayers[sublayer], wanted[i])
					own.Complete(own.Sublayers[sublayer], alone[i])
					own.Complete(own.Sublayers[sublayer], actual[i])
				}
			}
			return relativeError(m.Native(), wanted, alone)
		}
		e := LayerError{Attention: part(0, 1)}
		e.FeedForward = part(1, len(own.Sublayers))
		e.Total = relativeError(m.Native(), wanted, actual)
		errors = append(errors, e)
	}
	return errors, cmp.Or(m.Err(), base.Err())
}

func relativeError(m *engine.Native, wanted, actual [][]float32) float64 {
	var sum, count float64
	width := m.Spec.Graph.StreamWidth()
	difference := make([]float32, width)
	for i := range wanted {
		stream, _ := m.Split(wanted[i])
		for at := 0; at < len(stream); at += width {
			state := wanted[i][at:][:width]
			simd.Affine(difference, state, 0, -1)
			simd.Add(difference, actual[i][at:])
			sum += float64(simd.Dot(difference, difference)) / max(float64(simd.Dot(state, state)), 1e-30)
			count++
		}
	}
	return math.Sqrt(sum / count)
}
