package arch

import (
	"reflect"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
)

func TestRotationKeysAreReadBackOrRefused(t *testing.T) {
	const query = "blk.0.attn_q.weight"
	tensors := []gguf.TensorInfo{
		{Name: Embedding, Shape: []int{4, 9}}, {Name: query, Shape: []int{4, 4}},
		{Name: "blk.0.attn_norm.weight", Shape: []int{4}},
	}
	want := &Rotation{Block: 2, Tensors: []string{Embedding, query}, Signs: map[int]*[]float32{4: {1, -1, -1, 1}}}
	written := &gguf.Metadata{}
	written.Set("general.architecture", "llama")
	want.Write(written, true)
	if got, err := ReadRotation(written, tensors); err != nil || !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, %v", got, err)
	}
	for _, c := range []struct {
		key   string
		value any
		says  string
	}{
		{keyRotationVersion, uint32(3), "1 or 2"}, {keyRotationVersion, uint32(1), "tied"},
		{keyBlockSize, uint32(3), "power of two"}, {keyBlockSize, uint32(8), "whole blocks"},
		{keyTransform, "fourier", "transform"}, {keySignMode, "random", "sign_mode"},
		{keySignValues, []int32{1, 1, 2, 1}, "1 or -1"}, {keySignValues, []int32{1}, "lacks values"},
		{keyWeightNames, []string{query, query}, "twice"},
		{keyWeightNames, []string{"blk.0.attn_norm.weight"}, "attn_norm"},
		{keyInverseNames, []string{query}, "only"}, {keyGroupedValues, true, "not supported"},
		{"general.architecture", "gemma3", "llama.cpp refuses"},
	} {
		meta := written.Clone()
		meta.Set(c.key, c.value)
		if _, err := ReadRotation(meta, tensors); err == nil || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%s = %v gives %v, want %q", c.key, c.value, err, c.says)
		}
	}
}
