// Package llamacpp is the second engine: llama.cpp, as the ollama module carries it. Only a build with
// the tag llama links it.
package llamacpp

import (
	"context"
	"errors"
	"os"

	"github.com/zenlm/zq/gguf"
)

// Version names the linked code in cache keys and manifests. It must follow go.mod.
const Version = "llama.cpp of ollama 0.17.4"

// ErrNotBuilt is all that the plain build returns.
var ErrNotBuilt = errors.New(`this build has no llama.cpp: ` +
	`take the one for Apple silicon, or run "make zq-llama" in zq's source`)

// ErrNoKernel is wrapped for a type that a device cannot multiply.
var ErrNoKernel = errors.New("left out, since ggml has no kernel for it on this device")

// Prober is the program that tries a file first, so that llama.cpp aborts that process and not this one.
// Any program that links this package will do. With "" nothing is tried.
var Prober, _ = os.Executable()

// Options says where to run a model.
type Options struct {
	Threads int
	// MetalBlocks is how many of the last blocks run on Metal.
	MetalBlocks int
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

// Model is for one goroutine at a time.
type Model interface {
	Configure(Setup)
	// Decode appends the wanted logits to out.
	Decode(ctx context.Context, steps []Step, out []float32) ([]float32, error)
	// Whole runs one text in one pass, and returns the result of a model that pools. w may be nil.
	Whole(ctx context.Context, tokens []int32, w *Watcher) ([]float32, error)
	// Forget frees a sequence's part of the cache.
	Forget(*Sequence)
	// Rewinds is false if a state sums up all tokens, so that going back means starting again.
	Rewinds() bool
	// PageBytes returns the room that some positions take.
	PageBytes(positions int) (int, error)
	// Save fills a page with positions from first to end, or marks it as empty.
	Save(s *Sequence, first, end int, page []byte)
	// Load gives a sequence what it can of some pages, from position 0 on.
	Load(s *Sequence, pages [][]byte)
	Close()
}

// Vocabulary is one that zq has no rules for. It is safe for concurrent use.
type Vocabulary interface {
	Encode(ids []int32, text string) ([]int32, error)
	Piece(id int32) []byte
	AddsBOS() bool
	AddsEOS() bool
}

// Multiplication is a graph of one input's products with copies of a matrix.
type Multiplication interface {
	// Run computes them all, and waits.
	Run() error
	// Result reads the first.
	Result(out []float32)
	Close()
}

// Problem describes a Multiplication.
type Problem struct {
	Metal         bool
	Threads       int
	Type          gguf.Type
	Rows, Columns int
	// Weights are some rows, which repeat down the matrix.
	Weights []byte
	Copies  int
	X       []float32
}
