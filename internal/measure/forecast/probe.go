package forecast

import (
	"context"
	"crypto/sha256"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/gptq"
)

const (
	// A probe's matrices are as wide as the model's, within these bounds.
	narrowest, widest = 256, 1024
	// A kernel is timed at least leastTimings times, and for the widest matrices during longestProbe. In less time,
	// the system may not have spread the threads over its processors, or counted their processor time.
	leastTimings = 4
	longestProbe = 80 * time.Millisecond
)

// machine times the job's own kernels on small random matrices. Each of its rates is in seconds for one
// multiplication, or for what else it names, with all the job's threads at work.
type machine struct {
	threads, side int
	level         simd.Level
}

type rateKey struct {
	machine
	kernel    string
	typ       gguf.Type
	precision weights.Precision
}

// rates has each kernel's, once it has been timed.
var rates sync.Map

// rate times the work that prepare returns, which has some number of units.
func (m machine) rate(key rateKey, prepare func(pool *parallel.Pool) (units int, work func())) float64 {
	key.machine = m
	if known, ok := rates.Load(key); ok {
		return known.(float64)
	}
	pool := parallel.NewPool(m.threads)
	defer pool.Close()
	units, work := prepare(pool)
	runtime.GC() // or one that those buffers have set off would run beside the kernel
	var seconds []float64
	span := longestProbe * time.Duration(m.side*m.side) / (widest * widest)
	began, used := time.Now(), processorTime()
	for len(seconds) < leastTimings || time.Since(began) < span {
		start := time.Now()
		work()
		seconds = append(seconds, time.Since(start).Seconds())
	}
	// What other programs take of the processors now says little about the hours to come. The median leaves it out
	// of a kernel that is shorter than the system's turns, and the processor time out of a longer one.
	slices.Sort(seconds)
	usual := seconds[(len(seconds)-1)/2]
	if own := (processorTime() - used).Seconds(); own > 0 {
		usual = min(usual, own/float64(len(seconds)*min(m.threads, runtime.GOMAXPROCS(0))))
	}
	rate := usual / float64(units)
	rates.Store(key, rate)
	return rate
}

func noise(count int) []float32 {
	random, values := rand.New(rand.NewPCG(1, 2)), make([]float32, count)
	for i := range values {
		values[i] = (random.Float32() + random.Float32() - 1) / 16
	}
	return values
}

// strip is how many rows the encoders and error feedback take at a time.
const strip = linalg.Tile

// usable stands BF16 in for a type that zq reads but does not write.
func usable(t gguf.Type) gguf.Type {
	if quantblock.Encodable(t) != nil {
		return gguf.BF16
	}
	return t
}

// packer returns a function that packs a matrix of some rows, which repeat one strip.
func (m machine) packer(pool *parallel.Pool, t gguf.Type, p weights.Precision, rows int) func() *matmul.Matrix {
	data := make([]byte, strip*t.RowBytes(m.side))
	_ = quantblock.Encode(t, noise(strip*m.side), m.side, nil, data) // the type is usable, and the values finite
	tensor := source.InMemory(gguf.TensorInfo{Type: t, Shape: []int{m.side, rows}}, slices.Repeat(data, rows/strip))
	return func() *matmul.Matrix {
		packed, _ := weights.PackRows(pool, tensor, 0, rows, p) // every usable type has kernels
		return packed
	}
}

// tall is a number of rows that keeps all threads busy.
func (m machine) tall() int { return max(m.side, min(128*m.threads, 8*m.side)) }

func (m machine) product(t gguf.Type, p weights.Precision) float64 {
	t = usable(t)
	return m.rate(rateKey{kernel: "product", typ: t, precision: p}, func(pool *parallel.Pool) (int, func()) {
		tokens, rows := m.side/4, m.tall()
		product := matmul.Product{Matrix: m.packer(pool, t, p, rows)(), Out: make([]float32, tokens*rows)}
		multiplier, x := matmul.NewMultiplier(pool), noise(tokens*m.side)
		return tokens * rows * m.side, func() { multiplier.Multiply(x, product) }
	})
}

// load is for a weight.
func (m machine) load(t gguf.Type, p weights.Precision) float64 {
	t = usable(t)
	return m.rate(rateKey{kernel: "load", typ: t, precision: p}, func(pool *parallel.Pool) (int, func()) {
		pack := m.packer(pool, t, p, m.tall())
		return m.tall() * m.side, func() { pack() }
	})
}

// encode is for a weight that is rounded to nearest, with an importance matrix or without.
func (m machine) encode(t gguf.Type, weighted bool) float64 {
	key, importance := rateKey{kernel: "encode", typ: usable(t)}, []float32(nil)
	if weighted {
		key.kernel, importance = "weighted encode", slices.Repeat([]float32{1, 2, 3, 4}, m.side/4)
	}
	return m.rate(key, func(pool *parallel.Pool) (int, func()) {
		values, tasks := noise(strip*m.side), 2*m.threads
		size := strip * key.typ.RowBytes(m.side)
		data := make([]byte, tasks*size)
		return tasks * len(values), func() {
			pool.Run(tasks, func(_, i int) {
				_ = quantblock.Encode(key.typ, values, m.side, importance, data[i*size:][:size]) // as in packer
			})
		}
	})
}

// gram is for the products that sum covariances.
func (m machine) gram() float64 {
	return m.rate(rateKey{kernel: "gram"}, func(pool *parallel.Pool) (int, func()) {
		tokens := m.side / 2
		var samples linalg.Samples
		x, scales, sums := noise(tokens*m.side), slices.Repeat([]float32{1}, tokens), linalg.New(m.side, m.side)
		return tokens * m.side * m.side, func() {
			samples.Set(pool, x, m.side, scales)
			sums.AddProduct(pool, &samples, &samples)
		}
	})
}

// factorer returns a function that factors a covariance for a type.
func (m machine) factorer(pool *parallel.Pool, t gguf.Type) func() *gptq.Factor {
	var samples linalg.Samples
	covariance := linalg.New(m.side, m.side)
	samples.Set(pool, noise(strip*m.side), m.side, slices.Repeat([]float32{1}, strip))
	covariance.AddProduct(pool, &samples, &samples)
	damping := gptq.NewDamping(covariance, m.side, 1, 0.1, 0.1)
	return func() *gptq.Factor {
		f, _ := (&gptq.Factorer{Pool: pool}).Factor(covariance, damping, quantblock.Lookup(t).Runs()) // it is damped
		return f
	}
}

// factor is for a covariance as wide as the probe's.
func (m machine) factor() float64 {
	return m.rate(rateKey{kernel: "factor"}, func(pool *parallel.Pool) (int, func()) {
		factor := m.factorer(pool, gguf.Q4_K)
		return 1, func() { factor() }
	})
}

// feedback is for a weight of a row as long as the probe's, which is rounded with error feedback.
func (m machine) feedback(t gguf.Type) float64 {
	if quantblock.IsFloat(usable(t)) {
		return 0
	}
	return m.rate(rateKey{kernel: "feedback", typ: t}, func(pool *parallel.Pool) (int, func()) {
		return m.rounder(pool, t, gptq.Problem{Format: quantblock.Lookup(t)})
	})
}

// dense is for the products in float32 of error feedback. A regression has two for each weight and column.
func (m machine) dense() float64 {
	return m.rate(rateKey{kernel: "dense"}, func(pool *parallel.Pool) (int, func()) {
		weights, work := m.rounder(pool, gguf.Q4_K, gptq.Problem{Drift: linalg.New(m.side, m.side), Aim: 1})
		return 2 * weights * m.side, work
	})
}

func (m machine) rounder(pool *parallel.Pool, t gguf.Type, p gptq.Problem) (weights int, work func()) {
	p.Rows = 2 * strip * m.threads
	f, values := m.factorer(pool, t)(), noise(p.Rows*m.side)
	p.Read = func(first, count int, dst []float32) error {
		copy(dst, values[first*m.side:][:count*m.side])
		return nil
	}
	return len(values), func() { _, _ = f.Round(context.Background(), pool, p) } // nothing in it overflows
}

// stream is for a float that is read from memory, changed and written back.
func (m machine) stream() float64 {
	return m.rate(rateKey{kernel: "stream"}, func(pool *parallel.Pool) (int, func()) {
		values := make([]float32, 8*m.side*m.side)
		return len(values), func() {
			pool.Ranges(len(values), 1<<14, func(_, first, end int) {
				simd.Affine(values[first:end], values[first:], 1, 0.5)
			})
		}
	})
}

// hash is for a byte, on one thread.
func (m machine) hash() float64 {
	m.threads = 1
	return m.rate(rateKey{kernel: "hash"}, func(*parallel.Pool) (int, func()) {
		data := make([]byte, m.side*m.side)
		return len(data), func() { sha256.Sum256(data) }
	})
}
