// Package verify reads a written model back, and compares it with its source.
package verify

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"reflect"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// Report says what was compared, and has a sentence for each difference.
type Report struct {
	Tensors, Texts, Chats int
	Differences           []string
}

func (r *Report) addf(format string, args ...any) {
	r.Differences = append(r.Differences, fmt.Sprintf(format, args...))
}

// Run compares the GGUF at path with the model that it was written from.
func Run(ctx context.Context, want *source.Model, path string, settings job.Settings) (Report, error) {
	var r Report
	got, err := source.Open(ctx, path, source.Options{})
	if err != nil {
		r.addf("the file does not open: %v", err)
		return r, ctx.Err()
	}
	defer func() { _ = got.Close() }() // it was only read
	for _, key := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(want.Meta.Keys(), got.Meta.Keys())))) {
		if !SameKey(want.Meta, got.Meta, key) {
			r.addf("the key %q differs", key)
		}
	}
	if len(got.Tensors) != len(want.Tensors) {
		r.addf("there are %d tensors, not %d", len(got.Tensors), len(want.Tensors))
	}
	pool := parallel.NewPool(settings.Threads)
	defer pool.Close()
	for _, t := range want.Tensors {
		if err := ctx.Err(); err != nil {
			return r, err
		}
		if err := compareTensor(pool, t, got.Tensor(t.Name)); err != nil {
			r.addf("tensor %q: %v", t.Name, err)
		}
		r.Tensors++
		settings.Progress.Steps("verifying", int64(r.Tensors), int64(len(want.Tensors)))
	}
	r.compareText(want, got)
	return r, nil
}

// SameKey reports whether two models have the same value for a key, of the same type.
func SameKey(a, b *gguf.Metadata, key string) bool {
	x, _ := a.Get(key)
	y, _ := b.Get(key)
	return reflect.DeepEqual(x, y) || fmt.Sprintf("%#v", x) == fmt.Sprintf("%#v", y) // a NaN is not equal to itself
}

func compareTensor(pool *parallel.Pool, want, got *source.Tensor) error {
	if got == nil || !slices.Equal(got.Shape, want.Shape) {
		return fmt.Errorf("it is missing, or its shape is not %v", want.Shape)
	}
	if want.Elements() == 0 {
		return nil
	}
	piece := max(1, 1<<18/want.Columns())
	errs, buffers := make([]error, (want.Rows()+piece-1)/piece), make([][]float32, pool.Threads())
	pool.Ranges(want.Rows(), piece, func(worker, first, end int) {
		if quantblock.Supported(got.Type) != nil {
			errs[first/piece] = compareBytes(want, got, first, end-first)
			return
		}
		size := (end - first) * want.Columns()
		buffers[worker] = slices.Grow(buffers[worker][:0], 2*size)[:2*size]
		errs[first/piece] = compareRows(want, got, first, end-first, buffers[worker][:size], buffers[worker][size:])
	})
	return cmp.Or(errs...)
}

func compareBytes(want, got *source.Tensor, first, count int) error {
	x, wantErr := want.Read(first, count, nil)
	y, gotErr := got.Read(first, count, nil)
	if err := cmp.Or(wantErr, gotErr); err != nil || bytes.Equal(x, y) {
		return err
	}
	return fmt.Errorf("its bytes differ in rows %d to %d", first, first+count-1)
}

func compareRows(want, got *source.Tensor, first, count int, x, y []float32) error {
	if err := want.Floats(first, count, x, nil); err != nil {
		return err
	}
	if err := got.Floats(first, count, y, nil); err != nil || slices.Equal(x, y) {
		return err
	}
	// What rounding may move a value by: a share of the largest in its block, and at least
	// what F16 loses near zero. Integers that were only moved have just their scales rounded,
	// but those may span a whole row.
	size, share, least := got.Type.BlockSize(), 0x1p-9, 0x1p-17
	switch {
	case got.Type == gguf.F32:
		share, least = 0, 0
	case got.Type == gguf.F16:
		share, least = 0x1p-11, 0x1p-25
	case got.Type == gguf.BF16:
		share, least = 0x1p-8, 0x1p-134
	case got.Type != want.Type:
		share = 1.0 / 200
	default:
		size = want.Columns()
	}
	for start := 0; start < len(x); start += size {
		allowed := math.Abs(float64(x[start]))
		if size > 1 {
			allowed = float64(simd.Magnitude(x[start:][:size]))
		}
		for i := start; i < start+size; i++ {
			if !(math.Abs(float64(x[i])-float64(y[i])) <= share*allowed+least) {
				return fmt.Errorf("row %d, column %d is %g, and %g in the source",
					first+i/want.Columns(), i%want.Columns(), y[i], x[i])
			}
		}
	}
	return nil
}
