package scheduler

import (
	"container/list"
	"slices"
	"sync"

	"github.com/zenlm/zq/internal/server/kvdisk"
)

// page is a page of the KV cache. It belongs to one sequence until it is published. From then on it does not change.
type page struct {
	kvdisk.Block
	key   kvdisk.Key
	users int
	idle  *list.Element
	// lasting says of a snapshot that later sequences are likely to want it.
	lasting bool
	// viewers are the sequences that need its part for the sliding layers. With none, unviewed is its place
	// among those that still have the part.
	viewers  int
	unviewed *list.Element

	// The saver holds mutex while it reads data, which is nil once the page is evicted.
	mutex sync.Mutex
	data  Page
	// shed says that data lacks the part for the sliding layers.
	shed bool
}

// pool has a limited number of pages, which it makes when first needed. Published pages form a tree.
type pool struct {
	newPage     func() Page
	limit, made int
	free        []Page
	byKey       map[kvdisk.Key]*page
	children    map[kvdisk.Key][]*page
	idle        list.List // published and not in use, the next to go first
	windows     *windows  // nil unless pages shed the part for the sliding layers
}

func newPool(newPage func() Page, limit int) *pool {
	return &pool{newPage: newPage, limit: limit, byKey: map[kvdisk.Key]*page{}, children: map[kvdisk.Key][]*page{}}
}

func (p *pool) available() int { return p.limit - p.made + len(p.free) + p.idle.Len() }

// take returns one of the available pages: a copy of from, which may be idle, or else zeros.
func (p *pool) take(from Page) *page {
	if len(p.free) == 0 && p.made < p.limit {
		p.made++
		data := p.newPage()
		if from != nil {
			data.Set(from)
		}
		if p.windows != nil {
			data.(SlidingPage).Shed()
		}
		return &page{users: 1, data: data, shed: p.windows != nil}
	}
	if len(p.free) == 0 {
		p.evict(p.idle.Front().Value.(*page))
	}
	data := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	data.Set(from)
	return &page{users: 1, data: data, shed: p.windows != nil}
}

func (p *pool) evict(old *page) {
	p.windows.shed(old)
	p.idle.Remove(old.idle)
	delete(p.byKey, old.key)
	p.children[old.Parent] = slices.DeleteFunc(p.children[old.Parent], func(other *page) bool { return other == old })
	if len(p.children[old.Parent]) == 0 {
		delete(p.children, old.Parent)
	}
	old.mutex.Lock()
	p.free = append(p.free, old.data)
	old.data = nil
	old.mutex.Unlock()
}

func (p *pool) hold(held *page) *page {
	held.users++
	if held.users == 1 {
		p.idle.Remove(held.idle)
	}
	return held
}

func (p *pool) drop(held *page) {
	held.users--
	switch {
	case held.Tokens == nil:
		p.windows.shed(held)
		p.free = append(p.free, held.data)
	case held.users == 0:
		held.idle = p.idle.PushBack(held)
	}
}

// publish returns the page that now stands for a block: own, or one that already had as much.
// q is the sequence that has own, and may be nil in a pool without windows.
func (p *pool) publish(q *sequence, own *page, b kvdisk.Block) *page {
	for _, other := range slices.Clone(p.children[b.Parent]) {
		switch common(other.Tokens, b.Tokens) {
		case len(b.Tokens):
			if len(other.Tokens) > len(b.Tokens) && !p.windows.whole(other) { // own's part would be too short for it
				continue
			}
			p.windows.passOn(q, own, other)
			p.drop(own)
			return p.hold(other)
		case len(other.Tokens):
			if other.users == 0 {
				p.evict(other)
			}
		}
	}
	own.Block, own.key = b, b.Key()
	p.byKey[own.key] = own
	p.children[b.Parent] = append(p.children[b.Parent], own)
	return own
}

// common returns the length of the prefix that a and b share.
func common(a, b []int32) (count int) {
	for count < min(len(a), len(b)) && a[count] == b[count] {
		count++
	}
	return count
}
