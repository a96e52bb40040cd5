package matrix

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/parallel"
	"github.com/zenlm/zq/internal/simd"
	"github.com/zenlm/zq/internal/simd/simdtest"
)

func allTypes() []gguf.Type { return slices.Sorted(maps.Keys(formats)) }

// randomWeights returns a tensor whose blocks use every code and scale. With
// extreme, all codes are the largest, which is what would overflow a narrow sum,
// if the format lets each be set alone.
func randomWeights(t testing.TB, random *rand.Rand, typ gguf.Type, rows, columns int, extreme bool) []byte {
	data := make([]byte, rows*typ.RowBytes(columns))
	f := block.Lookup(typ)
	if f == nil {
		if err := block.Encode(typ, simdtest.Bell(random, rows*columns), columns, nil, data); err != nil {
			t.Fatal(err)
		}
		return data
	}
	var b block.Block
	moderate := func(v float32) bool { return v*v > 1e-4 && v*v < 1 }
	for one := range slices.Chunk(data, typ.BlockBytes()) {
		for usable := false; !usable; usable = moderate(f.Step(b.D)) && (!f.HasMin || moderate(simd.FromHalf(b.DMin))) {
			for i := range one {
				one[i] = byte(random.Uint32())
			}
			f.Unpack(one, &b)
		}
		if extreme && block.Encodable(typ) == nil && f.Runs()[2] == 1 {
			for i := range f.Size {
				b.Codes[i] = uint8(1<<f.Bits - 1)
			}
			f.Pack(&b, one)
		}
	}
	return data
}

func pack(t testing.TB, pool *parallel.Pool, typ gguf.Type, data []byte, columns int) *Matrix {
	rowBytes := typ.RowBytes(columns)
	m, err := Pack(pool, typ, len(data)/rowBytes, columns, func(first, count int, _ *[]byte) ([]byte, error) {
		return data[first*rowBytes:][:count*rowBytes], nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// multiply checks the guard values round the output too.
func multiply(t *testing.T, m *Multiplier, weights *Matrix, x []float32) []float32 {
	const guard, margin = 12345, 64
	size := len(x) / weights.Columns * weights.Rows
	buffer := slices.Repeat([]float32{guard}, size+2*margin)
	m.Multiply(x, Product{weights, buffer[margin:][:size]})
	for _, v := range slices.Concat(buffer[:margin], buffer[margin+size:]) {
		if v != guard {
			t.Fatal("the product wrote outside its output")
		}
	}
	return buffer[margin:][:size]
}

// roundInput gives the values that a quantized product sees.
func roundInput(x []float32, size int) []float64 {
	var rounded []float64
	for part := range slices.Chunk(x, size) {
		largest := simd.Magnitude(part)
		for _, v := range part {
			if size == 1 {
				rounded = append(rounded, float64(v))
			} else {
				rounded = append(rounded, math.RoundToEven(float64(v*(127/largest)))*float64(largest)/127)
			}
		}
	}
	return rounded
}

func TestProductsMatchDecodedWeightsInFloat64(t *testing.T) {
	pool := parallel.NewPool(2)
	defer pool.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random, m := rand.New(rand.NewPCG(1, 2)), NewMultiplier(pool)
		for _, typ := range allTypes() {
			for trial := range 8 {
				rows, tokens := 1+random.IntN(80), []int{1, 2, 5, 13, 29}[trial%5]
				columns := typ.BlockSize() * (1 + random.IntN(max(3, 100/typ.BlockSize())))
				extreme := trial >= 6
				data, x := randomWeights(t, random, typ, rows, columns, extreme), simdtest.Bell(random, tokens*columns)
				if extreme {
					x = slices.Repeat([]float32{float32(2*trial - 13)}, len(x))
				}
				weights := make([]float32, rows*columns)
				if err := block.Decode(typ, data, weights); err != nil {
					t.Fatal(err)
				}
				input := roundInput(x, typ.BlockSize())
				for i, got := range multiply(t, m, pack(t, pool, typ, data, columns), x) {
					var want, size float64
					for column, w := range weights[i%rows*columns:][:columns] {
						term := float64(w) * input[i/rows*columns+column]
						want, size = want+term, size+math.Abs(term)
					}
					if !(math.Abs(float64(got)-want) <= 2e-5*size) {
						t.Fatalf("%s, %d × %d, %d tokens: output %d is %g, want %g", typ, rows, columns, tokens, i, got, want)
					}
				}
			}
		}
	})
}

func TestProductsDoNotDependOnCompany(t *testing.T) {
	const rows, columns, tokens = 170, 1280, 29
	one, three := parallel.NewPool(1), parallel.NewPool(3)
	defer three.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(3, 4))
		x := simdtest.Bell(random, tokens*columns)
		var products []Product
		for _, typ := range allTypes() {
			for range 2 { // neighbours of one type share their input
				weights := pack(t, three, typ, randomWeights(t, random, typ, rows, columns, false), columns)
				products = append(products, Product{weights, make([]float32, tokens*rows)})
			}
		}
		NewMultiplier(three).Multiply(x, products...)
		alone := NewMultiplier(one)
		for _, p := range products {
			for token := range tokens {
				if !slices.Equal(multiply(t, alone, p.Matrix, x[token*columns:][:columns]), p.Out[token*rows:][:rows]) {
					t.Fatalf("%s: token %d differs between a batch and alone", p.Matrix.format.typ, token)
				}
			}
		}
	})
}

func TestZeroAndNaNInputs(t *testing.T) {
	pool := parallel.NewPool(1)
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(5, 6))
		for _, typ := range allTypes() {
			x := make([]float32, 2*256)
			x[300] = float32(math.NaN())
			out := multiply(t, NewMultiplier(pool), pack(t, pool, typ, randomWeights(t, random, typ, 1, 256, false), 256), x)
			if out[0] != 0 || !math.IsNaN(float64(out[1])) {
				t.Errorf("%s: got %v, want 0 and NaN", typ, out)
			}
		}
	})
}

func BenchmarkMultiply(b *testing.B) {
	pool := parallel.NewPool(0)
	defer pool.Close()
	random := rand.New(rand.NewPCG(7, 8))
	for _, typ := range allTypes() {
		// A single token is bound by memory, so its matrix is far larger than any cache.
		for _, shape := range [][3]int{{1 << 18, 2048, 1}, {8192, 2048, 512}, {2048, 8192, 512}} {
			rows, columns, tokens := shape[0], shape[1], shape[2]
			b.Run(fmt.Sprintf("%s/%dx%dx%d", typ, rows, columns, tokens), func(b *testing.B) {
				data := slices.Repeat(randomWeights(b, random, typ, 64, columns, false), rows/64)
				p, x, m := Product{pack(b, pool, typ, data, columns), Grow(nil, tokens*rows)}, simdtest.Bell(random, tokens*columns), NewMultiplier(pool)
				b.SetBytes(int64(len(data)))
				for b.Loop() {
					m.Multiply(x, p)
				}
				b.ReportMetric(2*float64(b.N*rows*columns*tokens)/float64(b.Elapsed().Nanoseconds()), "Gop/s")
			})
		}
	}
}
