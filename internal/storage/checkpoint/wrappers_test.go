package checkpoint

import (
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestWrappersAreDroppedAtAnyDepth(t *testing.T) {
	const plain = "model.layers.0.mlp.up_proj.weight"
	wrappers := []string{"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
	rapid.Check(t, func(t *rapid.T) {
		parts := strings.Split(plain, ".")
		for _, wrapper := range rapid.SliceOf(rapid.SampledFrom(wrappers)).Draw(t, "wrappers") {
			parts = slices.Insert(parts, rapid.IntRange(0, len(parts)-1).Draw(t, "place"), wrapper)
		}
		if got := unwrap(strings.Join(parts, ".")); got != plain {
			t.Fatalf("got %q", got)
		}
	})
}

func TestAnIndexMayListWrappedNames(t *testing.T) {
	const wrapped = "_orig_mod.module.w"
	pickle := strings.Replace(stateDict, "X\x01\x00\x00\x00w", "X\x12\x00\x00\x00"+wrapped, 1)
	for _, held := range []files{
		{indexName: index(wrapped, first), first: holding("11", wrapped)},
		{"pytorch_model.bin.index.json": index(wrapped, "a.bin"), "a.bin": string(archive(t, pickle))},
	} {
		c, err := open(t, held)
		testenv.Must(t, err)
		if len(c.Tensors) != 1 || c.Tensors["w"] == nil {
			t.Errorf("got %v", c.Tensors)
		}
	}
}

func TestAWeightWithAndWithoutAWrapperIsRefused(t *testing.T) {
	_, err := open(t, files{singleName: holding("11", "module.w", "w")})
	testenv.WantError(t, err, `"module.w" and "w"`, "remove one")
}

func TestATrainersOtherFilesAreNoWeights(t *testing.T) {
	names := []string{
		"optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "sampler.bin", "rng_state_3.pth",
		"training_args.bin", "dl_state_dict.bin", "zero_pp_rank_0_mp_rank_00_optim_states.pt",
	}
	for _, weights := range []string{"model.safetensors", "pytorch_model.bin", "pytorch_model_fsdp.bin", "last.ckpt"} {
		layout, err := Locate("run", append(slices.Clone(names), weights))
		testenv.Must(t, err)
		if !slices.Equal(layout.Files, []string{weights}) {
			t.Errorf("got %q, want %s", layout.Files, weights)
		}
	}
	for shard, wayOut := range map[string]string{
		"global_step9/zero_pp_rank_0_mp_rank_00_model_states.pt": "zero_to_fp32.py",
		"pytorch_model_fsdp_0/__0_0.distcp":                      "merge-weights",
	} {
		_, err := Locate("run", append(slices.Clone(names), shard))
		testenv.WantError(t, err, wayOut)
	}
}
