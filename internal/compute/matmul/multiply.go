package matmul

import (
	"cmp"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/base/parallel"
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
	// Scale, if not 0, multiplies the result.
	Scale float32
	// Add adds the result to Out, in place of replacing it.
	Add bool
	// Stride, if not 0, is the distance between two tokens in Out.
	Stride int
}

// Batch is a product with an input of its own, as an expert or a head has.
type Batch struct {
	Product
	Tokens int
	// The input is rows of X, which lie XStride apart: those that Picks lists, or if that
	// is nil the first ones.
	X       []float32
	XStride int
	Picks   []int32
}

func (b *Batch) row(token, columns int) []float32 {
	if b.Picks != nil {
		token = int(b.Picks[token])
	}
	return b.X[token*b.XStride:][:columns]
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
	remote  remoteBuffers

	// The current call.
	normalizer        Normalizer
	feeds             []feed
	pieces            []feedPiece
	inputs            []input // for each feed, one for each format among its matrices
	jobs              []job
	paged             []*Mapped
	anyMapped         bool
	spilled           []*Matrix
	spilledBytes      int
	taskPanels, ahead int
}

// feed is tokens that go into some products. Only its Batch's input is set.
type feed struct {
	Batch
	columns              int
	firstInput, endInput int
}

type feedPiece struct{ feed, token int }

type job struct {
	Product
	tokens             int
	input, factorInput int
}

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
	columns := products[0].Matrix.Columns
	in := Batch{Tokens: len(x) / columns, X: x, XStride: columns}
	if products[0].Matrix.remote != nil {
		m.multiplyRemotely(in, n, products...)
		return
	}
	m.addFeed(in, columns)
	for _, p := range products {
		m.addJob(p)
	}
	m.run(n)
}

// SpilledRound is about the most bytes of spilled matrices that MultiplyBatches has in memory.
const SpilledRound = 128 << 20

// MultiplyBatches computes them all in one round, but for spilled matrices. n may be nil.
func (m *Multiplier) MultiplyBatches(n Normalizer, batches []Batch) {
	for _, b := range batches {
		if b.Tokens > 0 && b.Matrix.remote != nil {
			m.multiplyRemotely(b, n, b.Product)
		} else if b.Tokens > 0 {
			m.addFeed(b, b.Matrix.Columns)
			m.addJob(b.Product)
		}
		if m.spilledBytes >= SpilledRound {
			m.run(n)
		}
	}
	m.run(n)
}

func (m *Multiplier) addFeed(b Batch, columns int) {
	for token := 0; token < b.Tokens; token += taskTokens {
		m.pieces = append(m.pieces, feedPiece{len(m.feeds), token})
	}
	m.feeds = append(m.feeds, feed{b, columns, len(m.inputs), len(m.inputs)})
}

// addJob adds a product of the last feed.
func (m *Multiplier) addJob(p Product) {
	f := &m.feeds[len(m.feeds)-1]
	j := job{Product: p, tokens: f.Tokens, input: m.inputFor(f, p.Matrix)}
	j.Stride = cmp.Or(p.Stride, p.Matrix.Rows)
	if p.Factor != nil {
		j.factorInput = m.inputFor(f, p.Factor)
		m.willRead(p.Factor)
	}
	m.willRead(p.Matrix)
	m.jobs = append(m.jobs, j)
}

func (m *Multiplier) willRead(matrix *Matrix) {
	if matrix.spilled != nil {
		m.spilled, m.anyMapped = append(m.spilled, matrix), true
		m.spilledBytes += len(matrix.data)
	}
	if matrix.mapped == nil {
		return
	}
	matrix.reads++
	m.anyMapped = true
	if matrix.mapped.Paged {
		m.paged = append(m.paged, matrix.mapped)
	}
}

func (m *Multiplier) run(n Normalizer) {
	panels, bytes := 0, 0
	for i := range m.jobs {
		j := &m.jobs[i]
		panels += j.Matrix.panels()
		bytes += j.Matrix.Bytes()
		if j.Factor != nil {
			bytes += j.Factor.Bytes()
		}
	}
	// Long runs of panels stream best; several to a thread even out the finish.
	const tasksPerThread = 16
	m.taskPanels = ceilDivide(panels, tasksPerThread*m.pool.Threads())
	if panels >= 4*bandPanels*m.pool.Threads() {
		m.taskPanels = ceilDivide(m.taskPanels, bandPanels) * bandPanels
	}
	if len(m.pieces) > 0 {
		m.normalizer = n
		if m.anyMapped { // its rate says nothing of the panels'
			bytes = 0
		}
		m.pool.Do(len(m.paged), (*requesting)(m))
		m.pool.Do(len(m.pieces), (*preparing)(m))
		m.tuning = m.tuners.run(&m.inputs[0], bytes, func(ahead int) {
			m.ahead = ahead
			m.pool.Stream(ceilDivide(panels, m.taskPanels), (*multiplying)(m))
		})
	}
	for _, matrix := range m.spilled {
		mmap.ReleasePart(matrix.data)
	}
	clear(m.feeds) // so that the matrices can be freed
	clear(m.spilled)
	m.spilled, m.spilledBytes = m.spilled[:0], 0
	clear(m.jobs)
	m.paged, m.anyMapped = m.paged[:0], false
	m.normalizer, m.feeds, m.pieces, m.inputs, m.jobs = nil, m.feeds[:0], m.pieces[:0], m.inputs[:0], m.jobs[:0]
}

// Tuning reports whether the last product was a trial of a way to run its kind.
func (m *Multiplier) Tuning() bool { return m.tuning }

// inputFor returns the place of the last feed's input for a matrix, and adds it if need be.
func (m *Multiplier) inputFor(f *feed, matrix *Matrix) int {
	for i := f.firstInput; i < f.endInput; i++ {
		if m.inputs[i].format == matrix.format && m.inputs[i].lookups == matrix.looksUp() {
			return i
		}
	}
	f.endInput++
	if f.endInput <= cap(m.inputs) {
		m.inputs = m.inputs[:f.endInput] // with its buffers
	} else {
		m.inputs = append(m.inputs, input{})
	}
	m.inputs[f.endInput-1].plan(matrix, f.Tokens)
	return f.endInput - 1
}

// preparing is the round that fills the inputs, taskTokens at a time.
type preparing Multiplier

const taskTokens = 8

func (m *preparing) Task(worker, index int) {
	w, piece := &m.workers[worker], m.pieces[index]
	f := &m.feeds[piece.feed]
	for token := piece.token; token < min(f.Tokens, piece.token+taskTokens); token++ {
		x := f.row(token, f.columns)
		if m.normalizer != nil {
			w.row = grow(w.row, f.columns)
			m.normalizer.Normalize(w.row, x)
			x = w.row
		}
		for i := f.firstInput; i < f.endInput; i++ {
			m.inputs[i].set(token, x)
		}
	}
}
