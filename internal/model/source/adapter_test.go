package source

import (
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

const embeddingName, headName = "model.embed_tokens.weight", "lm_head.weight"

func put(t *testing.T, dir, name, content string) {
	t.Helper()
	testenv.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644))
}

// writeAdapter saves tensors as PEFT does, with a config that has some more settings.
func writeAdapter(t *testing.T, settings string, tensors stored) (dir string) {
	t.Helper()
	dir = t.TempDir()
	prefixed := stored{}
	for name, tensor := range tensors {
		prefixed["base_model.model."+name] = tensor
	}
	put(t, dir, "adapter_config.json", `{`+settings+` "peft_type": "LORA", "r": 1, "lora_alpha": 2}`)
	put(t, dir, "adapter_model.safetensors", string(testmodel.Safetensors(t, prefixed)))
	return dir
}

func wave(seed float64, shape ...int) *testmodel.Tensor {
	size := 1
	for _, length := range shape {
		size *= length
	}
	values := make([]float32, size)
	for i := range values {
		values[i] = float32(math.Sin(seed + float64(i*i)))
	}
	return &testmodel.Tensor{DType: "F32", Shape: shape, Values: values}
}

// anyLoRA is a small change that fits the default model.
func anyLoRA() stored {
	const module = "model.layers.0.self_attn.q_proj"
	return stored{module + ".lora_A.weight": wave(1, 1, 64), module + ".lora_B.weight": wave(2, 64, 1)}
}

func under(adapter string, scale float64) Options {
	return Options{Settings: job.Settings{Adapters: []job.Adapter{{Path: adapter, Scale: scale}}}}
}

// bothBases returns a model as a checkpoint and as a GGUF.
func bothBases(t *testing.T, o testmodel.Options) []string {
	dir, file := testmodel.Write(t, o), filepath.Join(t.TempDir(), "base.gguf")
	testenv.Must(t, open(t, dir, Options{}).Store(t.Context(), file))
	return []string{dir, file}
}

func sameTensors(t *testing.T, got, want *Model) {
	t.Helper()
	_, err := arch.Read(got.Meta, got.Infos())
	testenv.Must(t, err)
	if len(got.Tensors) != len(want.Tensors) {
		t.Fatalf("got %d tensors, want %d", len(got.Tensors), len(want.Tensors))
	}
	near := func(a, b float32) bool { return math.Abs(float64(a-b)) < 1e-5 }
	for _, tensor := range want.Tensors {
		if tensor.Type != gguf.I32 &&
			!slices.EqualFunc(values(t, got, tensor.Name), values(t, want, tensor.Name), near) {
			t.Errorf("%s differs", tensor.Name)
		}
	}
}

// The adapter changes every matrix by a product and replaces every vector. The oracle is a checkpoint
// in which that has been done.
func TestMergingEqualsConvertingTheMergedCheckpoint(t *testing.T) {
	all := slices.Concat([]string{"llama", "gpt2", "bert"}, testmodel.Unusual, testmodel.Recent, testmodel.Hybrids)
	for _, architecture := range all {
		o := testmodel.Options{Architecture: architecture, Biases: architecture == "llama", Context: 32}
		own, merged := stored{}, testmodel.Weights(o)
		for i, name := range slices.Sorted(maps.Keys(merged)) {
			tensor := merged[name]
			if tensor.DType == "I64" || architecture == "deepseek_v4" && strings.HasPrefix(name, "mtp.") {
				continue
			}
			if len(tensor.Shape) == 1 {
				own[name] = wave(float64(i), tensor.Shape...)
				merged[name] = own[name]
				continue
			}
			if len(tensor.Shape) > 2 || strings.HasSuffix(name, "_bias") { // a stack of experts is not a matrix
				continue
			}
			if strings.HasSuffix(name, "_fn") || strings.HasSuffix(name, ".ape") { // these belong to no linear layer
				continue
			}
			left, right := wave(float64(i), tensor.Shape[0], 1), wave(float64(-i), 1, tensor.Shape[1])
			for at := range tensor.Values {
				tensor.Values[at] += 2 * left.Values[at/tensor.Shape[1]] * right.Values[at%tensor.Shape[1]]
			}
			if strings.Contains(name, ".c_") { // GPT-2 stores the transpose
				left, right = wave(float64(-i), tensor.Shape[1], 1), wave(float64(i), 1, tensor.Shape[0])
			}
			module := strings.TrimSuffix(name, ".weight")
			own[module+".lora_A.weight"], own[module+".lora_B.weight"] = right, left
		}
		adapter, bases := writeAdapter(t, "", own), bothBases(t, o)
		o.Edit = func(s stored) { maps.Copy(s, merged) }
		want, _ := openTiny(t, o)
		for _, base := range bases {
			sameTensors(t, open(t, base, under(adapter, 1)), want)
		}
	}
}

func TestAnyRunOfMergedRowsIsAPartOfTheWhole(t *testing.T) {
	const module = "model.layers.0.self_attn.kv_b_proj"
	own := stored{module + ".lora_A.weight": wave(1, 1, 32), module + ".lora_B.weight": wave(2, 192, 1)}
	deepSeek := testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v3"})
	latent := open(t, deepSeek, under(writeAdapter(t, "", own), 1))
	llama := open(t, testmodel.Write(t, testmodel.Options{}), under(writeAdapter(t, "", anyLoRA()), 0.5))
	matrices := []lazytensor.Matrix{
		latent.Tensor("blk.0.attn_k_b.weight").values, latent.Tensor("blk.0.attn_v_b.weight").values,
		llama.Tensor("blk.0.attn_q.weight").values,
	}
	rapid.Check(t, func(t *rapid.T) {
		m := matrices[rapid.IntRange(0, len(matrices)-1).Draw(t, "matrix")]
		first := rapid.IntRange(0, m.Rows).Draw(t, "first")
		count := rapid.IntRange(0, m.Rows-first).Draw(t, "count")
		whole, err := m.All()
		part, partErr := m.Slice(first, count).All()
		if err != nil || partErr != nil || !slices.Equal(part, whole[first*m.Columns:][:count*m.Columns]) {
			t.Fatalf("the rows differ (%v, %v)", err, partErr)
		}
	})
}

func TestATiedHeadFollowsTheEmbeddingAsInPEFT(t *testing.T) {
	const tokens = testmodel.Tokens
	whole := stored{embeddingName: wave(1, tokens, 64)}
	product := stored{
		"model.embed_tokens.lora_embedding_A": wave(1, 1, tokens),
		"model.embed_tokens.lora_embedding_B": wave(2, 64, 1),
	}
	row := stored{"model.embed_tokens.token_adapter.trainable_tokens_delta": wave(1, 1, 64)}
	base := testmodel.Write(t, testmodel.Options{Tied: true})
	original := values(t, open(t, base, Options{}), arch.Embedding)
	for _, c := range []struct {
		settings string
		own      stored
		follows  bool
	}{
		{``, whole, true},
		{`"modules_to_save": ["embed_tokens"],`, whole, false},
		{`"modules_to_save": ["embed_tokens"], "ensure_weight_tying": true,`, whole, true},
		{``, product, false},
		{`"ensure_weight_tying": true,`, product, true},
		{`"trainable_token_indices": [5],`, row, true},
	} {
		m := open(t, base, under(writeAdapter(t, c.settings, c.own), 1))
		if slices.Equal(values(t, m, arch.Embedding), original) || (m.Tensor(arch.Output) == nil) != c.follows {
			t.Errorf("{%s}: the embedding is unchanged, or the head is %v", c.settings, m.Tensor(arch.Output))
		}
		if !c.follows && !slices.Equal(values(t, m, arch.Output), original) {
			t.Errorf("{%s}: the head is not the base's", c.settings)
		}
	}
}

func textKeys(m *Model) map[string]any {
	keys := map[string]any{}
	for _, key := range m.Meta.Keys() {
		if strings.HasPrefix(key, "tokenizer.") || strings.HasSuffix(key, "vocab_size") {
			keys[key], _ = m.Meta.Get(key)
		}
	}
	return keys
}

func TestAnAdapterBringsItsTokensAndTemplate(t *testing.T) {
	tuned := testmodel.Options{Phrases: []string{"@ebb", "@flow"}, Template: "{{ messages[0].content }}!", Seed: 3}
	fine, weights := testmodel.Write(t, tuned), testmodel.Weights(tuned)
	adapter := writeAdapter(t, "", stored{embeddingName: weights[embeddingName], headName: weights[headName]})
	for _, name := range []string{"tokenizer.json", "tokenizer_config.json", configName} {
		put(t, adapter, name, string(testenv.ReadFile(t, filepath.Join(fine, name))))
	}
	want := open(t, fine, Options{})
	for _, base := range bothBases(t, testmodel.Options{}) {
		m := open(t, base, under(adapter, 1))
		if !reflect.DeepEqual(textKeys(m), textKeys(want)) {
			t.Errorf("over %s the keys are %v", base, textKeys(m))
		}
		if !slices.Equal(values(t, m, arch.Output), weights[headName].Values) {
			t.Error("the head is not the adapter's")
		}
		if !slices.Contains(m.Paths, filepath.Join(adapter, "tokenizer.json")) {
			t.Errorf("the model is read from %q", m.Paths)
		}
		added := values(t, open(t, base, under(adapter, 0.25)), arch.Embedding)[testmodel.Tokens*64:]
		if !slices.Equal(added, weights[embeddingName].Values[testmodel.Tokens*64:]) {
			t.Error("a scale changes the rows of the new tokens")
		}
	}
	_, err := Open(t.Context(), adapter, Options{})
	testenv.WantError(t, err, "holds an adapter")
}

func TestWhatAnAdaptersFolderLacksStaysTheBases(t *testing.T) {
	for _, base := range bothBases(t, testmodel.Options{}) {
		adapter := writeAdapter(t, "", anyLoRA())
		put(t, adapter, "generation_config.json", `{"temperature": 0.5}`)
		m, want := open(t, base, under(adapter, 1)), textKeys(open(t, base, Options{}))
		temperature, _ := m.Meta.Float("general.sampling.temp")
		if temperature != 0.5 || !reflect.DeepEqual(textKeys(m), want) {
			t.Errorf("got the temperature %g, and the keys %v", temperature, textKeys(m))
		}

		put(t, adapter, "chat_template.jinja", "{{ messages[0].content }}")
		put(t, adapter, "tokenizer_config.json", `{"eos_token": "<|endoftext|>"}`)
		want["tokenizer.chat_template"] = "{{ messages[0].content }}"
		want["tokenizer.ggml.eos_token_id"] = uint32(testmodel.EndOfText)
		want["tokenizer.ggml.eos_token_ids"] = []int32{testmodel.EndOfText, testmodel.TurnEnd}
		want["tokenizer.ggml.eot_token_id"] = uint32(testmodel.TurnEnd)
		if got := textKeys(open(t, base, under(adapter, 1))); !reflect.DeepEqual(got, want) {
			t.Errorf("got the keys %v", got)
		}
	}
}

func TestAStopTokenWithoutARowIsRefused(t *testing.T) {
	adapter := writeAdapter(t, "", anyLoRA())
	put(t, adapter, "tokenizer_config.json", `{"eos_token": "<over>"}`)
	_, err := Open(t.Context(), testmodel.Write(t, testmodel.Options{}), under(adapter, 1))
	testenv.WantError(t, err, "<over>", "resize")
}

func TestAVariantLeavesItsBaseAlone(t *testing.T) {
	own := stored{embeddingName: wave(1, testmodel.Tokens+1, 64)}
	adapter := writeAdapter(t, "", own)
	put(t, adapter, "added_tokens.json", `{"@ebb": `+strconv.Itoa(testmodel.Tokens)+`}`)
	dir := testmodel.Write(t, testmodel.Options{Tied: true})
	base := open(t, dir, Options{})
	view, _, err := base.Vary(t.Context(), job.Adapter{Path: adapter, Scale: 1}, Options{})
	testenv.Must(t, err)
	if tokens, _ := view.Meta.Strings("tokenizer.ggml.tokens"); tokens[len(tokens)-1] != "@ebb" {
		t.Errorf("the last token is %q", tokens[len(tokens)-1])
	}
	testenv.Must(t, view.Close())
	fresh := open(t, dir, Options{})
	sameTensors(t, base, fresh)
	if !reflect.DeepEqual(base.Meta, fresh.Meta) {
		t.Error("the base's keys have changed")
	}
}

func TestLayersAreRepeatedBeforeTheyAreChanged(t *testing.T) {
	own := stored{"model.layers.2.input_layernorm.weight": wave(1, 64)}
	adapter := writeAdapter(t, `"layer_replication": [[0, 2], [1, 2]],`, own)
	two := testmodel.Weights(testmodel.Options{})
	want, _ := openTiny(t, testmodel.Options{Layers: 3, Edit: func(s stored) {
		for name := range s {
			s[name] = two[strings.Replace(name, "layers.2.", "layers.1.", 1)]
		}
		maps.Copy(s, own)
	}})
	sameTensors(t, open(t, testmodel.Write(t, testmodel.Options{}), under(adapter, 1)), want)

	for _, architecture := range []string{"gemma3_text", "deepseek_v3"} {
		adapter := writeAdapter(t, `"layer_replication": [[0, 2], [1, 2], [0, 1]],`, own)
		base := testmodel.Write(t, testmodel.Options{Architecture: architecture})
		_, err := Open(t.Context(), base, under(adapter, 1))
		testenv.WantError(t, err, "layer_replication", "another kind")
	}
}

func TestWhatHasNoPlaceInTheBaseIsRefusedByName(t *testing.T) {
	base := testmodel.Write(t, testmodel.Options{Architecture: "qwen3"})
	for name, tensor := range map[string]*testmodel.Tensor{
		"score.weight":                      wave(1, 2, 64),
		"model.layers.0.mlp.up_proj.bias":   wave(1, 128),
		"model.layers.2.mlp.up_proj.weight": wave(1, 1),
	} {
		own := anyLoRA()
		own[name] = tensor
		_, err := Open(t.Context(), base, under(writeAdapter(t, "", own), 1))
		testenv.WantError(t, err, name)
	}
}

func TestAnAdapterFileHoldsOnlyProducts(t *testing.T) {
	const magnitudes = "model.layers.0.self_attn.q_proj.lora_magnitude_vector"
	base := testmodel.Write(t, testmodel.Options{})
	for settings, more := range map[string]stored{
		``:                                       {"model.norm.weight": wave(1, 64)},
		`"use_dora": true,`:                      {magnitudes: wave(1, 64)},
		`"layer_replication": [[0, 2], [0, 1]],`: {},
	} {
		maps.Copy(more, anyLoRA())
		_, err := OpenOrAdapter(t.Context(), writeAdapter(t, settings, more), base, Options{})
		testenv.WantError(t, err, "an adapter GGUF cannot hold", "--lora")
	}
}

func TestTheStateDictOfAWrappedModelIsMerged(t *testing.T) {
	adapter := writeAdapter(t, "", anyLoRA())
	wrap := strings.NewReplacer("0.self_attn.q_proj.weight", "0._orig_mod.self_attn.q_proj.base_layer.weight",
		"lora_A.", "lora_A.default.", "lora_B.", "lora_B.default.")
	dir := testmodel.Write(t, testmodel.Options{Edit: func(s stored) {
		maps.Copy(s, anyLoRA())
		plain := maps.Clone(s)
		clear(s)
		for name, tensor := range plain {
			s["module.base_model.model."+wrap.Replace(name)] = tensor
		}
	}})
	_, err := Open(t.Context(), dir, Options{})
	testenv.WantError(t, err, "an adapter's tensors", "adapter_config.json")
	put(t, dir, "adapter_config.json", string(testenv.ReadFile(t, filepath.Join(adapter, "adapter_config.json"))))
	sameTensors(t, open(t, dir, Options{}), open(t, testmodel.Write(t, testmodel.Options{}), under(adapter, 1)))
}

func TestATrainersOutputFolderPointsToItsLastCheckpoint(t *testing.T) {
	dir := t.TempDir()
	for _, step := range []string{"checkpoint-900", "checkpoint-1000"} {
		testenv.Must(t, os.Mkdir(filepath.Join(dir, step), 0o755))
		put(t, dir, step+"/config.json", "{}")
		put(t, dir, step+"/adapter_config.json", "{}")
	}
	_, err := Open(t.Context(), dir, Options{})
	testenv.WantError(t, err, "checkpoint-1000")
	_, err = Open(t.Context(), testmodel.Write(t, testmodel.Options{}), under(dir, 1))
	testenv.WantError(t, err, "checkpoint-1000")
}
