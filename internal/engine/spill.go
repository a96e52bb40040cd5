package engine

import (
	"slices"

	"github.com/zenlm/zq/internal/base/spill"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

// Room bounds what zq's engine holds in memory. What would take more goes to files, and gives the same bits.
type Room struct {
	// Folder is for those files. Without one, there is no bound.
	Folder string
	// Bytes is the most for the matrices of a block that is held on its own, for those of a whole
	// model that generates, and for the inputs that Backward saves.
	Bytes int64
}

// Within applies to all that is loaded from now on, and to later students. It may be called once.
func (m *Model) Within(r Room) {
	if r.Folder != "" {
		m.room, m.store = r.Bytes, spill.NewStore(r.Folder)
	}
}

// storeFor returns nil for bytes that there is room for.
func (m *Model) storeFor(bytes int64) *spill.Store {
	if bytes <= m.room {
		return nil
	}
	return m.store
}

// BlockBytes returns about the most that a block's matrices take: in 16 bits, or in 8 with their transposes.
func BlockBytes(b *graph.Block) (bytes int64) {
	for _, n := range b.Nodes {
		if op, ok := n.Op.(graph.Linear); ok {
			bytes += 2 * int64(max(op.Groups(), 1)) * int64(op.Rows) * int64(op.Columns)
		}
	}
	return bytes
}

// savedInputs are each chunk's residual stream before one block.
type savedInputs struct {
	chunks [][]byte
	part   *spill.Part // nil if they are in memory
}

// newSavedInputs takes a nil store to keep them in memory.
func newSavedInputs(chunks int, store *spill.Store) *savedInputs {
	s := &savedInputs{chunks: make([][]byte, chunks)}
	if store != nil {
		s.part = store.NewPart()
	}
	return s
}

func (s *savedInputs) save(chunk int, hidden []float32) {
	if s.part == nil {
		s.chunks[chunk] = simd.AsBytes(slices.Clone(hidden))
		return
	}
	s.chunks[chunk] = simd.AsBytes(hidden)
	s.part.Take(&s.chunks[chunk])
}

// read may be called once. Unless the streams are in memory they cannot be changed, and need s to stay reachable.
func (s *savedInputs) read() (streams [][]float32, err error) {
	if s.part != nil {
		err = s.part.Map()
	}
	for _, data := range s.chunks {
		streams = append(streams, simd.AsFloats(data))
	}
	return streams, err
}
