package engine

import (
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/model/graph"
)

// Earlier releases stored the vectors of latent attention twice, as keys and as values. Their pages still load.

// latentCache is one block's cache of latent attention, on the CPU or on a GPU.
type latentCache interface {
	PageBytes() int
	DoubledBytes() int
	FromDoubled(share, doubled []byte)
}

// latentCaches returns those in a saved page, in order, or nil for a model with other attention.
func (n *Native) latentCaches() (caches []latentCache) {
	first := n.Spec.Graph.Layers[0].Attention
	if first == nil || !first.Op.(graph.Attention).Latent {
		return nil
	}
	for _, cache := range n.hostCaches() {
		caches = append(caches, cache)
	}
	for _, b := range n.Spec.Graph.Layers[n.hostBlocks():] {
		caches = append(caches, offload.CacheOf(b, n.CacheType))
	}
	return caches
}

// Latent reports whether the page is of latent attention, and so may have been saved with its vectors twice.
func (p *Page) Latent() bool { return p.layout.latent != nil }

// LoadDoubled is Load for a page that was saved so.
func (p *Page) LoadDoubled(read func([]byte) error) error {
	size := 0
	for _, cache := range p.layout.latent {
		size += cache.DoubledBytes()
	}
	doubled := make([]byte, size)
	if err := read(doubled); err != nil {
		return err
	}
	return p.Load(func(data []byte) error {
		for _, cache := range p.layout.latent {
			cache.FromDoubled(data, doubled)
			data, doubled = data[cache.PageBytes():], doubled[cache.DoubledBytes():]
		}
		return nil
	})
}
