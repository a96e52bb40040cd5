package engine

import (
	"context"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func nextTokens(tokens []int32) []int32 { return slices.Concat(tokens[1:], tokens[:1]) }

func softmax(logits []float64) []float64 {
	p, total := make([]float64, len(logits)), 0.0
	for _, v := range logits {
		total += math.Exp(v)
	}
	for i, v := range logits {
		p[i] = math.Exp(v) / total
	}
	return p
}

func near(got float32, want, tolerance float64) bool {
	return math.Abs(float64(got)-want) <= tolerance*math.Abs(want)
}

// stretch is the direction in which the tests move a matrix: each column grows by
// a share of its own. The order of the rows, which conversion changes, is then of no account.
func stretch(column int) float64 { return math.Sin(float64(column * column)) }

// plainSlopes returns the loss's slope along stretch for each matrix, by its GGUF
// name, from central differences of the plain transformer.
func plainSlopes(o testmodel.Options, spec *arch.Spec, tokens []int32) map[string]float64 {
	p := plain{testmodel.Weights(o), spec, o.Architecture == "gpt2"}
	embedding, layers, roles := "embed_tokens", "layers", map[string]string{
		"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
		"attn_output": "self_attn.o_proj",
		"ffn_gate":    "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
	}
	if p.gpt2 {
		embedding, layers, roles = "wte", "h", map[string]string{
			"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj",
		}
	}
	table := p.tensor(embedding + ".weight")
	if o.Tied { // the head stays as it is
		p.tensors["lm_head.weight"] = &testmodel.Tensor{Values: table.Values}
	}
	slope := func(t *testmodel.Tensor, transposed bool) (slope float64) {
		const step = 1e-3
		original := t.Values
		for _, sign := range []float64{-1, 1} {
			t.Values = slices.Clone(original)
			for i, v := range original {
				column := i % t.Shape[1]
				if transposed {
					column = i / t.Shape[1]
				}
				t.Values[i] = float32(float64(v) * (1 + sign*step*stretch(column)))
			}
			logits := plainLogits(p.tensors, o.Architecture, spec, tokens)
			for position, label := range nextTokens(tokens) {
				slope -= math.Log(softmax(logits[position])[label]) / (2 * sign * step)
			}
		}
		t.Values = original
		return slope
	}
	slopes := map[string]float64{arch.Embedding: slope(table, false)}
	for layer := range spec.Layers {
		for role, name := range roles {
			stored := fmt.Sprintf("%s.%d.%s.weight", layers, layer, name)
			slopes[fmt.Sprintf("blk.%d.%s.weight", layer, role)] = slope(p.tensor(stored), p.gpt2)
		}
	}
	return slopes
}

// trace is what Backward shows of its last chunk.
type trace struct {
	Sensitivity
	inputs, gradients map[string][]float32
}

func traceBackward(t *testing.T, m *Model, tokens []int32, fast bool) trace {
	t.Helper()
	r := trace{inputs: map[string][]float32{}, gradients: map[string][]float32{}}
	longer := slices.Concat(tokens, tokens[:9]) // goes first, and leaves the buffers dirty
	r.Sensitivity = must(m.Native().Backward(t.Context(), [][]int32{longer, tokens}, BackwardOptions{
		Labels: [][]int32{longer, nextTokens(tokens)}, Fast: fast,
		Observe: func(names []string, inputs []Input) {
			for _, name := range names {
				r.inputs[name] = slices.Clone(inputs[0].X)
			}
		},
		Gradient: func(chunk int, name string, g []float32) {
			if chunk == 1 {
				r.gradients[name] = slices.Clone(g)
			}
		},
	}))[1]
	return r
}

// slope returns the loss's slope along stretch, and the root of the sum of its terms' squares.
func (r trace) slope(t *testing.T, m *Model, name string, tokens []int32) (slope, size float64) {
	t.Helper()
	tensor := m.Source.Tensor(name)
	w, columns := make([]float32, tensor.Elements()), tensor.Columns()
	if err := tensor.Floats(0, tensor.Rows(), w, nil); err != nil {
		t.Fatal(err)
	}
	direction := make([]float64, len(w))
	for i, v := range w {
		direction[i] = float64(v) * stretch(i%columns)
	}
	width := len(r.gradients[name]) / len(tokens)
	for i, g := range r.gradients[name] {
		position, row, change := i/width, i%width, 0.0
		if name == arch.Embedding {
			change = direction[int(tokens[position])*columns+row]
		} else {
			for column, x := range r.inputs[name][position*columns:][:columns] {
				change += direction[row*columns+column] * float64(x)
			}
		}
		slope, size = slope+float64(g)*change, math.Hypot(size, float64(g)*change)
	}
	return slope, size
}

func (r trace) checkNorms(t *testing.T, name string) {
	t.Helper()
	squares := r.Outputs[name]
	if name == arch.Embedding {
		squares = r.Embedding
	}
	want := make([]float64, len(r.Head))
	for i, g := range r.gradients[name] {
		want[i*len(want)/len(r.gradients[name])] += float64(g) * float64(g)
	}
	if !slices.EqualFunc(squares, want, func(got float32, want float64) bool { return near(got, want, 1e-4) }) {
		t.Errorf("%s: the squared norms are %v, want %v", name, squares, want)
	}
}

func TestGradientsMatchFiniteDifferences(t *testing.T) {
	tokens := randomTokens(simd.RunWidth + 5)
	for _, o := range []testmodel.Options{
		{Architecture: "llama", Width: 32, Layers: 1, Vocabulary: headRows + 7},
		{Architecture: "llama", Biases: true, Tied: true, Width: 36, Heads: 6, KVHeads: 3, FeedForward: 50},
		{Architecture: "mistral", Width: 32, KVHeads: 1, DType: "F16"},
		{Architecture: "qwen2", Width: 32, KVHeads: 4, DType: "BF16"},
		{Architecture: "qwen3", Width: 32, HeadWidth: 48},
		{Architecture: "gpt2", Width: 32, Tied: true},
	} {
		t.Run(o.Architecture, func(t *testing.T) {
			m := open(t, testmodel.Write(t, o), 2)
			slopes := plainSlopes(o, m.Spec, tokens)
			logits := plainLogits(testmodel.Weights(o), o.Architecture, m.Spec, tokens)
			simdtest.EachLevel(t, func(t *testing.T) {
				r := traceBackward(t, m, tokens, false)
				if len(r.gradients) != len(slopes) || len(r.Outputs) != len(slopes)-1 {
					t.Errorf("got %d gradients and %d outputs for %d tensors",
						len(r.gradients), len(r.Outputs), len(slopes))
				}
				for name, want := range slopes {
					if got, size := r.slope(t, m, name, tokens); !(math.Abs(got-want) < 1e-3*size) {
						t.Errorf("%s: the slope is %g, want %g", name, got, want)
					}
					r.checkNorms(t, name)
				}
				for position, got := range r.Head {
					want := 1.0
					for _, p := range softmax(logits[position]) {
						want -= p * p
					}
					if !near(got, want, 1e-4) {
						t.Errorf("position %d: 1 - Σ p² is %g, want %g", position, got, want)
					}
				}
				if !slices.Equal(r.States, must(m.Sweep(t.Context(), [][]int32{tokens}, SweepOptions{}))[0]) {
					t.Error("the states differ from the sweep's")
				}
			})
		})
	}
}

func TestRoundedGradientsAreClose(t *testing.T) {
	tokens := randomTokens(40)
	for _, o := range []testmodel.Options{{DType: "BF16", FeedForward: 50}, {Architecture: "gpt2", Tied: true}} {
		dir := testmodel.Write(t, o)
		exact := traceBackward(t, open(t, dir, 2), tokens, false)
		runs := map[string]trace{"fast": traceBackward(t, open(t, dir, 2), tokens, true)}
		if o.FeedForward == 0 {
			m := open(t, quantized(t, dir, gguf.Q8_0), 2)
			runs["from Q8_0"] = traceBackward(t, m, tokens, false)
			runs["fast from Q8_0"] = traceBackward(t, m, tokens, true)
		}
		for kind, r := range runs {
			for name, want := range exact.gradients {
				var distance, length float64
				for i, g := range r.gradients[name] {
					distance, length = math.Hypot(distance, float64(g-want[i])), math.Hypot(length, float64(want[i]))
				}
				if !(distance > 0 && distance < 0.1*length) {
					t.Errorf("%s: the gradient at %s is off by %g of its length", kind, name, distance/length)
				}
			}
		}
	}
}

func TestSensitivityDoesNotDependOnThreadsOrGrouping(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Architecture: "qwen3", Width: 32, Heads: 4, KVHeads: 2})
	long := randomTokens(batchTokens + 40)
	chunks := [][]int32{long[:50], long, long[:1], long[:50]}
	for _, fast := range []bool{false, true} {
		steps := 0
		options := BackwardOptions{Seed: 5, Fast: fast, Step: func() error {
			steps++
			return nil
		}}
		all := must(open(t, dir, 1).Native().Backward(t.Context(), chunks, options))
		if want := 2 * 2 * len(chunks); steps != want {
			t.Errorf("got %d steps, want %d", steps, want)
		}
		m := open(t, dir, 3)
		for i := range chunks {
			options := BackwardOptions{Seed: 5, FirstChunk: i, Fast: fast}
			alone := must(m.Native().Backward(t.Context(), chunks[i:i+1], options))
			if !reflect.DeepEqual(alone[0], all[i]) {
				t.Errorf("fast %v: chunk %d differs when it runs alone on three threads", fast, i)
			}
		}
		other := must(m.Native().Backward(t.Context(), chunks[:1], BackwardOptions{Seed: 6, Fast: fast}))
		if slices.Equal(all[0].Embedding, all[3].Embedding) || slices.Equal(all[0].Embedding, other[0].Embedding) {
			t.Error("another chunk or seed has the same labels")
		}
	}
}

// Under labels from the model's own prediction, and under no others, the gradient has a mean of zero.
func TestSampledGradientsAverageToZero(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{Width: 32, Layers: 1}), 1)
	chunks := slices.Repeat([][]int32{{7}}, 2000)
	sum, squares := make([]float64, m.Spec.Width), 0.0
	options := BackwardOptions{Gradient: func(_ int, name string, g []float32) {
		for i := 0; name == "blk.0.ffn_down.weight" && i < len(g); i++ {
			sum[i] += float64(g[i])
		}
	}}
	for _, s := range must(m.Native().Backward(t.Context(), chunks, options)) {
		squares += float64(s.Outputs["blk.0.ffn_down.weight"][0])
	}
	var drift float64
	for _, v := range sum {
		drift += v * v
	}
	if !(drift < 3*squares) {
		t.Errorf("the squared sum of the gradients is %g, where chance would give %g", drift, squares)
	}
}

func TestPredictionsBeforeFromDoNotCount(t *testing.T) {
	const from, name = 5, "blk.1.ffn_down.weight" // the last matrix, whose output reaches no other token
	m, chunks := open(t, testmodel.Write(t, testmodel.Options{}), 1), [][]int32{randomTokens(12)}
	all := must(m.Native().Backward(t.Context(), chunks, BackwardOptions{}))[0]
	late := must(m.Native().Backward(t.Context(), chunks, BackwardOptions{From: from}))[0]
	want := append(make([]float32, from), all.Outputs[name][from:]...)
	if !slices.Equal(late.Outputs[name], want) || slices.Max(late.Head[:from]) != 0 || !(late.Embedding[0] > 0) {
		t.Errorf("the squared gradients are %v, and with every prediction %v", late.Outputs[name], all.Outputs[name])
	}
}

func TestQuantile(t *testing.T) {
	p := make([]float32, 1000)
	p[3], p[255], p[256], p[700] = 0.25, 0.25, 0.125, 0.25 // short of 1
	for share, want := range map[float64]int{0: 3, 0.24: 3, 0.25: 255, 0.5: 256, 0.62: 256, 0.63: 700, 0.99: 700} {
		if got := quantile(p, share); got != want {
			t.Errorf("the quantile at %g is %d, want %d", share, got, want)
		}
	}
}

func TestBackwardRefusals(t *testing.T) {
	m, chunks := open(t, testmodel.Write(t, testmodel.Options{}), 1), [][]int32{{1, 2}}
	refuses := func(m *Model, chunks [][]int32, o BackwardOptions, want string) {
		t.Helper()
		if _, err := m.Native().Backward(t.Context(), chunks, o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	refuses(m, [][]int32{{}}, BackwardOptions{}, "no tokens")
	for want, labels := range map[string][][]int32{"for 0 chunks": {}, "1 labels": {{1}}, "outside": {{1, 9999}}} {
		refuses(m, chunks, BackwardOptions{Labels: labels}, want)
	}
	for _, fast := range []bool{false, true} {
		for name, want := range map[string]string{
			"lm_head.weight": arch.Output, "model.layers.1.mlp.up_proj.weight": "blk.1.",
		} {
			refuses(open(t, testmodel.Write(t, testmodel.Options{Edit: func(tensors map[string]*testmodel.Tensor) {
				tensors[name].Values[3] = float32(math.Inf(1))
			}}), 1), chunks, BackwardOptions{Fast: fast}, want)
		}
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	options := BackwardOptions{Gradient: func(int, string, []float32) { cancel() }}
	if _, err := m.Native().Backward(ctx, chunks, options); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v after a cancel on the way back", err)
	}
	var stop error
	refuses(m, chunks, BackwardOptions{
		Gradient: func(int, string, []float32) { stop = errors.New("the disk is full") },
		Step:     func() error { return stop },
	}, "the disk is full")
}
