package scheduler

import (
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/server/kvdisk"
)

// after returns the key that a sequence's page of some depth follows.
func (q *sequence) after(depth int) kvdisk.Key {
	if depth == 0 {
		return q.root
	}
	return q.pages[depth-1].key
}

func (q *sequence) add(p *page) {
	q.pages = append(q.pages, p)
	q.session.Add(p.data)
}

// lendPages gives a sequence the shared pages, and its own for the rest of its tokens. The first of those is a
// copy of the page that holds the most of it, if any does. It returns how many tokens the pages hold.
func (s *Scheduler) lendPages(q *sequence, shared []*page) int {
	for _, p := range shared {
		q.add(s.pool.hold(p))
		s.saver.add(p, q.admitted)
	}
	q.published = len(shared)
	w := s.pool.windows
	w.add(q, w.before(shared, len(shared)*PageTokens))
	var start *page
	longest, rest := 0, q.reusable()[len(shared)*PageTokens:]
	if s.snapshots != nil && len(shared) > 0 {
		s.resume(q, s.snapshotOf(shared[len(shared)-1]))
	}
	for _, p := range s.pool.children[q.after(len(shared))] {
		if count := common(p.Tokens, rest); count > longest && s.snapshots == nil && w.whole(p) {
			longest, start = count, p
		}
	}
	if start != nil && !s.addCopy(q, start) {
		longest = 0
	}
	for len(q.pages) < pagesFor(len(q.tokens)) {
		q.add(s.pool.take(nil))
	}
	return len(shared)*PageTokens + longest
}

// addCopy gives a sequence a copy of a published page. It reports false if there was no room for both.
func (s *Scheduler) addCopy(q *sequence, from *page) bool {
	w := s.pool.windows
	if w == nil {
		q.add(s.pool.take(from.data))
		return true
	}
	if s.pool.available() < 2 {
		return false
	}
	w.view(s.pool.hold(from))
	own := s.pool.take(nil)
	q.add(own)
	w.add(q, []*page{own})
	own.data.Set(from.data)
	w.unview(from)
	s.pool.drop(from)
	return true
}

// publish offers a sequence's full pages to others, and at its end the last one too.
func (s *Scheduler) publish(q *sequence, end bool) {
	if !s.engine.Paged() {
		return
	}
	computed := q.session.Tokens()
	count := len(computed) / PageTokens
	if end && s.snapshots == nil { // no snapshot follows a part of a page
		count = pagesFor(len(computed))
	}
	filled := q.published < count && len(computed)%PageTokens == 0
	for ; q.published < count; q.published++ {
		depth := q.published
		tokens := slices.Clone(computed[depth*PageTokens : min(len(computed), (depth+1)*PageTokens)])
		q.session.Seal(depth)
		block := kvdisk.Block{Parent: q.after(depth), Depth: depth, Tokens: tokens, Label: q.Label}
		q.pages[depth] = s.pool.publish(q, q.pages[depth], block)
		q.session.Replace(depth, q.pages[depth].data)
		if len(computed) >= PageTokens { // less is not worth a file
			s.saver.add(q.pages[depth], q.admitted)
		}
	}
	if filled && s.snapshots != nil {
		s.takeSnapshot(q)
	}
}

// release gives up a sequence's slot and pages, if it runs. The last pages are the first to be evicted.
func (s *Scheduler) release(q *sequence) {
	if q.session == nil {
		return
	}
	s.publish(q, true)
	s.keepRecent(q)
	q.session.Clear()
	s.pool.windows.keepOnly(q, nil)
	for _, p := range slices.Backward(q.pages) {
		s.pool.drop(p)
	}
	if q.drafter != nil {
		q.drafter.Clear()
	}
	q.session, q.drafter, q.pages = nil, nil, nil
	q.request.running--
}

// respell returns a prompt that begins with the cached tokens that spell the most of it.
func (s *Scheduler) respell(q *sequence) []int32 {
	var text strings.Builder
	ends := map[int]int{} // how many of the prompt's own tokens end at a byte
	for i, token := range q.tokens[:len(q.tokens)-1] {
		text.WriteString(q.Spell(token))
		ends[text.Len()] = i + 1
	}
	var taken []int32
	bestTaken, bestOwn, all := 0, 0, text.String()
	for key, at := q.root, 0; ; {
		var best kvdisk.Block
		bestCount, start := 0, at
		for _, b := range s.children(key) {
			if count, bytes := q.spelled(b.Tokens, all[start:]); start+bytes > at {
				best, bestCount, at = b, count, start+bytes
			}
		}
		for _, token := range best.Tokens[:bestCount] {
			taken, start = append(taken, token), start+len(q.Spell(token))
			if own, ok := ends[start]; ok {
				bestTaken, bestOwn = len(taken), own
			}
		}
		if bestCount < PageTokens {
			return append(taken[:bestTaken], q.tokens[bestOwn:]...)
		}
		key = best.Key()
	}
}

// spelled returns how many of some tokens, and how many bytes, begin a text.
func (q *sequence) spelled(tokens []int32, text string) (count, bytes int) {
	for _, token := range tokens {
		piece := q.Spell(token)
		if piece == "" || !strings.HasPrefix(text[bytes:], piece) {
			break
		}
		count, bytes = count+1, bytes+len(piece)
	}
	return count, bytes
}

func (s *Scheduler) children(key kvdisk.Key) (blocks []kvdisk.Block) {
	for _, p := range s.pool.children[key] {
		blocks = append(blocks, p.Block)
	}
	if s.options.Disk != nil {
		blocks = append(blocks, s.options.Disk.Children(key)...)
	}
	return blocks
}
