package arch

import (
	"encoding/json"
	"errors"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/gguf"
)

// fromFields reads a Llama config with some fields; later ones win.
func fromFields(t *testing.T, fields string) (*Conversion, error) {
	t.Helper()
	var values map[string]any
	if err := json.Unmarshal([]byte(`{"model_type": "llama", `+fields+`}`), &values); err != nil {
		t.Fatal(err)
	}
	return FromConfig(values)
}

func accepted(t *testing.T, fields string) *Conversion {
	t.Helper()
	v, err := fromFields(t, fields)
	if err != nil {
		t.Fatal(err)
	}
	return v
}

// asGGUF returns the keys of a conversion, and every tensor that it may have.
func asGGUF(v *Conversion) (*gguf.Metadata, []gguf.TensorInfo) {
	meta := &gguf.Metadata{}
	meta.Set("general.architecture", v.Spec.Architecture)
	v.Spec.WriteKeys(meta)
	var tensors []gguf.TensorInfo
	for _, slot := range v.architecture.tensors(&v.Spec) {
		tensors = append(tensors, gguf.TensorInfo{Name: slot.Name, Shape: slot.Shape})
	}
	return meta, tensors
}

func TestDefaultsAreThoseOfTransformers(t *testing.T) {
	// Layers, width, heads, key-value heads, head width, feed-forward, vocabulary, context.
	for fields, want := range map[string][8]int{
		`"model_type": "llama"`:                                        {32, 4096, 32, 32, 128, 11008, 32000, 2048},
		`"model_type": "mistral"`:                                      {32, 4096, 32, 8, 128, 14336, 32000, 131072},
		`"model_type": "mistral", "num_key_value_heads": null`:         {32, 4096, 32, 32, 128, 14336, 32000, 131072},
		`"model_type": null, "architectures": ["Qwen2ForCausalLM"]`:    {32, 4096, 32, 32, 128, 22016, 151936, 32768},
		`"model_type": "qwen3", "hidden_size": 1024.0`:                 {32, 1024, 32, 32, 128, 22016, 151936, 32768},
		`"model_type": "gpt2", "n_inner": null`:                        {12, 768, 12, 12, 64, 3072, 50257, 1024},
		`"model_type": "qwen3_moe", "norm_topk_prob": true`:            {24, 2048, 32, 4, 64, 6144, 151936, 32768},
		`"model_type": "phi3"`:                                         {32, 3072, 32, 32, 96, 8192, 32064, 4096},
		`"model_type": "deepseek_v3"`:                                  {61, 7168, 128, 1, 576, 18432, 129280, 4096},
		`"model_type": "gemma3", "text_config": {"hidden_size": 2560}`: {26, 2560, 8, 4, 256, 9216, 262208, 131072},
	} {
		v := accepted(t, fields)
		s := v.Spec
		got := [8]int{s.Layers, s.Width, s.Heads, s.KVHeads, s.HeadWidth, s.FeedForward, s.Vocabulary, s.Context}
		if got != want || v.Tied != (s.Architecture == "gpt2" || s.Architecture == "gemma3") {
			t.Errorf("%s gives %v, tied %t; want %v", fields, got, v.Tied, want)
		}
	}
}

func TestRefusesConfigs(t *testing.T) {
	for _, c := range []struct {
		fields, want string
		unsupported  bool
	}{
		{`"model_type": "mamba"`, `"mamba"`, true},
		{`"architectures": ["LlamaForSequenceClassification"]`, "LlamaForSequenceClassification", true},
		{`"model_type": "qwen3_moe"`, "norm_topk_prob", true},
		{`"model_type": "gemma3_text", "final_logit_softcapping": 30`, "softcapping", true},
		{`"model_type": "gemma3_text", "layer_types": ["full_attention", "sliding_attention"]`, "period", true},
		{`"model_type": "deepseek_v3", "rope_scaling": {"type": "yarn", "factor": 4}`, "mscale", true},
		{`"model_type": "deepseek_v3", "topk_group": 9`, "groups", false},
		{`"model_type": "mixtral", "num_experts_per_tok": 9`, "9 of 8", false},
		{`"model_type": "phi3", "rope_scaling": {"type": "su", "long_factor": [1]}`, "48 numbers", false},
		{`"model_type": "smollm3", "no_rope_layer_interval": 3`, "no_rope_layers", true},
		{`"model_type": "smollm3", "no_rope_layers": [1, 1]`, "no_rope_layers", true},
		{`"hidden_act": "gelu"`, "hidden_act", true},
		{`"partial_rotary_factor": 0.5`, "partial_rotary_factor", true},
		{`"rope_parameters": {"rope_type": "longrope"}`, "longrope", true},
		{`"rope_parameters": {"full_attention": {}}`, "full_attention", true},
		{`"model_type": "qwen3", "rope_scaling": {"type": "llama3", "factor": 8}`, "llama3", true},
		{`"model_type": "qwen3", "attention_bias": true`, "attention_bias", true},
		{`"model_type": "qwen2", "head_dim": 64`, "heads of 64", true},
		{`"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": true`, "scale_attn_by_inverse_layer_idx", true},
		{`"model_type": null`, "model_type", false},
		{`"num_attention_heads": 0`, "num_attention_heads", false},
		{`"hidden_size": "4096"`, "hidden_size", false},
		{`"hidden_size": 1e300`, "hidden_size", false},
		{`"num_hidden_layers": 1000000`, "limit", false},
		{`"num_key_value_heads": 5`, "5 key-value heads", false},
		{`"head_dim": 7`, "odd", false},
		{`"rms_norm_eps": -1`, "rms_norm_eps", false},
		{`"rope_scaling": {"type": "linear"}`, "rope_scaling.factor", false},
	} {
		_, err := fromFields(t, c.fields)
		if err == nil || !strings.Contains(err.Error(), c.want) || errors.Is(err, ErrUnsupported) != c.unsupported {
			t.Errorf("%s: got error %v, want one with %q (unsupported: %t)", c.fields, err, c.want, c.unsupported)
		}
	}
}

func TestWarnsOfWhatLlamaCppIgnores(t *testing.T) {
	const qwen = `"model_type": "qwen2", "use_sliding_window": true`
	for fields, want := range map[string]string{
		`"model_type": "mistral"`:                           "sliding window of 4096",
		`"model_type": "mistral", "sliding_window": null`:   "",
		`"model_type": "mistral", "sliding_window": 131072`: "",
		`"model_type": "qwen2", "sliding_window": 16`:       "",
		qwen + `, "sliding_window": 16`:                     "sliding window of 16",
		qwen + `, "max_window_layers": 32`:                  "",
		qwen + `, "layer_types": ["full_attention"]`:        "",
		`"rope_scaling": {"type": "yarn", "beta_fast": 16}`: "--yarn-beta-fast 16",
	} {
		got := strings.Join(accepted(t, fields).Warnings, " ")
		if !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("%s warns %q, want %q", fields, got, want)
		}
	}
}

// The expected values are inv_freq and attention_scaling of LlamaRotaryEmbedding in transformers 5.
func TestFrequenciesAreThoseOfTransformers(t *testing.T) {
	for _, c := range []struct {
		rope      string
		inverse   []float32
		magnitude float32
	}{
		{`{"rope_theta": 100000.0}`,
			[]float32{
				1.0, 0.23713736, 0.05623413, 0.013335215, 0.0031622779, 0.0007498942, 0.00017782794, 4.2169653e-05,
			}, 1.0},
		{`{"type": "linear", "factor": 3}`,
			[]float32{
				0.33333334, 0.10540926, 0.033333335, 0.010540926,
				0.0033333332, 0.0010540927, 0.00033333336, 0.000105409265,
			}, 1.0},
		{`{"type": "llama3", "rope_theta": 500, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, ` +
			`"original_max_position_embeddings": 256}`,
			[]float32{
				1.0, 0.45986328, 0.21147424, 0.09617964, 0.016313579, 0.002570714, 0.001182177, 0.0005436398,
			}, 1.0},
		{`{"type": "yarn", "factor": 4, "original_max_position_embeddings": 128}`,
			[]float32{
				1.0, 0.23717082, 0.049999997, 0.007905695, 0.0025, 0.00079056947, 0.00025, 7.905695e-05,
			}, 1.1386294},
		{`{"type": "yarn", "factor": 3, "attention_factor": 0.8}`,
			[]float32{
				1.0, 0.26352313, 0.06666667, 0.015811387, 0.0033333334, 0.0010540927, 0.00033333333, 0.00010540926,
			}, 0.8},
		{`{"type": "yarn", "factor": 5, "beta_fast": 8, "beta_slow": 2, "truncate": false, ` +
			`"mscale": 1, "mscale_all_dim": 0.5}`,
			[]float32{1.0, 0.31622776, 0.1, 0.010949221, 0.002, 0.0006324556, 0.0002, 6.3245556e-05}, 1.0744785},
	} {
		v := accepted(t, `"head_dim": 16, "max_position_embeddings": 512, "rope_parameters": `+c.rope)
		spec, err := Read(asGGUF(v))
		if err != nil {
			t.Fatal(err)
		}
		inverse, magnitude := spec.Rope.Frequencies(v.factors[ropeFactors])
		// llama3 is stored as ratios, which costs a rounding or two.
		tolerance := 0.0
		if v.factors[ropeFactors] != nil {
			tolerance = 0x1p-22
		}
		equal := slices.EqualFunc(inverse, c.inverse, func(a, b float32) bool {
			return math.Abs(float64(a)/float64(b)-1) <= tolerance
		})
		if !equal || math.Abs(float64(magnitude-c.magnitude)) > 0x1p-22 {
			t.Errorf("%s gives\n%v × %v, want\n%v × %v", c.rope, inverse, magnitude, c.inverse, c.magnitude)
		}
	}
}

func TestWritesTheKeysThatLlamaCppReads(t *testing.T) {
	meta, _ := asGGUF(accepted(t, `"model_type": "qwen3", "rope_theta": 1e6, "hidden_size": 1024,
		"num_key_value_heads": 8,
		"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 8192}`))
	for key, want := range map[string]any{
		"block_count": uint32(32), "context_length": uint32(32768), "embedding_length": uint32(1024),
		"feed_forward_length":  uint32(22016),
		"attention.head_count": uint32(32), "attention.head_count_kv": uint32(8), "attention.key_length": uint32(128),
		"attention.value_length": uint32(128), "attention.layer_norm_rms_epsilon": float32(1e-6),
		"rope.freq_base":    float32(1e6),
		"rope.scaling.type": "yarn", "rope.scaling.factor": float32(4),
		"rope.scaling.original_context_length": uint32(8192),
		"rope.scaling.attn_factor":             nil,
	} {
		if got, _ := meta.Get("qwen3." + key); got != want {
			t.Errorf("%s = %#v, want %#v", key, got, want)
		}
	}
}

func TestReadRefuses(t *testing.T) {
	type tensors = []gguf.TensorInfo
	set := func(key string, value any) func(*gguf.Metadata, *tensors) {
		return func(meta *gguf.Metadata, _ *tensors) { meta.Set(key, value) }
	}
	for _, c := range []struct {
		edit        func(*gguf.Metadata, *tensors)
		want        string
		unsupported bool
	}{
		{set("general.architecture", "mamba"), "mamba", true},
		{set("llama.expert_count", uint32(8)), "0 of 8 experts", false},
		{set("llama.rope.scaling.type", "longrope"), "longrope", true},
		{set("llama.rope.dimension_count", uint32(64)), "64 of a head's 128", true},
		{set("llama.attention.head_count_kv", []uint32{8, 4}), "each layer", true},
		{set("llama.attention.causal", false), "causal", true},
		{func(_ *gguf.Metadata, ts *tensors) { (*ts)[2].Name = "blk.0.novel.weight" }, "blk.0.novel.weight", true},
		{func(_ *gguf.Metadata, ts *tensors) { *ts = slices.Delete(*ts, 2, 3) },
			"blk.0.attn_norm.weight is missing", false},
		{func(_ *gguf.Metadata, ts *tensors) { *ts = nil }, "no weights", false},
		{func(meta *gguf.Metadata, _ *tensors) { meta.Delete("llama.block_count") },
			"llama.block_count is missing", false},
		{set("llama.feed_forward_length", uint32(64)), "blk.0.ffn_gate.weight has shape", false},
		{set("llama.attention.head_count", uint32(0)), "head_count", false},
		{set("llama.rope.freq_base", float32(math.NaN())), "freq_base", false},
		{set("tokenizer.ggml.tokens", []string{"a"}), "1 tokens", false},
	} {
		meta, ts := asGGUF(accepted(t, `"num_hidden_layers": 2`))
		c.edit(meta, &ts)
		_, err := Read(meta, ts)
		if err == nil || !strings.Contains(err.Error(), c.want) || errors.Is(err, ErrUnsupported) != c.unsupported {
			t.Errorf("got error %v, want one with %q (unsupported: %t)", err, c.want, c.unsupported)
		}
	}
}

// checkReadsBack checks that a config, if accepted, gives keys that read back as the same model.
func checkReadsBack(t interface{ Fatalf(string, ...any) }, values map[string]any) {
	v, err := FromConfig(values)
	if err != nil {
		return
	}
	got, err := Read(asGGUF(v))
	if err != nil {
		t.Fatalf("%v", err)
	}
	want := v.Spec
	got.Graph = nil
	if want.Rope.Gain == 1 {
		want.Rope.Gain = 0
	}
	if !reflect.DeepEqual(*got, want) {
		t.Fatalf("got %+v, want %+v", *got, want)
	}
}

func TestAcceptedConfigsReadBack(t *testing.T) {
	value := rapid.SampledFrom([]any{2.0, 4.0, 8.0, 64.0, 1.0, 0.5, nil, 0.0, -1.0, 1e30, math.MaxFloat64, "x", false})
	keys := func(names string) *rapid.Generator[map[string]any] {
		return rapid.MapOfN(rapid.SampledFrom(strings.Fields(names)), value, 0, 3)
	}
	rapid.Check(t, func(t *rapid.T) {
		rope := keys("rope_theta factor attention_factor beta_fast beta_slow mscale "+
			"mscale_all_dim truncate original_max_position_embeddings").Draw(t, "rope")
		rope["type"] = rapid.SampledFrom([]string{"default", "linear", "yarn", "llama3"}).Draw(t, "type")
		families := []string{
			"llama", "mistral", "qwen2", "qwen3", "gpt2", "mixtral", "gemma3_text", "phi3",
			"deepseek_v2", "deepseek_v3", "bert", "smollm3", "granite", "granitemoe",
		}
		values := map[string]any{"rope_scaling": rope, "model_type": rapid.SampledFrom(families).Draw(t, "family")}
		sizes := keys("hidden_size num_attention_heads num_key_value_heads head_dim " +
			"num_hidden_layers max_position_embeddings")
		maps.Copy(values, sizes.Draw(t, "sizes"))
		checkReadsBack(t, values)
	})
}

func FuzzFromConfig(f *testing.F) {
	f.Add([]byte(`{"model_type":"llama","num_hidden_layers":1,"head_dim":8,` +
		`"rope_scaling":{"type":"yarn","factor":2,"mscale":1,"mscale_all_dim":2}}`))
	f.Add([]byte(`{"architectures":["GPT2Model"],"n_embd":8,"n_head":2,"n_layer":1}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		var values map[string]any
		if json.Unmarshal(data, &values) == nil {
			checkReadsBack(t, values)
		}
	})
}
