package gputest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/softtoken/softtest"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

func sweepLogits(t *testing.T, m *engine.Model, tokens []int32) []float32 {
	states := must(m.Sweep(t.Context(), [][]int32{tokens}, engine.SweepOptions{}))[0]
	logits := make([]float32, len(tokens)*m.Spec.Vocabulary)
	must(0, m.Logits(states, logits))
	return logits
}

// decodesAsItSweeps takes a prompt, and then single tokens.
func decodesAsItSweeps(t *testing.T, m *engine.Model, tokens []int32, swept []float32) {
	t.Helper()
	session, size := must(m.NewSession(t.Context())), m.Spec.Vocabulary
	for end := len(tokens) - 4; end <= len(tokens); end++ {
		if !slices.Equal(must(session.Next(t.Context(), tokens[:end])), swept[(end-1)*size:][:size]) {
			t.Errorf("the logits after %d tokens differ from the sweep's", end)
		}
	}
}

// dropLastExpert leaves a number that groups can share.
func dropLastExpert(tensors map[string]*testmodel.Tensor) {
	for name, t := range tensors {
		if strings.Contains(name, ".experts.10.") {
			delete(tensors, name)
		} else if strings.Contains(name, ".mlp.gate.") {
			t.Shape[0], t.Values = 10, t.Values[:len(t.Values)/11*10]
		}
	}
}

func addGemmaExperts(tensors map[string]*testmodel.Tensor) {
	const experts, width, inner = 3, 64, 32
	random := rand.New(rand.NewPCG(1, 1))
	for layer := range 5 {
		add := func(name string, mean float32, shape ...int) {
			size := 1
			for _, side := range shape {
				size *= side
			}
			values := gpu.ExactInputs(random, size)
			for i, v := range values {
				values[i] = mean + v/4
			}
			name = fmt.Sprintf("model.layers.%d.%s", layer, name)
			tensors[name] = &testmodel.Tensor{DType: "F32", Shape: shape, Values: values}
		}
		add("router.proj.weight", 0, experts, width)
		add("router.per_expert_scale", 1, experts)
		add("experts.gate_up_proj", 0, experts, 2*inner, width)
		add("experts.down_proj", 0, experts, width, inner)
		for _, norm := range []string{
			"router.scale", "post_feedforward_layernorm_1.weight", "post_feedforward_layernorm_2.weight",
			"pre_feedforward_layernorm_2.weight",
		} {
			add(norm, 1, width)
		}
	}
}

func TestEachArchitectureMatchesTheCPU(t *testing.T) {
	models := []testmodel.Options{
		{Architecture: "llama", Biases: true, Tied: true, Width: 72, Heads: 6, KVHeads: 3, FeedForward: 50},
		{Architecture: "qwen3", HeadWidth: 48, DType: "BF16"}, {Architecture: "gpt2", DType: "F16"},
	}
	for _, architecture := range slices.Concat(testmodel.Recent, testmodel.Unusual, hybrids) {
		models = append(models, testmodel.Options{Architecture: architecture})
	}
	models = append(models, testmodel.Options{
		Architecture: "deepseek_v3",
		Config:       map[string]any{"n_routed_experts": 10, "n_group": 5, "topk_group": 2},
		Edit:         dropLastExpert,
	}, testmodel.Options{
		Architecture: "gemma4_text", Edit: addGemmaExperts,
		Config: map[string]any{
			"enable_moe_block": true, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32,
		},
	})
	for _, o := range models {
		t.Run(o.Architecture, func(t *testing.T) {
			path, tokens := testmodel.Write(t, o), randomTokens(40)
			m, graphs := open(t, path, onGPU), rig.count("graph")
			got := sweepLogits(t, m, tokens)
			agree(t, "the logits", got, sweepLogits(t, open(t, path, onCPU), tokens), 1e-3)
			decodesAsItSweeps(t, m, tokens, got)
			if target == "rig" && rig.count("graph") < graphs+2 {
				t.Error("single tokens are not replayed as graphs")
			}
		})
	}
}

func TestARotatedModelRunsWhole(t *testing.T) {
	for _, architecture := range []string{"llama", "qwen3_moe", "qwen3_5_text"} {
		path, tokens := filepath.Join(t.TempDir(), "rotated.gguf"), randomTokens(12)
		must(quantize.Run(t.Context(), quantize.Options{
			Model: testmodel.Write(t, testmodel.Options{Architecture: architecture}), Output: path,
			Type: "F32", Rotate: true, NoEval: true,
		}))
		m := open(t, path, onGPU)
		rotations, got := rig.count("hadamard"), sweepLogits(t, m, tokens)
		agree(t, "the logits", got, sweepLogits(t, open(t, path, onCPU), tokens), 1e-3)
		if target == "rig" && rig.count("hadamard") == rotations {
			t.Errorf("%s is not rotated on the GPU", architecture)
		}
		decodesAsItSweeps(t, m, tokens, got)
	}
}

// The GPU has no kernels for compressed attention, so it only multiplies.
func TestAModelThatItOnlyMultipliesForMatchesTheCPU(t *testing.T) {
	path, tokens := testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v4"}), randomTokens(12)
	m := open(t, path, onGPU)
	got := sweepLogits(t, m, tokens)
	agree(t, "the logits", got, sweepLogits(t, open(t, path, onCPU), tokens), 1e-3)
	decodesAsItSweeps(t, m, tokens, got)
}

// Gemma 4's last two layers read the keys of two earlier ones.
func TestSharedKeysCrossDevices(t *testing.T) {
	path, tokens := testmodel.Write(t, testmodel.Options{Architecture: "gemma4_text"}), randomTokens(12)
	want := sweepLogits(t, open(t, path, onCPU), tokens)
	for _, layers := range []int{1, 4} {
		m := open(t, path, job.Settings{Device: "cuda", DeviceMap: []string{"auto"}, GPULayers: &layers})
		got := sweepLogits(t, m, tokens)
		agree(t, layers, got, want, 1e-3)
		decodesAsItSweeps(t, m, tokens, got)
	}
}

func TestImagesMatchTheCPU(t *testing.T) {
	for _, architecture := range testmodel.PlacingImages {
		path := testmodel.Write(t, testmodel.Options{Architecture: architecture})
		m, grid := open(t, path, onGPU), softtoken.Grid{Rows: 3, Columns: 7}
		rows := gpu.ExactInputs(rand.New(rand.NewPCG(1, 1)), grid.Tokens()*m.Spec.Width)
		image := softtest.Image(t, grid, true, func(context.Context) ([]float32, error) { return rows, nil })
		tokens, placed := slices.Concat(randomTokens(5), image, randomTokens(8)), rig.count("place")
		got := sweepLogits(t, m, tokens)
		agree(t, architecture, got, sweepLogits(t, open(t, path, onCPU), tokens), 1e-3)
		if target == "rig" && rig.count("place") == placed {
			t.Errorf("%s attends on the CPU", architecture)
		}
		decodesAsItSweeps(t, m, tokens, got)
	}
}

func TestLongContextsInEachCacheType(t *testing.T) {
	testEachCacheType(t, testmodel.Options{Layers: 1, Heads: 2, KVHeads: 1, FeedForward: 32})
	testEachCacheType(t, testmodel.Options{Architecture: "deepseek_v3", Layers: 1, Heads: 2, FeedForward: 32})
}

func testEachCacheType(t *testing.T, o testmodel.Options) {
	path := testmodel.Write(t, o)
	tokens := randomTokens(259)
	for typ, share := range map[gguf.Type]float64{gguf.F32: 1e-3, gguf.F16: 3e-3, gguf.Q8_0: 5e-2} {
		m, cpu := open(t, path, onGPU), open(t, path, onCPU)
		m.CacheType, cpu.CacheType = typ, typ
		got := sweepLogits(t, m, tokens)
		agree(t, typ, got, sweepLogits(t, cpu, tokens), share)
		decodesAsItSweeps(t, m, tokens, got)
	}
}

// Earlier releases had the tiles of the values after those of the keys, for each 32 positions.
func TestALatentPageLoadsFromOneWithItsVectorsTwice(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v3"}), onGPU)
	const runs, tileBytes = 2 * 2, 32 * 32 * 4 // two layers, with two tiles of keys and one of values
	m.CacheType = gguf.F32
	var doubled, want []byte
	for run := range byte(runs) {
		keys := slices.Repeat([]byte{run}, 2*tileBytes)
		want = append(want, keys...)
		doubled = slices.Concat(doubled, keys, slices.Repeat([]byte{0xff}, tileBytes))
	}
	page := m.NewPage()
	err := page.LoadDoubled(func(data []byte) error {
		if copy(data, doubled) != len(doubled) || len(data) != len(doubled) {
			t.Errorf("it asks for %d bytes, and not %d", len(data), len(doubled))
		}
		return nil
	})
	if err == nil {
		err = page.Save(func(data []byte) error {
			if !slices.Equal(data, want) {
				t.Error("the page is not the keys' tiles")
			}
			return nil
		})
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestAnEncoderAndSteering(t *testing.T) {
	summary := func(path string, s job.Settings, steering engine.Steering) []float32 {
		m := open(t, path, s)
		m.Steering = steering
		return must(must(m.NewSession(t.Context())).Summarize(t.Context(), randomTokens(12)))
	}
	encoder := testmodel.Write(t, testmodel.Options{Architecture: "bert"})
	decoder := testmodel.Write(t, testmodel.Options{})
	var unsteered engine.Steering
	agree(t, "an encoder", summary(encoder, onGPU, unsteered), summary(encoder, onCPU, unsteered), 1e-3)
	windowed := testmodel.Write(t, testmodel.Options{
		Architecture: "gemma3_text", Tied: true,
		Config: map[string]any{"use_bidirectional_attention": true, "sliding_window": 8},
	})
	agree(t, "a window both ways", summary(windowed, onGPU, unsteered), summary(windowed, onCPU, unsteered), 1e-3)
	directions := slices.Repeat([][]float32{slices.Repeat([]float32{0.125, -0.125}, 32)}, 2)
	for _, s := range []engine.Steering{
		{Scale: 2}, {Scale: 0.8, Remove: true}, {Scale: 0.8, Remove: true, Attention: true},
	} {
		s.Directions = directions
		what := fmt.Sprint("steering ", s.Remove, s.Attention)
		agree(t, what, summary(decoder, onGPU, s), summary(decoder, onCPU, s), 1e-3)
	}
}

func TestGradientsMatchTheCPUs(t *testing.T) {
	for _, architecture := range []string{"llama", "gemma3_text", "deepseek_v3", "bert"} {
		path, tokens := testmodel.Write(t, testmodel.Options{Architecture: architecture}), randomTokens(27)
		gradient := func(s job.Settings) (all []float32) {
			must(open(t, path, s).Native().Backward(t.Context(), [][]int32{tokens[1:]}, engine.BackwardOptions{
				Labels:   [][]int32{tokens[:26]},
				Gradient: func(_ int, _ string, g []float32) { all = append(all, g...) },
			}))
			return all
		}
		before := rig.count("key_gradients")
		agree(t, architecture, gradient(onGPU), gradient(onCPU), 1e-3)
		if target == "rig" && rig.count("key_gradients") == before {
			t.Error("attention's gradients are not taken on the GPU")
		}
	}
}

func TestBlocksSplitOverDevices(t *testing.T) {
	path, tokens := rounded(t, testmodel.Options{Layers: 4}, "Q4_0"), randomTokens(12)
	want, onOne := sweepLogits(t, open(t, path, onCPU), tokens), sweepLogits(t, open(t, path, onGPU), tokens)
	agree(t, "one GPU", onOne, want, 0.05)
	part := open(t, path, job.Settings{Device: "cuda", GPULayers: new(1)})
	got := sweepLogits(t, part, tokens)
	agree(t, "one block on a GPU", got, want, 0.05)
	decodesAsItSweeps(t, part, tokens, got)
	if len(gpus(t)) < 2 {
		t.Skip("the rest needs two GPUs")
	}
	for _, shares := range []string{"auto", "1:3,0:1"} {
		first, second := rig.count("device 0"), rig.count("device 1")
		decodesAsItSweeps(t, open(t, path, job.Settings{Device: "cuda", DeviceMap: []string{shares}}), tokens, onOne)
		if target == "rig" && (rig.count("device 0") == first || rig.count("device 1") == second) {
			t.Errorf("%s leaves a GPU idle", shares)
		}
	}
}

func TestADecodeStepMakesTwoCopies(t *testing.T) {
	needRig(t)
	for _, architecture := range []string{"llama", "granitemoe", "gpt2", "qwen3_next", "gemma4_text"} {
		m := open(t, testmodel.Write(t, testmodel.Options{Architecture: architecture}), onGPU)
		steps, logits := make([]engine.Step, 3), make([]float32, 3*m.Spec.Vocabulary)
		for i := range steps {
			steps[i] = engine.Step{Session: must(m.NewSession(t.Context())), Tokens: []int32{int32(i)}, Wanted: 1}
		}
		for round := range 4 { // the first loads the head, and the last two replay a graph
			before := rig.count("copy")
			must(0, m.Predict(t.Context(), steps, logits))
			if copies := rig.count("copy") - before; round > 0 && copies != 2 {
				t.Errorf("step %d of %s makes %d copies", round, architecture, copies)
			}
		}
	}
}

func TestAMixedStepPredictsAsASweep(t *testing.T) {
	m := open(t, testmodel.Write(t, testmodel.Options{Architecture: "llama"}), onGPU)
	size, tokens := m.Spec.Vocabulary, randomTokens(20)
	var steps []engine.Step
	var want []float32
	for i, shape := range [][2]int{{5, 2}, {1, 1}, {3, 3}, {4, 0}, {1, 1}, {6, 1}, {2, 0}} {
		own, wanted := tokens[i:][:shape[0]], shape[1]
		steps = append(steps, engine.Step{Session: must(m.NewSession(t.Context())), Tokens: own, Wanted: wanted})
		want = append(want, sweepLogits(t, m, own)[(len(own)-wanted)*size:]...)
	}
	got := make([]float32, len(want))
	must(0, m.Predict(t.Context(), steps, got))
	if !slices.Equal(got, want) {
		t.Error("the logits differ from the sweep's")
	}
}
