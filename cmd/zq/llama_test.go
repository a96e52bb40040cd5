package main

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"path/filepath"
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

func needLlama(t *testing.T) {
	if testenv.LlamaLibrary() == "" && !llamacpp.Linked {
		t.Skip("there is no libllama: set ZQ_TEST_LLAMA_LIB")
	}
	testenv.Must(t, llamacpp.Load(testenv.LlamaLibrary()))
}

func needGPUs(t *testing.T, count int) []llamacpp.GPU {
	needLlama(t)
	gpus, err := llamacpp.GPUs()
	testenv.Must(t, err)
	if len(gpus) < count {
		t.Skipf("llama.cpp finds %d GPUs, and this needs %d", len(gpus), count)
	}
	return gpus
}

func globOne(t *testing.T, pattern string) string {
	paths, _ := filepath.Glob(pattern)
	if len(paths) != 1 {
		t.Fatalf("%s is %v", pattern, paths)
	}
	return paths[0]
}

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
	src.Meta.Delete("tokenizer.chat_template")   // or a release would want its answers to end
	src.Meta.Set("tokenizer.ggml.pre", "viking") // which only llama.cpp has the rules for
	src.Tensors = slices.DeleteFunc(src.Tensors, func(t *source.Tensor) bool {
		return t.Name == arch.Positions || slices.Contains(without, t.Name)
	})
	testenv.Must(t, src.Store(t.Context(), path))
	testenv.Must(t, src.Close())
}

func TestLlamaTakesAnUnknownArchitectureThroughEveryJob(t *testing.T) {
	needLlama(t)
	t.Chdir(t.TempDir())
	writeNeoX(t, "neox.gguf")
	zq(t, "run neox.gguf -p hello -n 4").exits(0, "computing with llama.cpp", "gptneox")
	zq(t, "run neox.gguf -p hello --engine zq").exits(exitError, "gptneox")
	zq(t, "imatrix neox.gguf -o neox.imatrix --chunks 4").exits(0)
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
	zq(t, "release neox.gguf -o out --types Q8_0,Q4_0 --chunks 4 --eval-chunks 1 --max-kld 0.5").exits(0)
	zq(t, "run -p hello -n 2", globOne(t, "out/*Q4_0.gguf")).exits(0, "computing with llama.cpp")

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
	needLlama(t)
	t.Chdir(t.TempDir())
	writeNeoX(t, "cut.gguf", "blk.1.ffn_up.weight")
	zq(t, "run cut.gguf -p x").exits(exitError, "llama.cpp rejects it", "blk.1.ffn_up.weight")
	writeNeoX(t, "neox.gguf")
	zq(t, "edit neox.gguf -o aborts.gguf --set gptneox.attention.head_count=3").exits(0)
	zq(t, "run aborts.gguf -p x").exits(exitError, "llama.cpp rejects it")
}

func TestLlamaAgreesWithOurEngine(t *testing.T) {
	needLlama(t)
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
	needLlama(t)
	inFolder(t, testmodel.Write(t, testmodel.Options{Config: map[string]any{
		"model_type": "mistral", "architectures": []string{"MistralForCausalLM"}, "sliding_window": 8,
	}}))
	zq(t, "eval model --chunks 1 --cross-check").exits(exitGate, "between llama.cpp and zq's engine")
	zq(t, "release model -o out --types Q8_0 --chunks 1 --llama-lib="+testenv.LlamaLibrary()).
		exits(exitGate, "fails --cross-check")
}

func TestLlamaCalibratesAsWeDo(t *testing.T) {
	needLlama(t)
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
	needLlama(t)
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

func TestLlamaOnAGPU(t *testing.T) {
	gpus := needGPUs(t, 1)
	device := " --device " + gpus[0].Kind
	inFolder(t, testmodel.Write(t, testmodel.Options{Width: 256, DType: "F16"}))
	zq(t, "info --devices").exits(0).prints(gpus[0].Name)
	zq(t, "eval model --chunks 1 --ctx 64 --cross-check"+device).exits(0)
	zq(t, "run model -p x -n 2"+device).exits(0, gpus[0].Name, "2 of 2 blocks")
	zq(t, "run model -p x -n 2 -ngl 2"+device).exits(0, "1 of 2 blocks")
	zq(t, "run model -p x"+device+":99").exits(exitError, "zq info --devices")
	zq(t, "imatrix model --chunks 1 --ctx 64 -o out"+device).exits(0)
}

func TestLlamaSplitsAModelAndGivesTheSameAnswer(t *testing.T) {
	gpus := needGPUs(t, 2)
	inFolder(t, testmodel.Write(t, testmodel.Options{Architecture: "qwen3_moe", Width: 256, DType: "F16"}))
	const run = "run model -p hello -n 6 --temp 0 --raw --device "
	want := zq(t, run+"cpu").exits(0).stdout
	for _, flags := range []string{"-sm layer", "-sm row", "-sm tensor", "--device-map 0:1,1:1", "--cpu-moe"} {
		if got := zq(t, run+gpus[0].Kind+" "+flags).exits(0, gpus[0].Name).stdout; got != want {
			t.Errorf("%s gives %q, and the CPU %q", flags, got, want)
		}
	}
}
