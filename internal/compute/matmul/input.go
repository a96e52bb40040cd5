package matmul

import "github.com/zenlm/zq/internal/compute/simd"

// widenFrom is the number of tokens that repay widening a panel.
const widenFrom = 32

// expandFrom is the number of direct products that cost as much as expanding a codebook's entries first.
const expandFrom = 3

// input is a product's tokens, in the blocks of one format and cut into tiles.
type input struct {
	format  *format
	kernels *kernels
	blocks  int
	lookups bool // it is for a codebook format's mapped rows
	tiles   []placedTile
	tileOf  []int32   // for each token
	padded  int       // the number of tokens, with the last tile's padding
	data    []byte    // each tile's as [block][token]
	steps   []float32 // of each token, for int16Format
}

type placedTile struct {
	tile
	first int // token
	wide  bool
}

// plan cuts the tokens into tiles for the matrices of m's format.
func (in *input) plan(m *Matrix, tokens int) {
	in.format, in.kernels, in.blocks = m.format, m.format.kernels(), m.blocks
	in.tiles, in.tileOf, in.padded, in.lookups = in.tiles[:0], in.tileOf[:0], 0, m.looksUp()
	if in.lookups {
		in.kernels = m.format.lookUps[simd.Current()]
	}
	for in.padded < tokens {
		t := in.nextTile(tokens)
		for range t.tokens {
			in.tileOf = append(in.tileOf, int32(len(in.tiles)))
		}
		in.tiles, in.padded = append(in.tiles, t), in.padded+t.tokens
	}
	in.data = grow(in.data, in.padded*in.blocks*in.format.inputBytes)
	if in.format == int16Format {
		in.steps = grow(in.steps, tokens)
	}
	if in.padded > tokens { // stale bytes could be slow subnormals
		clear(in.of(&in.tiles[len(in.tiles)-1], 0))
	}
}

// looksUp reports whether a product takes the entries of a codebook itself.
func (m *Matrix) looksUp() bool { return m.mapped != nil && m.format.lookUps[simd.Current()] != nil }

func (in *input) nextTile(tokens int) placedTile {
	k, left := in.kernels, tokens-in.padded
	// The first tile reads the packed panel, and so hides the time that memory takes to bring it.
	widens := k.widen != nil && tokens >= widenFrom && in.padded > 0 && left >= k.wide.tokens
	switch {
	case in.lookups && tokens < expandFrom*k.direct[len(k.direct)-1].tokens:
		return placedTile{tile: tileFor(k.direct, left), first: in.padded}
	case widens:
		return placedTile{tile: k.wide, first: in.padded, wide: true}
	}
	return placedTile{tile: tileFor(k.tiles, left), first: in.padded, wide: in.lookups}
}

// of returns a tile's data from one of its blocks on.
func (in *input) of(t *placedTile, block int) []byte {
	return in.data[(t.first*in.blocks+block*t.tokens)*in.format.inputBytes:]
}

// set stores one token. Calls for different tokens may run at once.
func (in *input) set(token int, x []float32) {
	t, size := &in.tiles[in.tileOf[token]], in.format.inputBytes
	if dst := in.of(t, 0)[(token-t.first)*size:]; in.format == int16Format {
		in.steps[token] = prepareInt16(dst, x, t.tokens*size)
	} else {
		in.format.prepareFor(in.kernels, dst, x, in.blocks, t.tokens*size)
	}
}
