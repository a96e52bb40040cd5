package source

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestEachExpertOfAnFP8MatrixTakesItsOwnScale(t *testing.T) {
	const one, minusThree = 0x38, 0xc4
	path := filepath.Join(t.TempDir(), "model.gguf")
	file, err := gguf.Create(path, new(gguf.Metadata), []gguf.TensorInfo{
		{Name: "blk.0.ffn_up_exps.weight", Type: gguf.F8_E4M3, Shape: []int{2, 1, 2}},
		{Name: "blk.0.ffn_up_exps.scale", Type: gguf.F32, Shape: []int{2}},
		{Name: "blk.0.ffn_up_exps.input_scale", Type: gguf.F32, Shape: []int{2}},
	})
	testenv.Must(t, err)
	scales, err := lazytensor.Of([]float32{0.5, 1.001}, 2).Read(0, 1, nil)
	testenv.Must(t, err)
	_, err = file.Write(slices.Concat([]byte{one, minusThree, one, 0}, scales, scales))
	testenv.Must(t, err)
	testenv.Must(t, file.Commit())

	for _, c := range []struct {
		asStored bool
		tensors  int
		want     []float32
	}{{false, 1, []float32{0.5, -1.5, 1.001, 0}}, {true, 3, []float32{1, -3, 1, 0}}} {
		m, err := Open(t.Context(), path, Options{AsStored: c.asStored})
		testenv.Must(t, err)
		got := make([]float32, 4)
		testenv.Must(t, m.Tensors[0].Floats(0, 2, got, nil))
		if len(m.Tensors) != c.tensors || !slices.Equal(got, c.want) {
			t.Errorf("as stored %v: %d tensors, and the values %v", c.asStored, len(m.Tensors), got)
		}
		testenv.Must(t, m.Close())
	}
}
