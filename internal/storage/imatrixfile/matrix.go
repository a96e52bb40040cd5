// Package imatrixfile reads, writes and merges importance matrices: for each weight matrix of a model, the mean
// square of every input column over a calibration text. It knows llama.cpp's GGUF form and its older .dat form.
package imatrixfile

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

const (
	// MaxTokens is the most calibration tokens that a file can store.
	MaxTokens = 1 << 25

	maxEntries   = 1 << 19
	maxNameBytes = 1024
	// assumedChunkSize is llama.cpp's default, taken for a .dat file that stands alone.
	assumedChunkSize = 512
)

// Entry holds the statistics of one weight tensor's inputs.
type Entry struct {
	// Name is that of the weight, such as blk.0.attn_q.weight.
	Name    string
	Columns int
	// Sums is [experts][Columns]: the squared inputs, summed over tokens.
	Sums []float32
	// Counts is [experts]: the tokens summed. A dense weight has one expert.
	Counts []float32
}

// Matrix is the content of an importance matrix file.
type Matrix struct {
	Entries []Entry
	// Datasets names the calibration texts.
	Datasets []string
	// Chunks of ChunkSize tokens each were read.
	Chunks, ChunkSize int
	// Tokens is [Chunks][ChunkSize], the calibration text itself, or nil.
	Tokens []int32
	// Vocabulary is a fingerprint of the vocabulary that Tokens belong to, or "".
	Vocabulary string
	// Identity is a digest of all that one shard of a calibration was computed from, or "".
	Identity string
	// Legacy marks a matrix from a .dat file, which records less: ChunkSize is 0, sums
	// and counts go by chunks rather than tokens, and experts lie end to end as if
	// they were one. Weights is unaffected by the first two; Entry.For mends the third.
	Legacy bool
	// Path is the file that was read, for messages.
	Path string
}

// Read loads a file of either form, whatever its name.
func Read(path string) (*Matrix, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("reading the importance matrix: %w", err)
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return nil, fmt.Errorf("reading the importance matrix: %w", err)
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not an ordinary file: name one that \"zq imatrix\" wrote", path)
	}
	head := make([]byte, 32)
	if _, err := file.ReadAt(head, 0); err != nil && !errors.Is(err, io.EOF) {
		return nil, fmt.Errorf("reading the importance matrix: %w", err)
	}
	var m *Matrix
	switch {
	case strings.HasPrefix(string(head), "GGUF"):
		m, err = readGGUF(path)
	case strings.HasPrefix(string(head), "version https://git-lfs"):
		err = fmt.Errorf("%s is a Git LFS pointer (%d bytes), not an importance matrix: run \"git lfs pull\"",
			path, info.Size())
	default:
		m, err = readDat(path, file, info.Size())
	}
	if err != nil {
		return nil, err
	}
	m.Path = path
	if err := m.check(); err != nil {
		return nil, damaged(path, err)
	}
	return m, nil
}

func damaged(path string, cause error) error {
	return fmt.Errorf("%s is a damaged importance matrix: %w: make it again with \"zq imatrix\"", path, cause)
}

// Entry returns the entry of a weight, or nil if there is none. m may be nil.
func (m *Matrix) Entry(name string) *Entry {
	if m == nil {
		return nil
	}
	if i := slices.IndexFunc(m.Entries, func(e Entry) bool { return e.Name == name }); i >= 0 {
		return &m.Entries[i]
	}
	return nil
}

// Weights returns a new slice of each column's mean square for an expert, which is 0
// for a dense weight. An expert that no token reached gets all ones.
func (e *Entry) Weights(expert int) []float32 {
	count := e.Counts[expert]
	if count == 0 {
		return slices.Repeat([]float32{1}, e.Columns)
	}
	weights := slices.Clone(e.sums(expert))
	for i := range weights {
		weights[i] /= count
	}
	return weights
}

func (e *Entry) sums(expert int) []float32 { return e.Sums[expert*e.Columns : (expert+1)*e.Columns] }

// For returns the entry with the tensor's columns and one expert for each of its
// matrices, or an error if it was made for another shape. The result may be e.
func (e *Entry) For(t gguf.TensorInfo) (*Entry, error) {
	experts := 1
	for _, n := range t.Shape[min(2, len(t.Shape)):] {
		experts *= n
	}
	switch {
	case e.Columns == t.Columns() && len(e.Counts) == experts:
		return e, nil
	case len(e.Counts) == 1 && experts > 1 && e.Columns == t.Columns()*experts:
		return e.split(experts), nil
	case experts == 1 && e.Columns == t.Columns() && strings.HasSuffix(t.Name, ".attn_output_a.weight"):
		return e.pooled(), nil
	}
	return nil, fmt.Errorf("the importance matrix gives %q %s, but the model has %s: use one made for this model",
		e.Name, describe(e.Columns, len(e.Counts)), describe(t.Columns(), experts))
}

// pooled sums an entry's groups. DeepSeek V4 stores the matrices of its groups of heads as one.
func (e *Entry) pooled() *Entry {
	out := &Entry{e.Name, e.Columns, make([]float32, e.Columns), []float32{0}}
	for group, count := range e.Counts {
		out.Counts[0] += count
		for column, sum := range e.sums(group) {
			out.Sums[column] += sum
		}
	}
	return out
}

// split divides an entry whose experts lie end to end under one count.
func (e *Entry) split(experts int) *Entry {
	count := e.Counts[0]
	out := &Entry{e.Name, e.Columns / experts, slices.Clone(e.Sums), slices.Repeat([]float32{count}, experts)}
	for expert := range experts {
		// Weights of exactly 1 are how such a file marks an expert that was not reached.
		if sums := out.sums(expert); !slices.ContainsFunc(sums, func(sum float32) bool { return sum != count }) {
			clear(sums)
			out.Counts[expert] = 0
		}
	}
	return out
}

func describe(columns, experts int) string {
	if experts == 1 {
		return fmt.Sprintf("%d columns", columns)
	}
	return fmt.Sprintf("%d experts of %d columns", experts, columns)
}

// check holds for every matrix that is read, written or merged.
func (m *Matrix) check() error {
	switch {
	case len(m.Entries) == 0 || len(m.Entries) > maxEntries:
		return fmt.Errorf("it has %d entries, where 1 to %d are possible", len(m.Entries), maxEntries)
	case m.Chunks < 0 || m.Chunks > math.MaxInt32 || m.ChunkSize < 0 || m.ChunkSize > math.MaxInt32:
		return fmt.Errorf("%d chunks of %d tokens are impossible", m.Chunks, m.ChunkSize)
	case len(m.Tokens) > MaxTokens:
		return fmt.Errorf("its %d tokens are more than the %d that can be stored (--no-tokens leaves them out)",
			len(m.Tokens), MaxTokens)
	case len(m.Tokens) > 0 && int64(len(m.Tokens)) != int64(m.Chunks)*int64(m.ChunkSize):
		return fmt.Errorf("its %d tokens are not %d chunks of %d", len(m.Tokens), m.Chunks, m.ChunkSize)
	case len(m.Tokens) > 0 && slices.Min(m.Tokens) < 0:
		return fmt.Errorf("it has the negative token %d", slices.Min(m.Tokens))
	}
	seen := make(map[string]bool, len(m.Entries))
	for _, e := range m.Entries {
		if seen[e.Name] {
			return fmt.Errorf("%q has two entries", e.Name)
		}
		seen[e.Name] = true
		if err := e.check(); err != nil {
			return fmt.Errorf("%.200q has %w", e.Name, err)
		}
	}
	return nil
}

func (e *Entry) check() error {
	if e.Name == "" || len(e.Name) > maxNameBytes {
		return fmt.Errorf("a name of %d bytes", len(e.Name))
	}
	if e.Columns <= 0 || len(e.Counts) == 0 || len(e.Sums)%e.Columns != 0 || len(e.Sums)/e.Columns != len(e.Counts) {
		return fmt.Errorf("%d sums for %s", len(e.Sums), describe(e.Columns, len(e.Counts)))
	}
	for expert, count := range e.Counts {
		if !sound(count) {
			return fmt.Errorf("the count %v", count)
		}
		for column, sum := range e.sums(expert) {
			if sound(sum) && count > 0 {
				sum /= count
			}
			if !sound(sum) {
				return fmt.Errorf("the value %v in column %d, where a finite square belongs", sum, column)
			}
		}
	}
	return nil
}

// sound is false for NaN, an infinity or a negative number.
func sound(x float32) bool { return x >= 0 && x <= math.MaxFloat32 }
