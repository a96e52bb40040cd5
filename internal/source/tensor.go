package source

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
)

// Tensor is a tensor as a GGUF holds it. From a checkpoint, matrices keep their
// stored type, and vectors and position embeddings are F32; from a GGUF, every
// tensor keeps its type.
type Tensor struct {
	gguf.TensorInfo

	data       []byte
	stored     gguf.Type // of data; if it is not Type, then Type is F32
	transposed bool      // data is [columns][rows]
	interleave int       // see model.Slot
	scalings   []scaling // applied in order to what is stored
	unreadable error
}

// Read returns count rows from first on, in Type and in GGUF's layout. The
// result is read-only. It is a part of the mapped file, at any alignment, if the
// rows are stored that way; otherwise it lies in *scratch, which grows as
// needed. A nil scratch allocates.
func (t *Tensor) Read(first, count int, scratch *[]byte) ([]byte, error) {
	if t.stored == t.Type && t.scalings == nil {
		return t.readStored(first, count, scratch)
	}
	values := make([]float32, min(max(count, 0), t.Rows())*t.Columns())
	if err := t.Floats(first, count, values, scratch); err != nil {
		return nil, err
	}
	return appendFloats(grow(scratch, 4*len(values))[:0], values), nil
}

// Floats decodes count rows from first on into the start of dst.
func (t *Tensor) Floats(first, count int, dst []float32, scratch *[]byte) error {
	data, err := t.readStored(first, count, scratch)
	if err != nil {
		return err
	}
	size := count * t.Columns()
	if len(dst) < size {
		return fmt.Errorf("tensor %q: %d values do not fit a buffer of %d", t.Name, size, len(dst))
	}
	if err := block.Decode(t.stored, data, dst[:size]); err != nil {
		return fmt.Errorf("tensor %q: %w", t.Name, err)
	}
	for _, s := range t.scalings {
		s.apply(dst[:size], first, t.Columns())
	}
	return nil
}

// readStored is Read without the change of type.
func (t *Tensor) readStored(first, count int, scratch *[]byte) ([]byte, error) {
	if t.unreadable != nil {
		return nil, fmt.Errorf("reading tensor %q: %w", t.Name, t.unreadable)
	}
	if first < 0 || count < 0 || count > t.Rows()-first {
		return nil, fmt.Errorf("tensor %q has %d rows, not %d from row %d on", t.Name, t.Rows(), count, first)
	}
	rowBytes := t.stored.RowBytes(t.Columns())
	if count == 0 || !t.transposed && t.interleave == 0 {
		end := (first + count) * rowBytes
		return t.data[first*rowBytes : end : end], nil
	}
	out := grow(scratch, count*rowBytes)
	switch {
	case t.transposed:
		t.transpose(out, first, count)
	case len(t.Shape) == 1:
		// A bias has one value where its matrix has a row.
		t.gather(out, 0, t.stored.BlockBytes())
	default:
		t.gather(out, first, rowBytes)
	}
	return out, nil
}

// gather fills out with items of size bytes, interleaving each head's halves.
func (t *Tensor) gather(out []byte, first, size int) {
	for i := range len(out) / size {
		within := (first + i) % t.interleave
		from := first + i - within + within/2 + within%2*(t.interleave/2)
		copy(out[i*size:][:size], t.data[from*size:])
	}
}

// transpose goes four columns at a time. It reads four stored rows straight
// through, and makes one wide store where it would make four scattered ones.
func (t *Tensor) transpose(out []byte, first, count int) {
	rows, columns, size := t.Rows(), t.Columns(), t.stored.BlockBytes()
	run := func(column int) []byte { return t.data[(column*rows+first)*size:][:count*size] }
	order, column := binary.LittleEndian, 0
	for ; column+4 <= columns; column += 4 {
		a, b, c, d := run(column), run(column+1), run(column+2), run(column+3)
		for from, to := 0, column*size; from < len(a); from, to = from+size, to+columns*size {
			if size == 4 {
				order.PutUint64(out[to:], uint64(order.Uint32(a[from:]))|uint64(order.Uint32(b[from:]))<<32)
				order.PutUint64(out[to+8:], uint64(order.Uint32(c[from:]))|uint64(order.Uint32(d[from:]))<<32)
			} else {
				order.PutUint64(out[to:], uint64(order.Uint16(a[from:]))|uint64(order.Uint16(b[from:]))<<16|
					uint64(order.Uint16(c[from:]))<<32|uint64(order.Uint16(d[from:]))<<48)
			}
		}
	}
	for ; column < columns; column++ {
		for row := range count {
			copy(out[(row*columns+column)*size:][:size], run(column)[row*size:])
		}
	}
}

func grow(scratch *[]byte, size int) []byte {
	if scratch == nil {
		return make([]byte, size)
	}
	if cap(*scratch) < size {
		*scratch = make([]byte, size)
	}
	return (*scratch)[:size]
}

func appendFloats(data []byte, values []float32) []byte {
	for _, value := range values {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(value))
	}
	return data
}

// SampleRows returns count rows, at most Rows, spread over the tensor. Their gaps are
// uneven, so that they do not all fall on one place in a head.
func (t *Tensor) SampleRows(count int) []int {
	rows, gap := make([]int, count), t.Rows()/count
	for i := range rows {
		rows[i] = i*t.Rows()/count + i*37%gap
	}
	return rows
}
