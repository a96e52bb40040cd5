package layerwise

import (
	"context"
	"fmt"
	"os"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// stream is the residual stream of every chunk. Those that do not fit in memory lie
// in a file, and pass through one buffer.
type stream struct {
	resident [][]float32
	spill    *os.File
	buffer   []float32
	// A chunk is a row of the first width for each token, and then one of the second.
	widths   [2]int
	gathered []float32
	// The engine is told each chunk's images as the chunk is taken. Both are nil for a stream that no block runs on.
	engine *engine.Native
	images []softtoken.Layout
}

func (r *Run) newStream(chunks int, budget int64) (*stream, error) {
	size := r.hiddenSize()
	s := &stream{resident: make([][]float32, min(int64(chunks), budget/int64(4*size)))}
	s.widths = [2]int{r.original.Spec.Graph.StreamWidth(), r.original.Spec.Graph.Carried}
	for i := range s.resident {
		s.resident[i] = matmul.Grow(nil, size)
	}
	if len(s.resident) == chunks {
		return s, nil
	}
	s.buffer = matmul.Grow(nil, size)
	err := os.MkdirAll(r.Folder, 0o755)
	if err == nil {
		s.spill, err = os.CreateTemp(r.Folder, "stream-*"+partSuffix)
	}
	if err != nil {
		return nil, spillError(err)
	}
	_ = os.Remove(s.spill.Name()) // where an open file can lose its name, a kill then leaves nothing
	return s, nil
}

// hiddenSize returns the number of floats that cross from block to block for one chunk.
func (r *Run) hiddenSize() int { return r.length * (r.width + r.carried) }

func spillError(err error) error {
	return fmt.Errorf("cannot keep activations on disk: %w: free some space, or raise --memory", err)
}

func (s *stream) place(chunk int) (data []byte, offset int64) {
	return simd.AsBytes(s.buffer), int64(chunk-len(s.resident)) * int64(4*len(s.buffer))
}

// get returns a chunk's states, which are valid until the next get.
func (s *stream) get(chunk int) ([]float32, error) {
	if s.engine != nil {
		s.engine.Focus(s.images[chunk])
	}
	if chunk < len(s.resident) {
		return s.resident[chunk], nil
	}
	return s.buffer, s.read(s.buffer, chunk, 0)
}

// gather is get for some tokens of a chunk, or with nil for all. Changes to them cannot be kept.
func (s *stream) gather(chunk int, tokens []int32) ([]float32, error) {
	if tokens == nil {
		return s.get(chunk)
	}
	s.gathered = matmul.Grow(s.gathered, len(tokens)*(s.widths[0]+s.widths[1]))
	rest, start := s.gathered, 0
	for _, width := range s.widths {
		for _, token := range tokens {
			if err := s.read(rest[:width], chunk, start+int(token)*width); err != nil {
				return nil, err
			}
			rest = rest[width:]
		}
		start += len(s.fresh(chunk)) / (s.widths[0] + s.widths[1]) * width
	}
	return s.gathered, nil
}

// read copies a chunk's floats from one on.
func (s *stream) read(to []float32, chunk, first int) error {
	if chunk < len(s.resident) {
		copy(to, s.resident[chunk][first:])
		return nil
	}
	_, offset := s.place(chunk)
	if _, err := s.spill.ReadAt(simd.AsBytes(to), offset+4*int64(first)); err != nil {
		return spillError(err)
	}
	return nil
}

// fresh is get for a chunk that has no states yet.
func (s *stream) fresh(chunk int) []float32 {
	if chunk < len(s.resident) {
		return s.resident[chunk]
	}
	return s.buffer
}

// keep stores the changes to what get or fresh last returned.
func (s *stream) keep(chunk int) error {
	if chunk < len(s.resident) {
		return nil
	}
	if _, err := s.spill.WriteAt(s.place(chunk)); err != nil {
		return spillError(err)
	}
	return nil
}

func (s *stream) close() {
	if s != nil && s.spill != nil {
		_ = s.spill.Close() // nothing in it is wanted any more
		_ = os.Remove(s.spill.Name())
	}
}

// embedded returns a stream at the input of a model's first block.
func (r *Run) embedded(ctx context.Context, m *engine.Native, chunks [][]int32, budget int64) (*stream, error) {
	s, err := r.newStream(len(chunks), budget)
	if err != nil {
		return nil, err
	}
	for chunk, tokens := range chunks {
		images, _ := softtoken.LayoutOf(tokens) // Embed fails likewise
		s.engine, s.images = m, append(s.images, images)
		err = m.Embed(ctx, tokens, s.fresh(chunk))
		if err == nil {
			err = s.keep(chunk)
		}
		if err != nil {
			s.close()
			return nil, err
		}
	}
	return s, nil
}

// spareMemory is what the two residual streams leave.
func (q *quantizer) spareMemory() int64 {
	return max(0, q.Memory-2*int64(len(q.Chunks))*int64(4*q.hiddenSize()))
}

func (q *quantizer) openStreams(ctx context.Context) (err error) {
	spec, chunks := q.original.Spec, int64(len(q.Chunks))
	inputBytes := int64(4 * q.length * max(spec.FeedForward, spec.Heads*spec.HeadWidth))
	q.kept = make([][]float32, min(chunks, q.spareMemory()/inputBytes))
	q.wanted, err = q.embedded(ctx, q.reference, q.Chunks, q.Memory/2)
	if err != nil {
		return err
	}
	q.actual, err = q.embedded(ctx, q.student, q.Chunks, q.Memory/2)
	if err != nil {
		q.wanted.close()
	}
	return err
}

func (q *quantizer) closeStreams() {
	q.wanted.close()
	q.actual.close()
}
