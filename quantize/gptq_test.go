package quantize

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// short has chunks of 64 tokens, which keeps these tests quick.
func short(o testmodel.Options) testmodel.Options {
	o.Context = 64
	return o
}

func TestGPTQLosesLessOnHeldOutText(t *testing.T) {
	for _, o := range []testmodel.Options{
		{}, {Architecture: "qwen2", Tied: true}, {Architecture: "qwen3"}, {Architecture: "gpt2", Tied: true},
		{Architecture: "granite", Tied: true},
	} {
		task := Options{Model: testmodel.Write(t, short(o)), Type: "Q4_0", Mix: "stock", Chunks: 24, Method: "rtn"}
		plain := quantize(t, task)
		for _, task.Method = range []string{"gptq", "best"} {
			out := quantize(t, task)
			alike := slices.EqualFunc(out.Tensors, plain.Tensors, func(a, b Tensor) bool { return a.Type == b.Type })
			if !(out.Check.KLDMean < 0.85*plain.Check.KLDMean) || !alike || out.Method != task.Method {
				t.Errorf("%q: %s gives a KLD of %g in %d bytes, and rtn %g in %d",
					o.Architecture, out.Method, out.Check.KLDMean, out.Bytes, plain.Check.KLDMean, plain.Bytes)
			}
		}
	}
}

func TestAnMTPHeadIsCalibratedAndKeepsItsStockTypes(t *testing.T) {
	model := testmodel.Write(t, short(testmodel.Options{Architecture: "qwen3_5_text"}))
	o := Options{Model: model, Type: "Q5_1", Chunks: 6}
	best := quantize(t, o)
	o.Method = "rtn"
	plain := quantize(t, o)
	layers, _ := plain.meta.Int("qwen35.block_count")
	for _, name := range []string{"nextn.eh_proj", "ffn_down"} {
		name = fmt.Sprintf("blk.%d.%s.weight", layers-1, name)
		if best.typeOf(name) != plain.typeOf(name) || bytes.Equal(best.data[name], plain.data[name]) {
			t.Errorf("%s is %s, or is rounded as under rtn", name, best.typeOf(name))
		}
	}
	if strings.Contains(plain.said, "no entry") || !(best.Check.KLDMean < plain.Check.KLDMean) {
		t.Errorf("the KLD is %g, and under rtn %g: %s", best.Check.KLDMean, plain.Check.KLDMean, plain.Notes)
	}
}

func TestGPTQBytesDoNotDependOnThreadsOrMemory(t *testing.T) {
	model := testmodel.Write(t, short(wide))
	o := Options{Model: model, Type: "Q3_K_M", Method: "best", Fold: true, Chunks: 5, NoEval: true}
	o.Threads = 1
	want := testenv.ReadFile(t, quantize(t, o).Output)
	o.Threads, o.Memory = 3, 2_400_000 // two chunks of each stream stay in memory
	if !bytes.Equal(testenv.ReadFile(t, quantize(t, o).Output), want) {
		t.Error("the bytes differ")
	}
}

// interrupt runs o until a share of the blocks is done.
func interrupt(t *testing.T, o Options, share float64) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	o.Progress = func(e job.Event) {
		if e.Stage == "quantizing" && float64(e.Done) > share*float64(e.Total) {
			cancel()
		}
	}
	if _, err := Run(ctx, o); !errors.Is(err, context.Canceled) {
		t.Fatalf("an interrupted run gave %v", err)
	}
	wantFiles(t, filepath.Dir(o.Output), "out.gguf"+workSuffix)
}

func TestResumeGivesTheSameBytes(t *testing.T) {
	model := testmodel.Write(t, short(testmodel.Options{Layers: 4}))
	o := Options{Model: model, Type: "Q4_0", Method: "best", Chunks: 4, NoEval: true}
	want := testenv.ReadFile(t, quantize(t, o).Output)
	for name, c := range map[string]struct {
		before  func(o Options)
		resumes bool
	}{
		"interrupted twice": {func(o Options) {
			interrupt(t, o, 0.3)
			interrupt(t, o, 0.8)
		}, true},
		"a flipped byte": {func(o Options) {
			interrupt(t, o, 0.8)
			path := filepath.Join(o.Output+workSuffix, "block-1.part")
			data := testenv.ReadFile(t, path)
			data[len(data)-100] ^= 1
			testenv.Must(t, os.WriteFile(path, data, 0o644))
		}, true},
		"other text": {func(o Options) {
			o.Chunks = 3
			interrupt(t, o, 0.8)
		}, false},
		"other weights": {func(o Options) {
			o.Model = testmodel.Write(t, short(testmodel.Options{Layers: 4, Seed: 9}))
			interrupt(t, o, 0.8)
		}, false},
	} {
		var said string
		o.Output = filepath.Join(t.TempDir(), "out.gguf")
		o.Progress = func(e job.Event) { said += e.Stage + e.Message }
		c.before(o)
		_, err := Run(t.Context(), o)
		testenv.Must(t, err)
		wantFiles(t, filepath.Dir(o.Output), "out.gguf")
		resumed := strings.Contains(said, "going on")
		redone := strings.Contains(said, "weighing")
		if !bytes.Equal(testenv.ReadFile(t, o.Output), want) || resumed != c.resumes || redone == c.resumes {
			t.Errorf("%s: the bytes differ, or the work was wrongly reused or redone", name)
		}
	}
}

func TestImatrixGivesTheFullMethod(t *testing.T) {
	model, text := testmodel.Write(t, short(testmodel.Options{})), sampleText(t)
	given := makeImatrix(t, model, text)
	o := Options{Model: model, Type: "Q4_0", Method: "gptq", Chunks: 6, NoEval: true}
	builtIn := quantize(t, o)
	o.Calibration = text
	direct := quantize(t, o)
	o.Calibration, o.Imatrix = "", given
	if !quantize(t, o).sameTensors(direct.content) {
		t.Error("the stored tokens give other tensors than their text")
	}
	for why, edit := range map[string]func(*imatrixfile.Matrix){
		"stores no tokens":   func(m *imatrixfile.Matrix) { m.Tokens = nil },
		"another vocabulary": func(m *imatrixfile.Matrix) { m.Vocabulary = "sha256:0" },
	} {
		m, err := imatrixfile.Read(given)
		testenv.Must(t, err)
		edit(m)
		o.Imatrix = filepath.Join(t.TempDir(), "edited.gguf")
		testenv.Must(t, m.WriteGGUF(o.Imatrix))
		out := quantize(t, o)
		out.wantSaid(t, "blended", why)
		if out.sameTensors(builtIn.content) || !strings.Contains(out.Importance, "built-in") {
			t.Errorf("%s: the imatrix had no effect, or the text was %q", why, out.Importance)
		}
	}
}

func TestGPTQSurvivesDeadChannelsAndRefusesAnInfinity(t *testing.T) {
	edited := func(edit func(map[string]*testmodel.Tensor)) Options {
		model := testmodel.Write(t, short(testmodel.Options{Edit: edit}))
		return Options{Model: model, Type: "Q4_0", Method: "best", Fold: true, Chunks: 1}
	}
	dead := edited(func(tensors map[string]*testmodel.Tensor) {
		clear(tensors["model.layers.0.input_layernorm.weight"].Values[:40])
		clear(tensors["model.layers.1.post_attention_layernorm.weight"].Values)
		clear(tensors["model.layers.0.mlp.down_proj.weight"].Values)
	})
	if out := quantize(t, dead); !(out.Check.KLDMean < 0.2) {
		t.Errorf("dead channels and one chunk of text give a KLD of %g", out.Check.KLDMean)
	}
	broken := edited(func(tensors map[string]*testmodel.Tensor) {
		tensors["model.layers.1.mlp.up_proj.weight"].Values[7] = float32(math.Inf(1))
	})
	broken.Fold = false
	for _, broken.Method = range []string{"gptq", "best"} {
		refused(t, broken, "blk.1.")
	}
}

func TestFoldMendsOutlierChannels(t *testing.T) {
	outliers := func(tensors map[string]*testmodel.Tensor) { // the function stays the same
		for name, tensor := range tensors {
			for i := 3; i < len(tensor.Values); i += 32 {
				if strings.HasSuffix(name, "post_attention_layernorm.weight") {
					tensor.Values[i] *= 16
				} else if strings.HasSuffix(name, "gate_proj.weight") || strings.HasSuffix(name, "up_proj.weight") {
					tensor.Values[i] /= 16
				}
			}
		}
	}
	for _, o := range []testmodel.Options{{Biases: true}, {Architecture: "qwen3", Tied: true}} {
		o.Edit = outliers
		task := Options{
			Model: testmodel.Write(t, short(o)), Type: "Q5_1", Chunks: 8, Method: "rtn",
			TensorTypes: []string{"embd|output|attn|down=f32"},
		}
		plain := quantize(t, task)
		task.Method = "AWQ"
		out := quantize(t, task)
		out.wantSaid(t, "adapters")
		kind, _ := out.meta.String(source.TransformKindKey)
		if !(out.Check.KLDMean < 0.7*plain.Check.KLDMean) || kind == "" || !out.Folded {
			t.Errorf("%q: folding takes the KLD from %g to %g, and records %q",
				o.Architecture, plain.Check.KLDMean, out.Check.KLDMean, kind)
		}
	}
}

func TestABadlyDamagedFileIsKeptOutUnlessAllowed(t *testing.T) {
	model := testmodel.Write(t, testmodel.Fragile)
	o := Options{Model: model, Type: "Q2_K", Pure: true, NoCalibration: true}
	refused(t, o, "badly damaged", "--allow-damaged")

	o.Output = testenv.WriteFile(t, "older.gguf", "older")
	result, err := Run(t.Context(), o)
	if !errors.Is(err, ErrDamaged) || result.Check.KLDMean < 1 || string(testenv.ReadFile(t, o.Output)) != "older" {
		t.Errorf("the older file is replaced, or the result is %+v, %v", result.Check, err)
	}

	o.NoEval = true
	quantize(t, o)
	o.NoEval, o.AllowDamaged = false, true
	out := quantize(t, o)
	out.wantSaid(t, "BADLY DAMAGED")
	sound, err := eval.Run(t.Context(), eval.Options{Model: out.Output, Base: model, Chunks: checkChunks})
	if err != nil || *sound.KLDMean < 1 {
		t.Errorf("eval gives %v, %v", sound.KLDMean, err)
	}
}

// With little memory, a pass takes a few experts, and reads only their tokens from the disk.
func TestExpertsOfSeveralStreamsGetTheSameBytesAFewAtATime(t *testing.T) {
	model := testmodel.Write(t, short(testmodel.Options{Architecture: "deepseek_v4"}))
	o := Options{Model: model, Type: "Q4_0", Method: "gptq", Chunks: 4, NoEval: true}
	want := quantize(t, o)
	o.Memory = 50_000
	if !quantize(t, o).sameTensors(want.content) {
		t.Error("the bytes differ")
	}
}

func TestTheClosingCheckHasTheRoundingsMemory(t *testing.T) {
	const columns = 1024
	model := testmodel.Write(t, short(testmodel.Options{Layers: 1, FeedForward: columns}))
	liveInCheck := func(method string) (live int64) {
		o := Options{Model: model, Type: "Q4_0", Method: method, Chunks: 2, Output: filepath.Join(t.TempDir(), "out")}
		o.Progress = func(e job.Event) {
			if e.Stage == "evaluating" && live == 0 {
				var stats runtime.MemStats
				runtime.GC()
				runtime.ReadMemStats(&stats)
				live = int64(stats.HeapAlloc)
			}
		}
		_, err := Run(t.Context(), o)
		testenv.Must(t, err)
		return live
	}
	plain, rounded := liveInCheck("rtn"), liveInCheck("gptq")
	if factor := int64(4 * columns * columns); plain == 0 || rounded > plain+factor {
		t.Errorf("the heap has %d bytes after gptq, and %d after rtn", rounded, plain)
	}
}
