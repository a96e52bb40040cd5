package matrix

import (
	"github.com/zenlm/zq/internal/matrix/panel"
	"github.com/zenlm/zq/internal/parallel"
)

// Product asks for Out = input × Matrixᵀ. Out is [tokens][Matrix.Rows].
type Product struct {
	Matrix *Matrix
	Out    []float32
}

// Multiplier computes products on a pool, and keeps their buffers between calls.
// Only one goroutine at a time may use it.
type Multiplier struct {
	pool    *parallel.Pool
	inputs  []preparedInput
	workers []workerBuffers
}

type workerBuffers struct {
	wide []byte    // one widened panel
	edge []float32 // a tile's outputs, where not all of them fit in Out
}

// preparedInput is the tokens in one format's input blocks: first the tiles, each
// [block][token], and then any single tokens, each [block].
type preparedInput struct {
	format                *format
	kernels               *kernels
	blocks, tokens, tiles int
	data                  []byte
}

// NewMultiplier returns a Multiplier that runs on pool.
func NewMultiplier(pool *parallel.Pool) *Multiplier {
	return &Multiplier{pool: pool, workers: make([]workerBuffers, pool.Threads())}
}

// Multiply computes products that share the input x, which is [tokens][Columns].
func (m *Multiplier) Multiply(x []float32, products ...Product) {
	for len(m.inputs) < len(products) {
		m.inputs = append(m.inputs, preparedInput{})
	}
	inputs := make([]*preparedInput, len(products))
	panels := 0
	for i, p := range products {
		if i > 0 && p.Matrix.format == products[i-1].Matrix.format {
			inputs[i] = inputs[i-1]
		} else {
			inputs[i] = &m.inputs[i]
			inputs[i].prepare(m.pool, p.Matrix, x)
		}
		panels += p.Matrix.panels()
	}
	// Long runs of panels stream best; several to a thread even out the finish.
	const tasksPerThread = 16
	size := ceilDivide(panels, tasksPerThread*m.pool.Threads())
	if inputs[0].kernels.onward != nil && panels >= 4*bandPanels*m.pool.Threads() {
		size = ceilDivide(size, bandPanels) * bandPanels
	}
	m.pool.Ranges(panels, size, func(worker, first, end int) {
		for i, p := range products {
			count := p.Matrix.panels()
			m.workers[worker].multiplyPanels(p, max(first, 0), min(end, count), inputs[i])
			first, end = first-count, end-count
		}
	})
}

// tilesFor returns how many tiles to use. A last tile is padded if that costs less
// than taking its tokens one by one.
func (k *kernels) tilesFor(tokens int) int {
	return (tokens + k.tileTokens*2/3 - 1) / k.tileTokens
}

func (in *preparedInput) prepare(pool *parallel.Pool, m *Matrix, x []float32) {
	f, k := m.format, m.format.kernels()
	in.format, in.kernels, in.blocks, in.tokens = f, k, m.blocks, len(x)/m.Columns
	in.tiles = k.tilesFor(in.tokens)
	tiled := in.tiles * k.tileTokens
	in.data = grow(in.data, max(in.tokens, tiled)*in.blocks*f.inputBytes)
	if in.tokens < tiled { // stale bytes could be slow subnormals
		clear(in.from(tiled - k.tileTokens))
	}
	pool.Ranges(in.tokens, k.tileTokens, func(_, first, end int) {
		for token := first; token < end; token++ {
			values := x[token*m.Columns:][:m.Columns]
			if token < tiled {
				f.prepare(in.from(first)[(token-first)*f.inputBytes:], values, in.blocks, k.tileTokens*f.inputBytes)
			} else {
				f.prepare(in.from(token), values, in.blocks, f.inputBytes)
			}
		}
	})
}

// from returns the data from a tile's first token, or a single token, onward.
func (in *preparedInput) from(token int) []byte {
	return in.data[token*in.blocks*in.format.inputBytes:]
}

// Float inputs are too large for a cache, so a band of panels shares each reading
// of them, over few enough columns that the band stays in the second cache.
const bandPanels, bandBlocks = 4, 1024 / panel.Unit

func (w *workerBuffers) multiplyPanels(p Product, first, end int, in *preparedInput) {
	k := in.kernels
	if k.onward != nil && in.tiles > 0 {
		for band := first; band < end; band += bandPanels {
			w.multiplyBand(p, band, min(end, band+bandPanels), in)
		}
	}
	for index := first; index < end; index++ {
		packed := p.Matrix.panel(index)
		if k.onward == nil && in.tiles > 0 {
			wide := packed
			if k.widen != nil {
				w.wide = grow(w.wide, in.blocks*in.format.wideBytes)
				wide = w.wide
				k.widen(&wide[0], &packed[0], in.blocks)
			}
			for token := 0; token < in.tiles*k.tileTokens; token += k.tileTokens {
				w.run(k.tile, wide, in.from(token), in.blocks, in.outputs(p, index, token, k.tileTokens))
			}
		}
		for token := in.tiles * k.tileTokens; token < in.tokens; token++ {
			w.run(k.one, packed, in.from(token), in.blocks, in.outputs(p, index, token, 1))
		}
	}
}

func (w *workerBuffers) multiplyBand(p Product, first, end int, in *preparedInput) {
	k, f := in.kernels, in.format
	kernel := k.tile
	for block := 0; block < in.blocks; block += bandBlocks {
		for token := 0; token < in.tiles*k.tileTokens; token += k.tileTokens {
			for index := first; index < end; index++ {
				w.run(kernel, p.Matrix.panel(index)[block*f.blockBytes:], in.from(token)[block*k.tileTokens*f.inputBytes:],
					min(bandBlocks, in.blocks-block), in.outputs(p, index, token, k.tileTokens))
			}
		}
		kernel = k.onward
	}
}

// outputs is where one call of a kernel writes. Of its tokens and a panel's rows,
// only realTokens and rows exist.
type outputs struct {
	data                             []float32
	stride, tokens, realTokens, rows int
}

func (in *preparedInput) outputs(p Product, index, token, tokens int) outputs {
	stride := p.Matrix.Rows
	return outputs{
		data: p.Out[token*stride+index*panel.Rows : in.tokens*stride], stride: stride,
		tokens: tokens, realTokens: min(tokens, in.tokens-token), rows: min(panel.Rows, stride-index*panel.Rows),
	}
}

func (w *workerBuffers) run(kernel product, weights, input []byte, blocks int, out outputs) {
	if out.rows == panel.Rows && out.realTokens == out.tokens {
		kernel(&weights[0], &input[0], blocks, &out.data[0], out.stride)
		return
	}
	w.edge = grow(w.edge, out.tokens*panel.Rows)
	clear(w.edge)
	for token := range out.realTokens {
		copy(w.edge[token*panel.Rows:], out.data[token*out.stride:][:out.rows])
	}
	kernel(&weights[0], &input[0], blocks, &w.edge[0], panel.Rows)
	for token := range out.realTokens {
		copy(out.data[token*out.stride:][:out.rows], w.edge[token*panel.Rows:])
	}
}
