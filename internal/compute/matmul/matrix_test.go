package matmul

import (
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func allTypes() []gguf.Type {
	own := slices.DeleteFunc(slices.Sorted(maps.Keys(formats)), func(t gguf.Type) bool { return t == gguf.I8 })
	return append(own, gguf.NVFP4, gguf.F8_E4M3)
}

// randomWeights is quantblock.Random. With extreme, all codes are the largest, which is
// what would overflow a narrow sum, if the format lets each be set alone.
func randomWeights(random *rand.Rand, typ gguf.Type, rows, columns int, extreme bool) []byte {
	data, f := quantblock.Random(random, typ, rows, columns), quantblock.Lookup(typ)
	if !extreme || f == nil || quantblock.Encodable(typ) != nil || f.Runs()[2] != 1 {
		return data
	}
	var b quantblock.Block
	for one := range slices.Chunk(data, typ.BlockBytes()) {
		f.Unpack(one, &b)
		for i := range f.Size {
			b.Codes[i] = uint8(1<<f.Bits - 1)
		}
		f.Pack(&b, one)
	}
	return data
}

type packer func(*parallel.Pool, gguf.Type, int, int, ReadRows) (*Matrix, error)

func packWith(t testing.TB, pack packer, pool *parallel.Pool, typ gguf.Type, data []byte, columns int) *Matrix {
	size := typ.RowBytes(columns)
	m, err := pack(pool, typ, len(data)/size, columns, func(first, count int, _ *[]byte) ([]byte, error) {
		return data[first*size:][:count*size], nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func pack(t testing.TB, pool *parallel.Pool, typ gguf.Type, data []byte, columns int) *Matrix {
	return packWith(t, Pack, pool, typ, data, columns)
}

// multiply checks the guard values round the output too.
func multiply(t *testing.T, m *Multiplier, weights *Matrix, x []float32) []float32 {
	const guard, margin = 12345, 64
	size := len(x) / weights.Columns * weights.Rows
	buffer := slices.Repeat([]float32{guard}, size+2*margin)
	m.Multiply(x, Product{Matrix: weights, Out: buffer[margin:][:size]})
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
				rows, tokens := 1+random.IntN(80), []int{1, 2, 3, 7, 13, 45}[trial%6]
				columns := typ.BlockSize() * (1 + random.IntN(max(3, 100/typ.BlockSize())))
				extreme := trial >= 6
				data, x := randomWeights(random, typ, rows, columns, extreme), simdtest.Bell(random, tokens*columns)
				if extreme {
					x = slices.Repeat([]float32{float32(2*trial - 13)}, len(x))
				}
				weights := make([]float32, rows*columns)
				if err := quantblock.Decode(typ, data, weights); err != nil {
					t.Fatal(err)
				}
				input := roundInput(x, 1)
				if f := quantblock.Lookup(typ); f != nil {
					input = roundInput(x, f.Size)
				}
				for i, got := range multiply(t, m, pack(t, pool, typ, data, columns), x) {
					var want, size float64
					for column, w := range weights[i%rows*columns:][:columns] {
						term := float64(w) * input[i/rows*columns+column]
						want, size = want+term, size+math.Abs(term)
					}
					if !(math.Abs(float64(got)-want) <= 2e-5*size) {
						t.Fatalf("%s, %d × %d, %d tokens: output %d is %g, want %g",
							typ, rows, columns, tokens, i, got, want)
					}
				}
			}
		}
	})
}

func TestProductsAreBatchInvariant(t *testing.T) {
	const rows, columns, tokens = 170, 1280, 35
	one, three := parallel.NewPool(1), parallel.NewPool(3)
	defer three.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(3, 4))
		x := simdtest.Bell(random, tokens*columns)
		var products []Product
		for _, typ := range allTypes() {
			for range 2 { // neighbours of one type share their input
				weights := pack(t, three, typ, randomWeights(random, typ, rows, columns, false), columns)
				products = append(products, Product{Matrix: weights, Out: make([]float32, tokens*rows)})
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
			weights := pack(t, pool, typ, randomWeights(random, typ, 1, 256, false), 256)
			out := multiply(t, NewMultiplier(pool), weights, x)
			if out[0] != 0 || !math.IsNaN(float64(out[1])) {
				t.Errorf("%s: got %v, want 0 and NaN", typ, out)
			}
		}
	})
}

type doubler struct{}

func (doubler) Normalize(dst, x []float32) { simd.Affine(dst, x, 0, 2) }

func TestFusedStepsGiveTheBitsOfSeparateOnes(t *testing.T) {
	const rows, columns, tokens = 170, 256, 11
	pool := parallel.NewPool(2)
	defer pool.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random, m := rand.New(rand.NewPCG(7, 8)), NewMultiplier(pool)
		gate, up := pack(t, pool, gguf.Q4_K, randomWeights(random, gguf.Q4_K, rows, columns, false), columns),
			pack(t, pool, gguf.F16, randomWeights(random, gguf.F16, rows, columns, false), columns)
		x, got := simdtest.Bell(random, tokens*columns), simdtest.Bell(random, tokens*rows)
		p := Product{
			Matrix: gate, Out: got, Bias: simdtest.Bell(random, rows), Activation: simd.SiLU,
			Factor: up, FactorBias: simdtest.Bell(random, rows), Add: true,
		}

		doubled, want := make([]float32, len(x)), slices.Clone(got)
		doubler{}.Normalize(doubled, x)
		gated, raised := multiply(t, m, gate, doubled), multiply(t, m, up, doubled)
		for at := 0; at < len(want); at += rows {
			simd.Add(gated[at:][:rows], p.Bias)
			simd.SiLU(gated[at:][:rows])
			simd.Add(raised[at:][:rows], p.FactorBias)
		}
		simd.Multiply(gated, raised)
		simd.Add(want, gated)
		m.MultiplyNormalized(x, doubler{}, p)
		if !slices.Equal(got, want) {
			t.Error("the results differ")
		}
	})
}
