package graph

// Beside the residual stream, each token has Model.Carried floats that one block writes and later ones read.
// Gemma 4 has its per-layer inputs there, and the keys and values that its last layers share.
// Each float is written once, so those after the last block serve every block on the way back.

// Keep is its first input. It also writes its second to the carried floats, from First on.
type Keep struct{ First int }

// Recall reads the carried floats from First on. It has no inputs.
type Recall struct{ First int }

func (Keep) tensors() []string   { return nil }
func (Recall) tensors() []string { return nil }

// CacheLayer returns the layer whose KV cache a layer reads. That is its own, unless it shares another's.
func (m *Model) CacheLayer(layer int) int {
	if n := m.Layers[layer].Attention; n != nil && n.Op.(Attention).Shared {
		return n.Op.(Attention).Source
	}
	return layer
}

// LastWriter returns the last layer that keeps anything of a token. Those after it
// are needed only for the tokens whose outputs are wanted.
func (m *Model) LastWriter() int {
	layer := len(m.Layers) - 1
	for m.CacheLayer(layer) != layer {
		layer--
	}
	return layer
}
