package layerwise

import (
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/simd"
)

// One chunk in HeldOutShare is held out, up to HeldOutTokens in all.
const (
	HeldOutShare  = 12
	HeldOutTokens = 4096
)

// holdOut moves some chunks from all over the text to its end, and returns how many come before them.
// A single chunk is fitted to, and is not checked.
func holdOut(chunks [][]int32) (ordered [][]int32, fitted int) {
	count := min(len(chunks)-1, max(1, min(len(chunks)/HeldOutShare, HeldOutTokens/len(chunks[0]))))
	var held [][]int32
	for i, chunk := range chunks {
		if len(held) < count && i == (2*len(held)+1)*len(chunks)/(2*count) {
			held = append(held, chunk)
		} else {
			ordered = append(ordered, chunk)
		}
	}
	return append(ordered, held...), len(ordered)
}

// heldOut is the inputs and errors of the tokens that are left out of some sums, each times the
// root of its weight.
type heldOut struct {
	x, errors []float32
	tokens    int
	// ordinary, if not 0, is the number of tokens before the mean first token, which is the last.
	ordinary int
}

func (h *heldOut) add(pool *parallel.Pool, x, errors, scales []float32) {
	h.x, h.errors = appendScaled(pool, h.x, x, scales), appendScaled(pool, h.errors, errors, scales)
	h.tokens += len(scales)
}

func appendScaled(pool *parallel.Pool, dst, rows, scales []float32) []float32 {
	first := len(dst)
	dst = slices.Grow(dst, len(rows))[:first+len(rows)]
	pool.Ranges(len(scales), rowsPerTask, func(_, start, end int) {
		width := len(rows) / len(scales)
		for row := start; row < end; row++ {
			simd.Affine(dst[first+row*width:][:width], rows[row*width:], 0, scales[row])
		}
	})
	return dst
}
