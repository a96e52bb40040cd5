package imatrixfile

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/atomicfile"
)

// The .dat form has no magic number. With all integers as i32, it is:
//
//	entries
//	for each: name length, name, calls, value count, f32 values (mean square × calls)
//	optionally: chunks, dataset name length, dataset name

// WriteDat writes the matrix in the .dat form. That form has no place for tokens,
// the vocabulary, the chunk size, counts by expert or an entry that saw no token.
func (m *Matrix) WriteDat(path string) error {
	data, err := m.encodeDat()
	if err != nil {
		return fmt.Errorf("cannot write the importance matrix %s: %w", path, err)
	}
	return atomicfile.Write(path, data)
}

func (m *Matrix) encodeDat() ([]byte, error) {
	if err := m.check(); err != nil {
		return nil, err
	}
	if !m.Legacy {
		m = m.inChunks()
		if err := m.check(); err != nil {
			return nil, err
		}
	}
	number := func(data []byte, n int) []byte { return binary.LittleEndian.AppendUint32(data, uint32(n)) }
	text := func(data []byte, s string) []byte { return append(number(data, len(s)), s...) }
	data := number(nil, len(m.Entries))
	for _, e := range m.Entries {
		if float64(e.Counts[0]) > math.MaxInt32 || len(e.Sums) > math.MaxInt32 {
			return nil, fmt.Errorf("%q is too large for the .dat form: use --format gguf", e.Name)
		}
		data = appendFloats(number(number(text(data, e.Name), int(e.Counts[0])), len(e.Sums)), e.Sums)
	}
	return text(number(data, m.Chunks), strings.Join(m.Datasets, ", ")), nil
}

// inChunks returns the matrix as the .dat form holds it.
func (m *Matrix) inChunks() *Matrix {
	out := &Matrix{Datasets: m.Datasets, Chunks: m.Chunks, Legacy: true}
	for _, e := range m.Entries {
		busiest := float64(slices.Max(e.Counts))
		if busiest == 0 {
			continue
		}
		calls := float32(math.Ceil(busiest / float64(cmp.Or(m.ChunkSize, assumedChunkSize))))
		values := make([]float32, 0, len(e.Sums))
		for expert := range e.Counts {
			values = append(values, e.Weights(expert)...)
		}
		out.Entries = append(out.Entries, Entry{e.Name, len(values), scaled(values, calls), []float32{calls}})
	}
	return out
}

// inTokens returns a Legacy matrix with sums and counts by tokens.
func (m *Matrix) inTokens(chunkSize int) *Matrix {
	out := &Matrix{Datasets: m.Datasets, Chunks: m.Chunks, ChunkSize: chunkSize, Path: m.Path}
	for _, e := range m.Entries {
		sums := scaled(e.Sums, float32(chunkSize))
		counts := scaled(e.Counts, float32(chunkSize))
		out.Entries = append(out.Entries, Entry{e.Name, e.Columns, sums, counts})
	}
	return out
}

func scaled(values []float32, factor float32) []float32 {
	out := make([]float32, len(values))
	for i, v := range values {
		out[i] = v * factor
	}
	return out
}

func readDat(path string, file io.Reader, size int64) (*Matrix, error) {
	r := &datReader{source: bufio.NewReader(file), left: size}
	entries := r.number()
	if r.err != nil || entries == 0 || entries > maxEntries {
		return nil, fmt.Errorf("%s is not an importance matrix in the GGUF or the .dat form: "+
			"make one with \"zq imatrix MODEL -o OUT\"", path)
	}
	m := &Matrix{Legacy: true}
	for i := range entries {
		length := r.number()
		if length > maxNameBytes {
			return nil, damaged(path, fmt.Errorf("entry %d has a name of %d bytes", i+1, length))
		}
		name := string(r.bytes(int64(length)))
		// With no calls, llama.cpp takes the values as they are.
		calls := max(r.number(), 1)
		values := decodeFloats(r.bytes(4 * int64(r.number())))
		if r.err != nil {
			return nil, damaged(path, fmt.Errorf("in entry %d of %d (%q), %w", i+1, entries, name, r.err))
		}
		m.Entries = append(m.Entries, Entry{name, len(values), values, []float32{float32(calls)}})
	}
	if r.left > 0 {
		m.Chunks = r.number()
	}
	if r.left > 0 {
		if dataset := r.bytes(int64(r.number())); len(dataset) > 0 {
			m.Datasets = []string{string(dataset)}
		}
	}
	if r.err == nil && r.left > 0 {
		r.err = fmt.Errorf("%d bytes are left over", r.left)
	}
	if r.err != nil {
		return nil, damaged(path, fmt.Errorf("after the last entry, %w", r.err))
	}
	return m, nil
}

// datReader allocates no more than the file has left. After an error it gives zeros.
type datReader struct {
	source io.Reader
	left   int64
	err    error
}

func (r *datReader) bytes(count int64) []byte {
	if r.err == nil && count > r.left {
		r.err = fmt.Errorf("the file ends %d bytes early", count-r.left)
	}
	if r.err != nil {
		return nil
	}
	data := make([]byte, count)
	_, r.err = io.ReadFull(r.source, data)
	r.left -= count
	return data
}

// number reads an i32, none of which may be negative.
func (r *datReader) number() int {
	data := r.bytes(4)
	if r.err != nil {
		return 0
	}
	n := int32(binary.LittleEndian.Uint32(data))
	if n < 0 {
		r.err = fmt.Errorf("a count is %d", n)
	}
	return int(max(n, 0))
}
