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
	m.pool.Ranges(panels, ceilDivide(panels, tasksPerThread*m.pool.Threads()), func(worker, first, end int) {
		for i, p := range products {
			count := p.Matrix.panels()
			for index := max(first, 0); index < min(end, count); index++ {
				m.workers[worker].multiplyPanel(p, index, inputs[i])
			}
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

func (w *workerBuffers) multiplyPanel(p Product, index int, in *preparedInput) {
	k, stride := in.kernels, p.Matrix.Rows
	rows := min(panel.Rows, stride-index*panel.Rows)
	out := p.Out[index*panel.Rows : in.tokens*stride]
	run := func(kernel product, weights []byte, first, tokens int) {
		if rows == panel.Rows && first+tokens <= in.tokens {
			kernel(&weights[0], &in.from(first)[0], in.blocks, &out[first*stride], stride)
			return
		}
		w.edge = grow(w.edge, tokens*panel.Rows)
		kernel(&weights[0], &in.from(first)[0], in.blocks, &w.edge[0], panel.Rows)
		for token := range min(tokens, in.tokens-first) {
			copy(out[(first+token)*stride:][:rows], w.edge[token*panel.Rows:])
		}
	}

	packed := p.Matrix.panel(index)
	wide := packed
	if in.tiles > 0 && k.widen != nil {
		w.wide = grow(w.wide, in.blocks*in.format.wideBytes)
		wide = w.wide
		k.widen(&wide[0], &packed[0], in.blocks)
	}
	for tile := range in.tiles {
		run(k.tile, wide, tile*k.tileTokens, k.tileTokens)
	}
	for token := in.tiles * k.tileTokens; token < in.tokens; token++ {
		run(k.one, packed, token, 1)
	}
}
