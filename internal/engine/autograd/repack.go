package autograd

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/source"
)

// Repacker loads matrices for the backward pass: rounded, or with their transposes.
type Repacker struct {
	// Transposes is off on the way forward.
	Transposes bool

	pool  *parallel.Pool
	round bool

	staged  []byte // a matrix in its new type, on its way to matmul.Pack
	workers []repackBuffers
}

type repackBuffers struct {
	raw          []byte
	values, tile []float32
	err          error
}

// NewRepacker returns one that may round to Q8_0 the matrices whose rows are whole blocks.
func NewRepacker(pool *parallel.Pool, round bool) *Repacker {
	return &Repacker{pool: pool, round: round, workers: make([]repackBuffers, pool.Threads())}
}

func (r *Repacker) rounds(columns int) bool { return r.round && columns%gguf.Q8_0.BlockSize() == 0 }

// Pack is for weights.Loader.
func (r *Repacker) Pack(w *weights.Linear, t *source.Tensor, first, count int, exact bool) (err error) {
	if !exact && r.rounds(t.Columns()) && quantblock.IsFloat(t.Type) {
		w.Matrix, err = r.rounded(t, first, count)
	} else {
		w.Matrix, err = weights.PackRows(r.pool, t, first, count, weights.Exact)
	}
	if err == nil && r.Transposes {
		w.Transposed, err = r.transposed(t, first, count)
	}
	return err
}

// stage decodes count rows of t in strips of tileSide, and has encode turn each
// strip, which it finds in w.values, into stripBytes bytes of r.staged.
func (r *Repacker) stage(
	t *source.Tensor, first, count, stripBytes int, encode func(w *repackBuffers, dst []byte) error,
) error {
	size := tilesFor(count) * stripBytes
	r.staged = slices.Grow(r.staged[:0], size)[:size]
	r.pool.Ranges(count, tileSide, func(worker, row, end int) {
		w := &r.workers[worker]
		if w.err != nil {
			return
		}
		w.values = matmul.Grow(w.values, tileSide*t.Columns())
		clear(w.values[(end-row)*t.Columns():])
		w.err = t.Floats(first+row, end-row, w.values, &w.raw)
		if w.err != nil {
			return
		}
		if err := encode(w, r.staged[row/tileSide*stripBytes:][:stripBytes]); err != nil {
			w.err = fmt.Errorf("tensor %q: %w", t.Name, err)
		}
	})
	for _, w := range r.workers {
		if w.err != nil {
			return w.err
		}
	}
	return nil
}

func (r *Repacker) rounded(t *source.Tensor, first, count int) (*matmul.Matrix, error) {
	rowBytes := gguf.Q8_0.RowBytes(t.Columns())
	if err := r.stage(t, first, count, tileSide*rowBytes, func(w *repackBuffers, dst []byte) error {
		return encodeQuickly(gguf.Q8_0, w.values, dst)
	}); err != nil {
		return nil, err
	}
	return matmul.Pack(r.pool, gguf.Q8_0, count, t.Columns(), func(row, rows int, _ *[]byte) ([]byte, error) {
		return r.staged[row*rowBytes:][:rows*rowBytes], nil
	})
}

// transposed packs the transpose of count rows of t. Unless it rounds, it keeps
// every value exactly.
func (r *Repacker) transposed(t *source.Tensor, first, count int) (*matmul.Matrix, error) {
	typ, columns := t.Type, t.Columns()
	if r.rounds(count) {
		typ = gguf.Q8_0
	} else if !quantblock.IsFloat(typ) {
		typ = gguf.F32
	}
	// A strip of t gives one piece to each row of the transpose.
	pieceBytes, rowBytes := typ.RowBytes(tileSide), typ.RowBytes(count)
	stripBytes := tilesFor(columns) * tileSide * pieceBytes
	if err := r.stage(t, first, count, stripBytes, func(w *repackBuffers, dst []byte) error {
		w.tile = matmul.Grow(w.tile, 2*tileFloats)
		tile, turned := w.tile[:tileFloats], w.tile[tileFloats:]
		for column := 0; column < columns; column += tileSide {
			width := min(tileSide, columns-column)
			for row := range tileSide {
				run := tile[row*tileSide:][:tileSide]
				clear(run[copy(run, w.values[row*columns+column:][:width]):])
			}
			transposeTile(turned, tile)
			if err := encodeQuickly(typ, turned, dst[column*pieceBytes:][:tileSide*pieceBytes]); err != nil {
				return err
			}
		}
		return nil
	}); err != nil {
		return nil, err
	}
	return matmul.Pack(r.pool, typ, columns, count, func(row, rows int, scratch *[]byte) ([]byte, error) {
		*scratch = slices.Grow((*scratch)[:0], rows*rowBytes)[:rows*rowBytes]
		for strip := range tilesFor(count) {
			pieces := r.staged[strip*stripBytes+row*pieceBytes:]
			for i := range rows {
				copy((*scratch)[i*rowBytes+strip*pieceBytes:(i+1)*rowBytes], pieces[i*pieceBytes:][:pieceBytes])
			}
		}
		return *scratch, nil
	})
}

// encodeQuickly is quantblock.Encode, except that it overwrites x and rounds Q8_0's ties
// to even. No file gets these bytes, and that lets the vector kernels round them.
func encodeQuickly(t gguf.Type, x []float32, dst []byte) error {
	const (
		size, scaleBytes = 32, 2
		shift            = 3 << 22 // adding it leaves the nearest integer in a float32's low bits
	)
	if t != gguf.Q8_0 || !(simd.Magnitude(x) <= simd.MaxHalf) {
		return quantblock.Encode(t, x, len(x), nil, dst)
	}
	for first, at := 0, 0; first < len(x); first, at = first+size, at+scaleBytes+size {
		values := x[first:][:size]
		step := simd.Magnitude(values) / 127
		binary.LittleEndian.PutUint16(dst[at:], simd.ToHalf(step))
		simd.Affine(values, values, 0, simd.Inverse(step))
	}
	simd.Affine(x, x, shift, 1)
	for ; len(x) > 0; x, dst = x[size:], dst[scaleBytes+size:] {
		values, codes := (*[size]float32)(x), (*[size]byte)(dst[scaleBytes:])
		for i := 0; i < size; i += 4 {
			codes[i], codes[i+1] = byte(math.Float32bits(values[i])), byte(math.Float32bits(values[i+1]))
			codes[i+2], codes[i+3] = byte(math.Float32bits(values[i+2])), byte(math.Float32bits(values[i+3]))
		}
	}
	return nil
}
