package synthetic

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
)

// configs are shapes whose tensors follow from their architecture. Each has the keys of the model's config.json that
// differ from the defaults. qwen3.5-moe is a tenth of Qwen3.5-35B-A3B's blocks, gemma4-moe a fifth of
// Gemma 4 26B-A4B's, and gpt-oss a quarter of gpt-oss-20b's.
var configs = map[string]string{
	"qwen3.5-0.8b": `{"model_type": "qwen3_5_text", "hidden_size": 1024, "num_hidden_layers": 24,
		"intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16,
		"tie_word_embeddings": true}`,
	"qwen3.5-4b": `{"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216,
		"tie_word_embeddings": true}`,
	"qwen3.5-moe": `{"model_type": "qwen3_5_moe_text", "num_hidden_layers": 4}`,
	"gemma4-e2b": `{"model_type": "gemma4_text", "hidden_size": 1536, "num_hidden_layers": 35,
		"intermediate_size": 6144, "num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": true,
		"final_logit_softcapping": 30, "layer_types": [` + everyFifthFull(7) + `]}`,
	"gemma4-moe": `{"model_type": "gemma4_text", "hidden_size": 2816, "num_hidden_layers": 6, "intermediate_size": 2112,
		"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": true,
		"hidden_size_per_layer_input": 0, "sliding_window": 1024, "final_logit_softcapping": 30,
		"enable_moe_block": true, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}`,
	"gpt-oss": `{"model_type": "gpt_oss", "num_hidden_layers": 6, "num_local_experts": 32}`,
}

func everyFifthFull(periods int) string {
	period := strings.Repeat(`"sliding_attention",`, 4) + `"full_attention"`
	return strings.Join(slices.Repeat([]string{period}, periods), ",")
}

func fromConfig(name, config string) (Shape, error) {
	var values map[string]any
	if err := json.Unmarshal([]byte(config), &values); err != nil {
		return Shape{}, err
	}
	conversion, err := arch.FromConfig(values)
	if err != nil {
		return Shape{}, err
	}
	return Shape{name: name, architecture: conversion.Spec.Architecture, conversion: conversion}, nil
}

func (s Shape) convertedTensors() (all []gguf.TensorInfo) {
	for _, t := range s.conversion.Tensors() {
		absent := t.Spare || t.Name == arch.Output && s.conversion.Tied
		if !absent {
			all = append(all, gguf.TensorInfo{Name: t.Name, Type: gguf.F32, Shape: t.Shape})
		}
	}
	return all
}
