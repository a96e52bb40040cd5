package source

import (
	"maps"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func TestLeavingOutTheMTPHeadEqualsACheckpointWithoutOne(t *testing.T) {
	o := testmodel.Options{Architecture: "qwen3_5_text"}
	bases := bothBases(t, o)
	o.Edit = func(s stored) {
		maps.DeleteFunc(s, func(name string, _ *testmodel.Tensor) bool { return strings.HasPrefix(name, "mtp.") })
	}
	want, _ := openTiny(t, o)
	for _, base := range bases {
		got := open(t, base, Options{Settings: job.Settings{NoMTP: true}})
		sameTensors(t, got, want)
		spec, err := arch.Read(got.Meta, got.Infos())
		testenv.Must(t, err)
		if spec.Layers != 3 || spec.DraftLayers != 0 {
			t.Errorf("it has %d layers, and %d for drafts", spec.Layers, spec.DraftLayers)
		}
	}
}

// Qwen3.5 has its heads in another order in GGUF: the rows of one of these matrices, and the columns of the other.
func TestAnAdapterGGUFFollowsReorderedHeads(t *testing.T) {
	const module = "model.layers.0.linear_attn."
	adapter := writeAdapter(t, "", stored{
		module + "in_proj_qkv.lora_A.weight": wave(1, 1, 64), module + "in_proj_qkv.lora_B.weight": wave(2, 256, 1),
		module + "out_proj.lora_A.weight": wave(3, 1, 128), module + "out_proj.lora_B.weight": wave(4, 64, 1),
	})
	base := testmodel.Write(t, testmodel.Options{Architecture: "qwen3_5_text"})
	converted, err := OpenOrAdapter(t.Context(), adapter, base, Options{})
	testenv.Must(t, err)
	path := t.TempDir() + "/adapter.gguf"
	testenv.Must(t, converted.Store(t.Context(), path))
	testenv.Must(t, converted.Close())
	sameTensors(t, open(t, base, under(path, 1)), open(t, base, under(adapter, 1)))
}
