package forecast

import "github.com/zenlm/zq/internal/model/graph"

const (
	// batchTokens is how many llama.cpp takes at a time by default.
	batchTokens = 512
	// runtimeBytes is left for a runtime's own code and its GPU context.
	runtimeBytes = 300e6
)

// CacheBytes returns the size of one sequence's KV cache in F16, and of its recurrent state.
func (m *Model) CacheBytes(context int) int64 {
	if m.spec.Graph == nil {
		return 2 * 2 * int64(context) * int64(m.spec.Layers*m.spec.KVHeads*m.spec.HeadWidth)
	}
	var bytes int64
	for _, b := range m.spec.Graph.Layers {
		bytes += 4 * int64(b.StateSize())
		if n := b.Compressed(); n != nil {
			if a := n.Op.(graph.CompressedAttention); a.Ratio > 0 {
				bytes += 2 * int64(context/a.Ratio) * int64(a.Width+a.Indexer.Width)
			}
		}
		if b.Attention == nil || m.spec.Encoder {
			continue
		}
		a, positions := b.Attention.Op.(graph.Attention), context
		if a.Window > 0 && !m.spec.Window.IgnoredByLlamaCpp() {
			positions = min(context, a.Window+batchTokens)
		}
		width := a.KeyWidth + a.ValueWidth
		if len(b.Attention.Inputs) < 3 { // a latent key holds its value
			width = a.KeyWidth
		}
		if !a.Shared {
			bytes += 2 * int64(positions) * int64(a.KVHeads*width)
		}
	}
	return bytes
}

// Overhead returns the memory that a runtime needs besides a file, to run it with a context.
func (m *Model) Overhead(context int) int64 {
	tokens := min(context, batchTokens)
	buffers := m.bufferBytes(tokens)
	if m.head != nil {
		buffers = max(buffers, 4*float64(tokens*m.head.Rows()))
	}
	return m.CacheBytes(context) + int64(buffers) + runtimeBytes
}
