package eval

import (
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// digits returns a text in which each byte is a token, whose id is that byte.
func digits(count int) string {
	random, text := rand.New(rand.NewPCG(1, 1)), make([]byte, count)
	for i := range text {
		text[i] = "0123456789"[random.IntN(10)]
	}
	return string(text)
}

func run(t *testing.T, o Options) Result {
	t.Helper()
	result, err := Run(t.Context(), o)
	testenv.Must(t, err)
	return result
}

// bigram returns a model whose blocks add nothing, and its log probabilities after
// a token, which then follow from the embedding and the head alone.
func bigram(t *testing.T, seed uint64) (dir string, predict func(token byte) []float64) {
	const width = 64
	o := testmodel.Options{Layers: 1, Seed: seed, Edit: func(tensors map[string]*testmodel.Tensor) {
		clear(tensors["model.layers.0.self_attn.o_proj.weight"].Values)
		clear(tensors["model.layers.0.mlp.down_proj.weight"].Values)
	}}
	weights := testmodel.Weights(o)
	return testmodel.Write(t, o), func(token byte) []float64 {
		state := weights["model.embed_tokens.weight"].Values[int(token)*width:][:width]
		var squares, total float64
		for _, v := range state {
			squares += float64(v * v)
		}
		logs := make([]float64, testmodel.Tokens)
		for id := range logs {
			for i, scale := range weights["model.norm.weight"].Values {
				product := weights["lm_head.weight"].Values[id*width+i] * state[i] * scale
				logs[id] += float64(product) / math.Sqrt(squares/width+1e-5)
			}
			total += math.Exp(logs[id])
		}
		for id := range logs {
			logs[id] -= math.Log(total)
		}
		return logs
	}
}

func TestFiguresMatchTheirDefinitions(t *testing.T) {
	const length, scored = 202, 100
	model, predict := bigram(t, 1)
	base, predictBase := bigram(t, 2)
	text := digits(2 * length)
	var loss, baseLoss, largest float64
	var chunkKLD [2]float64
	for at := range text {
		if at%length < length/2 || at%length == length-1 {
			continue
		}
		q, p := predict(text[at]), predictBase(text[at])
		loss, baseLoss = loss-q[text[at+1]], baseLoss-p[text[at+1]]
		var divergence float64
		for id := range p {
			divergence += math.Exp(p[id]) * (p[id] - q[id])
		}
		chunkKLD[at/length] += divergence / scored
		largest = max(largest, divergence)
	}
	r := run(t, Options{Model: model, Base: base, Text: testenv.WriteFile(t, "a.txt", text), Context: length})
	for name, pair := range map[string][2]float64{
		"ppl": {r.PPL, math.Exp(loss / 2 / scored)}, "base_ppl": {*r.BasePPL, math.Exp(baseLoss / 2 / scored)},
		"kld_mean":   {*r.KLDMean, (chunkKLD[0] + chunkKLD[1]) / 2},
		"kld_stderr": {*r.KLDStderr, math.Abs(chunkKLD[0]-chunkKLD[1]) / 2},
		"kld_max":    {*r.KLDMax, largest}, "kld_p99": {*r.KLDP99, largest}, // a tenth of the tokens share the largest
		"tokens": {float64(r.Tokens), 2 * scored}, "chunks": {float64(r.Chunks), 2},
	} {
		if !(math.Abs(pair[0]/pair[1]-1) < 2e-3) {
			t.Errorf("%s is %g, want %g", name, pair[0], pair[1])
		}
	}
	if len(r.Results) != 1 || r.Results[0] != r.Row || r.Verdict != "" {
		t.Errorf("the rows are %+v and the verdict %q", r.Results, r.Verdict)
	}
}

func TestModelAgainstItselfIsExactlyZero(t *testing.T) {
	for _, architecture := range []string{"llama", "qwen3", "gpt2"} {
		model := testmodel.Write(t, testmodel.Options{Architecture: architecture, DType: "BF16"})
		text := testenv.WriteFile(t, "a.txt", digits(200))
		r := run(t, Options{Model: model, Base: model, Text: text, Context: 64, MaxKLD: new(0.0)})
		if *r.KLDMean != 0 || *r.KLDMax != 0 || *r.KLDP99 != 0 || *r.KLDStderr != 0 ||
			*r.Top1Agreement != 1 || *r.BasePPL != r.PPL || r.Verdict != "pass" {
			t.Errorf("%s: KLD %g, at most %g, verdict %q", architecture, *r.KLDMean, *r.KLDMax, r.Verdict)
		}
	}
}

func TestGateVerdicts(t *testing.T) {
	o := Options{
		Model: testmodel.Write(t, testmodel.Options{}), Base: testmodel.Write(t, testmodel.Options{Seed: 1}),
		Text: testenv.WriteFile(t, "a.txt", digits(40)), Context: 32,
	}
	r := run(t, o)
	if r.KLDStderr != nil || r.PPLStderr != nil {
		t.Error("one chunk has a standard error")
	}
	for limit, want := range map[float64]string{
		0: "fail", math.Nextafter(*r.KLDMean, 0): "fail", *r.KLDMean: "pass", 100: "pass",
	} {
		o.MaxKLD = &limit
		if run(t, o).Verdict != want {
			t.Errorf("a limit of %g on %g is no %s", limit, *r.KLDMean, want)
		}
	}
	o.MaxKLD = new(math.NaN())
	_, err := Run(t.Context(), o)
	testenv.WantError(t, err, "--max-kld")

	o.MaxKLD = new(100.0)
	o.Model = testmodel.Write(t, testmodel.Options{Edit: func(tensors map[string]*testmodel.Tensor) {
		tensors["lm_head.weight"].Values[0] = float32(math.NaN())
	}})
	_, err = Run(t.Context(), o)
	testenv.WantError(t, err, "not finite", "output.weight")
}

func TestThePercentileGateCatchesATailThatTheMeanHides(t *testing.T) {
	model, predict := bigram(t, 1)
	base, predictBase := bigram(t, 2)
	var divergences []float64
	for _, digit := range []byte("0123456789") {
		q, p := predict(digit), predictBase(digit)
		var divergence float64
		for id := range p {
			divergence += math.Exp(p[id]) * (p[id] - q[id])
		}
		divergences = append(divergences, divergence)
	}
	// A tenth of the tokens have the largest divergence, so it is the percentile too.
	tail := slices.Max(divergences)
	o := Options{Model: model, Base: base, Text: testenv.WriteFile(t, "a.txt", digits(404)), Context: 202}
	o.MaxKLD, o.MaxKLDP99 = new(0.99*tail), new(0.99*tail)
	r := run(t, o)
	if r.Verdict != "fail" || len(r.Failures) != 1 || !strings.Contains(r.Failures[0], "above --max-kld-p99") {
		t.Errorf("just below the tail, the verdict is %q: %q", r.Verdict, r.Failures)
	}
	o.MaxKLDP99 = new(1.01 * tail)
	if r := run(t, o); r.Verdict != "pass" {
		t.Errorf("just above the tail, the verdict is %q: %q", r.Verdict, r.Failures)
	}
	o.Base, o.MaxKLD = "", nil
	_, err := Run(t.Context(), o)
	testenv.WantError(t, err, "--max-kld-p99", "--base")
}

func TestOtherVocabularyIsRefused(t *testing.T) {
	renamed := testmodel.Write(t, testmodel.Options{})
	path := filepath.Join(renamed, "tokenizer.json")
	data, err := os.ReadFile(path)
	testenv.Must(t, err)
	swapped := strings.NewReplacer(`"A": 65`, `"A": 66`, `"B": 66`, `"B": 65`).Replace(string(data))
	if bytes.Equal(data, []byte(swapped)) {
		t.Fatal("the vocabulary was not changed")
	}
	testenv.Must(t, os.WriteFile(path, []byte(swapped), 0o644))
	for _, base := range []string{renamed, testmodel.Write(t, testmodel.Options{Vocabulary: 352})} {
		_, err := Run(t.Context(), Options{Model: testmodel.Write(t, testmodel.Options{}), Base: base})
		testenv.WantError(t, err, "different vocabularies", "--base")
	}
}

func memory() (s runtime.MemStats) {
	runtime.GC()
	runtime.ReadMemStats(&s)
	return s
}

func TestMoreThan2To31LogitsAreScoredInLittleMemory(t *testing.T) {
	if testing.Short() || simd.Current() == simd.Go {
		t.Skip("a billion logits are too slow for -short, or without vector kernels")
	}
	const vocabulary, length = 1 << 17, 1<<14 + 2
	model := testmodel.Write(t, testmodel.Options{
		Width: 4, Heads: 1, Layers: 1, Vocabulary: vocabulary, Context: length, Tied: true,
		Edit: func(tensors map[string]*testmodel.Tensor) { clear(tensors["model.norm.weight"].Values) },
	})
	before := memory().TotalAlloc
	r := run(t, Options{Model: model, Text: testenv.WriteFile(t, "a.txt", digits(length)), Context: length})
	if allocated := memory().TotalAlloc - before; allocated > 400<<20 {
		t.Errorf("%d MiB were allocated, where the scored logits alone are 4096", allocated>>20)
	}
	// With a final norm of zero, all tokens are equally likely.
	if r.Tokens != length/2-1 || math.Abs(r.PPL/vocabulary-1) > 1e-4 {
		t.Errorf("the perplexity of %d tokens is %g, want %d", r.Tokens, r.PPL, vocabulary)
	}
}

func TestMemoryDoesNotGrowWithTheTextAndNoFileIsWritten(t *testing.T) {
	small := testmodel.Options{Width: 16, Heads: 1, Layers: 1}
	o := Options{Model: testmodel.Write(t, small), Context: 64}
	small.Seed = 1
	o.Base = testmodel.Write(t, small)
	var words strings.Builder
	for i, digit := range digits(160_000) {
		words.WriteRune(digit)
		if i%2 == 1 {
			words.WriteByte('\n')
		}
	}
	o.Text = testenv.WriteFile(t, "a.txt", words.String())
	empty := t.TempDir()
	t.Chdir(empty)
	for _, name := range []string{"TMPDIR", "TMP"} {
		t.Setenv(name, empty)
	}
	// Both samples are at the last step of a group of chunks, where the same buffers are live.
	const stepsPerGroup = 3 * 64
	var early, late int64
	o.Progress = func(e job.Event) {
		switch e.Done {
		case 8 * stepsPerGroup:
			early = int64(memory().HeapAlloc)
		case 56 * stepsPerGroup:
			late = int64(memory().HeapAlloc)
			if files, _ := os.ReadDir(empty); len(files) > 0 {
				t.Errorf("the run wrote %v", files)
			}
		}
	}
	run(t, o)
	// Keeping just the id of each token between the samples would take 768 KiB.
	if early == 0 || late == 0 || late-early > 300<<10 {
		t.Errorf("the heap went from %d to %d bytes", early, late)
	}
}

func TestASavedBaseKeepsTheCapOnItsLogits(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{Architecture: "gemma4_text"})
	saved, text := filepath.Join(t.TempDir(), "base.gguf"), testenv.WriteFile(t, "a.txt", digits(100))
	live := run(t, Options{Model: model, Base: model, SaveBase: saved, Text: text, Context: 50, ByLayer: true})
	again := run(t, Options{Model: model, Base: saved})
	if *again.KLDMean > 1e-7 || *again.BasePPL != *live.BasePPL {
		t.Errorf("the model is %g from its own saved pass, whose perplexity is %g and not %g",
			*again.KLDMean, *again.BasePPL, *live.BasePPL)
	}
}
