package quantize

import (
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestADryRunShowsWhatEachEffortReads(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	text := func(o Options) Text {
		o.Model, o.Type, o.DryRun = model, "Q4_0", true
		result, err := Run(t.Context(), o)
		testenv.Must(t, err)
		return *result.Text
	}
	quick, normal, most := text(Options{Effort: "Quick"}), text(Options{}), text(Options{Effort: "max"})
	if quick != (Text{Given: normal.Given}) || normal.Written == 0 || normal.Distilled > 0 ||
		most.Written <= normal.Written || most.Distilled <= normal.Distilled {
		t.Errorf("quick reads %+v, normal %+v and max %+v", quick, normal, most)
	}
	if own := text(Options{Calibration: sampleText(t), Effort: "max"}); own.Written > 0 || own.Distilled == 0 {
		t.Errorf("a text of the user's gives %+v", own)
	}
	if few := text(Options{Chunks: 3}); few.Given != 3*512 || few.Written > 0 {
		t.Errorf("--chunks 3 gives %+v", few)
	}
	for _, o := range []Options{
		{Effort: "lazy"}, {Effort: "max", Method: "gptq"}, {Effort: "max", NoCalibration: true},
	} {
		o.Model, o.DryRun = model, true
		if _, err := Run(t.Context(), o); !usageerr.Is(err) {
			t.Errorf("%+v gives %v, want wrong usage", o, err)
		}
	}
}

func TestMaxEffortWritesTextAndDistilsWithoutHarm(t *testing.T) {
	model := testmodel.Write(t, short(testmodel.Options{Architecture: "qwen3_moe"}))
	o := Options{Model: model, Type: "Q4_1", Mix: "stock", Chunks: 12, Effort: "max", NoEval: true}
	out := quantize(t, o)
	out.wantSaid(t, "writing calibration text", "distilling")
	if d := out.Distillation; !(d.After > 0 && d.After <= d.Before) {
		t.Errorf("distillation gives %+v", d)
	}
	o.Threads, o.Memory = 3, 50_000 // a few experts at a time
	if again := quantize(t, o); !again.sameTensors(out.content) || *again.Distillation != *out.Distillation {
		t.Error("the result depends on the threads or the memory")
	}
}

func TestMixesChosenForRepackedKernelsKeepToThem(t *testing.T) {
	for _, name := range []string{"Q4_0", "IQ4_NL"} {
		model := testmodel.Write(t, short(testmodel.Options{FeedForward: 256}))
		out := quantize(t, Options{Model: model, Type: name, BitsPerWeight: 6, Chunks: 2, NoEval: true})
		for _, tensor := range out.Tensors {
			if !strings.Contains(name+" Q5_K Q6_K Q8_0 F32", tensor.Type) {
				t.Errorf("%s has %s in %s", name, tensor.Name, tensor.Type)
			}
		}
	}
}
