package scheduler

import (
	"fmt"

	"github.com/zenlm/zq/internal/model/softtoken"
)

// layOut finds a sequence's images, and ends it if no step could take one of them.
func (s *Scheduler) layOut(q *sequence) {
	q.images, q.err = softtoken.LayoutOf(q.tokens)
	for _, p := range q.images {
		w := s.pool.windows
		if w != nil && p.Image.Together && LeastWindows(w.size, p.Tokens()) > w.limit {
			q.err = fmt.Errorf("the KV cache has no room for an image's %d tokens in one step: "+
				"give it more memory, or lower --image-max-tokens", p.Tokens())
		}
	}
	q.finished = q.err != nil
}

// cutForImages returns where a step of a prompt can end. It stops before an image that has no rows yet, and runs
// the tower on that beside the loop. So the other sequences go on, and an image whose keys are cached costs nothing.
func (s *Scheduler) cutForImages(q *sequence, start, end int) int {
	for _, p := range q.images.Within(start, end) {
		if p.Image.Ready() {
			continue
		}
		if p.First > start {
			return p.First
		}
		done := make(chan error, 1)
		q.seeing = done
		go func() {
			_, err := p.Image.Rows(q.Context)
			done <- err
			s.wakeLoop()
		}()
		return start
	}
	return q.images.Cut(start, end)
}
