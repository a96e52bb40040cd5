package checkpoint

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// maxElements leaves room to multiply by the size of any type.
const maxElements = math.MaxInt / 8

var floatTypes = map[string]gguf.Type{"F32": gguf.F32, "F16": gguf.F16, "BF16": gguf.BF16}

var valueBytes = map[string]int{
	"F64": 8, "F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1,
	"I64": 8, "I32": 4, "U32": 4, "I16": 2, "I8": 1, "U8": 1, "BOOL": 1,
}

// Tensor is one stored tensor.
type Tensor struct {
	Name string
	// DType is spelled as in a safetensors header, such as "BF16".
	DType string
	// Shape is in PyTorch's order. Strides count values, and are nil for the usual ones.
	Shape, Strides []int
	// Path names the file that holds the tensor.
	Path string
	// Data is the mapped bytes from the first value to the last, or nil if the file is remote.
	// Read it through Rows or Matrix, which notice a file that has changed.
	Data []byte
	// Section reads the same bytes, wherever the file is.
	Section *io.SectionReader
}

// Type returns the tensor's type, or an error if it is not a float type of GGUF.
func (t *Tensor) Type() (gguf.Type, error) {
	kind, ok := floatTypes[t.DType]
	if !ok {
		return 0, fmt.Errorf("%s: tensor %q is stored as %.20q, with no scales that zq knows: "+
			"save the model in F32, F16 or BF16", t.Path, t.Name, t.DType)
	}
	return kind, nil
}

// Size returns the tensor's rows and columns, as a matrix with the last dimension for a row.
func (t *Tensor) Size() (count, columns int) {
	count, columns = 1, 1
	for _, length := range t.Shape {
		count, columns = count*columns, length
	}
	return count, columns
}

// ValueBytes returns the size of one value, or 0 for a type that zq does not know.
func (t *Tensor) ValueBytes() int { return valueBytes[t.DType] }

// Whole reports whether the file has room for each value. Otherwise a few bytes could
// stand for a tensor of any size.
func (t *Tensor) Whole() bool {
	count, columns := t.Size()
	return int64(count)*int64(columns)*int64(valueBytes[t.DType]) <= t.Section.Size()
}

// Matrix returns the values of a tensor in a float type, or of a table of each token's experts in I32.
func (t *Tensor) Matrix() (lazytensor.Matrix, error) {
	if strings.HasSuffix(t.Name, ".tid2eid") {
		return t.integers()
	}
	kind, err := t.Type()
	count, columns := t.Size()
	if err == nil && !t.Whole() {
		err = fmt.Errorf("%s: tensor %q repeats its stored values, as no weight does: save it after contiguous()",
			t.Path, t.Name)
	}
	if err == nil && t.Strides == nil && t.Data != nil {
		return lazytensor.Stored(kind, count, columns, t.Data), nil
	}
	return lazytensor.New(kind, count, columns, t.Rows, nil), err
}

func (t *Tensor) integers() (lazytensor.Matrix, error) {
	if t.DType != "I64" && t.DType != "I32" || !t.Whole() {
		return lazytensor.Matrix{}, fmt.Errorf("%s: tensor %q is stored as %.20q, but must list experts in I64 or I32",
			t.Path, t.Name, t.DType)
	}
	rows, columns := t.Size()
	return lazytensor.New(gguf.I32, rows, columns, func(first, count int, scratch *[]byte) ([]byte, error) {
		data, err := t.Rows(first, count, scratch)
		if err != nil || t.DType == "I32" {
			return data, err
		}
		for i := range count * columns { // one that is too large stays so
			value := min(binary.LittleEndian.Uint64(data[8*i:]), math.MaxInt32)
			binary.LittleEndian.PutUint32(data[4*i:], uint32(value))
		}
		return data[:4*count*columns], nil
	}, nil), nil
}

// ErrRemote is wrapped by the error for reading more of a remote tensor than is cheap.
var ErrRemote = errors.New("only its header was downloaded")

// Rows returns the bytes of some rows, which must exist, in a tensor of a known DType.
func (t *Tensor) Rows(first, count int, scratch *[]byte) ([]byte, error) {
	_, columns := t.Size()
	size := valueBytes[t.DType]
	start, end := first*columns*size, (first+count)*columns*size
	switch {
	case t.Strides == nil:
		out := lazytensor.Grow(scratch, end-start)
		_, err := io.ReadFull(io.NewSectionReader(t.Section, int64(start), int64(len(out))), out)
		return out, err
	case t.Data == nil:
		return nil, ErrRemote
	}
	out, last := lazytensor.Grow(scratch, end-start), len(t.Shape)-1
	return out, mmap.Holding(t.Data).Read(func() error {
		for i := range count {
			at, rest := 0, first+i
			for dimension, length := range slices.Backward(t.Shape[:last]) {
				at, rest = at+rest%length*t.Strides[dimension], rest/length
			}
			for column := range columns {
				copy(out[(i*columns+column)*size:][:size], t.Data[(at+column*t.Strides[last])*size:])
			}
		}
		return nil
	})
}

// span returns where the tensor starts and ends in its file.
func (t *Tensor) span() (start, end int64) {
	_, start, size := t.Section.Outer()
	return start, start + size
}
