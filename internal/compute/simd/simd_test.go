package simd_test

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
)

func near(got float32, want, tolerance float64) bool {
	return math.Abs(float64(got)-want) <= tolerance*max(1, math.Abs(want))
}

func TestElementwiseKernelsMatchTheirDefinitions(t *testing.T) {
	cases := map[string]struct {
		run  func(x, y []float32)
		want func(x, y float64) float64
	}{
		"Add":        {simd.Add, func(x, y float64) float64 { return x + y }},
		"Multiply":   {simd.Multiply, func(x, y float64) float64 { return x * y }},
		"AddSquares": {simd.AddSquares, func(x, y float64) float64 { return x + y*y }},
		"Affine": {
			func(x, y []float32) { simd.Affine(x, y, 3, -2) },
			func(_, y float64) float64 { return (y + 3) * -2 },
		},
		"SiLU": {
			func(x, _ []float32) { simd.SiLU(x) },
			func(x, _ float64) float64 { return x / (1 + math.Exp(-x)) },
		},
		"ClampedSiLU": {
			func(x, _ []float32) { simd.ClampedSiLU(x) },
			func(x, _ float64) float64 { return min(x, 7) / (1 + math.Exp(-1.702*min(x, 7))) },
		},
		"ClampedPlusOne": {
			func(x, _ []float32) { simd.ClampedPlusOne(x) },
			func(x, _ float64) float64 { return max(-7, min(x, 7)) + 1 },
		},
		"SoftCap": {
			func(x, _ []float32) { simd.SoftCap(x, 3, make([]float32, simd.SoftCapScratch)) },
			func(x, _ float64) float64 { return 3 * math.Tanh(x/3) },
		},
		"GELU": {func(x, _ []float32) { simd.GELU(x) }, func(x, _ float64) float64 {
			return 0.5 * x * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x)))
		}},
	}
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(1, 1))
		for name, c := range cases {
			for n := range 70 {
				x, y := simdtest.Bell(random, n+20), simdtest.Bell(random, n+20)
				x[1], x[2], x[3], x[4] = 300, -300, 9, -9
				got := slices.Clone(x)
				c.run(got[:n], y)
				for i := range n {
					if want := c.want(float64(x[i]), float64(y[i])); !near(got[i], want, 1e-6) {
						t.Fatalf("%s(%g, %g) = %g, want %g", name, x[i], y[i], got[i], want)
					}
				}
				if !slices.Equal(got[n:], x[n:]) {
					t.Fatalf("%s wrote past %d elements", name, n)
				}
			}
		}
	})
}

func TestSumsAndRotations(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		random := rand.New(rand.NewPCG(2, 2))
		for n := range 50 {
			x, y := simdtest.Bell(random, n), simdtest.Bell(random, n)
			cos, sin := simdtest.Bell(random, n), simdtest.Bell(random, n)
			var sum, dot float64
			var pairs, pairCos, pairSin []float32
			for i := range x {
				sum, dot = sum+float64(x[i]), dot+float64(x[i])*float64(y[i])
				pairs = append(pairs, x[i], y[i])
				pairCos, pairSin = append(pairCos, cos[i], cos[i]), append(pairSin, -sin[i], sin[i])
			}
			if !near(simd.Sum(x), sum, 1e-5) || !near(simd.Dot(x, y), dot, 1e-5) {
				t.Fatalf("%d elements: sum %g and dot %g, want %g and %g", n, simd.Sum(x), simd.Dot(x, y), sum, dot)
			}
			if want := max(slices.Max(append(x, 0)), -slices.Min(append(x, 0))); simd.Magnitude(x) != want {
				t.Fatalf("%d elements: magnitude %g, want %g", n, simd.Magnitude(x), want)
			}
			turnedX, turnedY := slices.Clone(x), slices.Clone(y)
			simd.RotateHalves(turnedX, turnedY, cos, sin)
			simd.RotateAdjacent(pairs, pairCos, pairSin)
			for i := range x {
				want := complex128(complex(x[i], y[i])) * complex128(complex(cos[i], sin[i]))
				for _, got := range [][2]float32{{turnedX[i], turnedY[i]}, {pairs[2*i], pairs[2*i+1]}} {
					if !near(got[0], real(want), 2e-6) || !near(got[1], imag(want), 2e-6) {
						t.Fatalf("pair %d of %d is %v, want %v", i, n, got, want)
					}
				}
			}
		}
	})
}

func TestExponentiate(t *testing.T) {
	simdtest.EachLevel(t, func(t *testing.T) {
		const stride = 50
		x := make([]float32, 20*stride)
		for i := range x {
			x[i] = 7 - float32(i)/6.3
		}
		x[5] = float32(math.Inf(-1))
		runs := simd.Runs{Data: slices.Clone(x), Count: 20, Stride: stride}
		if got := runs.Maximum(); got != 7 {
			t.Errorf("maximum %g, want 7", got)
		}
		sum, total := runs.Exponentiate(-7, 0.5), 0.0
		for i, got := range runs.Data {
			want := float64(x[i])
			if i%stride < simd.RunWidth {
				want = math.Exp(float64((x[i] - 7) * 0.5))
				total += want
			}
			if math.Abs(float64(got)-want) > 4e-7*math.Abs(want) {
				t.Fatalf("element %d is %g, want %g", i, got, want)
			}
		}
		runs.Data[3] = float32(math.NaN())
		if !near(sum, total, 1e-6) || !math.IsNaN(float64(runs.Exponentiate(0, 0))) {
			t.Errorf("sum %g, want %g; or a NaN was lost", sum, total)
		}
	})
}

// Every half is checked against the format's definition, and the rounding at and
// beside the midpoint of every two neighbours.
func TestHalves(t *testing.T) {
	var halves []byte
	var exact, probes []float32
	var rounded []uint16
	value := func(h int) float32 {
		if h < 1024 {
			return float32(math.Ldexp(float64(h), -24))
		}
		return float32(math.Ldexp(float64(1024+h&1023), h>>10-25))
	}
	for h := range 0x7c00 {
		middle := (value(h) + value(h+1)) / 2
		halves = binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(halves, uint16(h)), uint16(h)|0x8000)
		exact = append(exact, value(h), -value(h))
		probes = append(probes, value(h), math.Nextafter32(middle, 0), middle, -math.Nextafter32(middle, 1e9))
		rounded = append(rounded, uint16(h), uint16(h), uint16(h+h&1), uint16(h+1)|0x8000)
	}
	simdtest.EachLevel(t, func(t *testing.T) {
		wide, narrow := make([]float32, len(exact)), make([]byte, 2*len(probes))
		simd.FromHalves(wide, halves)
		if !slices.Equal(wide, exact) {
			t.Error("some half widens to the wrong value")
		}
		simd.ToHalves(narrow, probes)
		for i, want := range rounded {
			if got := binary.LittleEndian.Uint16(narrow[2*i:]); got != want {
				t.Fatalf("%g rounds to %#x, want %#x", probes[i], got, want)
			}
		}
	})
	if nan := simd.FromHalf(simd.ToHalf(float32(math.NaN()))); !math.IsNaN(float64(nan)) || simd.ToHalf(1e9) != 0x7c00 {
		t.Error("a NaN or an overflow is not kept")
	}
}

func TestParseLevel(t *testing.T) {
	if level, err := simd.ParseLevel("GO"); level != simd.Go || err != nil {
		t.Errorf("got %v, %v", level, err)
	}
	if _, err := simd.ParseLevel("sse9"); err == nil {
		t.Error("an unknown level is accepted")
	}
}
