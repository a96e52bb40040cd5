// Package vision runs a vision tower, which turns an image into rows for a language model: see package softtoken.
package vision

import (
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/source"
)

// Tower runs on the CPU, and holds one block's weights at a time: packing them takes a small part of an image's
// time, so a model pays no memory for a tower that it seldom uses. Only one goroutine at a time may use it.
type Tower struct {
	Spec *arch.Tower
	// Source is an overlay, whose matrices may be replaced.
	Source *source.Model

	loader    weights.Loader
	runner    *cpu.Runner
	cacheType gguf.Type
	caches    cpu.Caches
}

// Tile is a part of an image on its way through the tower.
type Tile struct {
	// Grid is that of its patches.
	softtoken.Grid
	Values []float32
}

// NewTower returns one that runs on a pool. Unless it is exact, it rounds inputs, keys and values as llama.cpp does.
func NewTower(src *source.Model, pool *parallel.Pool, exact bool) (*Tower, error) {
	spec, err := read(src)
	if err != nil {
		return nil, err
	}
	t := &Tower{Spec: spec, Source: src.TowerView(spec), runner: cpu.NewRunner(pool), caches: cpu.Caches{}}
	t.loader = weights.Loader{Source: t.Source, Pool: pool, Ropes: weights.RopeTables{}}
	t.cacheType = gguf.F32
	if !exact {
		t.loader.Precision, t.cacheType = weights.BF16Inputs, gguf.F16
	}
	return t, nil
}

func read(src *source.Model) (*arch.Tower, error) {
	for _, t := range src.Tensors {
		if err := quantblock.Supported(t.Type); err != nil {
			return nil, fmt.Errorf("%s: tensor %q: %w", src.Name, t.Name, err)
		}
	}
	return src.ReadTower()
}

// Blocks returns all of the graph's, in the order in which a tile passes them.
func (t *Tower) Blocks() []*graph.Block {
	g := t.Spec.Graph
	return slices.Concat([]*graph.Block{g.Embedding}, g.Layers, []*graph.Block{g.Final, g.Projector})
}

// Encode takes tiles of patches through the tower, and leaves their soft tokens' rows in them.
func (t *Tower) Encode(ctx context.Context, tiles []Tile) error {
	for _, g := range t.Blocks() {
		block, err := t.Load(g)
		if err != nil {
			return err
		}
		for i := range tiles {
			if err := context.Cause(ctx); err != nil {
				return err
			}
			if err := t.Pass(block, &tiles[i]); err != nil {
				return err
			}
		}
	}
	for _, tile := range tiles {
		if !simd.IsFinite(simd.Sum(tile.Values)) {
			return fmt.Errorf("the output of %s is not finite: its weights are damaged, so fetch or convert it again",
				t.Source.Name)
		}
	}
	return nil
}

// Load reads a block's weights as the Source has them now.
func (t *Tower) Load(g *graph.Block) (*weights.Block, error) { return t.loader.Block(g) }

// Reload is Load for some of a block's nodes.
func (t *Tower) Reload(block *weights.Block, nodes []*graph.Node) error {
	return t.loader.Reload(block, nodes)
}

// Value returns that of one of a block's nodes, for a tile before the block. It is valid until the tower next runs.
func (t *Tower) Value(block *weights.Block, n *graph.Node, tile Tile) []float32 {
	if n == block.Graph.Input {
		return tile.Values
	}
	part := lower.Whole(block.Graph)
	part.Wanted, part.InPlace = []*graph.Node{n}, false
	return t.run(block, part, tile)
}

func (t *Tower) run(block *weights.Block, part lower.Part, tile Tile) []float32 {
	span := cpu.Span{Layout: softtoken.Patches(tile.Grid, t.Spec.Merge)}
	span.Cache, span.Tokens = t.caches.For(block.Graph, t.cacheType), len(tile.Values)/block.Graph.Input.Width
	pass := cpu.Pass{Weights: block, Rows: tile.Values, Spans: []cpu.Span{span}}
	return t.runner.Run(cpu.Compile(part, cpu.Options{}), pass)
}

// Pass takes a tile through a block, and through what lies between that and the next.
func (t *Tower) Pass(block *weights.Block, tile *Tile) error {
	g := t.Spec.Graph
	switch block.Graph {
	case g.Embedding:
		tile.Values = slices.Clone(t.Value(block, g.Embedding.Output, *tile))
		return t.addPositions(*tile)
	case g.Projector:
		tile.Values = slices.Clone(t.Value(block, g.Projector.Output, *tile))
	default:
		t.run(block, lower.Whole(block.Graph), *tile)
	}
	if block.Graph == g.Final && g.Averages {
		tile.Values = average(tile.Values, t.Spec.Width, g.Merge*g.Merge)
	}
	return nil
}

// average returns the mean of each so many rows.
func average(rows []float32, width, count int) []float32 {
	means := make([]float32, len(rows)/count)
	for row := range len(rows) / width {
		simd.Add(means[row/count*width:][:width], rows[row*width:])
	}
	simd.Affine(means, means, 0, 1/float32(count))
	return means
}

// addPositions adds to each patch its rows of the learned table.
func (t *Tower) addPositions(tile Tile) error {
	p, width := t.Spec.Graph.Positions, t.Spec.Width
	table, layout := t.Source.Tensor(p.Table), softtoken.Patches(tile.Grid, t.Spec.Merge)
	row := make([]float32, width)
	var scratch []byte
	for patch := range tile.Tokens() {
		for _, share := range sharesOf(p, tile.Grid, layout.Place(patch)) {
			if share.weight == 0 {
				continue
			}
			if err := table.Floats(share.row, 1, row, &scratch); err != nil {
				return err
			}
			simd.Affine(row, row, 0, share.weight)
			simd.Add(tile.Values[patch*width:][:width], row)
		}
	}
	return nil
}

// share is a row of the table of positions, and its weight.
type share struct {
	row    int
	weight float32
}

func sharesOf(p graph.Positions, grid softtoken.Grid, place [3]int) [4]share {
	row, column := place[1], place[2]
	if p.Separable {
		return [4]share{{column, 1}, {p.Side + row, 1}}
	}
	// The corners of the table lie on those of the image.
	between := func(index, count int) (before int, beyond float32) {
		scaled, steps := index*(p.Side-1), max(count-1, 1)
		return scaled / steps, float32(scaled%steps) / float32(steps)
	}
	top, down := between(row, grid.Rows)
	left, across := between(column, grid.Columns)
	at := top*p.Side + left
	return [4]share{
		{at, (1 - down) * (1 - across)}, {at + 1, (1 - down) * across},
		{at + p.Side, down * (1 - across)}, {at + p.Side + 1, down * across},
	}
}
