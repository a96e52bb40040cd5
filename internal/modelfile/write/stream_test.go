package write

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"path/filepath"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestPiecesCoverEachExpertInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var tensors []Tensor
		for range rapid.IntRange(0, 4).Draw(t, "tensors") {
			shape := []int{
				rapid.IntRange(0, 40000).Draw(t, "columns"),
				rapid.IntRange(0, 200).Draw(t, "rows"),
				rapid.IntRange(0, 3).Draw(t, "experts"),
			}
			info := gguf.TensorInfo{Shape: shape[:rapid.IntRange(0, 3).Draw(t, "dimensions")]}
			tensors = append(tensors, Tensor{Source: &source.Tensor{TensorInfo: info}})
		}
		plan, index := newPlan(tensors), 0
		for i, tensor := range tensors {
			s, height := tensor.Source, 1
			if len(s.Shape) > 1 {
				height = s.Shape[1]
			}
			for row := 0; row < s.Rows() && s.Columns() > 0; index++ {
				p := plan.piece(index)
				end := row + p.rows
				if p.tensor != i || p.first != row || p.rows < 1 ||
					p.expert != row/height || p.expert != (end-1)/height || p.rows%16 != 0 && end%height != 0 {
					t.Fatalf("at row %d of tensor %d %v comes %+v", row, i, s.Shape, p)
				}
				row = end
			}
		}
		if index != plan.pieces {
			t.Fatalf("%d pieces cover the tensors, of %d", index, plan.pieces)
		}
	})
}

func TestEachExpertGetsItsImportance(t *testing.T) {
	const columns, rows, experts = 8192, 37, 3
	random := rand.New(rand.NewPCG(1, 2))
	draw := func(count int) []float32 {
		values := make([]float32, count)
		for i := range values {
			values[i] = float32(random.NormFloat64() * random.NormFloat64())
		}
		return values
	}
	weights, importance := draw(columns*rows*experts), draw(columns*experts)
	for i, value := range importance {
		importance[i] = value * value
	}
	ofExpert := func(expert int) []float32 { return importance[expert*columns:][:columns] }
	foreign := bytes.Repeat([]byte{0xff}, gguf.IQ4_NL.BlockBytes())

	in, out := filepath.Join(t.TempDir(), "in.gguf"), filepath.Join(t.TempDir(), "out.gguf")
	w, err := gguf.Create(in, nil, []gguf.TensorInfo{
		{Name: "experts", Type: gguf.F32, Shape: []int{columns, rows, experts}},
		{Name: "foreign", Type: gguf.IQ4_NL, Shape: []int{32, 1}},
	})
	testenv.Must(t, err)
	testenv.Must(t, binary.Write(w, binary.LittleEndian, weights))
	testenv.Must(t, binary.Write(w, binary.LittleEndian, foreign))
	testenv.Must(t, w.Commit())
	m, err := source.Open(t.Context(), in, source.Options{})
	testenv.Must(t, err)
	defer func() { testenv.Must(t, m.Close()) }()
	tensors := []Tensor{{m.Tensors[0], gguf.Q4_0, ofExpert}, {m.Tensors[1], gguf.IQ4_NL, nil}}
	_, err = Write(t.Context(), Options{Path: out, Threads: 3, Tensors: tensors})
	testenv.Must(t, err)

	file, err := gguf.Open(out)
	testenv.Must(t, err)
	defer func() { testenv.Must(t, file.Close()) }()
	got, err := file.Data("experts")
	testenv.Must(t, err)
	want := make([]byte, rows*gguf.Q4_0.RowBytes(columns))
	for expert := range experts {
		matrix := weights[expert*rows*columns:][:rows*columns]
		testenv.Must(t, quantblock.Encode(gguf.Q4_0, matrix, columns, ofExpert(expert), want))
		if !bytes.Equal(got[expert*len(want):][:len(want)], want) {
			t.Errorf("expert %d differs from its matrix encoded at once", expert)
		}
	}
	if copied, _ := file.Data("foreign"); !bytes.Equal(copied, foreign) {
		t.Errorf("a type without a decoder was copied as %x", copied)
	}
}

func TestAllFiniteAgreesWithTheDecoderOnEveryPattern(t *testing.T) {
	for _, kind := range []gguf.Type{gguf.F32, gguf.F16, gguf.BF16} {
		size, value := kind.BlockBytes(), make([]float32, 1)
		for high := range 1 << 16 {
			data := make([]byte, 7*size)
			item := data[high%7*size:][:size]
			binary.LittleEndian.PutUint16(item[size-2:], uint16(high))
			testenv.Must(t, quantblock.Decode(kind, item, value))
			if finite := value[0]*0 == 0; allFinite(kind, data) != finite {
				t.Fatalf("%v %#04x is %v", kind, high, value[0])
			}
		}
	}
}
