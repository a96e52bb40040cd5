package engine

import (
	"errors"
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
)

// Page is the KV cache of matmul.PagePositions tokens, on whichever devices run the blocks.
// Save and Load may be called from any goroutine, on a page that no pass is writing to.
type Page struct {
	layout *pageLayout
	// window is the part of the sliding layers on the CPU, and host that of the others there.
	host, window []byte
	shares       []pageShare
}

type pageShare struct {
	*gpu.Queue
	memory gpu.Memory
	bytes  int
}

// PageBytes returns the size of one of a session's pages.
func (m *Model) PageBytes() int {
	bytes := m.backend.hostPageBytes()
	for _, d := range m.devices {
		bytes += m.gpuPageBytes(d)
	}
	return bytes
}

// Paged is false for a model in llama.cpp that does not show its recurrent state apart. Pages are then empty.
func (m *Model) Paged() bool { return m.backend.paged() }

// NewPage returns one of zeros. A GPU's failure shows in Err.
func (m *Model) NewPage() *Page {
	if !m.Paged() {
		return &Page{layout: &pageLayout{}}
	}
	p := &Page{layout: m.pages()}
	p.host = matmul.Allocate(p.layout.hostBytes)
	p.Equip()
	for _, d := range m.devices {
		if bytes := m.gpuPageBytes(d); bytes > 0 {
			p.shares = append(p.shares, pageShare{d.Queue, d.Zeros(bytes), bytes})
			d.Wait()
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
		clear(p.window)
	} else {
		copy(p.host, from.host)
		copy(p.window, from.window)
	}
	for i, share := range p.shares {
		if from == nil {
			share.Clear(share.memory, share.bytes)
		} else {
			share.CopyBytes(share.memory, from.shares[i].memory, share.bytes)
		}
		share.Wait() // Load does not
	}
}

// Save gives write the page's bytes.
func (p *Page) Save(write func([]byte) error) error {
	if p.lacksWindow() {
		return errors.New("a page that has shed its window part cannot be saved")
	}
	data := slices.Clip(p.host)
	if p.window != nil {
		data = make([]byte, len(p.host)+len(p.window))
		p.eachPiece(data, func(own, saved []byte) { copy(saved, own) })
	}
	for _, share := range p.shares {
		data = append(data, make([]byte, share.bytes)...)
		if err := share.Read(data[len(data)-share.bytes:], share.memory); err != nil {
			return err
		}
	}
	return write(data)
}

// Load has read fill the page's bytes. After an error the page needs a Set.
func (p *Page) Load(read func([]byte) error) error {
	if p.layout.windowBytes > 0 {
		data := make([]byte, p.layout.hostBytes+p.layout.windowBytes)
		err := read(data)
		p.eachPiece(data, func(own, saved []byte) { copy(own, saved) })
		return err
	}
	if p.shares == nil {
		return read(p.host)
	}
	size := len(p.host)
	for _, share := range p.shares {
		size += share.bytes
	}
	data := make([]byte, size)
	err := read(data)
	data = data[copy(p.host, data):]
	for _, share := range p.shares {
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
	s.windowPages = append(s.windowPages, nil)
	if s.gpuPages == nil {
		s.gpuPages = make([][]gpu.Memory, len(p.shares))
	}
	for i := range s.gpuPages {
		s.gpuPages[i] = append(s.gpuPages[i], gpu.Memory{})
	}
	s.Replace(len(s.pages)-1, p)
}

// Replace puts a page with the same contents in the place of one of the session's.
func (s *Session) Replace(depth int, p *Page) {
	s.pages[depth], s.hostPages[depth] = p, p.host
	pieces := p.layout.pieces
	for _, cache := range s.caches {
		if cache == nil {
			continue
		}
		if pieces[0].slides { // each step fills in the parts that it needs
			cache.Borrow(s.windowPages, pieces[0].offset)
		} else {
			cache.Borrow(s.hostPages, pieces[0].offset)
		}
		pieces = pieces[1:]
	}
	for i, share := range p.shares {
		s.gpuPages[i][depth] = share.memory
	}
}

// Assume says that the session's pages hold the keys and values of these tokens, and its State what follows them.
// It comes before the first step.
func (s *Session) Assume(tokens []int32) {
	s.tokens, s.laidOut = append(s.tokens[:0], tokens...), 0
	s.model.backend.assumed(s)
}

// Seal must come before another session takes one of the pages: llama.cpp has a cache of its own to fill it from.
func (s *Session) Seal(depth int) { s.model.backend.seal(s, depth) }
