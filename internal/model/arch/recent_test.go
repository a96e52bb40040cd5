package arch

import (
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestRecentFamiliesRefuseWhatGGUFCannotHold(t *testing.T) {
	const gemma4 = `{"model_type": "gemma4_text", `
	for text, want := range map[string]string{
		gemma4 + `"use_bidirectional_attention": "all"}`:                                 "use_bidirectional_attention",
		gemma4 + `"num_kv_shared_layers": 3}`:                                            "llama.cpp takes those two",
		gemma4 + `"num_kv_shared_layers": 99}`:                                           "llama.cpp takes those two",
		gemma4 + `"num_hidden_layers": 1e9}`:                                             "past the limit",
		gemma4 + `"layer_types": ["full_attention"]}`:                                    "each of 30 layers",
		gemma4 + `"head_dim": 33}`:                                                       "must be even",
		gemma4 + `"global_head_dim": 1e9}`:                                               "head width",
		gemma4 + `"vocab_size": 1000}`:                                                   "vocab_size_per_layer_input",
		gemma4 + `"enable_moe_block": true}`:                                             "num_experts",
		gemma4 + `"per_layer_config": {"5": {"head_dim": 64}}}`:                          "the same heads",
		gemma4 + `"per_layer_config": {"5": {"sliding_window": 9}}}`:                     "only its own head_dim",
		gemma4 + `"rope_parameters": {"rope_type": "default"}}`:                          "rope_theta is missing",
		`{"model_type": "gpt_oss", "swiglu_limit": 5}`:                                   "swiglu_limit",
		`{"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense"]}`:                  "mlp_layer_types",
		`{"model_type": "glm4_moe", "scoring_func": "softmax"}`:                          "scoring_func",
		`{"model_type": "falcon", "architectures": ["FalconForCausalLM"]}`:               "convert_hf_to_gguf.py",
		`{"model_type": "ministral3", "rope_parameters": {"llama_4_scaling_beta": 0.1}}`: "without YaRN",
	} {
		_, err := FromConfig(hybridConfig(t, text))
		testenv.WantError(t, err, want)
	}
}

func TestGemma4RefusesListsThatDoNotFitItsLayers(t *testing.T) {
	v, err := FromConfig(hybridConfig(t, `{"model_type": "gemma4_text", "num_hidden_layers": 2}`))
	testenv.Must(t, err)
	for key, value := range map[string]any{
		"attention.head_count_kv":          []int32{4, 0},
		"feed_forward_length":              []int32{64},
		"attention.sliding_window_pattern": []bool{true},
		"attention.value_length_swa":       uint32(64),
	} {
		meta, tensors := asGGUF(v)
		meta.Set("gemma4."+key, value)
		_, err := Read(meta, tensors)
		testenv.WantError(t, err, key)
	}
}

// llama.cpp's converter writes no gating function for this model.
func TestGLMFlashIsKnownByItsSizes(t *testing.T) {
	v, err := FromConfig(hybridConfig(t, `{"model_type": "glm4_moe_lite"}`))
	testenv.Must(t, err)
	meta, tensors := asGGUF(v)
	meta.Delete("deepseek2.expert_gating_func")
	spec, err := Read(meta, tensors)
	testenv.Must(t, err)
	if !spec.Experts.Sigmoid {
		t.Error("its router has a softmax")
	}
}
