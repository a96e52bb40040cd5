package scheduler

import (
	"container/list"
	"slices"

	"github.com/zenlm/zq/internal/engine"
)

// Sliding layers need only the last few pages of a sequence. So where memory is short, their parts of the pages are
// fewer than the pages. A sequence views those that its next step needs. The others stay for as long as there is
// room, since a later sequence can go on only from a place whose window is whole.

// SlidingPage is a Page whose part for the sliding layers comes and goes. It is new with that part.
type SlidingPage interface {
	Page
	// Shed gives up the part. Load then passes over its bytes.
	Shed()
	// Equip gives it a part of zeros.
	Equip()
	// TakeWindow moves the part here from a page with the same tokens.
	TakeWindow(from Page)
}

// LeastWindows returns the smallest Options.Windows with which one sequence always makes progress.
// While it is read from disk, a sequence views both the window that it had and the one that it will have.
func LeastWindows(window, stepTokens int) int {
	return pagesFor(window) + max(pagesFor(window), pagesFor(stepTokens)) + 3
}

// windows counts the pages that have the part. It is nil where all have, and then its methods do nothing.
type windows struct {
	// size is the window, in tokens.
	size, limit, made int
	// idle has the pages that have the part and no viewer, the next to shed it first.
	idle list.List
}

func newWindows(o Options) *windows {
	if o.Windows == 0 {
		return nil
	}
	return &windows{size: o.Window, limit: o.Windows}
}

func (w *windows) hasRoom(parts int) bool { return w == nil || w.limit-w.made+w.idle.Len() >= parts }

// whole reports whether a page has its part.
func (w *windows) whole(p *page) bool { return w == nil || p.viewers > 0 || p.unviewed != nil }

// view keeps a page's part, which it gets as zeros if it has none. For that there must be room.
func (w *windows) view(p *page) {
	switch {
	case p.unviewed != nil:
		w.idle.Remove(p.unviewed)
		p.unviewed = nil
	case p.viewers == 0:
		if w.made == w.limit {
			w.shed(w.idle.Front().Value.(*page))
		}
		w.made++
		p.mutex.Lock()
		p.data.(SlidingPage).Equip()
		p.shed = false
		p.mutex.Unlock()
	}
	p.viewers++
}

func (w *windows) unview(p *page) {
	p.viewers--
	if p.viewers == 0 {
		p.unviewed = w.idle.PushBack(p)
	}
}

// shed takes the part of a page without viewers, if it has one.
func (w *windows) shed(p *page) {
	if w == nil || p.unviewed == nil {
		return
	}
	w.idle.Remove(p.unviewed)
	p.unviewed = nil
	w.made--
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.data.(SlidingPage).Shed()
	p.shed = true
}

// passOn is for a sequence whose own page gives way to a published one with the same tokens.
// That gets the part if it has none, and the sequence views it if it viewed its own.
func (w *windows) passOn(q *sequence, own, to *page) {
	if w == nil || !w.whole(own) {
		return
	}
	viewed := slices.Index(q.viewed, own)
	if viewed >= 0 {
		w.unview(own)
	}
	if !w.whole(to) {
		to.mutex.Lock()
		to.data.(SlidingPage).TakeWindow(own.data)
		to.shed = false
		to.mutex.Unlock()
		to.unviewed, own.unviewed = own.unviewed, nil
		to.unviewed.Value = to
	}
	if viewed >= 0 {
		w.view(to)
		q.viewed[viewed] = to
	}
}

// before returns those of a sequence's pages that the window of a token at some position has, up to that token.
func (w *windows) before(pages []*page, position int) []*page {
	if w == nil {
		return nil
	}
	return pages[engine.FirstInWindow(position, w.size):pagesFor(position)]
}

// resumable returns those of some leading pages that end in a whole window.
func (w *windows) resumable(pages []*page) []*page {
	run, best := 0, 0
	for depth, p := range pages {
		run++
		if !w.whole(p) {
			run = 0
		}
		if run >= len(w.before(pages, (depth+1)*PageTokens)) {
			best = depth + 1
		}
	}
	return pages[:best]
}

// add lets a sequence view some more of its pages. It reports false if the room ran out first.
func (w *windows) add(q *sequence, pages []*page) bool {
	for _, p := range pages {
		if w == nil || slices.Contains(q.viewed, p) {
			continue
		}
		if p.viewers == 0 && !w.hasRoom(1) {
			return false
		}
		w.view(p)
		q.viewed = append(q.viewed, p)
	}
	return true
}

// keepOnly ends a sequence's view of all but some pages.
func (w *windows) keepOnly(q *sequence, pages []*page) {
	q.viewed = slices.DeleteFunc(q.viewed, func(p *page) bool {
		behind := !slices.Contains(pages, p)
		if behind {
			w.unview(p)
		}
		return behind
	})
}

// slide gives a sequence the view for a step that ends at some position. It reports whether there was room.
func (w *windows) slide(q *sequence, end int) bool {
	if w == nil {
		return true
	}
	pages := q.pages[engine.FirstInWindow(len(q.session.Tokens()), w.size):pagesFor(end)]
	w.keepOnly(q, pages)
	return w.add(q, pages)
}

// hasRoomFor reports whether a sequence can start, with a part to spare for each of those that run.
func (s *Scheduler) hasRoomFor(q *sequence) bool {
	w := s.pool.windows
	if w == nil {
		return true
	}
	most := LeastWindows(w.size, max(s.options.BatchTokens, s.options.DraftTokens+1))
	return w.hasRoom(min(most, pagesFor(len(q.tokens))+1) + len(s.running))
}
