package gputest

import (
	"context"
	"encoding/json"
	"math"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
	"github.com/zenlm/zq/quantize/delta"
	"github.com/zenlm/zq/serve"
)

// spread uses every GPU, and leaves the first block on the CPU.
var spread = job.Settings{Threads: 2, Device: "cuda", DeviceMap: []string{"auto"}, GPULayers: new(2)}

func TestImportanceMatchesTheCPUs(t *testing.T) {
	gpus(t)
	model := testmodel.Write(t, testmodel.Options{Architecture: "qwen3_moe", Layers: 3})
	compute := func(s job.Settings) (sums []float32) {
		path := filepath.Join(t.TempDir(), "imatrix.gguf")
		must(imatrix.Run(t.Context(), imatrix.Options{Settings: s, Model: model, Output: path, Context: 16, Chunks: 2}))
		for _, e := range must(imatrixfile.Read(path)).Entries {
			sums = append(sums, e.Sums...)
		}
		return sums
	}
	agree(t, "the sums", compute(spread), compute(onCPU), 1e-3)
}

func TestQuantizeAndEvaluate(t *testing.T) {
	gpus(t)
	model := testmodel.Write(t, testmodel.Options{Context: 32})
	measure := func(s job.Settings, path string) eval.Result {
		return must(eval.Run(t.Context(), eval.Options{Settings: s, Model: path, Base: model, Chunks: 4}))
	}
	best := func(s job.Settings) string {
		return must(quantize.Run(t.Context(), quantize.Options{
			Settings: s, Model: model, Output: filepath.Join(t.TempDir(), "q.gguf"),
			Type: "Q4_0", Chunks: 8, NoEval: true,
		})).Output
	}
	sums, comparisons, path := rig.count("add_rounded_product"), rig.count("compare"), best(onGPU)
	got, same, want := measure(onGPU, path), measure(onCPU, path), measure(onCPU, best(onCPU))
	if !(math.Abs(*got.KLDMean / *same.KLDMean - 1) < 0.1 && math.Abs(*got.BasePPL / *same.BasePPL - 1) < 1e-3 &&
		*same.KLDMean < 1.3**want.KLDMean) {
		t.Errorf("the GPU's file scores %g there and %g on the CPU, and the CPU's file %g",
			*got.KLDMean, *same.KLDMean, *want.KLDMean)
	}
	if target == "rig" && (rig.count("add_rounded_product") == sums || rig.count("compare") == comparisons) {
		t.Error("the covariances or the divergences are not taken on the GPU")
	}
}

type completion struct {
	Choices []struct{ Text string }
	Usage   struct {
		Details struct {
			Cached int `json:"cached_tokens"`
		} `json:"prompt_tokens_details"`
	}
}

// complete starts a server, and returns its answer to each pair of a model and a prompt.
func complete(t *testing.T, o serve.Options, pairs ...string) (answers []completion) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	done := make(chan struct{})
	o.Address, o.Alias, o.Context, o.Ready = "127.0.0.1:0", "base", 256, func(url string) {
		go func() {
			defer cancel()
			defer http.DefaultClient.CloseIdleConnections()
			for ; len(pairs) > 0; pairs = pairs[2:] {
				body := must(json.Marshal(map[string]any{
					"model": pairs[0], "prompt": pairs[1], "temperature": 0, "max_tokens": 5,
				}))
				response := must(http.Post(url+"/v1/completions", "application/json", strings.NewReader(string(body))))
				var c completion
				if err := json.NewDecoder(response.Body).Decode(&c); err != nil || len(c.Choices) != 1 {
					t.Errorf("the answer is %s: %v", response.Status, err)
					c.Choices = make([]struct{ Text string }, 1)
				}
				answers, _ = append(answers, c), response.Body.Close()
			}
			close(done)
		}()
	}
	_, err := serve.Run(ctx, o)
	testenv.Must(t, err)
	<-done
	return answers
}

func TestServeWithPagesInMemoryAndOnDisk(t *testing.T) {
	gpus(t)
	for _, architecture := range []string{"llama", "qwen3_5_text"} {
		t.Run(architecture, func(t *testing.T) {
			testPrefixCache(t, testmodel.Write(t, testmodel.Options{Architecture: architecture, Layers: 3}))
		})
	}
}

func testPrefixCache(t *testing.T, model string) {
	o := serve.Options{Settings: spread, Models: []string{model}, DiskFolder: t.TempDir()}
	prompt := strings.Repeat("zq9 ", 20)
	answers := append(complete(t, o, "base", prompt, "base", prompt), complete(t, o, "base", prompt)...)
	o.Settings = onCPU
	answers = append(answers, complete(t, o, "base", prompt)...)
	for i, cached := range []bool{false, true, true, false} {
		a := answers[i]
		if a.Choices[0] != answers[0].Choices[0] || a.Choices[0].Text == "" || a.Usage.Details.Cached >= 64 != cached {
			t.Errorf("answer %d is %+v, and the first %+v", i, a, answers[0])
		}
	}
}

func TestServeADeltaBesideItsBase(t *testing.T) {
	gpus(t)
	shape, path := testmodel.Options{Context: 256}, filepath.Join(t.TempDir(), "tuned.zqd")
	base := testmodel.Write(t, shape)
	must(delta.Run(t.Context(), delta.Options{
		Base: base, Fine: testmodel.Tuned(t, shape, 5), Output: path, Chunks: 2, NoEval: true,
	}))
	o := serve.Options{
		Settings: onCPU, Models: []string{base},
		Variants: map[string]job.Adapter{"tuned": {Path: path, Delta: true}},
	}
	want := complete(t, o, "base", "Hello", "tuned", "Hello")
	o.Settings = onGPU
	for i, got := range complete(t, o, "base", "Hello", "tuned", "Hello") {
		if got.Choices[0] != want[i].Choices[0] {
			t.Errorf("answer %d is %q, and on the CPU %q", i, got.Choices[0], want[i].Choices[0])
		}
	}
}
