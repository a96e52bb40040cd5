package inspect

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/verify"
	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/job"
)

// Difference is what two models do not share.
type Difference struct {
	Same    bool               `json:"same"`
	Keys    []KeyDifference    `json:"keys"`
	Tensors []TensorDifference `json:"tensors"`
	// Equal is the number of tensors with the same bytes. Unread ones have the same type
	// and shape, but have not been downloaded.
	Equal  int `json:"equal_tensors"`
	Unread int `json:"unread_tensors"`
}

// KeyDifference has nil for the side that lacks the key.
type KeyDifference struct {
	Key string `json:"key"`
	A   any    `json:"a"`
	B   any    `json:"b"`
}

// TensorDifference has nil for the side that lacks the tensor.
type TensorDifference struct {
	Name string  `json:"name"`
	A    *Tensor `json:"a"`
	B    *Tensor `json:"b"`
	// Error is the norm of B - A over that of A, where the two can be compared.
	Error *float64 `json:"relative_error"`
}

// Compare opens two models for Between. Only the first gets the settings' adapters.
func Compare(ctx context.Context, first, second string, o source.Options) (Difference, error) {
	a, err := source.Open(ctx, first, o)
	if err != nil {
		return Difference{}, err
	}
	defer func() { _ = a.Close() }() // it was only read
	o.Adapters = nil
	b, err := source.Open(ctx, second, o)
	if err != nil {
		return Difference{}, err
	}
	defer func() { _ = b.Close() }() // it was only read
	return Between(ctx, a, b, o.Progress)
}

// Between compares two models.
func Between(ctx context.Context, a, b *source.Model, progress job.Progress) (Difference, error) {
	d := Difference{Keys: []KeyDifference{}, Tensors: []TensorDifference{}}
	x, y := Of(a), Of(b)
	for i, key := range slices.Concat(x.Keys, y.Keys) {
		if (i < len(x.Keys) || x.Metadata[key] == nil) && !verify.SameKey(a.Meta, b.Meta, key) {
			d.Keys = append(d.Keys, KeyDifference{key, x.Metadata[key], y.Metadata[key]})
		}
	}
	for i, t := range slices.Concat(a.Tensors, b.Tensors) {
		s, u := a.Tensor(t.Name), b.Tensor(t.Name)
		if i >= len(a.Tensors) && s != nil {
			continue
		}
		row, equal := TensorDifference{Name: t.Name, A: describeTensor(s), B: describeTensor(u)}, false
		var err error
		if s != nil && u != nil && slices.Equal(s.Shape, u.Shape) {
			equal, row.Error, err = compare(ctx, s, u)
		}
		switch remote := errors.Is(err, checkpoint.ErrRemote); {
		case err != nil && !remote:
			return d, err
		case remote && s.Type == u.Type:
			d.Unread++
		case equal:
			d.Equal++
		default:
			d.Tensors = append(d.Tensors, row)
		}
		if t.Bytes() > 1<<20 { // or both models would end up resident
			mmap.Release()
		}
		progress.Steps("comparing", int64(min(i+1, len(a.Tensors))), int64(len(a.Tensors)))
	}
	d.Same = len(d.Keys)+len(d.Tensors)+d.Unread == 0
	return d, nil
}

func describeTensor(t *source.Tensor) *Tensor {
	if t == nil {
		return nil
	}
	return &Tensor{t.Name, t.Type.String(), t.Shape, t.Bytes()}
}

// eachPiece visits a tensor's rows, some at a time, for as long as visit returns true.
func eachPiece(
	ctx context.Context, t *source.Tensor, visit func(first, count int) (bool, error),
) (all bool, err error) {
	piece := max(1, 1<<18/max(t.Columns(), 1))
	all = true
	for first := 0; first < t.Rows() && t.Columns() > 0 && all && err == nil; first += piece {
		all, err = visit(first, min(piece, t.Rows()-first))
		err = cmp.Or(err, ctx.Err())
	}
	return all && err == nil, err
}

func compare(ctx context.Context, a, b *source.Tensor) (equal bool, relative *float64, err error) {
	equal, err = eachPiece(ctx, a, func(first, count int) (bool, error) {
		x, aErr := a.Read(first, count, nil)
		y, bErr := b.Read(first, count, nil)
		return a.Type == b.Type && bytes.Equal(x, y), cmp.Or(aErr, bErr)
	})
	if equal || err != nil || cmp.Or(quantblock.Supported(a.Type), quantblock.Supported(b.Type)) != nil {
		return equal, nil, err
	}
	var distance, length float64
	var x, y []float32
	_, err = eachPiece(ctx, a, func(first, count int) (bool, error) {
		size := count * a.Columns()
		x, y = slices.Grow(x[:0], size)[:size], slices.Grow(y[:0], size)[:size]
		if err := a.Floats(first, count, x, nil); err != nil {
			return false, err
		}
		err := b.Floats(first, count, y, nil)
		for i, v := range x {
			distance += float64(v-y[i]) * float64(v-y[i])
			length += float64(v) * float64(v)
		}
		return true, err
	})
	if ratio := math.Sqrt(distance / length); ratio <= math.MaxFloat64 {
		relative = &ratio
	}
	return false, relative, err
}
