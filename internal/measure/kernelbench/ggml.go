package kernelbench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// ggmlTolerance allows for inputs that are rounded otherwise than ours.
const ggmlTolerance = 3e-2

// ggml times llama.cpp's products. With no loops of our own on its GPUs, its limits are the best of its float products.
type ggml struct {
	*bench
	gpu *llamacpp.GPU // or nil
}

func (g ggml) names() (device, kernels string) {
	if g.gpu == nil {
		return "cpu", "ggml"
	}
	return g.gpu.Name, "ggml"
}

func (g ggml) raise(l *Limits) error {
	for _, tokens := range []int{1, 512} {
		stored := quantblock.Random(rand.New(rand.NewPCG(1, 1)), gguf.F16, 1, 4096)
		row, _, _, err := g.time(gguf.F16, size{4096, 4096}, stored, tokens)
		if err != nil {
			return err
		}
		l.Memory, l.Float = max(l.Memory, row.BytesPerSecond), max(l.Float, row.OperationsPerSecond)
	}
	l.Integer = l.Float
	return nil
}

func (g ggml) time(t gguf.Type, s size, stored []byte, tokens int) (row Row, x, out []float32, err error) {
	bytes := s.rows * t.RowBytes(s.columns)
	p := llamacpp.Problem{
		GPU: g.gpu, Threads: g.Threads, Type: t, Rows: s.rows, Columns: s.columns, Weights: stored,
		X:      gpu.ExactInputs(g.random, tokens*s.columns),
		Copies: min(1+g.Footprint/tokens/(bytes+4*tokens*s.rows), maxCopies), // a batch is not held back by memory
	}
	m, err := llamacpp.Multiply(p)
	if err != nil {
		return row, nil, nil, err
	}
	defer m.Close()
	err, out = m.Run(), make([]float32, tokens*s.rows)
	m.Result(out)
	products := float64(p.Copies) * bestRate(g.Repetitions, func() {
		if err == nil {
			err = m.Run()
		}
	})
	place, _ := g.names()
	return newRow(place, t, s, tokens, bytes, products), p.X, out, err
}

func (g ggml) measure(ctx context.Context, t gguf.Type, s size) (rows []Row, err error) {
	stored := quantblock.Random(g.random, t, distinctRows, s.columns)
	distinct, err := g.repeated(t, stored, size{distinctRows, s.columns})
	for i := 0; err == nil && i < len(g.Tokens); i++ {
		var row Row
		var x, out []float32
		row, x, out, err = g.time(t, s, stored, g.Tokens[i])
		if errors.Is(err, llamacpp.ErrNoKernel) {
			g.Progress.Notef("%v", err)
			return nil, nil
		} else if err != nil {
			break
		}
		want := g.referenceProduct(distinct, append(matmul.Grow(nil, len(x))[:0], x...))
		if wrong := compare(out, want, s.rows, distinctRows, ggmlTolerance); wrong != nil {
			return nil, fmt.Errorf("ggml's kernel for %s is wrong on this machine, "+
				"so use another --engine or --device: %w", t, wrong)
		}
		rows, err = append(rows, row), ctx.Err()
	}
	return rows, err
}

func (ggml) Close() {}
