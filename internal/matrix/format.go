package matrix

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/matrix/panel"
	"github.com/zenlm/zq/internal/simd"
)

// product multiplies one panel by a fixed number of tokens, whose input lies as
// [block][token]. It writes panel.Rows outputs for each token, stride floats apart.
type product func(weights, input *byte, blocks int, out *float32, stride int)

// kernels is one level's code for one format.
type kernels struct {
	one  product
	tile product // reads the panel after widen, if there is one
	// onward, if not nil, is tile for a later part of the columns: it goes on from
	// the sums in out, and so gives the same bits as one call over all of them.
	onward     product
	tileTokens int
	widen      func(dst, src *byte, blocks int)
	// quantize rounds one token to input blocks, stride bytes apart. The float
	// formats take their input as it is.
	quantize func(dst *byte, x *float32, blocks, stride int)
}

// format is how one tensor type is packed and multiplied.
type format struct {
	typ                               gguf.Type
	size                              int // columns in a block
	blockBytes, wideBytes, inputBytes int

	// For the quantized types.
	codec  *block.Format
	layout panel.Layout
	fields [panel.Steps][]panel.Field

	levels map[simd.Level]*kernels
}

var formats = makeFormats()

func makeFormats() map[gguf.Type]*format {
	all := map[gguf.Type]*format{}
	add := func(f *format, twin *kernels) {
		f.levels = map[simd.Level]*kernels{simd.Go: twin}
		for level, byType := range generated {
			k := byType[f.typ]
			f.levels[level] = &k
		}
		all[f.typ] = f
	}
	for _, t := range []gguf.Type{gguf.F32, gguf.F16, gguf.BF16} {
		f := &format{typ: t, size: panel.Unit, blockBytes: panel.Rows * t.RowBytes(panel.Unit), inputBytes: 4 * panel.Unit}
		add(f, &kernels{one: f.floatProduct(1), tile: f.floatProduct(twinTokens), tileTokens: twinTokens})
	}
	for _, codec := range block.Readable() {
		l := panel.Of(codec.Grid)
		f := &format{
			typ: codec.Type, size: l.Size, blockBytes: l.Bytes, wideBytes: l.Wide().Bytes, inputBytes: l.InputBytes,
			codec: codec, layout: l, fields: l.Fields(),
		}
		add(f, &kernels{one: f.integerProduct(1), tile: f.integerProduct(twinTokens), tileTokens: twinTokens, quantize: f.quantize})
	}
	return all
}

func (f *format) kernels() *kernels { return f.levels[simd.Current()] }

// prepare writes one token's input as the given number of blocks, stride bytes apart.
func (f *format) prepare(dst []byte, x []float32, blocks, stride int) {
	dst = dst[:(blocks-1)*stride+f.inputBytes]
	if quantize := f.kernels().quantize; quantize != nil {
		quantize(&dst[0], &x[:blocks*f.size][0], blocks, stride)
		return
	}
	for index := range blocks {
		unit := view[float32](dst[index*stride:][:f.inputBytes])
		clear(unit[copy(unit, x[index*panel.Unit:]):])
	}
}
