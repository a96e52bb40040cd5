package weights

import (
	"slices"

	"github.com/zenlm/zq/internal/base/memory"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/model/source"
)

// patience is how many times a block is read from the file before it is repacked. By then the slower products have
// cost about what the copy does, so a short answer never pays for one.
const patience = 16

// Residence decides where a running model's matrices lie. They start in the mapped file. Once a block has been in use
// for a while it is repacked, if all that are still to be repacked fit in memory. No result depends on any of that.
// A nil Residence has no matrices.
type Residence struct {
	reader    mmap.Reader
	available func() int64
	repacks   Repack
	// packsSlowTypes says to pack at once the types that this level can read from the file only in plain Go.
	packsSlowTypes bool
	// paged says that the model is larger than memory.
	paged bool

	loading []*matmul.Matrix
	waiting []*group
	copied  [][]byte
}

// group is matrices that are repacked together.
type group struct {
	matrices           []*matmul.Matrix
	bytes, packedBytes int64
	// due is how many bytes products must have read.
	due int64
}

// NewResidence returns one for a model. available is nil, or stands in for memory.Available.
func NewResidence(src *source.Model, asked Repack, available func() int64) *Residence {
	r := &Residence{repacks: asked, available: available}
	if available == nil {
		r.available = memory.Available
	}
	room := r.available()
	r.packsSlowTypes = asked == RepackAuto && asked.Bytes(src) <= room
	r.paged = RepackNever.Bytes(src) > room
	for r.repacks < RepackNever && !fits(r.repacks.Bytes(src), room) {
		r.repacks++
	}
	return r
}

// fits leaves room for the KV cache and the buffers.
func fits(bytes, room int64) bool { return bytes <= room/4*3 }

// mapRows returns nil for rows that must be packed at once.
func (r *Residence) mapRows(t *source.Tensor, first, count int) *matmul.Matrix {
	data, file := t.Values().Mapped(first, count)
	copies := r.repacks.copies(t)
	if file == nil || !matmul.WaysOf(t.Type, 0).Reads && (copies || r.packsSlowTypes) {
		return nil
	}
	isStack := len(t.Shape) > 2
	rows := matmul.Mapped{Data: data, File: file, Reader: &r.reader, Paged: r.paged && isStack}
	m := matmul.Map(t.Type, t.Columns(), rows)
	if m != nil && copies {
		r.loading = append(r.loading, m)
	}
	return m
}

// endGroup makes one of the matrices that were mapped since the last.
func (r *Residence) endGroup() {
	if r == nil || r.loading == nil {
		return
	}
	g := &group{matrices: r.loading}
	for _, m := range g.matrices {
		g.bytes += int64(m.Bytes())
		g.packedBytes += int64(m.PackedBytes())
	}
	g.due = patience * g.bytes
	r.waiting, r.loading = append(r.waiting, g), nil
}

func (g *group) bytesRead() (bytes int64) {
	for _, m := range g.matrices {
		bytes += int64(m.Reads()) * int64(m.Bytes())
	}
	return bytes
}

// Step comes between two passes. It repacks at most one block, so that no token waits long.
func (r *Residence) Step(pool *parallel.Pool) error {
	if r == nil {
		return nil
	}
	index := slices.IndexFunc(r.waiting, func(g *group) bool { return g.bytesRead() >= g.due })
	if index < 0 {
		return nil
	}
	_, err := r.repack(pool, index)
	return err
}

// RepackNext repacks now one of the blocks that steps would in time. It returns false if there is none, or no room.
func (r *Residence) RepackNext(pool *parallel.Pool) (repacked bool, err error) {
	if r == nil || len(r.waiting) == 0 {
		return false, nil
	}
	return r.repack(pool, 0)
}

// repack looks at the memory each time, since other models may be taking it too.
func (r *Residence) repack(pool *parallel.Pool, index int) (repacked bool, err error) {
	var needed int64
	for _, g := range r.waiting {
		needed += g.packedBytes
	}
	if !fits(needed, r.available()) {
		for _, g := range r.waiting {
			g.due = 2 * max(g.due, g.bytesRead())
		}
		return false, nil
	}
	g := r.waiting[index]
	var rows [][]byte
	for _, m := range g.matrices {
		rows = appendJoined(rows, m.Mapped().Data)
	}
	if err := matmul.Repack(pool, g.matrices); err != nil {
		return false, err
	}
	r.waiting, r.copied = slices.Delete(r.waiting, index, index+1), append(r.copied, rows...)
	for _, part := range r.copied { // the system maps pages in groups, so reading a neighbour brings some back
		mmap.ReleasePart(part)
	}
	return true, nil
}

// appendJoined makes the last part longer if the next one follows it in the same tensor, as an expert does.
func appendJoined(parts [][]byte, next []byte) [][]byte {
	if len(parts) > 0 {
		last := &parts[len(parts)-1]
		if size := len(*last); cap(*last) >= size+len(next) && &(*last)[:size+1][size] == &next[0] {
			*last = (*last)[:size+len(next)]
			return parts
		}
	}
	return append(parts, next)
}

// Forget leaves all that is still mapped where it is.
func (r *Residence) Forget() {
	if r != nil {
		r.waiting, r.copied = nil, nil
	}
}

// Err returns an error if a product since the last call may have read other weights than the files had at first.
func (r *Residence) Err() error {
	if r == nil {
		return nil
	}
	return r.reader.Err()
}
