package synthetic

import (
	"encoding/json"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
)

// configs are shapes whose tensors follow from their architecture. Each has the keys of the model's config.json that
// differ from the defaults. qwen3.5-moe is a tenth of Qwen3.5-35B-A3B's blocks.
var configs = map[string]string{
	"qwen3.5-0.8b": `{"model_type": "qwen3_5_text", "hidden_size": 1024, "num_hidden_layers": 24,
		"intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16,
		"tie_word_embeddings": true}`,
	"qwen3.5-4b": `{"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216,
		"tie_word_embeddings": true}`,
	"qwen3.5-moe": `{"model_type": "qwen3_5_moe_text", "num_hidden_layers": 4}`,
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
		if !t.Optional || t.Name == arch.Output && !s.conversion.Tied {
			all = append(all, gguf.TensorInfo{Name: t.Name, Type: gguf.F32, Shape: t.Shape})
		}
	}
	return all
}
