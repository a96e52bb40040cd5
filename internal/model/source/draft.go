package source

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/model/arch"
)

// takeAsDraft names the view of an MTP head so that its file does not take the place of its model's.
func (m *Model) takeAsDraft() error {
	if !arch.IsDraftFile(m.Infos()) {
		return fmt.Errorf("%s is more or less than an MTP head: --only-mtp takes a checkpoint that has one, "+
			"and does not go with --no-mtp", m.Name)
	}
	m.Name = "mtp-" + strings.TrimPrefix(m.Name, "mtp-")
	return nil
}

// dropDraft takes the MTP head out of a model that has one: its blocks, and their entries in the lists by layer.
func (m *Model) dropDraft() {
	architecture, _ := m.Meta.String("general.architecture")
	prefix := architecture + "."
	blocks, _ := m.Meta.Int(prefix + "block_count")
	drafts, _ := m.Meta.Int(prefix + "nextn_predict_layers")
	if drafts < 1 || drafts >= blocks {
		return
	}
	layers := blocks - drafts
	m.changed = true
	counted := m.countedLabel()
	m.Meta.Delete(prefix + "nextn_predict_layers")
	m.Meta.Set(prefix+"block_count", uint32(layers))
	for _, key := range m.Meta.Keys() {
		value, _ := m.Meta.Get(key)
		list := reflect.ValueOf(value)
		byLayer := strings.HasPrefix(key, prefix) && !strings.Contains(key, ".rope.dimension_sections")
		if byLayer && list.Kind() == reflect.Slice && list.Len() == blocks {
			m.Meta.Set(key, list.Slice(0, layers).Interface())
		}
	}
	m.setTensors(slices.DeleteFunc(slices.Clone(m.Tensors), func(t *Tensor) bool {
		var layer int
		_, err := fmt.Sscanf(t.Name, "blk.%d.", &layer)
		return err == nil && layer >= layers
	}))
	m.relabel(counted)
}
