package imatrixfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/storage/lazytensor"
)

const (
	keyType      = "general.type"
	keyDatasets  = "imatrix.datasets"
	keyChunks    = "imatrix.chunk_count"
	keyChunkSize = "imatrix.chunk_size"

	// llama.cpp ignores the zq keys. version changes when their meaning does.
	keyVersion    = "zq.imatrix.version"
	keyTokens     = "zq.imatrix.tokens"
	keyVocabulary = "zq.imatrix.vocabulary"
	keyIdentity   = "zq.imatrix.identity"
	version       = 1

	sumsSuffix   = ".in_sum2" // F32 [columns, experts]
	countsSuffix = ".counts"  // F32 [1, experts]
)

// WriteGGUF writes the matrix in the GGUF form, which holds all of it. The chunks of
// a Legacy matrix are taken to have 512 tokens.
func (m *Matrix) WriteGGUF(path string) error {
	err := m.check()
	if err == nil && m.Legacy {
		m = m.inTokens(assumedChunkSize)
		err = m.check()
	}
	if err != nil {
		return fmt.Errorf("cannot write the importance matrix %s: %w", path, err)
	}
	meta := &gguf.Metadata{}
	meta.Set(keyType, "imatrix")
	meta.Set(keyDatasets, m.Datasets)
	if len(m.Datasets) == 0 {
		// llama-quantize refuses a file without the key, and crashes on an empty list.
		meta.Set(keyDatasets, []string{"unknown"})
	}
	meta.Set(keyChunks, uint32(m.Chunks))
	meta.Set(keyChunkSize, uint32(m.ChunkSize))
	meta.Set(keyVersion, uint32(version))
	if m.Vocabulary != "" {
		meta.Set(keyVocabulary, m.Vocabulary)
	}
	if m.Identity != "" {
		meta.Set(keyIdentity, m.Identity)
	}
	if len(m.Tokens) > 0 {
		meta.Set(keyTokens, m.Tokens)
	}
	var tensors []gguf.TensorInfo
	for _, e := range m.Entries {
		tensors = append(tensors,
			gguf.TensorInfo{Name: e.Name + sumsSuffix, Type: gguf.F32, Shape: []int{e.Columns, len(e.Counts)}},
			gguf.TensorInfo{Name: e.Name + countsSuffix, Type: gguf.F32, Shape: []int{1, len(e.Counts)}})
	}
	writer, err := gguf.Create(path, meta, tensors)
	if err != nil {
		return err
	}
	defer writer.Abort()
	var buffer []byte
	for _, e := range m.Entries {
		buffer = appendFloats(appendFloats(buffer[:0], e.Sums), e.Counts)
		if _, err := writer.Write(buffer); err != nil {
			return err
		}
	}
	return writer.Commit()
}

func readGGUF(path string) (*Matrix, error) {
	file, err := gguf.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	meta := file.Metadata()
	if kind, _ := meta.String(keyType); kind != "imatrix" {
		return nil, fmt.Errorf("%s is a GGUF file but not an importance matrix: "+
			"make one with \"zq imatrix MODEL -o OUT\"", path)
	}
	if found, _ := meta.Int(keyVersion); found > version {
		return nil, fmt.Errorf("%s is an importance matrix of version %d, and this release reads version %d: "+
			"update zq, or make the file again",
			path, found, version)
	}
	m, err := readKeys(meta)
	if err == nil {
		m.Entries, err = readEntries(file)
	}
	if err != nil {
		return nil, damaged(path, err)
	}
	return m, nil
}

func readKeys(meta *gguf.Metadata) (*Matrix, error) {
	var found int
	m := &Matrix{}
	for _, err := range []error{
		readKey(meta, keyChunks, true, meta.Int, &m.Chunks),
		readKey(meta, keyChunkSize, true, meta.Int, &m.ChunkSize),
		readKey(meta, keyDatasets, false, meta.Strings, &m.Datasets),
		readKey(meta, keyVersion, false, meta.Int, &found),
		readKey(meta, keyTokens, false, meta.Ints, &m.Tokens),
		readKey(meta, keyVocabulary, false, meta.String, &m.Vocabulary),
		readKey(meta, keyIdentity, false, meta.String, &m.Identity),
	} {
		if err != nil {
			return nil, err
		}
	}
	if len(m.Tokens) == 0 {
		m.Tokens = nil
	} else if found != version {
		return nil, errors.New("it has tokens but no valid " + keyVersion)
	}
	return m, nil
}

func readKey[T any](meta *gguf.Metadata, key string, required bool, get func(string) (T, bool), value *T) error {
	_, present := meta.Get(key)
	var ok bool
	*value, ok = get(key)
	if !ok && (present || required) {
		return fmt.Errorf("the key %s is missing or of the wrong type", key)
	}
	return nil
}

// readEntries pairs sums with counts. Like llama.cpp, it ignores other tensors.
func readEntries(file *gguf.File) ([]Entry, error) {
	var entries []Entry
	positions := map[string]int{}
	for _, t := range file.Tensors() {
		name, isSums := strings.CutSuffix(t.Name, sumsSuffix)
		if !isSums {
			var isCounts bool
			name, isCounts = strings.CutSuffix(t.Name, countsSuffix)
			if !isCounts {
				continue
			}
		}
		if t.Type != gguf.F32 {
			return nil, fmt.Errorf("%q is %s, not F32", t.Name, t.Type)
		}
		data, err := file.Data(t.Name)
		if err != nil {
			return nil, err
		}
		values, err := lazytensor.Stored(t.Type, t.Rows(), t.Columns(), data).All()
		if err != nil {
			return nil, err
		}
		if _, ok := positions[name]; !ok {
			positions[name] = len(entries)
			entries = append(entries, Entry{Name: name})
		}
		if e := &entries[positions[name]]; isSums {
			e.Columns, e.Sums = t.Columns(), values
		} else {
			e.Counts = values
		}
	}
	for _, e := range entries {
		if e.Sums == nil || e.Counts == nil {
			return nil, fmt.Errorf("%q lacks its %s or its %s tensor", e.Name, sumsSuffix, countsSuffix)
		}
	}
	return entries, nil
}

func appendFloats(data []byte, values []float32) []byte {
	for _, v := range values {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(v))
	}
	return data
}

func decodeFloats(data []byte) []float32 {
	values := make([]float32, len(data)/4)
	for i := range values {
		values[i] = math.Float32frombits(binary.LittleEndian.Uint32(data[4*i:]))
	}
	return values
}
