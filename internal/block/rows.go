package block

import (
	"math"

	"github.com/zenlm/zq/internal/simd"
)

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
				f.gather(src[(row+lane)*columns+first:][:f.Size], relative[first:][:f.Size], lane, x, weights)
			}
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

// gather puts one row's block into a lane. A column's weight is its importance
// times sqrt(2 × mean x² + x²), llama.cpp's rule: errors in large weights cost more
// than the diagonal of the covariance says.
func (f *Format) gather(values, importance []float32, lane int, x, weights []simd.Lanes) {
	limit := f.limit()
	var squares float32
	for i, v := range values {
		if v*v > limit*limit {
			v = min(max(v, -limit), limit)
		}
		x[i][lane] = v
		squares += float32(v * v)
	}
	floor := float32(squares*(2/float32(len(values)))) + 0x1p-60
	for i := range values {
		v := x[i][lane]
		weights[i][lane] = importance[i] * float32(math.Sqrt(float64(floor+float32(v*v))))
	}
}

// limit returns the largest magnitude that a block can reach.
func (g *Grid) limit() float32 {
	_, high := g.Range()
	return simd.MaxHalf * g.Unit() * float32(max(1, g.ScaleHigh)*high)
}
