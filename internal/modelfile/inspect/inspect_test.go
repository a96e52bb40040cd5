package inspect

import (
	"encoding/json"
	"math"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/source"
)

func TestAnyMetadataFitsInJSON(t *testing.T) {
	meta := &gguf.Metadata{}
	meta.Set("bytes", []uint8{1, 2})
	meta.Set("floats", []float32{0.1, float32(math.NaN()), float32(math.Inf(-1))})
	meta.Set("large", uint64(math.MaxUint64))
	meta.Set("long", make([]string, 65))
	got, err := json.Marshal(Of(&source.Model{Meta: meta, Version: 3}).Metadata)
	want := `{"bytes":[1,2],"floats":[0.1,"NaN","-Inf"],"large":18446744073709551615,"long":{"length":65}}`
	if string(got) != want {
		t.Errorf("the metadata is %s (%v), want %s", got, err, want)
	}
}

func TestSharesAndTheNameOfTheMix(t *testing.T) {
	src := &source.Model{Meta: &gguf.Metadata{}, Version: 3}
	for _, typ := range []gguf.Type{gguf.Q6_K, gguf.Q4_K, gguf.Q4_K} {
		src.Tensors = append(src.Tensors, &source.Tensor{TensorInfo: gguf.TensorInfo{Type: typ, Shape: []int{256, 2}}})
	}
	for fileType, want := range map[uint32]string{15: "Q4_K_M", 12: "Q3_K_M"} {
		src.Meta.Set("general.file_type", fileType)
		m := Of(src)
		shares := []TypeShare{{"Q4_K", 2, 576}, {"Q6_K", 1, 420}}
		if m.Type != want || m.Parameters != 1536 || m.BitsPerWeight != 5.1875 || !slices.Equal(m.Types, shares) {
			t.Errorf("with file type %d the description is %+v", fileType, m)
		}
	}
}
