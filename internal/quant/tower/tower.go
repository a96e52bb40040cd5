// Package tower rounds a vision tower's matrices with error feedback, and measures what that loses.
package tower

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/gptq"
	"github.com/zenlm/zq/job"
)

// Round returns those of a tower's tensors that get a quantized type, by name. Each matrix is rounded
// for its inputs in the tower that has been rounded so far. The tiles are used up.
func Round(
	ctx context.Context, src *source.Model, types map[string]gguf.Type, tiles []vision.Tile, s job.Settings,
) (map[string]*source.Tensor, error) {
	pool := parallel.NewPool(s.Threads)
	defer pool.Close()
	t, err := vision.NewTower(src, pool, false)
	if err != nil {
		return nil, err
	}
	r := &rounder{Tower: t, pool: pool, types: types, tiles: tiles, rounded: map[string]*source.Tensor{}}
	blocks := t.Blocks()
	for i, g := range blocks {
		if err := r.block(ctx, g); err != nil {
			return nil, err
		}
		s.Progress.Steps("quantizing", int64(i+1), int64(len(blocks)))
	}
	return r.rounded, nil
}

type rounder struct {
	*vision.Tower
	pool    *parallel.Pool
	types   map[string]gguf.Type
	tiles   []vision.Tile
	rounded map[string]*source.Tensor
	samples linalg.Samples
}

func (r *rounder) block(ctx context.Context, g *graph.Block) error {
	block, err := r.Load(g)
	if err != nil {
		return err
	}
	for _, site := range g.Sites() {
		names := slices.DeleteFunc(site.Tensors(), func(name string) bool { return quantblock.IsFloat(r.types[name]) })
		if len(names) == 0 {
			continue
		}
		covariance, rows := r.covariance(ctx, block, site.Input)
		for _, name := range names {
			if err := r.round(ctx, r.Source.Tensor(name), covariance, rows); err != nil {
				return fmt.Errorf("tensor %q: %w", name, err)
			}
		}
		if err := r.Reload(block, site.Linears); err != nil {
			return err
		}
	}
	for i := 0; err == nil && i < len(r.tiles); i++ {
		err = r.Pass(block, &r.tiles[i])
	}
	return err
}

// covariance returns that of a value, and the number of its rows. It stops early if ctx ends.
func (r *rounder) covariance(ctx context.Context, block *weights.Block, n *graph.Node) (*linalg.Matrix, int) {
	covariance, rows := linalg.New(n.Width, n.Width), 0
	for i := 0; i < len(r.tiles) && ctx.Err() == nil; i++ {
		x := r.Value(block, n, r.tiles[i])
		r.samples.Set(r.pool, x, n.Width, slices.Repeat([]float32{1}, len(x)/n.Width))
		covariance.AddGram(r.pool, &r.samples)
		rows += len(x) / n.Width
	}
	covariance.Mirror(r.pool)
	return covariance, rows
}

func (r *rounder) round(ctx context.Context, t *source.Tensor, covariance *linalg.Matrix, rows int) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	format := quantblock.Lookup(r.types[t.Name])
	damping := gptq.UsualDamping(covariance, t.Columns(), 1, float64(rows))
	factor, err := (&gptq.Factorer{Pool: r.pool}).Factor(covariance, damping, format.Runs())
	if err != nil {
		return err
	}
	result, err := factor.Round(ctx, r.pool, gptq.Problem{
		Format: format, Rows: t.Rows(),
		Read: func(first, count int, dst []float32) error { return t.Floats(first, count, dst, nil) },
	})
	if err != nil {
		return err
	}
	t.Replace(format.Type, result.Data)
	r.rounded[t.Name] = t
	return nil
}

// Cosine returns the mean cosine between the soft tokens of two towers, and their number.
func Cosine(ctx context.Context, a, b *source.Model, tiles []vision.Tile, threads int) (float64, int, error) {
	pool := parallel.NewPool(threads)
	defer pool.Close()
	var outputs [2][]float32
	var width int
	for i, src := range []*source.Model{a, b} {
		t, err := vision.NewTower(src, pool, false)
		if err != nil {
			return 0, 0, err
		}
		own := slices.Clone(tiles) // the embedding leaves their patches as they are
		if err := t.Encode(ctx, own); err != nil {
			return 0, 0, err
		}
		for _, tile := range own {
			outputs[i] = append(outputs[i], tile.Values...)
		}
		width = t.Spec.Output
	}
	sum, tokens := 0.0, len(outputs[0])/width
	for token := range tokens {
		x, y := outputs[0][token*width:][:width], outputs[1][token*width:][:width]
		sum += float64(simd.Dot(x, y)) / math.Sqrt(max(float64(simd.Dot(x, x))*float64(simd.Dot(y, y)), 1e-60))
	}
	return sum / float64(tokens), tokens, nil
}
