package deltafile

import (
	"crypto/subtle"
	"encoding/binary"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

// A packed tensor is runs of rows, so that a few rows are read quickly. Each run is XORed
// with the base's and split into planes, one for each byte of a number, and each plane is
// a zstd frame. The runs are followed by the offsets of their ends, in 64 bits.
const (
	runStep, leastRunBytes = 32, 1 << 15
	offsetBytes            = 8
)

// The options are valid, so neither can fail.
var (
	encoder = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithEncoderCRC(false), zstd.WithAllLitEntropyCompression(true),
			zstd.WithEncoderLevel(zstd.SpeedFastest))
		return e
	})
	decoder = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderConcurrency(0))
		return d
	})
)

type layout struct {
	rowBytes, runRows, runs, planes int
	// reference has no rows if the base has nothing to compare with.
	reference lazytensor.Matrix
}

func layoutOf(t gguf.Type, count, columns int, base lazytensor.Matrix) layout {
	l := layout{rowBytes: t.RowBytes(columns), planes: 1}
	l.runRows = runStep * (1 + (leastRunBytes-1)/(runStep*l.rowBytes))
	l.runs = (count + l.runRows - 1) / l.runRows
	if quantblock.IsFloat(t) {
		l.planes = t.BlockBytes()
	}
	switch {
	case base.Columns != columns:
	case base.Type == t:
		l.reference = base
	case quantblock.IsFloat(t):
		l.reference = base.As(t)
	}
	return l
}

// flip XORs some rows with the reference's, as far as that has them.
func (l layout) flip(data []byte, first int) error {
	count := min(len(data)/l.rowBytes, l.reference.Rows-first)
	if count <= 0 {
		return nil
	}
	other, err := l.reference.Read(first, count, nil)
	subtle.XORBytes(data, data, other)
	return err
}

// Pack returns an Entry's Packed. base is the zero Matrix for a tensor that the base lacks.
func Pack(fine, base lazytensor.Matrix) (packed []byte, err error) {
	l := layoutOf(fine.Type, fine.Rows, fine.Columns, base)
	var ends, data, plane []byte
	for first := 0; first < fine.Rows; first += l.runRows {
		own, err := fine.Read(first, min(l.runRows, fine.Rows-first), nil)
		if err != nil {
			return nil, err
		}
		data = append(data[:0], own...)
		if err := l.flip(data, first); err != nil {
			return nil, err
		}
		for p := range l.planes {
			for i := range lazytensor.Grow(&plane, len(data)/l.planes) {
				plane[i] = data[i*l.planes+p]
			}
			packed = encoder().EncodeAll(plane, packed)
		}
		ends = binary.LittleEndian.AppendUint64(ends, uint64(len(packed)))
	}
	return append(packed, ends...), nil
}

// Unpack undoes Pack, lazily.
func (e *Entry) Unpack(base lazytensor.Matrix) lazytensor.Matrix {
	packed, total, file := e.Packed, e.Rows(), mmap.Holding(e.Packed)
	l := layoutOf(e.Type, total, e.Columns(), base)
	return lazytensor.New(e.Type, total, e.Columns(), func(first, count int, scratch *[]byte) ([]byte, error) {
		var out []byte
		for row := first; row < first+count; {
			start := row - row%l.runRows
			size := min(l.runRows, total-start) * l.rowBytes
			var planes []byte
			err := file.Read(func() (err error) {
				planes, err = l.decode(packed, start/l.runRows, size)
				return err
			})
			if err != nil {
				return nil, err
			}
			if out == nil {
				out = lazytensor.Grow(scratch, count*l.rowBytes)
			}
			end := min(first+count, start+l.runRows)
			part := out[(row-first)*l.rowBytes : (end-first)*l.rowBytes]
			for p := range l.planes {
				for i, b := range planes[(p*size+(row-start)*l.rowBytes)/l.planes:][:len(part)/l.planes] {
					part[i*l.planes+p] = b
				}
			}
			row = end
		}
		return out, l.flip(out, first)
	}, nil)
}

// maxRunBytes keeps a shape that the file makes up from taking all memory.
const maxRunBytes = 1 << 28

func (l layout) decode(packed []byte, run, size int) ([]byte, error) {
	table := len(packed) - offsetBytes*l.runs
	if table < 0 || size > maxRunBytes {
		return nil, errDamaged
	}
	start, end := uint64(0), binary.LittleEndian.Uint64(packed[table+offsetBytes*run:])
	if run > 0 {
		start = binary.LittleEndian.Uint64(packed[table+offsetBytes*(run-1):])
	}
	if start > end || end > uint64(table) {
		return nil, errDamaged
	}
	planes, err := decoder().DecodeAll(packed[start:end], make([]byte, 0, size))
	if err != nil || len(planes) != size {
		return nil, errDamaged
	}
	return planes, nil
}
