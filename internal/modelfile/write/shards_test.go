package write

import (
	"fmt"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestPlanningShardsGrowsWithTheTensorsAndNoFaster(t *testing.T) {
	allocated := func(tensors int) uint64 {
		o := Options{Path: filepath.Join(t.TempDir(), "m.gguf"), Meta: &gguf.Metadata{}, Split: Split{MaxTensors: 2}}
		for i := range tensors {
			info := gguf.TensorInfo{Name: fmt.Sprint("t", i), Type: gguf.F32, Shape: []int{8}}
			o.Tensors = append(o.Tensors, Tensor{Source: &source.Tensor{TensorInfo: info}, Type: gguf.F32})
		}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		testenv.Must(t, o.Check(t.Context()))
		runtime.ReadMemStats(&after)
		return after.TotalAlloc - before.TotalAlloc
	}
	if few, many := allocated(500), allocated(4000); many > 12*few {
		t.Errorf("8 times the tensors take %d bytes, against %d", many, few)
	}
}
