package matrix

import (
	"github.com/zenlm/zq/internal/matrix/panel"
	"github.com/zenlm/zq/internal/parallel"
	"github.com/zenlm/zq/internal/simd"
)

// Product asks for Out = input × Matrixᵀ, which is [tokens][Matrix.Rows]. The other
// fields are optional steps, taken in their order while the result is still in cache.
type Product struct {
	Matrix *Matrix
	Out    []float32

	Bias       []float32
	Activation func([]float32)
	// Factor is a matrix of the same shape. The result is multiplied by its product,
	// with FactorBias added.
	Factor     *Matrix
	FactorBias []float32
	// Add adds the result to Out, in place of replacing it.
	Add bool
}

// Normalizer changes a token's input on its way into a product.
type Normalizer interface {
	Normalize(dst, x []float32)
}

// Multiplier computes products on a pool, and keeps their buffers between calls, so
// that it allocates only for a larger one. Only one goroutine at a time may use it.
type Multiplier struct {
	pool    *parallel.Pool
	workers []workerBuffers
	tuners  tuners
	tuning  bool

	// The current call.
	x                 []float32
	normalizer        Normalizer
	tokens, columns   int
	products          []Product
	inputs            []input // for each format among the matrices
	taskPanels, ahead int
}

type workerBuffers struct {
	row          []float32 // one token's input, normalized
	wide         []byte    // one widened panel
	band, factor []float32 // [tokens][bandRows]
}

// A band of panels is multiplied into a thread's own buffer, and finished from there.
// Float inputs are too large for a cache, so its panels share each reading of them,
// over few enough columns that the band stays in the second cache.
const (
	bandPanels = 4
	bandRows   = bandPanels * panel.Rows
	bandBlocks = 1024 / panel.Unit
)

// NewMultiplier returns a Multiplier that runs on pool.
func NewMultiplier(pool *parallel.Pool) *Multiplier {
	return &Multiplier{pool: pool, workers: make([]workerBuffers, pool.Threads()), tuners: tuners{}}
}

// Multiply computes products that share the input x, which is [tokens][Columns].
func (m *Multiplier) Multiply(x []float32, products ...Product) {
	m.MultiplyNormalized(x, nil, products...)
}

// MultiplyNormalized is Multiply for x as it comes out of n, which may be nil.
func (m *Multiplier) MultiplyNormalized(x []float32, n Normalizer, products ...Product) {
	m.x, m.normalizer, m.columns = x, n, products[0].Matrix.Columns
	m.tokens, m.products, m.inputs = len(x)/m.columns, append(m.products[:0], products...), m.inputs[:0]
	panels, bytes := 0, 0
	for _, p := range products {
		m.planFor(p.Matrix)
		m.planFor(p.Factor)
		panels, bytes = panels+p.Matrix.panels(), bytes+p.Matrix.Bytes()
		if p.Factor != nil {
			bytes += p.Factor.Bytes()
		}
	}
	// Long runs of panels stream best; several to a thread even out the finish.
	const tasksPerThread = 16
	m.taskPanels = ceilDivide(panels, tasksPerThread*m.pool.Threads())
	if panels >= 4*bandPanels*m.pool.Threads() {
		m.taskPanels = ceilDivide(m.taskPanels, bandPanels) * bandPanels
	}
	if m.tokens > 0 {
		m.pool.Do(ceilDivide(m.tokens, taskTokens), (*preparing)(m))
		m.tuning = m.tuners.run(&m.inputs[0], bytes, func(ahead int) {
			m.ahead = ahead
			m.pool.Do(ceilDivide(panels, m.taskPanels), (*multiplying)(m))
		})
	}
	m.x, m.normalizer = nil, nil
	clear(m.products) // so that the matrices can be freed
}

// Tuning reports whether the last product was a trial of a way to run its kind.
func (m *Multiplier) Tuning() bool { return m.tuning }

// planFor adds an input for a matrix, which may be nil, unless there is one in its format.
func (m *Multiplier) planFor(matrix *Matrix) {
	if matrix == nil || m.inputFor(matrix) != nil {
		return
	}
	if count := len(m.inputs); count < cap(m.inputs) {
		m.inputs = m.inputs[:count+1] // with its buffers
	} else {
		m.inputs = append(m.inputs, input{})
	}
	m.inputs[len(m.inputs)-1].plan(matrix, m.tokens)
}

func (m *Multiplier) inputFor(matrix *Matrix) *input {
	for i := range m.inputs {
		if m.inputs[i].format == matrix.format {
			return &m.inputs[i]
		}
	}
	return nil
}

// preparing is the round that fills the inputs, taskTokens at a time.
type preparing Multiplier

const taskTokens = 8

func (m *preparing) Task(worker, index int) {
	w := &m.workers[worker]
	for token := index * taskTokens; token < min(m.tokens, (index+1)*taskTokens); token++ {
		x := m.x[token*m.columns:][:m.columns]
		if m.normalizer != nil {
			w.row = grow(w.row, m.columns)
			m.normalizer.Normalize(w.row, x)
			x = w.row
		}
		for i := range m.inputs {
			m.inputs[i].set(token, x)
		}
	}
}

// multiplying is the round that takes the products' panels, one product after another.
type multiplying Multiplier

func (m *multiplying) Task(worker, index int) {
	first, end := index*m.taskPanels, (index+1)*m.taskPanels
	for i := range m.products {
		p := &m.products[i]
		count := p.Matrix.panels()
		for band := max(first, 0); band < min(end, count); band += bandPanels {
			(*Multiplier)(m).band(&m.workers[worker], p, band, min(end, count, band+bandPanels))
		}
		first, end = first-count, end-count
	}
}

// band computes and finishes the outputs of some panels.
func (m *Multiplier) band(w *workerBuffers, p *Product, first, end int) {
	w.band = w.multiply(w.band, p.Matrix, first, end, m.inputFor(p.Matrix), m.ahead)
	if p.Factor != nil {
		w.factor = w.multiply(w.factor, p.Factor, first, end, m.inputFor(p.Factor), m.ahead)
	}
	row := first * panel.Rows
	rows := min(end*panel.Rows, p.Matrix.Rows) - row
	for token := range m.tokens {
		result := w.band[token*bandRows:][:rows]
		if p.Bias != nil {
			simd.Add(result, p.Bias[row:])
		}
		if p.Activation != nil {
			p.Activation(result)
		}
		if p.Factor != nil {
			factor := w.factor[token*bandRows:][:rows]
			if p.FactorBias != nil {
				simd.Add(factor, p.FactorBias[row:])
			}
			simd.Multiply(result, factor)
		}
		if out := p.Out[token*p.Matrix.Rows+row:][:rows]; p.Add {
			simd.Add(out, result)
		} else {
			copy(out, result)
		}
	}
}

// multiply returns the product of a band, [tokens][bandRows], in out or a larger buffer.
func (w *workerBuffers) multiply(out []float32, m *Matrix, first, end int, in *input, ahead int) []float32 {
	out = grow(out, in.padded*bandRows)
	if m.format.codec != nil {
		for index := first; index < end; index++ {
			w.multiplyQuantized(out[(index-first)*panel.Rows:], m.panel(index), in, ahead)
		}
		return out
	}
	clear(out)
	step := bandBlocks
	if len(in.tiles) == 1 { // nothing is read twice
		step = in.blocks
	}
	for block := 0; block < in.blocks; block += step {
		for i := range in.tiles {
			t := &in.tiles[i]
			for index := first; index < end; index++ {
				t.run(&m.panel(index)[block*m.format.blockBytes], &in.of(t, block)[0], min(step, in.blocks-block),
					&out[t.first*bandRows+(index-first)*panel.Rows], bandRows, ahead)
			}
		}
	}
	return out
}

func (w *workerBuffers) multiplyQuantized(out []float32, packed []byte, in *input, ahead int) {
	widened := false
	for i := range in.tiles {
		t, weights := &in.tiles[i], packed
		if t.wide {
			if !widened {
				w.wide, widened = grow(w.wide, in.blocks*in.format.wideBytes), true
				in.kernels.widen(&w.wide[0], &packed[0], in.blocks)
			}
			weights = w.wide
		}
		t.run(&weights[0], &in.of(t, 0)[0], in.blocks, &out[t.first*bandRows], bandRows, ahead)
	}
}
