package linalg

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func TestGramAndItsFactor(t *testing.T) {
	const rows, columns = 701, 83 // whole tiles in neither direction
	pool := parallel.NewPool(2)
	defer pool.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 1))
		x, scales := simdtest.Bell(random, rows*columns), simdtest.Bell(random, rows)
		var samples Samples
		samples.Set(pool, simdtest.Bell(random, 800*100), 100, simdtest.Bell(random, 800)) // to be left behind
		samples.Set(pool, x, columns, scales)
		gram := New(columns, columns)
		gram.AddGram(pool, &samples)
		gram.Mirror(pool)
		var want [96][96]float32
		for i := range gram.Rows {
			for j := range gram.Columns {
				var sum float64
				for row := 0; row < rows && max(i, j) < columns; row++ {
					sum += float64(x[row*columns+i]) * float64(x[row*columns+j]) * float64(scales[row]*scales[row])
				}
				want[i][j] = *gram.At(i, j)
				if !(math.Abs(float64(want[i][j])-sum) < 2e-3*rows) {
					t.Fatalf("entry %d, %d is %g, want %g", i, j, want[i][j], sum)
				}
			}
		}

		if _, ok := Factor(pool, nil, New(64, 64)); ok {
			t.Error("a singular matrix is factored")
		}
		for i := range gram.Rows {
			want[i][i]++
			*gram.At(i, i)++
		}
		c, ok := Factor(pool, nil, gram)
		if !ok {
			t.Fatal("a positive definite matrix is refused")
		}
		// U⁻ᵀ UᵀU is U again.
		solved := New(gram.Rows, gram.Columns)
		for i := range solved.Rows {
			for j := range solved.Columns {
				*solved.At(i, j) = want[i][j]
			}
		}
		c.SolveTransposed(solved)
		for i := range solved.Rows {
			for j := i; j < solved.Columns; j++ {
				var sum float64
				for k := range i + 1 {
					sum += float64(*c.Upper.At(k, i)) * float64(*c.Upper.At(k, j))
				}
				if !(math.Abs(sum-float64(want[i][j])) < 1e-5*rows &&
					math.Abs(float64(*solved.At(i, j)-*c.Upper.At(i, j))) < 1e-4) {
					t.Fatalf("entry %d, %d: UᵀU is %g, want %g; the solve gives %g, want %g",
						i, j, sum, want[i][j], *solved.At(i, j), *c.Upper.At(i, j))
				}
			}
		}
	})
}

func TestThreadsChangeNoBit(t *testing.T) {
	const rows, columns = 400, 300
	random := rand.New(rand.NewPCG(4, 4))
	x, scales := simdtest.Bell(random, rows*columns), simdtest.Bell(random, rows)
	factor := func(threads int) []float32 {
		pool := parallel.NewPool(threads)
		defer pool.Close()
		var samples Samples
		samples.Set(pool, x, columns, scales)
		sums := New(columns, columns)
		sums.AddGram(pool, &samples)
		sums.AddProduct(pool, &samples, &samples)
		for i := range sums.Rows {
			*sums.At(i, i)++
		}
		if _, ok := Factor(pool, nil, sums); !ok {
			t.Fatal("a positive definite matrix is refused")
		}
		return sums.data
	}
	want := factor(1)
	for _, threads := range []int{2, 3, 16} {
		if !slices.Equal(factor(threads), want) {
			t.Errorf("%d threads give another factor than one", threads)
		}
	}
}

func TestProductIsAsFineForSmallColumnsAsForLarge(t *testing.T) {
	const rows, left, right = 1201, 300, 40
	pool := parallel.NewPool(2)
	defer pool.Close()
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(3, 3))
		x, y, scales := simdtest.Bell(random, rows*left), simdtest.Bell(random, rows*right), simdtest.Bell(random, rows)
		for i := range x {
			x[i] *= []float32{0, 1e-8, 1, 1e8}[i%4]
		}
		x[2], y[0] = 1e4, -1e4 // as a chunk's first token has
		var a, b Samples
		a.Set(pool, x, left, scales)
		b.Set(pool, y, right, scales)
		product := New(left, right)
		product.AddProduct(pool, &a, &b)
		for i := range left {
			for j := range right {
				var want, xx, yy float64
				for row, scale := range scales {
					u, v := float64(x[row*left+i]*scale), float64(y[row*right+j]*scale)
					want, xx, yy = want+u*v, xx+u*u, yy+v*v
				}
				if got := float64(*product.At(i, j)); !(math.Abs(got-want) <= math.Sqrt(xx*yy)/128) {
					t.Fatalf("entry %d, %d is %g, want %g", i, j, got, want)
				}
			}
		}
	})
}

// A neuron is near 0 for most tokens, and far from it for a few. Others have a large mean.
func TestRoundedSamplesKeepRareAndSteadyColumns(t *testing.T) {
	const rows, columns = 1024, 64
	pool := parallel.NewPool(1)
	simdtest.EachLevel(t, func(t *testing.T) {
		x := simdtest.Bell(rand.New(rand.NewPCG(5, 5)), rows*columns)
		for row := range rows {
			for column := 0; column < columns; column += 2 {
				x[row*columns+column+1] = x[row*columns+column] + 20
				if row%500 == column {
					x[row*columns+column] = 300
				}
			}
		}
		var samples Samples
		samples.Set(pool, x, columns, slices.Repeat([]float32{1}, rows))
		gram := New(columns, columns)
		gram.AddGram(pool, &samples)
		gram.Mirror(pool)
		var exact [columns][columns]float64
		for row := range slices.Chunk(x, columns) {
			for i := range columns * columns {
				exact[i/columns][i%columns] += float64(row[i/columns]) * float64(row[i%columns])
			}
		}
		var squares float64
		for i := range columns * columns {
			i, j := i/columns, i%columns
			squares += math.Pow(float64(*gram.At(i, j))-exact[i][j], 2) / (exact[i][i] * exact[j][j])
		}
		// That is the noise in a correlation, if each value has noise of 1/10,000 of its column's variance.
		if got, most := math.Sqrt(squares)/columns, math.Sqrt(2e-4/rows); !(got < most) {
			t.Errorf("the correlations are off by %g, and should be by less than %g", got, most)
		}
	})
}

func BenchmarkGram(b *testing.B) {
	const rows, columns = 512, 8192
	pool, random := parallel.NewPool(0), rand.New(rand.NewPCG(2, 2))
	defer pool.Close()
	var samples Samples
	x, scales, gram := simdtest.Bell(random, rows*columns), simdtest.Bell(random, rows), New(columns, columns)
	for b.Loop() {
		samples.Set(pool, x, columns, scales)
		gram.AddGram(pool, &samples)
	}
	b.ReportMetric(float64(b.N)*rows*columns*columns/float64(b.Elapsed().Nanoseconds()), "Gop/s")
}

func BenchmarkFactor(b *testing.B) {
	const size = 8192
	pool, m := parallel.NewPool(0), New(size, size)
	defer pool.Close()
	for b.Loop() {
		for i := range size {
			*m.At(i, i) = 1
		}
		Factor(pool, nil, m)
	}
	b.ReportMetric(float64(b.N)*size*size*size/3/float64(b.Elapsed().Nanoseconds()), "Gop/s")
}
