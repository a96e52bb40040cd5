package schedule

import (
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/kvdisk"
	"github.com/zenlm/zq/internal/matrix"
)

const pageTokens = matrix.PagePositions

// root covers all that a page depends on besides its tokens.
func (s *Scheduler) root(q *sequence) kvdisk.Key {
	return kvdisk.Root(q.Identity, s.model.CacheType.String(), s.model.Arithmetic(), matrix.PageLayout, q.long)
}

// after returns the key that a sequence's page of some depth follows.
func (s *Scheduler) after(q *sequence, depth int) kvdisk.Key {
	if depth == 0 {
		return s.root(q)
	}
	return q.pages[depth-1].key
}

func (q *sequence) add(p *page) {
	q.pages = append(q.pages, p)
	q.session.Add(p.data)
}

// admit starts the first waiting sequence on what the cache has of it, if there are pages for the rest.
func (s *Scheduler) admit() bool {
	if len(s.waiting) == 0 || len(s.running) >= s.options.Concurrent {
		return false
	}
	q := s.waiting[0]
	q.long = s.model.IsLong(len(q.tokens))
	if q.Spell != nil && !q.started {
		if tokens := s.respell(q); len(tokens) < s.options.Context && s.model.IsLong(len(tokens)) == q.long {
			q.tokens, q.usage.Prompt = tokens, len(tokens)
		}
	}
	known := q.tokens[:len(q.tokens)-1] // the last is computed for its logits
	var shared []*page
	needed, key := pagesFor(len(q.tokens))+len(s.running), s.root(q) // the others will each want another
	for rest := known; len(rest) >= pageTokens; rest = rest[pageTokens:] {
		p := s.pool.byKey[kvdisk.Block{Parent: key, Tokens: rest[:pageTokens]}.Key()]
		if p == nil {
			break
		}
		if shared, key = append(shared, p), p.key; p.users > 0 {
			needed--
		}
	}
	if needed > s.pool.available() {
		return false
	}
	q.session, _ = q.Model.NewSession(q.Context) // the weights are loaded, so it cannot fail
	q.session.Expect(len(q.tokens))
	q.admitted, q.published = time.Now(), len(shared)
	for _, p := range shared {
		q.add(s.pool.hold(p))
		s.saver.add(p, q.admitted)
	}
	count, start := len(shared)*pageTokens, (*engine.Page)(nil)
	for _, p := range s.pool.children[key] {
		if more := len(shared)*pageTokens + common(p.Tokens, known[len(shared)*pageTokens:]); more > count {
			count, start = more, p.data
		}
	}
	for ; len(q.pages) < pagesFor(len(q.tokens)); start = nil {
		q.add(s.pool.take(start))
	}
	s.running, s.waiting = append(s.running, q), slices.Delete(s.waiting, 0, 1)
	if s.options.Disk == nil || !s.startLoading(q, key, count) {
		s.takeLoaded(q, loaded{memory: count})
	}
	return true
}

// publish offers a sequence's full pages to others, and at its end the last one too.
func (s *Scheduler) publish(q *sequence, end bool) {
	if !s.model.Paged() {
		return
	}
	for computed := q.session.Tokens(); q.published < len(computed)/pageTokens || end && q.published < pagesFor(len(computed)); q.published++ {
		depth := q.published
		tokens := slices.Clone(computed[depth*pageTokens : min(len(computed), (depth+1)*pageTokens)])
		q.session.Seal(depth)
		p := s.pool.publish(q.pages[depth], kvdisk.Block{Parent: s.after(q, depth), Depth: depth, Tokens: tokens, Label: q.Label})
		q.session.Replace(depth, p.data)
		if q.pages[depth] = p; len(computed) >= pageTokens { // less is not worth a file
			s.saver.add(p, q.admitted)
		}
	}
}

// release gives up a sequence's pages. The last are the first to be evicted.
func (s *Scheduler) release(q *sequence) {
	if q.session != nil {
		s.publish(q, true)
	}
	for _, p := range slices.Backward(q.pages) {
		s.pool.drop(p)
	}
	q.session.Clear()
	q.drafter.Clear()
	q.session, q.drafter, q.pages = nil, nil, nil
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
	for key, at := s.root(q), 0; ; {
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
		if key = best.Key(); bestCount < pageTokens {
			return append(taken[:bestTaken], q.tokens[bestOwn:]...)
		}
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
