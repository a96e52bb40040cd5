package source

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

type stored = map[string]*testmodel.Tensor

func open(t *testing.T, ref string, o Options) *Model {
	t.Helper()
	m, err := Open(t.Context(), ref, o)
	testenv.Must(t, err)
	t.Cleanup(func() { testenv.Must(t, m.Close()) })
	return m
}

func openTiny(t *testing.T, o testmodel.Options) (m *Model, warnings string) {
	t.Helper()
	m = open(t, testmodel.Write(t, o), Options{Settings: job.Settings{Progress: func(e job.Event) {
		if e.Warning {
			warnings += e.Message
		}
	}}})
	return m, warnings
}

func refusal(t *testing.T, o testmodel.Options) error {
	t.Helper()
	_, err := Open(t.Context(), testmodel.Write(t, o), Options{})
	return err
}

func values(t *testing.T, m *Model, name string) []float32 {
	t.Helper()
	tensor := m.Tensor(name)
	if tensor == nil {
		t.Fatalf("no tensor %s", name)
	}
	all := make([]float32, tensor.Elements())
	testenv.Must(t, tensor.Floats(0, tensor.Rows(), all, nil))
	return all
}

func TestEveryArchitectureOpensAsARunnableModel(t *testing.T) {
	for _, architecture := range []string{"llama", "mistral", "qwen2", "qwen3", "gpt2"} {
		o := testmodel.Options{Architecture: architecture, Layers: 11, Width: 32, Shards: 3}
		m, _ := openTiny(t, o)
		spec, err := arch.Read(m.Meta, m.Infos())
		testenv.Must(t, err)
		if spec.Layers != 11 || spec.HeadWidth != 8 || spec.Vocabulary != testmodel.Tokens ||
			len(m.Tensors) != len(testmodel.Weights(o)) || m.Name != "tiny-"+architecture {
			t.Errorf("%s opens as %s, %+v with %d tensors", architecture, m.Name, spec, len(m.Tensors))
		}
		var layers []int
		for _, tensor := range m.Tensors {
			var layer int
			if _, err := fmt.Sscanf(tensor.Name, "blk.%d", &layer); err == nil {
				layers = append(layers, layer)
			}
		}
		if !slices.IsSorted(layers) {
			t.Errorf("%s has its layers in the order %v", architecture, layers)
		}
	}
}

func TestLlamaInterleavesQueriesAndKeys(t *testing.T) {
	// Two heads of six rows; the keys have the first head only.
	order := []int{0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11}
	for _, architecture := range []string{"llama", "qwen2"} {
		o := testmodel.Options{
			Architecture: architecture, Width: 12, Heads: 2, KVHeads: 1, Biases: architecture == "llama", DType: "BF16",
		}
		m, _ := openTiny(t, o)
		for _, letter := range []string{"q", "k", "v"} {
			for part, width := range map[string]int{"weight": 12, "bias": 1} {
				want := testmodel.Weights(o)["model.layers.1.self_attn."+letter+"_proj."+part].Values
				if architecture == "llama" && letter != "v" {
					rows := slices.Collect(slices.Chunk(want, width))
					want = nil
					for _, row := range order[:len(rows)] {
						want = append(want, rows[row]...)
					}
				}
				if !slices.Equal(values(t, m, "blk.1.attn_"+letter+"."+part), want) {
					t.Errorf("%s: attn_%s.%s is in the wrong order", architecture, letter, part)
				}
			}
		}
	}
}

func TestGPT2TransposesItsMatrices(t *testing.T) {
	for _, dtype := range []string{"F32", "F16"} {
		o := testmodel.Options{Architecture: "gpt2", Width: 22, Heads: 2, FeedForward: 37, DType: dtype}
		m, _ := openTiny(t, o)
		got, want := values(t, m, "blk.0.ffn_up.weight"), testmodel.Weights(o)["transformer.h.0.mlp.c_fc.weight"].Values
		for i, value := range got {
			if output, input := i/22, i%22; value != want[input*37+output] {
				t.Fatalf("%s: output %d, input %d is %v", dtype, output, input, value)
			}
		}
		positions := m.Tensor("position_embd.weight")
		data, err := positions.Read(0, positions.Rows(), nil)
		testenv.Must(t, err)
		wantData, err := binary.Append(nil, binary.LittleEndian, testmodel.Weights(o)["transformer.wpe.weight"].Values)
		testenv.Must(t, err)
		if positions.Type != gguf.F32 || !bytes.Equal(data, wantData) {
			t.Errorf("%s: the position embedding is %v, or has other values", dtype, positions.Type)
		}
	}
}

func TestAnyRunOfRowsIsAPartOfTheWhole(t *testing.T) {
	llama, _ := openTiny(t, testmodel.Options{Layers: 1, Biases: true, DType: "F16"})
	gpt2, _ := openTiny(t, testmodel.Options{Layers: 1, Architecture: "gpt2", DType: "BF16"})
	tensors := slices.Concat(llama.Tensors, gpt2.Tensors)
	var scratch []byte
	rapid.Check(t, func(t *rapid.T) {
		tensor := tensors[rapid.IntRange(0, len(tensors)-1).Draw(t, "tensor")]
		first := rapid.IntRange(0, tensor.Rows()).Draw(t, "first")
		count := rapid.IntRange(0, tensor.Rows()-first).Draw(t, "count")
		whole, err := tensor.Read(0, tensor.Rows(), nil)
		part, partErr := tensor.Read(first, count, &scratch)
		size := tensor.Type.RowBytes(tensor.Columns())
		if err != nil || partErr != nil || !bytes.Equal(part, whole[first*size:][:count*size]) {
			t.Fatalf("%s differs (%v, %v)", tensor.Name, err, partErr)
		}
		if _, err := tensor.Read(first, tensor.Rows()-first+1, &scratch); err == nil {
			t.Fatalf("%s has a row past its end", tensor.Name)
		}
	})
}

func TestTheTensorHeaderDecidesTheType(t *testing.T) {
	for _, config := range []map[string]any{
		{}, {"dtype": nil}, {"dtype": nil, "torch_dtype": "bfloat16"}, {"dtype": "float16", "torch_dtype": "float32"},
	} {
		o := testmodel.Options{DType: "BF16", Config: config}
		m, _ := openTiny(t, o)
		fileType, _ := m.Meta.Int("general.file_type")
		if m.Tensor(arch.Output).Type != gguf.BF16 || m.Tensor("output_norm.weight").Type != gguf.F32 ||
			fileType != 32 ||
			!slices.Equal(values(t, m, arch.Output), testmodel.Weights(o)["lm_head.weight"].Values) {
			t.Errorf("%v gives %v and file type %d", config, m.Tensor(arch.Output).Type, fileType)
		}
	}
	toFloat8 := func(s stored) { s["lm_head.weight"].DType = "F8_E4M3" }
	testenv.WantError(t, refusal(t, testmodel.Options{Edit: toFloat8}), "lm_head.weight", "F8_E4M3")
}

// copyHead stores the embedding as the head too, with change added to its last value.
func copyHead(dtype string, change float32) func(stored) {
	return func(s stored) {
		embedding := s["model.embed_tokens.weight"]
		head := &testmodel.Tensor{DType: dtype, Shape: embedding.Shape, Values: slices.Clone(embedding.Values)}
		head.Values[len(head.Values)-1] += change
		s["lm_head.weight"] = head
	}
}

func TestATiedHeadIsKeptOnlyIfItDiffers(t *testing.T) {
	for name, c := range map[string]struct {
		edit func(stored)
		kept bool
	}{
		"no head":                {nil, false},
		"an equal head":          {copyHead("BF16", 0), false},
		"equal, in another type": {copyHead("F32", 0), false},
		"one value differs":      {copyHead("BF16", 1), true},
		"only the head is stored": {func(s stored) {
			copyHead("BF16", 0)(s)
			delete(s, "model.embed_tokens.weight")
		}, false},
	} {
		m, warnings := openTiny(t, testmodel.Options{Tied: true, DType: "BF16", Vocabulary: 1100, Edit: c.edit})
		if (m.Tensor(arch.Output) != nil) != c.kept || strings.Contains(warnings, "lm_head") != c.kept ||
			m.Tensor(arch.Embedding) == nil {
			t.Errorf("%s: the head is %v, with warnings %q", name, m.Tensor(arch.Output), warnings)
		}
	}
	dropHead := func(s stored) { delete(s, "lm_head.weight") }
	testenv.WantError(t, refusal(t, testmodel.Options{Edit: dropHead}), "lm_head.weight", "not tied")
}

func TestSkipsBuffersAndRefusesUnknownWeights(t *testing.T) {
	add := func(name, dtype string) func(stored) {
		return func(s stored) { s[name] = &testmodel.Tensor{DType: dtype, Shape: []int{1}, Values: []float32{1}} }
	}
	for _, o := range []testmodel.Options{
		{Architecture: "gpt2", Edit: add("transformer.h.0.attn.bias", "BOOL")},
		{Architecture: "gpt2", Edit: add("h.1.attn.masked_bias", "F32")},
		{Edit: add("model.layers.0.self_attn.rotary_emb.inv_freq", "F32")},
	} {
		if m, _ := openTiny(t, o); len(m.Tensors) != len(testmodel.Weights(o))-1 {
			t.Errorf("%s has %d tensors", o.Architecture, len(m.Tensors))
		}
	}
	for _, name := range []string{
		"score.weight", "model.layers.2.input_layernorm.weight",
		"model.layers.0.self_attn.q_norm.weight", "norm.weight",
	} {
		testenv.WantError(t, refusal(t, testmodel.Options{Edit: add(name, "F32")}), fmt.Sprintf("%q", name))
	}
}

func TestRefusesMissingAndMisshapenTensors(t *testing.T) {
	for _, name := range []string{
		"model.layers.1.mlp.up_proj.weight", "model.layers.1.self_attn.k_proj.bias", "model.embed_tokens.weight",
	} {
		o := testmodel.Options{Architecture: "qwen2", Edit: func(s stored) { delete(s, name) }}
		testenv.WantError(t, refusal(t, o), name, "missing")
	}
	moreHeads := testmodel.Options{Config: map[string]any{"num_key_value_heads": 4}}
	testenv.WantError(t, refusal(t, moreHeads), "k_proj.weight", "[32 64]", "[64 64]")
}

func TestNamesMayLackTheirPrefix(t *testing.T) {
	o := testmodel.Options{Architecture: "qwen3", Tied: true, Edit: func(s stored) {
		for name, tensor := range testmodel.Weights(testmodel.Options{Architecture: "qwen3", Tied: true}) {
			delete(s, name)
			s[strings.TrimPrefix(name, "model.")] = tensor
		}
	}}
	m, _ := openTiny(t, o)
	want := testmodel.Weights(o)["layers.1.self_attn.k_norm.weight"].Values
	if !slices.Equal(values(t, m, "blk.1.attn_k_norm.weight"), want) {
		t.Error("the key norm has other values")
	}
}

func TestCarriesSamplingAndPooling(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Architecture: "qwen3"})
	testenv.Must(t, os.CopyFS(dir, fstest.MapFS{
		generationName: {Data: []byte(`{"top_k": 20, "temperature": 0.5, "top_p": Infinity, "min_p": null}`)},
		modulesName: {
			Data: []byte(`[{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]`),
		},
		"1_Pooling/config.json": {Data: []byte(`{"pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": true}`)},
	}))
	m := open(t, dir, Options{})
	for key, want := range map[string]any{
		"general.sampling.top_k": int32(20), "general.sampling.temp": float32(0.5), "general.sampling.top_p": nil,
		"general.sampling.min_p": nil, "qwen3.pooling_type": uint32(3),
	} {
		if got, _ := m.Meta.Get(key); got != want {
			t.Errorf("%s = %#v, want %#v", key, got, want)
		}
	}
}

func TestSaysWhatToGiveInstead(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{})
	_, err := Open(t.Context(), filepath.Join(dir, "model.safetensors"), Options{})
	testenv.WantError(t, err, "give its folder")
	_, err = Open(t.Context(), filepath.Join(dir, "absent"), Options{})
	if !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing path: %v", err)
	}
	testenv.Must(t, os.Rename(filepath.Join(dir, configName), filepath.Join(dir, "adapter_config.json")))
	_, err = Open(t.Context(), dir, Options{})
	testenv.WantError(t, err, "holds an adapter")
}
