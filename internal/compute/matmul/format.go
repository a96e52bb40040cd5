package matmul

import (
	"cmp"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
)

// product multiplies one panel by a fixed number of tokens, whose input lies as
// [block][token]. Each token has panel.Rows outputs, and the next token's lie stride
// floats later. The product of a float format goes on from the sums that it finds
// there, so calls over parts of the columns give the bits of one call over all. That
// of a quantized format replaces them. As it reads a weight, it prefetches the memory
// ahead bytes further on.
type product func(weights, input *byte, blocks int, out *float32, stride, ahead int)

// tile is a product with its number of tokens. All of a format's tiles give the same bits.
type tile struct {
	tokens int
	run    product
}

// kernels is one level's code for one format.
type kernels struct {
	tiles []tile // by rising size, from one token
	// wide, if there is a widen, is a tile that reads the panel which that makes.
	wide  tile
	widen func(dst, src *byte, blocks int)
	// quantize rounds one token to input blocks, stride bytes apart. The float
	// formats take their input as it is.
	quantize func(dst *byte, x *float32, blocks, stride int)

	// The rest read a panel's rows as GGUF stores them, and prefetch ahead bytes further on. A format has transpose,
	// which makes its panel, or if it has a codebook the others, or none.
	transpose transposer
	// expand makes the wide panel, narrow the panel of that, and direct multiplies by few tokens.
	expand transposer
	narrow func(dst, src *byte, blocks int)
	direct []tile
}

type transposer func(dst, stored *byte, blocks, rowBytes, ahead int)

// tileFor returns the tile to take next when some tokens are left. It has more than
// that if padding costs less than smaller tiles would.
func tileFor(tiles []tile, tokens int) tile {
	best := tiles[0]
	for _, t := range tiles[1:] {
		if best.tokens < tokens && 7*t.tokens < 10*tokens {
			best = t
		}
	}
	return best
}

// format is how one tensor type is packed and multiplied.
type format struct {
	typ                               gguf.Type
	size                              int // columns in a block
	blockBytes, wideBytes, inputBytes int

	// For the quantized types.
	codec  *quantblock.Format
	layout panel.Layout
	fields [panel.Steps][]panel.Field

	levels [simd.LevelCount]*kernels
	// lookUps multiply a codebook's mapped rows. All of their tiles read the panel that their own expand makes.
	lookUps [simd.LevelCount]*kernels
}

var formats = makeFormats()

func makeFormats() map[gguf.Type]*format {
	all := map[gguf.Type]*format{}
	add := func(f *format, reference func(tokens int) product) {
		plain := &kernels{}
		for _, tokens := range referenceTokens {
			plain.tiles = append(plain.tiles, tile{tokens, reference(tokens)})
		}
		if f.codec != nil {
			plain.quantize = f.quantize
		}
		f.levels[simd.Go] = plain
		for level, byType := range generated {
			k := new(byType[f.typ])
			f.levels[level] = k
			if k.expand != nil {
				general := &kernels{tiles: []tile{k.wide}, quantize: k.quantize, expand: k.expand, direct: k.direct}
				f.lookUps[level] = cmp.Or(permuted(level, f.typ), general)
			}
		}
		all[f.typ] = f
	}
	for _, t := range []gguf.Type{gguf.F32, gguf.F16, gguf.BF16, gguf.I8} {
		f := &format{
			typ: t, size: panel.Unit,
			blockBytes: panel.Rows * t.RowBytes(panel.Unit), inputBytes: 4 * panel.Unit,
		}
		if t == gguf.I8 { // no tensor is packed so: see panel.ScaledColumnBytes
			f.blockBytes = panel.Unit * panel.ScaledColumnBytes
		}
		add(f, f.floatProduct)
	}
	for _, codec := range quantblock.Readable() {
		l := panel.Of(codec.Grid)
		f := &format{
			typ: codec.Type, size: l.Size, blockBytes: l.Bytes, wideBytes: l.Wide().Bytes, inputBytes: l.InputBytes,
			codec: codec, layout: l, fields: l.Fields(),
		}
		add(f, f.integerProduct)
	}
	return all
}

func (f *format) kernels() *kernels { return f.levels[simd.Current()] }

// prepare writes one token's input as the given number of blocks, stride bytes apart.
func (f *format) prepare(dst []byte, x []float32, blocks, stride int) {
	f.prepareFor(f.kernels(), dst, x, blocks, stride)
}

func (f *format) prepareFor(k *kernels, dst []byte, x []float32, blocks, stride int) {
	dst = dst[:(blocks-1)*stride+f.inputBytes]
	if k.quantize != nil {
		k.quantize(&dst[0], &x[:blocks*f.size][0], blocks, stride)
		return
	}
	for index := range blocks {
		unit := view[float32](dst[index*stride:][:f.inputBytes])
		clear(unit[copy(unit, x[index*panel.Unit:]):])
	}
}
