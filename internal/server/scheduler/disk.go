package scheduler

import (
	"errors"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/server/kvdisk"
)

// readers is how many blocks are read at once.
const readers = 4

// loaded is how many of a sequence's tokens its pages hold, by where they came from.
type loaded struct {
	memory, disk int
	spoiled      []*page // by a read that failed
	// snapshot, if not nil, was to be filled with the state after the last block.
	snapshot      *page
	snapshotBlock kvdisk.Block
}

// startLoading reads, in the background, the blocks that hold more of a sequence than the count that memory
// had. It reports whether there are any.
func (s *Scheduler) startLoading(q *sequence, count int) bool {
	disk, first, known := s.options.Disk, q.published, q.reusable()
	key := q.after(first)
	var blocks []kvdisk.Block
	reach := first * PageTokens
	for ; len(known)-reach >= PageTokens; reach += PageTokens {
		b := kvdisk.Block{Parent: key, Depth: reach / PageTokens, Tokens: known[reach:][:PageTokens]}
		if !disk.Has(b) {
			break
		}
		blocks, key = append(blocks, b), b.Key()
	}
	if s.snapshots != nil {
		return s.startResuming(q, count, blocks)
	}
	whole, start := len(blocks), reach
	for _, b := range disk.Children(key) {
		// A few tokens are computed sooner than a page is read.
		if more := start + common(b.Tokens, known[start:]); more > max(reach, count+PageTokens/16) {
			blocks, reach = append(blocks[:whole], b), more
		}
	}
	if len(blocks) == 0 {
		return false
	}
	pages, result := q.pages[first:][:len(blocks)], make(chan loaded, 1)
	q.loading = result
	w := s.pool.windows
	w.add(q, w.before(q.pages, reach))
	go func() {
		good := s.read(blocks, pages)
		if good < len(blocks) && w != nil { // only the last pages have their part for the sliding layers
			good = 0
		}
		if good < len(blocks) {
			reach = (first + good) * PageTokens
		}
		result <- loaded{memory: min(count, reach), disk: reach - min(count, reach), spoiled: pages[good:]}
		s.wakeLoop()
	}()
	return true
}

// startResuming is the rest of startLoading for a hybrid. Its blocks are of use only all together with a snapshot.
func (s *Scheduler) startResuming(q *sequence, count int, blocks []kvdisk.Block) bool {
	blocks, state := s.resumableOnDisk(q, blocks)
	if state == nil {
		return false
	}
	pages, result := q.pages[q.published:][:len(blocks)], make(chan loaded, 1)
	all := loaded{memory: count, snapshot: state, snapshotBlock: snapshotAfter(blocks[len(blocks)-1])}
	all.snapshotBlock.Label, all.snapshotBlock.Tokens = q.Label, slices.Clone(all.snapshotBlock.Tokens)
	q.loading = result
	go func() {
		if s.read(append(blocks, all.snapshotBlock), append(slices.Clip(pages), state)) > len(pages) {
			all.disk = len(pages) * PageTokens
		} else {
			all.spoiled = pages
		}
		result <- all
		s.wakeLoop()
	}()
	return true
}

// read returns how many leading blocks were sound.
func (s *Scheduler) read(blocks []kvdisk.Block, pages []*page) (good int) {
	errs := make([]error, len(blocks))
	var group sync.WaitGroup
	for reader := range min(readers, len(blocks)) {
		group.Go(func() {
			for i := reader; i < len(blocks); i += readers {
				errs[i] = load(s.options.Disk, blocks[i], pages[i].data)
			}
		})
	}
	group.Wait()
	for good < len(blocks) && errs[good] == nil {
		good++
	}
	for _, err := range errs[good:] {
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			s.options.Log.Warn("a cached block cannot be used", "error", err.Error())
		}
	}
	return good
}

func isLatent(p Page) bool {
	latent, ok := p.(LatentPage)
	return ok && latent.Latent()
}

func load(disk *kvdisk.Store, b kvdisk.Block, p Page) error {
	b.Latent = isLatent(p)
	read := func(data []byte) error { return disk.Load(b, data) }
	err := p.Load(read)
	if errors.Is(err, kvdisk.ErrDoubled) {
		b.Latent = false
		return p.(LatentPage).LoadDoubled(read)
	}
	return err
}

func (s *Scheduler) takeLoaded(q *sequence, result loaded) {
	for _, p := range result.spoiled {
		p.data.Set(nil)
	}
	if result.snapshot != nil {
		s.takeLoadedSnapshot(q, result)
	}
	q.points = engine.PointsOf(q.usage.Prompt, q.common)
	q.session.Assume(q.tokens[:result.memory+result.disk])
	q.loading = nil
	if !q.started {
		q.started, q.usage.Memory, q.usage.Disk = true, result.memory, result.disk
		q.report()
	}
	s.publish(q, false)
}

// saver writes published pages in the background. A nil one does nothing.
type saver struct {
	queue chan saving
	done  chan struct{}
}

type saving struct {
	*page
	used time.Time
}

func newSaver(o Options) *saver {
	if o.Disk == nil {
		return nil
	}
	s := &saver{make(chan saving, 16*(o.Pages+o.Snapshots)), make(chan struct{})}
	go func() {
		defer close(s.done)
		var warned time.Time
		for next := range s.queue {
			if err := next.save(o.Disk); err != nil && time.Since(warned) > time.Minute {
				warned = time.Now()
				o.Log.Warn("the KV cache cannot be written to disk", "error", err.Error())
			}
		}
	}()
	return s
}

func (s saving) save(disk *kvdisk.Store) error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.data == nil {
		return nil
	}
	if s.shed {
		disk.Touch(s.Block, s.used)
		return nil
	}
	b := s.Block
	b.Latent = isLatent(s.data)
	return s.data.Save(func(data []byte) error { return disk.Save(b, data, s.used) })
}

// add queues a page to be saved. It does not wait: a disk that cannot keep up misses some pages.
func (s *saver) add(p *page, used time.Time) {
	if s != nil {
		select {
		case s.queue <- saving{p, used}:
		default:
		}
	}
}

func (s *saver) close() {
	if s != nil {
		close(s.queue)
		<-s.done
	}
}
