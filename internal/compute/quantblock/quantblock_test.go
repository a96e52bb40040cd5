package quantblock

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func roundTrip(
	t rapid.TB, typ gguf.Type, x []float32, columns int, importance []float32,
) (data []byte, decoded []float32) {
	t.Helper()
	data, decoded = make([]byte, typ.RowBytes(len(x))), make([]float32, len(x))
	if err := Encode(typ, x, columns, importance, data); err != nil {
		t.Fatalf("%s: %v", typ, err)
	}
	if err := Decode(typ, data, decoded); err != nil {
		t.Fatalf("%s: %v", typ, err)
	}
	return data, decoded
}

// relativeError is the weighted squared error as a share of the weighted signal.
func relativeError(x, decoded, importance []float32) float64 {
	var loss, signal float64
	for i, v := range x {
		w := 1.0
		if importance != nil {
			w = float64(importance[i%len(importance)])
		}
		loss, signal = loss+w*math.Pow(float64(v-decoded[i]), 2), signal+w*float64(v)*float64(v)
	}
	return loss / signal
}

func unevenImportance(random *rand.Rand, columns int) []float32 {
	importance := make([]float32, columns)
	for i := range importance {
		importance[i] = float32(int(1) << random.IntN(12))
	}
	return importance
}

func TestPackUndoesUnpack(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		f := rapid.SampledFrom(formats).Draw(t, "format")
		data := rapid.SliceOfN(rapid.Byte(), f.Type.BlockBytes(), f.Type.BlockBytes()).Draw(t, "block")
		var b Block
		f.Unpack(data, &b)
		packed := make([]byte, len(data))
		f.Pack(&b, packed)
		if !bytes.Equal(packed, data) {
			t.Fatalf("%s: got %x", f.Type, packed)
		}
	})
}

// The bounds are the errors of the best uniform quantizers of a normal variable
// (Max, 1960). A scale for each group should do at least as well. A codebook has
// fewer bits than its codes, so it is held to ggml's encoder.
func TestErrorIsBelowTheBestFixedGrid(t *testing.T) {
	bounds := map[int]float64{2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.003495, 6: 0.00104, 8: 0.0000877}
	random := rand.New(rand.NewPCG(1, 1))
	x, importance := simdtest.Bell(random, 37*512), unevenImportance(random, 512)
	for _, f := range formats {
		_, plain := roundTrip(t, f.Type, x, 512, nil)
		bound := bounds[f.Bits]
		if f.book != nil {
			bound = ggmlErrors[f.Type]
		}
		gain := 0.9
		if f == mxfp4 { // its scale is too coarse for importance to move it often
			bound, gain = ggmlErrors[f.Type], 0.99
		}
		if got := relativeError(x, plain, nil); !(got < bound) {
			t.Errorf("%s: error %g, want under %g", f.Type, got, bound)
		}
		_, weighted := roundTrip(t, f.Type, x, 512, importance)
		with, without := relativeError(x, weighted, importance), relativeError(x, plain, importance)
		if f.Bits < 8 && !(with < gain*without) {
			t.Errorf("%s: importance takes the weighted error only from %g to %g", f.Type, without, with)
		}
	}
}

// The digests are these encoders' own. What they prove is that every level and
// processor agrees: "make cross" runs it where multiply and add are fused.
func TestEncodersWriteTheSameBytesEverywhere(t *testing.T) {
	t.Run("uniform", func(t *testing.T) { checkDigest(t, formats[:10], "d15d4db50778109ee1486533") })
	t.Run("IQ", func(t *testing.T) { checkDigest(t, formats[10:19], "01e85d24181e681348065eaa") })
	t.Run("MXFP4", func(t *testing.T) { checkDigest(t, formats[19:], "215463e60715d60b1200e855") })
}

func checkDigest(t *testing.T, formats []*Format, want string) {
	simdtest.EachLevel(t, func(t *testing.T) {
		random, digest := rand.New(rand.NewPCG(2, 2)), sha256.New()
		x, importance := simdtest.Bell(random, 21*1024), unevenImportance(random, 1024)
		for i := range x {
			x[i] *= float32(int(1)<<random.IntN(3)) / float32(1+i/1024*i/1024*50)
		}
		for _, f := range formats {
			for _, weights := range [][]float32{nil, importance} {
				data, _ := roundTrip(t, f.Type, x, 1024, weights)
				digest.Write(data)
				if last, _ := roundTrip(t, f.Type, x[19*1024:], 1024, weights); !bytes.HasSuffix(data, last) {
					t.Errorf("%s: a row's bytes depend on the rows beside it", f.Type)
				}
			}
		}
		if got := fmt.Sprintf("%x", digest.Sum(nil)[:12]); got != want {
			t.Errorf("digest %s, want %s", got, want)
		}
	})
}

func TestHardBlocksStayFinite(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 3))
	var x []float32
	for _, size := range []float32{0, 1e-11, 1e-30, 1e-44, -1e-7, 1, -1e4, 1e9, -1e30, math.MaxFloat32} {
		noise, outlier := simdtest.Bell(random, 256), simdtest.Bell(random, 256)
		for i := range noise {
			noise[i] = noise[i] / 6 * size
		}
		outlier[77] = size
		x = slices.Concat(x, noise, outlier, slices.Repeat([]float32{size}, 256))
	}
	halfDead, lone := unevenImportance(random, 256), make([]float32, 256)
	clear(halfDead[:130])
	lone[5] = math.MaxFloat32
	simdtest.EachLevel(t, func(t *testing.T) {
		for _, f := range formats {
			for _, importance := range [][]float32{nil, make([]float32, 256), halfDead, lone} {
				_, decoded := roundTrip(t, f.Type, x, 256, importance)
				if largest := simd.Magnitude(decoded); !(largest <= math.MaxFloat32) {
					t.Errorf("%s decodes to %g", f.Type, largest)
				}
				if simd.Magnitude(decoded[:256]) != 0 {
					t.Errorf("%s does not keep zeros", f.Type)
				}
				const outlier = 19*256 + 77
				tolerance := 0.01
				if f.book != nil { // with no level for 0, the outlier's neighbours hold it back
					tolerance = 0.1
				}
				if f == mxfp4 { // a value has two significant bits, whatever the scale
					tolerance = 0.2
				}
				if importance == nil && math.Abs(float64(decoded[outlier]/x[outlier]-1)) > tolerance {
					t.Errorf("%s turns the outlier %g into %g", f.Type, x[outlier], decoded[outlier])
				}
			}
			if !Clips(f.Type, x) || Clips(f.Type, x[:21*256]) {
				t.Errorf("%s is wrong about what it clips", f.Type)
			}
		}
	})
}

// Passing each column's rounding error on to the next keeps the sum of a row,
// which only works if Round takes changed values and Pack stores what it chose.
func TestEncoderCanBeDrivenColumnByColumn(t *testing.T) {
	random := rand.New(rand.NewPCG(4, 4))
	for _, f := range formats {
		if f.book != nil {
			continue
		}
		x, weights := make([]simd.Lanes, f.Size), make([]simd.Lanes, f.Size)
		for column := range x {
			x[column] = simd.Lanes(simdtest.Bell(random, simd.Width))
			weights[column] = simd.Lanes(slices.Repeat([]float32{1}, simd.Width))
		}
		e := Encoder{Format: f}
		e.Begin(x, weights)
		var carried simd.Lanes
		for column := range x {
			if column%f.Group == 0 {
				e.ChooseScales(column/f.Group, x[column:][:f.Group], weights[column:][:f.Group])
			}
			simd.Add(carried[:], x[column][:])
			e.Round(column, &carried)
		}
		data, decoded := make([]byte, f.Type.BlockBytes()), make([]float32, f.Size)
		for lane := range simd.Width {
			e.Pack(lane, data)
			if err := Decode(f.Type, data, decoded); err != nil {
				t.Fatal(err)
			}
			var lost float32
			for column, v := range decoded {
				lost += x[column][lane] - v
			}
			if math.Abs(float64(lost-carried[lane])) > 1e-4 {
				t.Fatalf("%s: the row lost %g, but the last residual is %g", f.Type, lost, carried[lane])
			}
		}
	}
}

func TestMXFP4KeepsValuesThatItHoldsAlready(t *testing.T) {
	const rows, columns = 40, 256
	random, x := rand.New(rand.NewPCG(7, 7)), make([]float32, rows*columns)
	for block := range slices.Chunk(x, mxfp4.Size) {
		step, magnitudes := float32(math.Ldexp(1, -random.IntN(20))), 1+random.IntN(8)
		for i := range block {
			block[i] = step * float32(fp4Levels[random.IntN(magnitudes)+8*random.IntN(2)])
		}
	}
	simdtest.EachLevel(t, func(t *testing.T) {
		_, decoded := roundTrip(t, gguf.MXFP4, x, columns, unevenImportance(random, columns))
		if !slices.Equal(decoded, x) {
			t.Error("the values changed")
		}
	})
}

func TestEncodeRefuses(t *testing.T) {
	nan := float32(math.NaN())
	for want, c := range map[string]struct {
		typ           gguf.Type
		x, importance []float32
	}{
		"overflows F16":    {gguf.F16, []float32{1, -65520}, nil},
		"overflows BF16":   {gguf.BF16, []float32{math.MaxFloat32}, nil},
		"value NaN":        {gguf.Q4_0, append(make([]float32, 31), nan), nil},
		"not whole":        {gguf.Q4_K, make([]float32, 288), nil},
		"another model":    {gguf.Q4_0, make([]float32, 32), make([]float32, 64)},
		"column 31":        {gguf.Q4_0, make([]float32, 32), append(make([]float32, 31), nan)},
		"decode NVFP4 but": {gguf.NVFP4, make([]float32, 64), nil},
		"decode Q1_0 but":  {gguf.Q1_0, make([]float32, 128), nil},
		"decode TQ1_0 but": {gguf.TQ1_0, make([]float32, 256), nil},
		"I32":              {gguf.I32, make([]float32, 32), nil},
	} {
		err := Encode(c.typ, c.x, len(c.x), c.importance, make([]byte, c.typ.RowBytes(len(c.x))))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func FuzzEncode(f *testing.F) {
	f.Add(uint8(7), []byte("any bytes are read as floats"))
	f.Fuzz(func(t *testing.T, which uint8, data []byte) {
		format, x := formats[int(which)%len(formats)], make([]float32, 2*MaxSize)
		decodeSingles(x[:min(len(x), len(data)/4)], data)
		x, importance := x[:MaxSize], x[MaxSize:]
		if !(simd.Magnitude(x) <= math.MaxFloat32) || checkImportance(importance, MaxSize) != nil {
			return
		}
		_, decoded := roundTrip(t, format.Type, x, MaxSize, importance)
		if !(simd.Magnitude(decoded) <= math.MaxFloat32) {
			t.Fatalf("%s decodes to %g", format.Type, simd.Magnitude(decoded))
		}
	})
}

func BenchmarkEncode(b *testing.B) {
	random := rand.New(rand.NewPCG(5, 5))
	x, importance := simdtest.Bell(random, 128*2048), unevenImportance(random, 2048)
	for _, f := range formats {
		b.Run(f.Type.String(), func(b *testing.B) {
			data := make([]byte, f.Type.RowBytes(len(x)))
			for b.Loop() {
				if err := Encode(f.Type, x, 2048, importance, data); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*len(x)), "ns/weight")
		})
	}
}
