package engine

import (
	"slices"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/model/graph"
)

// The sliding layers have a part of each page to themselves, its window part. Once a page lies behind the
// window of all sequences that go on, it can shed that part, which in Gemma is most of it.

// pageLayout is where the caches on the CPU lie in a page.
type pageLayout struct {
	// pieces are in the order of the layers, which is that of a saved page.
	pieces                 []pagePiece
	hostBytes, windowBytes int
	// window is the longest of the sliding layers', or 0 if pages have no window part.
	window int
	// latent has the caches of latent attention, on GPUs too.
	latent []latentCache
	// spare has the window parts that were shed.
	spare [][]byte
}

// pagePiece is one cache's bytes, in the window part if it slides.
type pagePiece struct {
	offset, bytes int
	slides        bool
}

// pages returns the layout under the model's settings, which is the same one for as long as those are.
func (m *Model) pages() *pageLayout {
	n := m.Native()
	if n == nil {
		return &pageLayout{hostBytes: m.backend.hostPageBytes()}
	}
	l := &pageLayout{}
	for index, cache := range n.hostCaches() {
		if cache == nil {
			continue
		}
		piece, end := pagePiece{bytes: cache.PageBytes()}, &l.hostBytes
		if window := n.windowOf(index); window > 0 {
			piece.slides, end, l.window = true, &l.windowBytes, max(l.window, window)
		}
		piece.offset = *end
		*end += piece.bytes
		l.pieces = append(l.pieces, piece)
	}
	if n.layout == nil || !slices.Equal(n.layout.pieces, l.pieces) {
		n.layout = l
		l.latent = n.latentCaches()
	}
	return n.layout
}

// windowOf returns how many positions a layer's cache must keep, or 0 for all. Pages that lie
// partly on a GPU, or that go with a recurrent state, stay whole.
func (n *Native) windowOf(layer int) int {
	if n.wholeBlocks || n.stateSize() > 0 || n.Spec.Encoder {
		return 0
	}
	return n.Spec.Graph.Layers[layer].Attention.Op.(graph.Attention).Window
}

// Window returns how many positions the window part of pages serves, and its share of PageBytes.
// Both are 0 if pages have none.
func (m *Model) Window() (positions, bytes int) { return m.pages().window, m.pages().windowBytes }

// FirstInWindow returns the first page whose window part a token at some position needs.
func FirstInWindow(position, window int) int { return max(0, position+1-window) / matmul.PagePositions }

// Shed gives up the page's window part, if it has one. Save then fails, and Load passes over those bytes.
func (p *Page) Shed() {
	if p.window != nil {
		p.layout.spare = append(p.layout.spare, p.window)
		p.window = nil
	}
}

// Equip gives the page a window part of zeros, if it lacks one.
func (p *Page) Equip() {
	if !p.lacksWindow() {
		return
	}
	last := len(p.layout.spare) - 1
	if last < 0 {
		p.window = matmul.Allocate(p.layout.windowBytes)
		return
	}
	p.window = p.layout.spare[last]
	p.layout.spare = slices.Delete(p.layout.spare, last, last+1)
	clear(p.window)
}

// TakeWindow gives a page that has shed its window part that of another with the same tokens.
func (p *Page) TakeWindow(from *Page) { p.window, from.window = from.window, nil }

func (p *Page) lacksWindow() bool { return p.window == nil && p.layout.windowBytes > 0 }

// eachPiece visits the page's bytes and their place in its saved form. own is nil for what it has shed.
func (p *Page) eachPiece(saved []byte, visit func(own, saved []byte)) {
	for _, piece := range p.layout.pieces {
		part := p.host
		if piece.slides {
			part = p.window
		}
		if part != nil {
			part = part[piece.offset:][:piece.bytes]
		}
		visit(part, saved[:piece.bytes])
		saved = saved[piece.bytes:]
	}
}

// rewindTokens is how far a session that keeps only its window can go back without starting again.
// That covers the answer that a chat template rewrites for the next turn.
const rewindTokens = 2048

// KeepOnlyWindow lets the session's sliding layers forget what lies well behind their window.
// Truncate may then have to go back to the start.
func (s *Session) KeepOnlyWindow() { s.sheds = true }

// rewindWindow returns how many of some first tokens the session can go on from.
func (s *Session) rewindWindow(tokens int) int {
	if s.shed == 0 || FirstInWindow(tokens, s.layout.window) >= s.shed {
		return tokens
	}
	for _, p := range s.pages {
		p.Shed()
	}
	s.shed = 0
	return 0
}

// slide gives the session the pages for a step that ends at some position, and their window parts as they are now.
func (s *Session) slide(end int) {
	window, position := s.layout.window, len(s.tokens)
	for ; s.sheds && window > 0 && s.shed < FirstInWindow(position-rewindTokens, window); s.shed++ {
		s.pages[s.shed].Shed()
	}
	for len(s.pages)*matmul.PagePositions < end {
		s.Add(s.model.NewPage())
	}
	for depth := FirstInWindow(position, window); window > 0 && depth*matmul.PagePositions < end; depth++ {
		if depth >= position/matmul.PagePositions {
			s.pages[depth].Equip()
		}
		s.windowPages[depth] = s.pages[depth].window
	}
}
