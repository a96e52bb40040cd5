package quantize

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func (o outcome) typeOf(name string) gguf.Type {
	return o.tensors[slices.IndexFunc(o.tensors, func(t gguf.TensorInfo) bool { return t.Name == name })].Type
}

// lopsided writes a model in which the first block's feed-forward network hardly matters.
func lopsided(t *testing.T) string {
	edit := func(tensors map[string]*testmodel.Tensor) {
		for i := range tensors["model.layers.0.mlp.down_proj.weight"].Values {
			tensors["model.layers.0.mlp.down_proj.weight"].Values[i] /= 100
		}
	}
	return testmodel.Write(t, short(testmodel.Options{Width: 256, FeedForward: 256, Edit: edit}))
}

func TestMeasuredMixSpendsBytesWhereTheyMatter(t *testing.T) {
	o := Options{Model: lopsided(t), Type: "Q3_K_M", Method: "best", Mix: "stock", Chunks: 24}
	table := quantize(t, o)
	o.Mix, o.SavePlan = "auto", filepath.Join(t.TempDir(), "plan.json")
	out := quantize(t, o)
	if out.Mix != "measured" || out.Bytes > table.Bytes || !(out.Check.KLDMean < 0.9*table.Check.KLDMean) ||
		out.typeOf("blk.0.ffn_down.weight") != gguf.Q2_K {
		t.Errorf("a %s mix has a KLD of %g in %d bytes, and the stock one %g in %d",
			out.Mix, out.Check.KLDMean, out.Bytes, table.Check.KLDMean, table.Bytes)
	}
	o.Type, o.SavePlan, o.PlanFile, o.NoEval = "", "", o.SavePlan, true
	if again := quantize(t, o); !again.sameTensors(out.content) || again.Type != "Q3_K_M" || again.Mix != "plan" {
		t.Errorf("the replayed plan gives other tensors, or is called %s, %s", again.Type, again.Mix)
	}
}

func TestBudgetsFamiliesAndOverrides(t *testing.T) {
	base := Options{Model: lopsided(t), Type: "Q4_0", Chunks: 2, NoEval: true}
	o := base
	o.BitsPerWeight, o.TensorTypes = 5.5, []string{"blk.0.ffn_up=q8_0"}
	out := quantize(t, o)
	if out.BitsPerWeight > 5.5 || out.BitsPerWeight < 5.4 ||
		out.typeOf("blk.0.ffn_up.weight") != gguf.Q8_0 || out.typeOf("blk.0.ffn_down.weight") != gguf.Q4_0 {
		t.Errorf("--bpw 5.5 gives %g, with %v", out.BitsPerWeight, out.Tensors)
	}
	o = base
	o.MaxBytes = 450_000
	refused(t, o, "450000", "--allow-types")
	o.AllowTypes = []string{"q2_k"}
	if out := quantize(t, o); out.Bytes > o.MaxBytes || out.typeOf("blk.0.ffn_down.weight") != gguf.Q2_K {
		t.Errorf("--size %d gives %d", o.MaxBytes, out.Bytes)
	}

	for _, o := range []Options{
		{Method: "rtn", Mix: "measured"}, {Method: "awq", MaxBytes: 9},
		{Pure: true, BitsPerWeight: 4}, {MaxBytes: 9, BitsPerWeight: 4},
		{Method: "gptq", NoCalibration: true}, {Type: "Q8_0", Mix: "measured"}, {AllowTypes: []string{"I32"}},
	} {
		o.Model, o.DryRun = base.Model, true
		if _, err := Run(t.Context(), o); !usageerr.Is(err) {
			t.Errorf("%+v gives %v, want wrong usage", o, err)
		}
	}
}

func TestExpertsInMXFP4AreCopiedUnderAnyMix(t *testing.T) {
	released := quantize(t, Options{
		Model: testmodel.Write(t, short(testmodel.Options{Architecture: "gpt_oss"})), Type: "F32",
		TensorTypes: []string{"_exps.weight=mxfp4"}, NoCalibration: true, NoEval: true,
	})
	const experts = "blk.0.ffn_down_exps.weight"
	o := Options{Model: released.Output, Type: "Q5_1", Chunks: 4, Effort: "max"}
	out := quantize(t, o)
	out.wantSaid(t, "MXFP4 of 6 tensors is copied")
	if !slices.Equal(out.data[experts], released.data[experts]) || out.typeOf("blk.0.attn_q.weight") == gguf.F32 {
		t.Errorf("the file has %v", out.Tensors)
	}
	o.AllowRequantize, o.Effort = true, ""
	if again := quantize(t, o); again.typeOf(experts) == gguf.MXFP4 {
		t.Error("--allow-requantize leaves them as they are")
	}
}

func TestPlanOfVersion1Replays(t *testing.T) {
	const fixture = "testdata/plan-version1.json"
	model := testmodel.Write(t, testmodel.Options{Layers: 1, Tied: true})
	o := Options{Model: model, PlanFile: fixture, NoCalibration: true, NoEval: true}
	out := quantize(t, o)
	if out.Type != "Q4_1" ||
		out.typeOf("blk.0.attn_v.weight") != gguf.Q5_0 || out.typeOf("blk.0.attn_q.weight") != gguf.Q4_1 {
		t.Errorf("the plan gives %s with %v", out.Type, out.Tensors)
	}
	text := string(testenv.ReadFile(t, fixture))
	resaved := "\ufeff" + strings.NewReplacer("\n", "\r\n", "Q5_0", "q5_0").Replace(text)
	o.PlanFile = testenv.WriteFile(t, "saved.json", resaved)
	if !quantize(t, o).sameTensors(out.content) {
		t.Error("a BOM, CRLF or letter case changes the plan")
	}
	for want, edit := range map[string][2]string{
		"later zq":    {`"zq_plan_version": 1`, `"zq_plan_version": 2`},
		"not a plan":  {`"zq_plan_version"`, `"version"`},
		"blk.7.":      {"blk.0.attn_v", "blk.7.attn_v"},
		"of shape":    {"128", "96"},
		"attn_v":      {"Q5_0", "Q9_9"},
		"edited.json": {"]", ""},
	} {
		o.PlanFile = testenv.WriteFile(t, "edited.json", strings.Replace(text, edit[0], edit[1], 1))
		refused(t, o, want)
	}
}

// llama-quantize writes none of zq's keys, and the names in its own may be shorter.
func TestTheBudgetLeavesNoRoomForKeysOnTheMaking(t *testing.T) {
	o := Options{Model: lopsided(t), Type: "Q3_K_M", DryRun: true}
	measured, err := Run(t.Context(), o)
	testenv.Must(t, err)
	o.NoCalibration = true
	plain, err := Run(t.Context(), o)
	testenv.Must(t, err)
	const ownKeyBytes = 96 // at least, for the version, the type and the method
	if measured.MaxBytes > plain.MaxBytes-ownKeyBytes {
		t.Errorf("the budget is %d bytes, and a file without calibration has %d", measured.MaxBytes, plain.MaxBytes)
	}
}
