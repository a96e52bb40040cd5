package scheduler

import (
	"slices"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/server/kvdisk"
)

// A hybrid model's pages are of no use without the recurrent state after them, which is as large as many pages.
// So snapshots of that are kept, in a pool of their own, only at the ends of a few pages: where a prompt ends, where
// it parts from an earlier one, and the last that a sequence has filled. A sequence goes on from the latest that fits.

// snapshot is the Page that holds a recurrent state.
type snapshot []byte

// Set leaves the contents alone for nil, since all of a snapshot is written before it is read.
func (s snapshot) Set(from Page) {
	if from != nil {
		copy(s, from.(snapshot))
	}
}

func (s snapshot) Save(write func([]byte) error) error { return write(s) }
func (s snapshot) Load(read func([]byte) error) error  { return read(s) }

// newSnapshots returns nil for a model without a recurrent state.
func newSnapshots(o Options) *pool {
	size := o.Engine.StateBytes()
	if size == 0 {
		return nil
	}
	return newPool(func() Page { return make(snapshot, size) }, o.Snapshots)
}

func snapshotAfter(b kvdisk.Block) kvdisk.Block {
	b.Snapshot = true
	return b
}

// resumable returns those of some leading pages that a sequence can go on from.
func (s *Scheduler) resumable(pages []*page) []*page {
	for s.snapshots != nil && len(pages) > 0 && s.snapshotOf(pages[len(pages)-1]) == nil {
		pages = pages[:len(pages)-1]
	}
	return s.pool.windows.resumable(pages)
}

// snapshotOf returns the one in memory that follows a page, or nil.
func (s *Scheduler) snapshotOf(p *page) *page { return s.snapshots.byKey[snapshotAfter(p.Block).Key()] }

// resume gives a sequence's session a snapshot's state.
func (s *Scheduler) resume(q *sequence, from *page) {
	copy(q.session.State(), from.data.(snapshot))
	s.keep(q, from)
}

// keep makes a snapshot the last to go, and saves it.
func (s *Scheduler) keep(q *sequence, kept *page) {
	s.snapshots.drop(s.snapshots.hold(kept))
	kept.lasting = true
	s.saver.add(kept, q.admitted)
}

// takeSnapshot is for a sequence that has just filled its last published page.
func (s *Scheduler) takeSnapshot(q *sequence) {
	last, isPoint := q.pages[q.published-1], q.points.Has(q.published*PageTokens)
	taken := s.snapshotOf(last)
	if taken == nil {
		if !isPoint && len(q.recent) == engine.RecentSnapshots {
			s.discard(q.recent[0])
			q.recent = slices.Delete(q.recent, 0, 1)
		}
		if s.snapshots.available() == 0 {
			return
		}
		state := q.session.State()
		if state == nil {
			return
		}
		taken = s.snapshots.take(snapshot(state))
		taken = s.snapshots.publish(nil, taken, snapshotAfter(last.Block))
		s.snapshots.drop(taken)
		if !isPoint {
			q.recent = append(q.recent, taken)
		}
	}
	if isPoint {
		s.keep(q, taken)
	}
}

// discard evicts a snapshot that only its own sequence has had a use for.
func (s *Scheduler) discard(old *page) {
	if s.snapshots.byKey[old.key] == old && !old.lasting {
		s.snapshots.evict(old)
	}
}

// keepRecent is for a sequence that ends, since the next turn of its conversation will go on from there.
func (s *Scheduler) keepRecent(q *sequence) {
	for _, recent := range q.recent {
		if s.snapshots.byKey[recent.key] == recent {
			s.keep(q, recent)
		}
	}
	q.recent = nil
}

// cutForSnapshot returns where a step of a prompt should end, if it can go as far as end.
func (s *Scheduler) cutForSnapshot(q *sequence, start, end int) int {
	if s.snapshots == nil {
		return end
	}
	if whole := end / PageTokens * PageTokens; end < len(q.tokens) && whole > start {
		end = whole
	}
	return q.points.Cut(start, end)
}

// resumableOnDisk returns those of a sequence's next blocks that a snapshot on disk follows, and a page to load
// that into. It also notes where the sequence parts from all of them.
func (s *Scheduler) resumableOnDisk(q *sequence, blocks []kvdisk.Block) ([]kvdisk.Block, *page) {
	q.common = max(q.common, (q.published+len(blocks))*PageTokens)
	for len(blocks) > 0 && !s.options.Disk.Has(snapshotAfter(blocks[len(blocks)-1])) {
		blocks = blocks[:len(blocks)-1]
	}
	if len(blocks) == 0 || s.snapshots.available() == 0 {
		return nil, nil
	}
	return blocks, s.snapshots.take(nil)
}

// takeLoadedSnapshot goes on from the snapshot that was read with a sequence's blocks, if all were sound.
func (s *Scheduler) takeLoadedSnapshot(q *sequence, result loaded) {
	if len(result.spoiled) > 0 {
		s.snapshots.drop(result.snapshot)
		return
	}
	published := s.snapshots.publish(nil, result.snapshot, result.snapshotBlock)
	s.snapshots.drop(published)
	s.resume(q, published)
}
