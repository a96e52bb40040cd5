// Package llamacpp is the second engine. It calls a libllama that it loads at run time, or in a build with the tag
// llama the one that the ollama module carries.
package llamacpp

import "github.com/zenlm/zq/gguf"

// Options says where to run a model.
type Options struct {
	Threads int
	// GPUBlocks is how many of the last blocks run on the GPUs. The head counts as one.
	GPUBlocks int
	GPUs      []GPU
	// Split is one of SplitModes, or "" for layer. Shares has a number for each GPU, or is nil to go by free memory.
	Split  string
	Shares []float32
	// ExpertsOnCPU keeps the routed experts off the GPUs.
	ExpertsOnCPU bool
	// Pooling is llama.cpp's number for it, or 0 for a model that predicts.
	Pooling int
	// ShortContext, if not 0, is the size of cache past which llama.cpp turns keys otherwise.
	ShortContext int
}

// Setup is what keys and values depend on, besides the model. A change forgets them all.
type Setup struct {
	Cache gguf.Type
	// SteeringVectors are added after each block but the first: [Layers-1][Width], or nil.
	SteeringVectors []float32
}

// Step brings a sequence to the end of Tokens.
type Step struct {
	Sequence *Sequence
	Tokens   []int32
	// Known of them are as in the last step. What the cache has lost of those is computed again.
	Known int
	// Wanted is the number of last tokens to give logits for.
	Wanted int
}

// Product is a matrix product that has just been computed.
type Product struct {
	Weights string
	// Origin is the same for products of one pass that have the same input.
	Origin uintptr
	// Inputs is [rows][columns] for each expert or head, or for the one matrix.
	Inputs [][]float32
}

// Watcher sees the products with some weights. Once See returns false, the pass may end without a result.
type Watcher struct {
	Wants func(weights string) bool
	See   func(Product) bool
}
