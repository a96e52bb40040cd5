package quantize

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func TestARotatedModelComputesTheSame(t *testing.T) {
	for _, o := range []testmodel.Options{{Tied: true}, {Architecture: "qwen3"}, {Architecture: "qwen3_moe"}} {
		model := testmodel.Write(t, short(o))
		out := quantize(t, Options{Model: model, Type: "F32", Rotate: true, NoEval: true})
		out.wantSaid(t, "b11556")
		result, err := eval.Run(t.Context(), eval.Options{Model: out.Output, Base: model, Chunks: 2})
		testenv.Must(t, err)
		version, _ := out.meta.Int("prism.hadamard.version")
		plain := quantize(t, Options{Model: model, Type: "F32", NoEval: true})
		same := string(out.data["blk.0.attn_q.weight"]) == string(plain.data["blk.0.attn_q.weight"])
		if *result.KLDMean > 1e-6 || same || (version == 2) != o.Tied {
			t.Errorf("%+v: the KLD is %g, and the version %d", o, *result.KLDMean, version)
		}
		refused(t, Options{Model: out.Output, Rotate: true}, "rotated already")
	}
}

func TestRotationTamesAHugeChannel(t *testing.T) {
	o := wide
	o.Edit = plantHeadChannel
	task := Options{Model: testmodel.Write(t, short(o)), Type: "Q4_K_S", Pure: true, Chunks: 24}
	plain := quantize(t, task)
	task.Rotate = true
	if out := quantize(t, task); !(out.Check.KLDMean < 0.8*plain.Check.KLDMean) || out.Rotation.Block != 256 {
		t.Errorf("%+v takes the KLD from %g to %g", out.Rotation, plain.Check.KLDMean, out.Check.KLDMean)
	}
}

func TestAnAdapterFitsARotatedModel(t *testing.T) {
	o := short(testmodel.Options{})
	model, adapter := testmodel.Write(t, o), t.TempDir()
	weights := testmodel.Weights(o)
	const module = "base_model.model.model.layers.0.mlp.up_proj"
	tensors := map[string]*testmodel.Tensor{
		module + ".lora_A.weight": {DType: "F32", Shape: []int{1, 64}, Values: weights["lm_head.weight"].Values[:64]},
		module + ".lora_B.weight": {DType: "F32", Shape: []int{128, 1}, Values: weights["lm_head.weight"].Values[:128]},
	}
	for name, data := range map[string]string{
		"adapter_config.json":       `{"peft_type": "LORA", "r": 1, "lora_alpha": 8}`,
		"adapter_model.safetensors": string(testmodel.Safetensors(t, tensors)),
	} {
		testenv.Must(t, os.WriteFile(filepath.Join(adapter, name), []byte(data), 0o644))
	}
	adapters := []job.Adapter{{Path: adapter, Scale: 1}}
	rotated := quantize(t, Options{Model: model, Type: "F32", Rotate: true, NoEval: true})
	task := eval.Options{Model: rotated.Output, Base: model, BaseAdapters: adapters, Chunks: 2}
	without, err := eval.Run(t.Context(), task)
	testenv.Must(t, err)
	task.Adapters = adapters
	with, err := eval.Run(t.Context(), task)
	testenv.Must(t, err)
	if *with.KLDMean > 1e-6 || *without.KLDMean < 1e-3 {
		t.Errorf("the KLD is %g with the adapter, and %g without", *with.KLDMean, *without.KLDMean)
	}
}

func TestRotationIsNamedOrRefused(t *testing.T) {
	model := testmodel.Write(t, short(testmodel.Options{}))
	plan, err := Run(t.Context(), Options{Model: model, Type: "Q4_0", Rotate: true, DryRun: true})
	if err != nil || !strings.HasSuffix(plan.Output, "-Q4_0-rotated.gguf") {
		t.Errorf("the file is called %s: %v", plan.Output, err)
	}
	stock, err := Run(t.Context(), Options{Model: model, Type: "Q5_1", Mix: "stock", DryRun: true})
	testenv.Must(t, err)
	plan, err = Run(t.Context(), Options{Model: model, Type: "Q5_1", Rotate: true, DryRun: true})
	if err != nil || plan.MaxBytes > stock.MaxBytes {
		t.Errorf("the budget is %d bytes, and the stock mix has %d: %v", plan.MaxBytes, stock.MaxBytes, err)
	}
	granite := testmodel.Write(t, testmodel.Options{Architecture: "granite"})
	refused(t, Options{Model: granite, Rotate: true}, "--rotate", "llama.cpp refuses", "granite")
	refused(t, Options{Model: model, Rotate: true, Fold: true}, "--rotate", "--fold")

	// An importance matrix is of the original's inputs, so only its tokens are of use.
	text := sampleText(t)
	o := Options{Model: model, Type: "Q4_0", Method: "rtn", Rotate: true, NoEval: true, Calibration: text}
	direct := quantize(t, o)
	o.Calibration, o.Imatrix = "", makeImatrix(t, model, text)
	if !quantize(t, o).sameTensors(direct.content) {
		t.Error("the stored tokens give other tensors than their text")
	}
	m, err := imatrixfile.Read(o.Imatrix)
	testenv.Must(t, err)
	m.Tokens = nil
	testenv.Must(t, m.WriteGGUF(o.Imatrix))
	refused(t, o, "--rotate", "stores no tokens")
}
