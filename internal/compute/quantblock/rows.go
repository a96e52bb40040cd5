package quantblock

import "github.com/zenlm/zq/internal/compute/simd"

// encodeRows rounds each block alone (round to nearest), simd.Width rows at a time.
func (f *Format) encodeRows(src []float32, columns int, importance []float32, dst []byte) {
	var e interface {
		roundNearest(x, weights []simd.Lanes)
		Pack(lane int, dst []byte)
	}
	if f.book != nil {
		e = f.newCodebookEncoder()
	} else {
		e = &Encoder{Format: f}
	}
	x, weights := make([]simd.Lanes, f.Size), make([]simd.Lanes, f.Size)
	rows, rowBytes, blockBytes := len(src)/columns, f.Type.RowBytes(columns), f.Type.BlockBytes()
	relative := relativeImportance(importance, columns, f.Size)
	for row := 0; row < rows; row += simd.Width {
		lanes := min(simd.Width, rows-row)
		for first := 0; first < columns; first += f.Size {
			for lane := range lanes {
				for column, v := range src[(row+lane)*columns+first:][:len(x)] {
					x[column][lane%simd.Width] = v
				}
			}
			// llama.cpp's rule, with twice the mean square: errors in large weights cost
			// more than the diagonal of the covariance says.
			simd.Weigh(weights, x, relative[first:], f.limit(), 2/float32(f.Size))
			e.roundNearest(x, weights)
			for lane := range lanes {
				e.Pack(lane, dst[(row+lane)*rowBytes+first/f.Size*blockBytes:])
			}
		}
	}
}

// relativeImportance scales each block's importance to a largest value of 1, so
// that sums stay in range, and gives a column that saw no input a little weight.
func relativeImportance(importance []float32, columns, size int) []float32 {
	const least = 1e-9
	relative := make([]float32, columns)
	copy(relative, importance)
	for first := 0; first < columns; first += size {
		part := relative[first : first+size]
		largest := simd.Magnitude(part)
		for i, v := range part {
			part[i] = 1
			if largest > 0 {
				part[i] = max(v/largest, least)
			}
		}
	}
	return relative
}

// limit returns the largest magnitude that a block can reach.
func (g *Grid) limit() float32 {
	_, high := g.Range()
	return simd.MaxHalf * g.Unit() * float32(max(1, g.ScaleHigh)*high)
}
