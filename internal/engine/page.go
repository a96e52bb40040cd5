package engine

import (
	"slices"

	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/matrix"
)

// Page is the keys and values of matrix.PagePositions tokens, on whichever devices run the blocks.
// Save and Load may be called from any goroutine, on a page that no pass is writing to.
type Page struct {
	host  []byte
	cards []pageShare
}

type pageShare struct {
	*gpu.Queue
	memory gpu.Memory
	bytes  int
}

// PageBytes returns the size of one of a session's pages.
func (m *Model) PageBytes() int {
	if m.guest != nil {
		return m.guestPageBytes()
	}
	bytes := m.hostPageBytes()
	for _, c := range m.cards {
		bytes += c.pageBytes(m)
	}
	return bytes
}

func (m *Model) hostPageBytes() int { return m.newCache(m.CacheType, m.hostBlocks()).PageBytes() }

// Paged is false if a state sums up all tokens. Pages are then empty, and a session that is truncated starts again.
func (m *Model) Paged() bool { return m.guest == nil || m.guest.Rewinds() }

// NewPage returns one of zeros. A card's failure shows in Err.
func (m *Model) NewPage() *Page {
	if !m.Paged() {
		return &Page{}
	} else if m.guest != nil {
		return &Page{host: make([]byte, m.guestPageBytes())}
	}
	p := &Page{host: matrix.Allocate(m.hostPageBytes())}
	for _, c := range m.cards {
		if bytes := c.pageBytes(m); bytes > 0 {
			p.cards = append(p.cards, pageShare{c.Queue, c.Zeros(bytes), bytes})
			c.Wait()
		}
	}
	return p
}

// Set makes p a copy of another page, or for nil zeros.
func (p *Page) Set(from *Page) {
	if from == p {
		return
	}
	if from == nil {
		clear(p.host)
	} else {
		copy(p.host, from.host)
	}
	for i, share := range p.cards {
		if from == nil {
			share.Clear(share.memory, share.bytes)
		} else {
			share.CopyBytes(share.memory, from.cards[i].memory, share.bytes)
		}
		share.Wait() // Load does not
	}
}

// Save gives write the page's bytes.
func (p *Page) Save(write func([]byte) error) error {
	data := slices.Clip(p.host)
	for _, share := range p.cards {
		data = append(data, make([]byte, share.bytes)...)
		if err := share.Read(data[len(data)-share.bytes:], share.memory); err != nil {
			return err
		}
	}
	return write(data)
}

// Load has read fill the page's bytes. After an error the page needs a Set.
func (p *Page) Load(read func([]byte) error) error {
	if p.cards == nil {
		return read(p.host)
	}
	size := len(p.host)
	for _, share := range p.cards {
		size += share.bytes
	}
	data := make([]byte, size)
	err := read(data)
	data = data[copy(p.host, data):]
	for _, share := range p.cards {
		if err == nil {
			err = share.Write(share.memory, data[:share.bytes])
		}
		data = data[share.bytes:]
	}
	return err
}

// Add gives the session its next page, which others may have too. It writes only at the positions of new tokens.
func (s *Session) Add(p *Page) {
	s.pages, s.hostPages = append(s.pages, nil), append(s.hostPages, nil)
	if s.cardPages == nil {
		s.cardPages = make([][]gpu.Memory, len(p.cards))
	}
	for i := range s.cardPages {
		s.cardPages[i] = append(s.cardPages[i], gpu.Memory{})
	}
	s.Replace(len(s.pages)-1, p)
}

// Replace puts a page with the same contents in the place of one of the session's.
func (s *Session) Replace(depth int, p *Page) {
	if s.pages[depth], s.hostPages[depth] = p, p.host; s.cache != nil {
		s.cache.Borrow(s.hostPages)
	}
	for i, share := range p.cards {
		s.cardPages[i][depth] = share.memory
	}
}

// Assume says that the session's pages hold the keys and values of these tokens.
func (s *Session) Assume(tokens []int32) {
	if s.tokens = append(s.tokens[:0], tokens...); s.model.guest != nil && s.model.Paged() {
		s.model.guest.Load(&s.sequence, s.hostPages[:(len(tokens)+matrix.PagePositions-1)/matrix.PagePositions])
	}
}

// Seal must come before another session takes one of the pages: llama.cpp has a cache of its own to fill it from.
func (s *Session) Seal(depth int) {
	if first := depth * matrix.PagePositions; s.model.guest != nil {
		s.model.guest.Save(&s.sequence, first, min(len(s.tokens), first+matrix.PagePositions), s.hostPages[depth])
	}
}
