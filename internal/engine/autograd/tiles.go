package autograd

import (
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
)

// A tile is the square that simd.AddProduct makes.
const (
	tileSide   = simd.RunWidth
	tileFloats = tileSide * tileSide
)

var identityTile = func() (tile [tileFloats]float32) {
	for i := range tileSide {
		tile[i*tileSide+i] = 1
	}
	return tile
}()

// transposeTile is a product with the identity: exact for finite values, and on
// the vector kernels faster than moving them one by one.
func transposeTile(dst, src []float32) {
	clear(dst[:tileFloats])
	simd.AddProduct(dst, src[:tileFloats], identityTile[:], 1)
}

func tilesFor(count int) int { return (count + tileSide - 1) / tileSide }

// tiled is a matrix as a grid of tiles, padded with zeros.
type tiled struct {
	data          []float32 // [column of tiles][row][tileSide]
	rows, columns int       // in tiles
}

func (t *tiled) reset(rows, columns int) {
	t.rows, t.columns, t.data = rows, columns, matmul.Grow(t.data, rows*columns*tileFloats)
	clear(t.data)
}

func (t *tiled) tile(row, column int) []float32 {
	return t.data[(column*t.rows+row)*tileFloats:][:tileFloats]
}

// strip returns one column of tiles.
func (t *tiled) strip(column int) []float32 {
	return t.data[column*t.rows*tileFloats:][:t.rows*tileFloats]
}

// load takes rows that lie stride floats apart.
func (t *tiled) load(x []float32, rows, width, stride int) {
	t.reset(tilesFor(rows), tilesFor(width))
	for column := range t.columns {
		strip, count := t.strip(column), min(tileSide, width-column*tileSide)
		for row := range rows {
			copy(strip[row*tileSide:], x[row*stride+column*tileSide:][:count])
		}
	}
}

// store is the inverse of load.
func (t *tiled) store(x []float32, rows, width, stride int) {
	for column := range t.columns {
		strip, count := t.strip(column), min(tileSide, width-column*tileSide)
		for row := range rows {
			copy(x[row*stride+column*tileSide:][:count], strip[row*tileSide:])
		}
	}
}

func (t *tiled) transpose(from *tiled) {
	t.reset(from.columns, from.rows)
	for row := range t.rows {
		for column := range t.columns {
			transposeTile(t.tile(row, column), from.tile(column, row))
		}
	}
}
