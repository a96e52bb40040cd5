package delta

import (
	"bytes"
	"context"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

func create(t *testing.T, o Options) Result {
	t.Helper()
	o.Output, o.NoEval = filepath.Join(t.TempDir(), "fine.delta"), true
	if !o.Lossless {
		o.Chunks = 3
	}
	result, err := Run(t.Context(), o)
	testenv.Must(t, err)
	return result
}

func under(path string) job.Settings {
	return job.Settings{Adapters: []job.Adapter{{Path: path, Delta: true}}}
}

func converted(t *testing.T, model string, settings job.Settings, typ string) string {
	t.Helper()
	result, err := convert.Run(t.Context(), convert.Options{
		Settings: settings, Model: model, Type: typ, Output: filepath.Join(t.TempDir(), "out.gguf"),
	})
	testenv.Must(t, err)
	return result.Output
}

func divergence(t *testing.T, model string, settings job.Settings, fine string) float64 {
	t.Helper()
	result, err := eval.Run(t.Context(), eval.Options{Settings: settings, Model: model, Base: fine, Chunks: 1})
	testenv.Must(t, err)
	return *result.KLDMean
}

func logits(t *testing.T, model string, settings job.Settings) []float32 {
	t.Helper()
	m, err := engine.Open(t.Context(), model, settings)
	testenv.Must(t, err)
	defer m.Close()
	session, err := m.NewSession(t.Context())
	testenv.Must(t, err)
	values, err := session.Next(t.Context(), []int32{40, 50, int32(m.Spec.Vocabulary - 1), 60})
	testenv.Must(t, err)
	return values
}

func TestEachBitComesCloserAndThePartsAddUp(t *testing.T) {
	for _, architecture := range []string{"llama", "qwen3", "gpt2", "phi3", "gemma3_text", "qwen3_moe", "deepseek_v3"} {
		t.Run(architecture, func(t *testing.T) {
			o := testmodel.Options{Architecture: architecture}
			base, fine := testmodel.Write(t, o), testmodel.Tuned(t, o, 1)
			last := divergence(t, base, job.Settings{}, fine)
			for bits := 1; bits <= 2; bits++ {
				settings := under(create(t, Options{Base: base, Fine: fine, Bits: bits}).Output)
				got := divergence(t, base, settings, fine)
				if got > 0.7*last {
					t.Errorf("%d bits give a KLD of %g, after %g", bits, got, last)
				}
				last = got
				summed := logits(t, converted(t, base, settings, "f32"), job.Settings{})
				for i, v := range logits(t, base, settings) {
					if !(math.Abs(float64(v-summed[i])) < 0.03) {
						t.Fatalf("logit %d is %g from the parts, and %g from their sum", i, v, summed[i])
					}
				}
			}
		})
	}
}

func TestADeltaMendsAQuantizedBase(t *testing.T) {
	o := testmodel.Options{}
	fine := testmodel.Tuned(t, o, 1)
	base, err := quantize.Run(t.Context(), quantize.Options{
		Model: testmodel.Write(t, o), Output: filepath.Join(t.TempDir(), "base.gguf"),
		Type: "Q4_0", Method: "rtn", NoCalibration: true, NoEval: true,
	})
	testenv.Must(t, err)
	bare := divergence(t, base.Output, job.Settings{}, fine)
	mended := under(create(t, Options{Base: base.Output, Fine: fine, Bits: 2}).Output)
	if got := divergence(t, base.Output, mended, fine); got > bare/4 {
		t.Errorf("the KLD is %g, and that of the bare base %g", got, bare)
	}
}

func TestAddedTokensAndATemplateTravel(t *testing.T) {
	o := testmodel.Options{Tied: true}
	base := testmodel.Write(t, o)
	o.Template = "{{ messages[0].content }}@go"
	fine := testmodel.Tuned(t, o, 1, "@go", "@stop")
	settings := under(create(t, Options{Base: base, Fine: fine, Bits: 2}).Output)
	applied, err := source.Open(t.Context(), converted(t, base, settings, ""), source.Options{})
	testenv.Must(t, err)
	defer func() { testenv.Must(t, applied.Close()) }()
	tokens, _ := applied.Meta.Strings("tokenizer.ggml.tokens")
	template, _ := applied.Meta.String("tokenizer.chat_template")
	if template != o.Template || !slices.Contains(tokens, "@stop") {
		t.Errorf("the template is %q, and the last token %q", template, tokens[len(tokens)-1])
	}
	wanted := logits(t, fine, job.Settings{})
	for i, v := range logits(t, base, settings) {
		if !(math.Abs(float64(v-wanted[i])) < 0.5) {
			t.Fatalf("logit %d is %g, and the fine-tune's %g", i, v, wanted[i])
		}
	}
}

func TestLosslessGivesTheSameFile(t *testing.T) {
	o := testmodel.Options{DType: "BF16", Width: 128}
	base, fine := testmodel.Write(t, o), testmodel.Tuned(t, o, 1, "@new")
	wanted := testenv.ReadFile(t, converted(t, fine, job.Settings{}, ""))
	for _, base := range []string{base, converted(t, base, job.Settings{}, "q8_0"), fine} {
		result := create(t, Options{Base: base, Fine: fine, Lossless: true})
		rebuilt := testenv.ReadFile(t, converted(t, base, under(result.Output), ""))
		if !bytes.Equal(rebuilt, wanted) || result.Bytes > result.FineBytes*3/4 {
			t.Errorf("over %s it differs, or is large: %+v", base, result)
		}
	}
}

func TestWhatIsRefused(t *testing.T) {
	o := testmodel.Options{Layers: 1}
	base, fine := testmodel.Write(t, o), testmodel.Tuned(t, o, 1)
	path, folder := create(t, Options{Base: base, Fine: fine}).Output, t.TempDir()
	apply := func(model, delta string) error {
		_, err := convert.Run(t.Context(), convert.Options{
			Settings: under(delta), Model: model, Output: filepath.Join(folder, "out.gguf"),
		})
		return err
	}
	testenv.WantError(t, apply(fine, path), "other weights", "give its base")
	testenv.WantError(t, apply(path, path), "is a delta")
	testenv.WantError(t, apply(base, converted(t, base, job.Settings{}, "")), "no delta")
	data := testenv.ReadFile(t, path)
	for at := len(data) - 1; at >= 0; at -= len(data) / 23 {
		flipped := slices.Clone(data)
		flipped[at] ^= 1
		for _, damaged := range [][]byte{flipped, data[:at]} {
			testenv.WantError(t, apply(base, testenv.WriteFile(t, "damaged", string(damaged))), "--delta")
		}
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for part, c := range map[string]Options{
		"no fine-tune":   {Base: testmodel.Write(t, testmodel.Options{Width: 96})},
		"gpt2":           {Base: testmodel.Write(t, testmodel.Options{Architecture: "gpt2"})},
		"--bits":         {Base: base, Bits: 3},
		"rounds nothing": {Base: base, Bits: 1, Lossless: true},
		"canceled":       {Base: base},
	} {
		ctx := t.Context()
		c.Fine, c.Output = fine, filepath.Join(folder, "out.delta")
		if part == "canceled" {
			ctx = cancelled
		}
		_, err := Run(ctx, c)
		testenv.WantError(t, err, part)
	}
	if left, _ := os.ReadDir(folder); len(left) > 0 {
		t.Errorf("%s was left", left[0].Name())
	}
}

// The fixtures are a base, and deltas of one fine-tune of it. The fingerprints are of the weights
// that the deltas gave when they were made.
func TestVersion1StillOpens(t *testing.T) {
	for name, wanted := range map[string]string{
		"1bit": "be51a82eb608397e", "2bit": "578dfe109911a7ff", "lossless": "86672b87edfa9e3c",
	} {
		settings := under("testdata/version1-" + name + ".delta")
		m, err := source.Open(t.Context(), "testdata/base.gguf", source.Options{Settings: settings})
		testenv.Must(t, err)
		if got, err := m.Fingerprint(t.Context(), 1); err != nil || got[7:23] != wanted {
			t.Errorf("%s gives %s, %v", name, got, err)
		}
		testenv.Must(t, m.Close())
	}
}
