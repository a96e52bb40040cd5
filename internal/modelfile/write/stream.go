// Package write streams a model's tensors into a GGUF, each in a chosen type.
package write

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sort"
	"sync/atomic"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

const (
	// pieceValues is what a worker aims to hold at once: 1 MB of floats.
	pieceValues = 1 << 18
	// rowGroup is the number of rows that the encoders work on side by side.
	rowGroup = 16
	// releaseEvery is after how many pieces the source's pages leave memory, or all of it would end up resident.
	releaseEvery = 128

	// WorkerBytes is about what a thread holds.
	WorkerBytes = 8 * pieceValues
	// MappedBytes is what is resident of a source in 16 bits.
	MappedBytes = 2 * pieceValues * releaseEvery
)

// Tensor is a tensor to write.
type Tensor struct {
	Source *source.Tensor
	// Type is the type to store. If it is the source's, the bytes are copied.
	Type gguf.Type
	// Importance, if not nil, returns nil or the importance of each column of one
	// expert's matrix; a plain matrix is expert 0. It is called concurrently, and
	// more than once for an expert.
	Importance func(expert int) []float32
}

// Bytes returns one tensor as Write would store it.
func Bytes(ctx context.Context, t Tensor, threads int, progress job.Progress) ([]byte, error) {
	all := make([]byte, 0, Infos([]Tensor{t})[0].Bytes())
	err := stream(ctx, []Tensor{t}, threads, progress, func(data []byte) error {
		all = append(all, data...)
		return nil
	})
	return all, err
}

// stream gives the tensors' bytes to consume, in order.
func stream(
	ctx context.Context, tensors []Tensor, threads int, progress job.Progress, consume func([]byte) error,
) error {
	plan := newPlan(tensors)
	workers := make([]worker, min(parallel.Threads(threads), plan.pieces))
	clipped := make([]atomic.Bool, len(tensors))
	err := parallel.Ordered(ctx, len(workers), plan.pieces,
		func(w, index int) ([]byte, error) {
			p := plan.piece(index)
			return workers[w].produce(tensors[p.tensor], p, &clipped[p.tensor])
		},
		func(index int, data []byte) error {
			if index%releaseEvery == releaseEvery-1 {
				mmap.Release()
			}
			return consume(data)
		})
	err = cmp.Or(err, ctx.Err())
	if err != nil {
		return err
	}
	for i, t := range tensors {
		if clipped[i].Load() {
			WarnClipped(progress, t.Source.Name, t.Type)
		}
	}
	return nil
}

// WarnClipped says that some of a tensor's values were beyond a type's range.
func WarnClipped(progress job.Progress, name string, t gguf.Type) {
	progress.Warnf("tensor %q has values too large for %v, which were clipped: store it in BF16 or F32 to keep them",
		name, t)
}

// piece is a run of rows within one expert's matrix. first counts from the tensor's start.
type piece struct {
	tensor, expert, first, rows int
}

// plan numbers the pieces without listing them: a large model has millions.
type plan struct {
	cuts   []cut // one a tensor
	pieces int
}

type cut struct {
	start      int // the number of the tensor's first piece
	expertRows int
	pieceRows  int
}

func (c cut) perExpert() int { return (c.expertRows + c.pieceRows - 1) / c.pieceRows }

func newPlan(tensors []Tensor) plan {
	var p plan
	for _, t := range tensors {
		c := cut{start: p.pieces, expertRows: 1}
		if s := t.Source; s.Elements() > 0 {
			if len(s.Shape) > 1 {
				c.expertRows = s.Shape[1]
			}
			c.pieceRows = max(pieceValues/s.Columns()/rowGroup, 1) * rowGroup
			p.pieces += s.Rows() / c.expertRows * c.perExpert()
		}
		p.cuts = append(p.cuts, c)
	}
	return p
}

func (p plan) piece(index int) piece {
	tensor := sort.Search(len(p.cuts), func(i int) bool { return p.cuts[i].start > index }) - 1
	c := p.cuts[tensor]
	expert, within := (index-c.start)/c.perExpert(), (index-c.start)%c.perExpert()*c.pieceRows
	return piece{tensor, expert, expert*c.expertRows + within, min(c.pieceRows, c.expertRows-within)}
}

// worker holds one thread's buffers.
type worker struct {
	scratch, encoded []byte
	values           []float32
}

func (w *worker) produce(t Tensor, p piece, clipped *atomic.Bool) ([]byte, error) {
	s := t.Source
	if t.Type == s.Type {
		data, err := s.Read(p.first, p.rows, &w.scratch)
		if err == nil && !allFinite(t.Type, data) {
			err = fmt.Errorf("tensor %q holds a NaN or an infinity: the model is damaged, so download or save it again",
				s.Name)
		}
		return data, err
	}
	count, size := p.rows*s.Columns(), p.rows*t.Type.RowBytes(s.Columns())
	w.values = slices.Grow(w.values[:0], count)[:count]
	w.encoded = slices.Grow(w.encoded[:0], size)[:size]
	if err := s.Floats(p.first, p.rows, w.values, &w.scratch); err != nil {
		return nil, err
	}
	var importance []float32
	if t.Importance != nil {
		importance = t.Importance(p.expert)
	}
	if err := quantblock.Encode(t.Type, w.values, s.Columns(), importance, w.encoded); err != nil {
		return nil, fmt.Errorf("tensor %q: %w", s.Name, err)
	}
	if !quantblock.IsFloat(t.Type) && quantblock.Clips(t.Type, w.values) {
		clipped.Store(true)
	}
	return w.encoded, nil
}
