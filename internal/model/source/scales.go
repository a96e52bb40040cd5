package source

import (
	"slices"
	"strings"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// activationScales end the names of the tensors that say how a runtime rounds inputs and its KV cache.
var activationScales = []string{".input_scale", ".k_scale", ".v_scale"}

// foldScales multiplies each NVFP4 or F8_E4M3 matrix by the scale that a GGUF has beside it, one for the
// whole or for each expert. The result is as from a checkpoint in those formats: BF16, with exact Floats.
func (m *Model) foldScales() {
	folded := map[*Tensor]bool{}
	for _, t := range m.Tensors {
		scale := m.Tensor(strings.TrimSuffix(t.Name, ".weight") + ".scale")
		if !quantblock.RunsAsBF16(t.Type) || scale == nil || len(t.Shape) < 2 || t.Rows() == 0 {
			continue
		}
		count := int(scale.Elements())
		if count != 1 && count != t.Rows()/t.Shape[1] {
			continue // no architecture reads it, so it is refused by name
		}
		factors, rows := sync.OnceValues(scale.values.All), t.Rows()/count
		t.values = t.values.Map(gguf.BF16, func(row int, values []float32) error {
			all, err := factors()
			if err != nil {
				return err
			}
			for i := range values {
				values[i] *= all[row/rows]
			}
			return nil
		})
		t.Type, folded[scale] = gguf.BF16, true
	}
	if len(folded) == 0 {
		return
	}
	m.changed = true
	m.Tensors = slices.DeleteFunc(m.Tensors, func(t *Tensor) bool {
		needless := folded[t] || slices.ContainsFunc(activationScales, func(suffix string) bool {
			return strings.HasSuffix(t.Name, suffix)
		})
		if needless {
			delete(m.byName, t.Name)
		}
		return needless
	})
}
