package arch

import (
	"encoding/json"
	"math"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

func hybridConfig(t *testing.T, text string) (config map[string]any) {
	testenv.Must(t, json.Unmarshal([]byte(text), &config))
	return config
}

const nemotronStart = `{"model_type": "nemotron_h", "hybrid_override_pattern": "M*-", `

func TestHybridsRefuseWhatGGUFCannotHold(t *testing.T) {
	for text, want := range map[string]string{
		`{"model_type": "qwen3_5_text", "linear_value_head_dim": 64}`:      "differ in width",
		`{"model_type": "qwen3_5_text", "linear_num_key_heads": 5}`:        "cannot share out",
		`{"model_type": "qwen3_5_text", "layer_types": ["conv"]}`:          "each of 32 layers",
		`{"model_type": "qwen3_5_text", "num_hidden_layers": 1e9}`:         "past the limit",
		`{"model_type": "qwen3_next", "full_attention_interval": 99}`:      "or none",
		`{"model_type": "lfm2", "full_attn_idxs": [1], "conv_bias": true}`: "conv_bias",
		`{"model_type": "nemotron_h", "hybrid_override_pattern": "M*E-"}`:  "either - or E",
		nemotronStart + `"time_step_limit": [0, 100]}`:                     "time_step_limit",
		nemotronStart + `"ssm_state_size": 4096, "mamba_head_dim": 4096}`:  "past the limit",
	} {
		_, err := FromConfig(hybridConfig(t, text))
		testenv.WantError(t, err, want)
	}
}

func TestDeepSeekV4RefusesWhatItWouldComputeOtherwise(t *testing.T) {
	for settings, want := range map[string]string{
		`"hc_mult": 2`:                                            "hc_mult",
		`"compress_ratios": [4]`:                                  "each of 2 layers",
		`"compress_ratios": [4, 8]`:                               "0, 4 or 128",
		`"compress_ratios": [0, 0]`:                               "some above 0",
		`"compress_ratios": [4, [4]]`:                             "0, 4 or 128",
		`"compress_rate_csa": 8`:                                  "compress_rates",
		`"scoring_func": "sigmoid"`:                               "scoring_func",
		`"mlp_layer_types": ["moe", "hash_moe"]`:                  "mlp_layer_types",
		`"o_groups": 7`:                                           "7 groups",
		`"sliding_window": 5000`:                                  "limits",
		`"index_head_dim": 32`:                                    "indexer",
		`"rope_scaling": {"type": "yarn", "attention_factor": 2}`: "attention_factor",
	} {
		_, err := FromConfig(hybridConfig(t, `{"model_type": "deepseek_v4", "num_hidden_layers": 2, `+settings+`}`))
		testenv.WantError(t, err, want)
	}
}

// Released configs have a bare Infinity, which is read as the largest number, or 1e308.
func TestATimeStepWithoutALimitHasSeveralSpellings(t *testing.T) {
	for _, limit := range []any{math.MaxFloat64, 1e308, map[string]any{"__float__": "Infinity"}} {
		config := hybridConfig(t, nemotronStart+`"use_bias": false}`)
		config["time_step_limit"] = []any{0.0, limit}
		_, err := FromConfig(config)
		testenv.Must(t, err)
	}
}

func TestAHybridsKeysAreReadOrRefusedWhateverTheyHold(t *testing.T) {
	odd := []any{
		nil, uint32(0), uint32(1), uint32(3), uint32(1 << 30), int32(-1), "text",
		[]int32{}, []int32{0, 0, 0}, []int32{8, 8, 8}, []int32{-8, 8}, []bool{true},
	}
	for _, text := range []string{
		`{"model_type": "qwen3_next", "num_hidden_layers": 4, "num_experts": 10}`,
		`{"model_type": "qwen3_5_text", "num_hidden_layers": 4}`,
		`{"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "n_routed_experts": 8}`,
		`{"model_type": "nemotron_h", "hybrid_override_pattern": "M*E"}`,
		`{"model_type": "lfm2_moe", "num_hidden_layers": 3, "full_attn_idxs": [1]}`,
		`{"model_type": "granitemoehybrid", "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}`,
	} {
		v, err := FromConfig(hybridConfig(t, text))
		testenv.Must(t, err)
		if v.architecture.draftTensor != "" {
			v.Spec.DraftLayers = 1
		}
		sound := &gguf.Metadata{}
		sound.Set("general.architecture", v.Spec.Architecture)
		v.Spec.WriteKeys(sound)
		var tensors []gguf.TensorInfo
		for _, tensor := range v.Tensors() {
			if tensor.Name != ropeFactors {
				tensors = append(tensors, gguf.TensorInfo{Name: tensor.Name, Shape: tensor.Shape})
			}
		}
		_, err = Read(sound, tensors)
		testenv.Must(t, err)
		for _, key := range sound.Keys() {
			for _, value := range odd {
				meta := sound.Clone()
				meta.Delete(key)
				if value != nil {
					meta.Set(key, value)
				}
				if spec, err := Read(meta, tensors); err == nil && len(spec.Graph.Layers) != v.Spec.Layers {
					t.Errorf("with %s = %v the model has %d layers", key, value, len(spec.Graph.Layers))
				}
			}
		}
	}
}
