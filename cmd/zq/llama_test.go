//go:build llama

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/bench"
	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/kernelbench"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/quantize"
	"github.com/zenlm/zq/serve"
)

// writeNeoX makes a GPT-NeoX of a GPT-2's tensors, but for those that are left out.
func writeNeoX(t *testing.T, path string, without ...string) {
	checkpoint := testmodel.Write(t, testmodel.Options{Architecture: "gpt2", Width: 128})
	src, err := source.Open(t.Context(), checkpoint, source.Options{})
	testenv.Must(t, err)
	for _, key := range src.Meta.Keys() {
		if value, _ := src.Meta.Get(key); strings.HasPrefix(key, "gpt2.") {
			src.Meta.Delete(key)
			src.Meta.Set("gptneox"+key[len("gpt2"):], value)
		}
	}
	src.Meta.Set("general.architecture", "gptneox")
	src.Meta.Set("gptneox.use_parallel_residual", true)
	src.Meta.Set("tokenizer.ggml.pre", "viking") // which only llama.cpp has the rules for
	src.Tensors = slices.DeleteFunc(src.Tensors, func(t *source.Tensor) bool {
		return t.Name == arch.Positions || slices.Contains(without, t.Name)
	})
	testenv.Must(t, src.Store(t.Context(), path))
	testenv.Must(t, src.Close())
}

func TestLlamaTakesAnUnknownArchitectureThroughEveryJob(t *testing.T) {
	t.Chdir(t.TempDir())
	writeNeoX(t, "neox.gguf")
	zq(t, "run neox.gguf -p hello -n 4").exits(0, "computing with llama.cpp", "gptneox")
	zq(t, "run neox.gguf -p hello --engine zq").exits(exitError, "gptneox")
	zq(t, "imatrix neox.gguf -o neox.imatrix --chunks 8").exits(0)
	made := func(flags string) quantize.Result {
		return result[quantize.Result](zq(t, "quantize neox.gguf --json --type Q4_0 --imatrix neox.imatrix "+flags))
	}
	nearest, fed := made("-o rtn.gguf --method rtn"), made("-o gptq.gguf")
	made("-o cramped.gguf --memory 1 --no-eval")
	if fed.Method != "gptq" || !(fed.Check.KLDMean < 0.9*nearest.Check.KLDMean) {
		t.Errorf("%s loses %g, and rtn %g", fed.Method, fed.Check.KLDMean, nearest.Check.KLDMean)
	}
	if !bytes.Equal(testenv.ReadFile(t, "gptq.gguf"), testenv.ReadFile(t, "cramped.gguf")) {
		t.Error("the bytes depend on --memory")
	}
	zq(t, "quantize neox.gguf --method best").exits(exitError, "--method gptq")
	zq(t, "eval gptq.gguf --base neox.gguf --chunks 2 --max-kld 0.5").exits(0).prints("pass")
	zq(t, "eval gptq.gguf --base neox.gguf --chunks 2 --by-layer").exits(exitError, "own engine")

	ctx, stop := context.WithCancel(t.Context())
	options := serve.Options{Models: []string{"gptq.gguf"}, Address: "127.0.0.1:0"}
	options.Ready = func(url string) {
		go func() {
			defer stop()
			var answer struct{ Usage map[string]any }
			body := strings.NewReader(`{"prompt": "a", "max_tokens": 5, "ignore_eos": true}`)
			response, err := http.Post(url+"/v1/completions", "application/json", body)
			if err == nil {
				defer func() { _ = response.Body.Close() }()
				err = json.NewDecoder(response.Body).Decode(&answer)
			}
			if err != nil || answer.Usage["completion_tokens"] != 5.0 {
				t.Errorf("the server answers %v, %v", answer, err)
			}
		}()
	}
	_, err := serve.Run(ctx, options)
	testenv.Must(t, err)
}

func TestLlamaRejectsAFileWithAnError(t *testing.T) {
	t.Chdir(t.TempDir())
	writeNeoX(t, "cut.gguf", "blk.1.ffn_up.weight")
	zq(t, "run cut.gguf -p x").exits(exitError, "llama.cpp rejects it", "blk.1.ffn_up.weight")
	writeNeoX(t, "neox.gguf")
	zq(t, "edit neox.gguf -o aborts.gguf --set gptneox.attention.head_count=3").exits(0)
	zq(t, "run aborts.gguf -p x").exits(exitError, "llama.cpp rejects it")
}

func TestLlamaAgreesWithOurEngine(t *testing.T) {
	for _, architecture := range append([]string{"llama", "qwen3", "gpt2", "bert"}, testmodel.Unusual...) {
		o := testmodel.ForLlama(architecture)
		o.DType = "F16"
		if architecture == "deepseek_v3" { // where rounding changes a route
			o.DType = "F32"
		}
		inFolder(t, testmodel.Write(t, o))
		c := result[eval.Result](zq(t, "eval model --base model --chunks 1 --cross-check --json")).CrossChecks
		if len(c) != 1 || !(c[0].Value < 1e-4) {
			t.Errorf("%s: %+v", architecture, c)
		}
	}
}

func TestLlamaFailsTheCrossCheckOnAKeyThatItIgnores(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Architecture: "gemma3_text", Layers: 6}))
	zq(t, "eval model --chunks 1 --cross-check").exits(exitGate, "between llama.cpp and zq's engine")
	zq(t, "release model -o out --types Q8_0 --chunks 1").exits(exitGate, "fails --cross-check")
}

func TestLlamaCalibratesAsWeDo(t *testing.T) {
	for _, architecture := range []string{"llama", "qwen3_moe"} {
		inFolder(t, testmodel.Write(t, testmodel.Options{Architecture: architecture}))
		var matrices []*imatrixfile.Matrix
		for _, name := range []string{engine.Own, engine.Llama} {
			zq(t, "imatrix model --chunks 2 --engine", name, "-o", name).exits(0)
			m, err := imatrixfile.Read(name)
			testenv.Must(t, err)
			matrices = append(matrices, m)
		}
		for _, want := range matrices[0].Entries {
			got := matrices[1].Entry(want.Name)
			near := func(a, b float32) bool { return max(a-b, b-a) <= 0.02*b }
			if got == nil || !slices.EqualFunc(got.Sums, want.Sums, near) {
				t.Errorf("%s: %s differs", architecture, want.Name)
			}
		}
	}
}

func TestLlamaBenches(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	rows := result[[]bench.Row](zq(t, "bench model --engine llama -p 8 -n 4 -r 2 --streams 1,2 --json"))
	if len(rows) < 2 || rows[0].Engine != engine.Llama {
		t.Errorf("got %+v", rows)
	}
	const kernels = "bench kernels --engine llama --type Q4_K --matrix 256x256 --tokens 1,8 -r 1 --json"
	if r := result[kernelbench.Result](zq(t, kernels)); len(r.Results) != 2 || r.Kernels != "ggml" {
		t.Errorf("got %+v", r)
	}
}

func TestLlamaOnMetal(t *testing.T) {
	if _, _, err := llamacpp.Metal(); err != nil {
		t.Skip(err)
	}
	inFolder(t, testmodel.Write(t, testmodel.Options{Width: 256, DType: "F16"}))
	zq(t, "eval model --chunks 1 --cross-check --device metal").exits(0)
	zq(t, "imatrix model --chunks 1 -o out --device metal").exits(0)
	zq(t, "bench kernels --device metal --type Q4_K --matrix 256x256 -r 1").exits(0)
}
