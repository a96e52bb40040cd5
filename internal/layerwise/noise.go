package layerwise

import (
	"slices"

	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/simd"
)

// A quantized product rounds its inputs to 8 bits, in blocks as long as the weights'.
// One huge channel then coarsens 255 others under a K type, and only 31 under Q8_0,
// which can matter more than the weights' own error.
const narrowBlock, wideBlock = 32, block.MaxSize

// inputNoise is the variance of that rounding, summed over weighted tokens: first in
// each narrow block of columns, and then again for each in its wide block.
type inputNoise []float32

func newInputNoise(columns int) inputNoise { return make(inputNoise, 2*(columns/narrowBlock)) }

// add takes in x, which is [tokens][columns], with a weight for each token.
func (n inputNoise) add(x, weights []float32) {
	const variance = 1.0 / (127 * 127 * 12) // of a uniform error, where the largest value is 1
	blocks, columns := len(n)/2, len(x)/len(weights)
	largest := make([]float32, blocks)
	for token, weight := range weights {
		for i := range largest {
			largest[i] = simd.Magnitude(x[token*columns+i*narrowBlock:][:narrowBlock])
			n[i] += weight * variance * largest[i] * largest[i]
		}
		i := blocks
		for wide := range slices.Chunk(largest, wideBlock/narrowBlock) {
			top := slices.Max(wide)
			for range wide {
				n[i] += weight * variance * top * top
				i++
			}
		}
	}
}

// loss returns the squared error that the noise makes in the outputs of some rows,
// whose type has blocks of the given size. energy is each column's sum of squares.
func (n inputNoise) loss(size int, energy []float32) (loss float64) {
	if size == 1 || len(n) == 0 {
		return 0
	}
	variances := n[:len(n)/2]
	if size == wideBlock {
		variances = n[len(n)/2:]
	}
	for i, v := range variances {
		loss += float64(v) * float64(simd.Sum(energy[i*narrowBlock:][:narrowBlock]))
	}
	return loss
}
