package kld

import (
	"context"
	"encoding/binary"
	"io"
	"math"
	"os"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// logitsFile is the Reference of llama-perplexity's --kl-divergence-base. A row has a scale, a
// least log probability, and 16 bits for each token.
type logitsFile struct {
	*os.File
	vocabulary, rowBytes int
	next                 int64 // where the next sample's rows begin
	starts               []int64
	group                []Sample
	row                  []byte
}

// openLogits returns nil for any other file.
func openLogits(path string, m *engine.Model) (saved *Saved, rows int, err error) {
	var header struct {
		Magic                       [8]byte
		Context, Vocabulary, Chunks int32
	}
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return nil, 0, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	if binary.Read(file, binary.LittleEndian, &header) != nil || string(header.Magic[:]) != "_logits_" {
		return nil, 0, file.Close()
	}
	length, chunks := int(header.Context), int(header.Chunks)
	f := &logitsFile{File: file, vocabulary: int(header.Vocabulary), rowBytes: 8 + (int(header.Vocabulary)+1)/2*4}
	text := &Samples{Name: "the text of " + path, Count: chunks, Context: length}
	saved = &Saved{Texts: []*Samples{text}, References: []Reference{f}, Closer: file}
	if length < MinContext || chunks < 1 || f.vocabulary < 1 ||
		20+float64(chunks)*(4*float64(length)+float64(length-1-length/2)*float64(f.rowBytes)) != float64(info.Size()) {
		return saved, 0, damaged(path)
	}
	t, err := tokenizer.Load(m.Source.Meta)
	for i := 0; err == nil && i < chunks; i++ {
		tokens := make([]int32, length)
		if binary.Read(file, binary.LittleEndian, tokens) != nil || !secondHalf(tokens).sound(f.vocabulary) {
			return saved, 0, damaged(path)
		}
		if bos, added := t.BOS(); added {
			tokens[0] = bos
		}
		text.held = append(text.held, secondHalf(tokens))
	}
	f.next, _ = file.Seek(0, io.SeekCurrent) // it is a regular file
	return saved, f.vocabulary, err
}

func (f *logitsFile) prepare(_ context.Context, group []Sample, _ func() error) error {
	f.group, f.starts = group, f.starts[:0]
	for _, s := range group {
		f.starts, f.next = append(f.starts, f.next), f.next+int64(len(s.Scored))*int64(f.rowBytes)
	}
	return nil
}

func (f *logitsFile) logits(sample, first int, out []float32) error {
	// The file raises all that is unlikelier than this to one floor, and its own reader leaves that out.
	const unlikely, negligible = -16, -40
	f.row = append(f.row[:0], make([]byte, f.rowBytes)...)
	for s := f.group[sample]; len(out) > 0; first, out = first+1, out[f.vocabulary:] {
		if _, err := f.ReadAt(f.row, f.starts[sample]+int64(first)*int64(f.rowBytes)); err != nil {
			return err
		}
		scale := math.Float32frombits(binary.LittleEndian.Uint32(f.row))
		least := math.Float32frombits(binary.LittleEndian.Uint32(f.row[4:]))
		for id := range f.vocabulary {
			out[id] = scale*float32(binary.LittleEndian.Uint16(f.row[8+2*id:])) + least
			if out[id] <= unlikely && int32(id) != s.Tokens[s.Scored[first]+1] {
				out[id] = negligible
			}
		}
	}
	return nil
}
