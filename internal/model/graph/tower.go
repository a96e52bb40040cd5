package graph

import "slices"

// Tower is a vision encoder. Its rows are an image's patches, in squares of Merge × Merge that each become one
// soft token of the language model.
type Tower struct {
	// Embedding takes each patch's pixels, by channel and then by row. Positions are added to its output.
	Embedding *Block
	Positions Positions
	Layers    []*Block
	Final     *Block
	// Projector takes a row for each square: its patches side by side, or with Averages their mean.
	Projector *Block
	Merge     int
	Averages  bool
}

// Positions is a learned table for the places of patches.
type Positions struct {
	Table string
	// The table is a square grid of this Side, which is stretched over the image by bilinear interpolation.
	// If Separable, it has Side rows for a patch's column and then Side for its row, and those two are summed.
	Side      int
	Separable bool
}

// TokenRows returns the value of an embedding's block in which an image's rows take the place of tokens'.
func (b *Block) TokenRows() *Node {
	n := b.Nodes[slices.IndexFunc(b.Nodes, Is[Embed])]
	for len(n.Readers) == 1 && (Is[Scale](n.Readers[0]) || Is[Hadamard](n.Readers[0])) {
		n = n.Readers[0]
	}
	return n
}

// Standardize subtracts a vector, and multiplies by another.
type Standardize struct{ Bias, Scale string }

// Vectors lists the weights.
func (s Standardize) Vectors() []string { return []string{s.Bias, s.Scale} }

func (s Standardize) tensors() []string { return s.Vectors() }
