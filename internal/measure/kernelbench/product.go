package kernelbench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
)

const (
	// distinctRows repeat down a matrix, so that the slow reference has little to do.
	distinctRows = 37
	maxCopies    = 4096
)

type bench struct {
	Options
	pool       *parallel.Pool
	multiplier *matmul.Multiplier
	random     *rand.Rand
}

// device is where products are timed.
type device interface {
	names() (device, kernels string)
	// raise measures the limits again, and keeps what is higher.
	raise(*Limits) error
	// measure returns a row for each batch size.
	measure(ctx context.Context, t gguf.Type, s size) ([]Row, error)
	Close()
}

// place is a processor or a GPU, for zq's own kernels.
type place interface {
	names() (device, kernels string)
	raise(*Limits) error
	// hold moves a matrix there.
	hold(*matmul.Matrix)
	// rate returns the products a second of one input with copies of a matrix.
	rate(copies []*matmul.Matrix, x, out []float32, spells int) (float64, error)
	Close()
}

// own is a device for zq's kernels.
type own struct {
	*bench
	place
}

// repeated packs a matrix whose rows repeat the stored ones.
func (b *bench) repeated(t gguf.Type, stored []byte, s size) (*matmul.Matrix, error) {
	return matmul.Pack(b.pool, t, s.rows, s.columns, func(first, count int, scratch *[]byte) ([]byte, error) {
		*scratch = (*scratch)[:0]
		for row := first; row < first+count; row++ {
			*scratch = append(*scratch, stored[row%distinctRows*t.RowBytes(s.columns):][:t.RowBytes(s.columns)]...)
		}
		return *scratch, nil
	})
}

func newRow(device string, t gguf.Type, s size, tokens, bytes int, products float64) Row {
	return Row{
		Device: device, Type: t.String(), Rows: s.rows, Columns: s.columns, Tokens: tokens,
		BytesPerSecond:      products * float64(bytes),
		OperationsPerSecond: products * 2 * float64(s.rows) * float64(tokens*s.columns),
	}
}

func (b own) measure(ctx context.Context, t gguf.Type, s size) (rows []Row, err error) {
	runtime.GC() // of the last copies
	stored := quantblock.Random(b.random, t, distinctRows, s.columns)
	distinct, err := b.repeated(t, stored, size{distinctRows, s.columns})
	if err != nil {
		return nil, err
	}
	whole, err := b.repeated(t, stored, s)
	if err != nil {
		return nil, err
	}
	var copies []*matmul.Matrix
	for len(copies)*whole.Bytes() < b.Footprint && len(copies) < maxCopies {
		copies = append(copies, whole.Clone())
		b.hold(copies[len(copies)-1])
	}
	device, kernels := b.names()
	for _, tokens := range b.Tokens {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		x, out := matmul.Grow(nil, tokens*s.columns), matmul.Grow(nil, tokens*s.rows)
		copy(x, gpu.ExactInputs(b.random, len(x)))
		b.multiplier.Multiply(x, matmul.Product{Matrix: copies[0], Out: out})
		wrong := compare(out, b.referenceProduct(distinct, x), s.rows, distinctRows, 1e-4)
		products, err := b.rate(copies, x, out, b.Repetitions)
		if err != nil {
			return nil, err
		}
		if wrong != nil {
			return nil, fmt.Errorf("the %s kernel for %s is wrong on this machine, "+
				"so use another --kernels or --device, and report it: %w", kernels, t, wrong)
		}
		rows = append(rows, newRow(device, t, s, tokens, whole.Bytes(), products))
	}
	return rows, nil
}

func (b *bench) referenceProduct(m *matmul.Matrix, x []float32) []float32 {
	defer simd.Use(simd.Current())
	simd.Use(simd.Go)
	out := make([]float32, len(x)/m.Columns*m.Rows)
	b.multiplier.Multiply(x, matmul.Product{Matrix: m, Out: out})
	return out
}

// bestRate returns the most calls a second in any of some short spells. Whatever else
// the machine does can only slow one.
func bestRate(spells int, call func()) (best float64) {
	const spell = 20 * time.Millisecond
	for range spells {
		start, calls := time.Now(), 0
		for ; calls == 0 || time.Since(start) < spell; calls++ {
			call()
		}
		best = max(best, float64(calls)/time.Since(start).Seconds())
	}
	return best
}
