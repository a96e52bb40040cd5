package kernels

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
)

// relativeError bounds each type's root mean square error on normal values.
var relativeError = map[gguf.Type]float64{
	gguf.F32: 0, gguf.F16: 0.0005, gguf.BF16: 0.004, gguf.Q8_0: 0.007,
	gguf.Q4_0: 0.1, gguf.Q4_1: 0.09, gguf.Q5_0: 0.05, gguf.Q5_1: 0.045,
	gguf.Q2_K: 0.33, gguf.Q3_K: 0.18, gguf.Q4_K: 0.085, gguf.Q5_K: 0.043, gguf.Q6_K: 0.022,
}

func normal(seed uint64, count int) []float32 {
	random, values := rand.New(rand.NewPCG(seed, 1)), make([]float32, count)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}

func roundTrip(
	t *testing.T, typ gguf.Type, values []float32, columns int, importance []float32,
) (data []byte, decoded []float32) {
	t.Helper()
	data, err := Encode(typ, values, columns, importance)
	if err == nil {
		decoded, err = Decode(typ, data)
	}
	if err != nil || len(decoded) != len(values) {
		t.Fatalf("%s: %d of %d values came back: %v", typ, len(decoded), len(values), err)
	}
	return data, decoded
}

func TestEncodeDecodeAndMultiplyAgreeWithFloat64(t *testing.T) {
	const rows, columns, tokens = 37, 512, 3
	weights, inputs := normal(1, rows*columns), normal(2, tokens*columns)
	for typ, bound := range relativeError {
		data, decoded := roundTrip(t, typ, weights, columns, nil)
		var squares float64
		for i, v := range decoded {
			squares += math.Pow(float64(v-weights[i]), 2)
		}
		if got := math.Sqrt(squares / rows / columns); !(got <= bound) {
			t.Errorf("%s: the error is %.4g, want at most %g", typ, got, bound)
		}

		m, err := NewMatrix(typ, data, columns)
		if err != nil {
			t.Fatal(err)
		}
		clear(data) // the matrix has its own copy
		out, err := m.Multiply(inputs, 3)
		if err != nil || len(out) != tokens*rows {
			t.Fatalf("%s: %d outputs, %v", typ, len(out), err)
		}
		tolerance := 0.001
		// Inputs are rounded to 8 bits, and outputs have a deviation of 23.
		if typ.BlockSize() > 1 {
			tolerance = 0.8
		}
		for i, got := range out {
			var want float64
			for column := range columns {
				want += float64(decoded[i%rows*columns+column]) * float64(inputs[i/rows*columns+column])
			}
			if !(math.Abs(float64(got)-want) <= tolerance) {
				t.Fatalf("%s: output %d is %g, want %g", typ, i, got, want)
			}
		}
		alone, err := m.Multiply(inputs[columns:2*columns], 1)
		if err != nil || !slices.Equal(alone, out[rows:2*rows]) {
			t.Errorf("%s: a token alone gives other bits than in a batch (%v)", typ, err)
		}
	}
}

func TestDegenerateBlocksStayFinite(t *testing.T) {
	const columns = 256
	outlier := normal(3, columns)
	outlier[77] = 6e4
	values := slices.Concat(make([]float32, columns),
		slices.Repeat([]float32{1e-11}, columns), slices.Repeat([]float32{1e-30}, columns), outlier)
	oneColumn := make([]float32, columns)
	oneColumn[5] = 1e30
	for typ := range relativeError {
		for name, importance := range map[string][]float32{
			"no": nil, "zero": make([]float32, columns), "one column's": oneColumn,
		} {
			_, decoded := roundTrip(t, typ, values, columns, importance)
			for i, v := range decoded {
				if size := math.Abs(float64(v)); !(size < 1e6) || i < 3*columns && size > 1e-6 {
					t.Fatalf("%s with %s importance: %g became %g", typ, name, values[i], v)
				}
			}
			if got := decoded[3*columns+77]; name != "one column's" && math.Abs(float64(got)/6e4-1) > 0.05 {
				t.Errorf("%s with %s importance: the outlier became %g", typ, name, got)
			}
		}
	}
}

func failure[T any](_ T, err error) error { return err }

func TestBadArgumentsAreErrors(t *testing.T) {
	m, err := NewMatrix(gguf.F32, make([]byte, 16), 2)
	if err != nil {
		t.Fatal(err)
	}
	values := make([]float32, 64)
	for name, err := range map[string]error{
		"unknown type":      failure(Encode(gguf.Type(999), values, 32, nil)),
		"no columns":        failure(Encode(gguf.Q4_0, values, 0, nil)),
		"part of a block":   failure(Encode(gguf.Q4_0, values, 16, nil)),
		"short importance":  failure(Encode(gguf.Q4_0, values, 32, values[:3])),
		"NaN":               failure(Encode(gguf.Q8_0, append(values[:31:31], float32(math.NaN())), 32, nil)),
		"F16 overflow":      failure(Encode(gguf.F16, []float32{7e4}, 1, nil)),
		"cut block":         failure(Decode(gguf.Q4_0, make([]byte, 17))),
		"decode unknown":    failure(Decode(gguf.Type(999), nil)),
		"no rows":           failure(NewMatrix(gguf.F32, nil, 4)),
		"ragged row":        failure(NewMatrix(gguf.Q4_0, make([]byte, 18), 40)),
		"overflowing width": failure(NewMatrix(gguf.F32, make([]byte, 4), math.MaxInt/2+2)),
		"ragged input":      failure(m.Multiply(values[:3], 1)),
		"zero matrix":       failure(new(Matrix).Multiply(values, 1)),
	} {
		if err == nil {
			t.Errorf("%s: no error", name)
		}
	}
}

func ExampleMatrix_Multiply() {
	data, _ := Encode(gguf.F16, []float32{1, 2, 3, 4}, 2, nil)
	m, _ := NewMatrix(gguf.F16, data, 2)
	fmt.Println(m.Multiply([]float32{10, 1}, 0))
	// Output: [12 34] <nil>
}
