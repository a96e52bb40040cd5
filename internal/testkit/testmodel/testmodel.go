// Package testmodel writes tiny random checkpoints, as transformers saves them. Only tests import it.
// It uses none of zq's own code, so that what it knows of names and formats is a check on the code
// under test.
package testmodel

import (
	"cmp"
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Options describes a model. Zero values give a small default.
type Options struct {
	// Architecture is llama (the default), mistral, qwen2, qwen3, gpt2, or one of Unusual, Recent or Hybrids.
	Architecture string
	// The defaults are 64, 2, 4, 2 and twice the width. GPT-2 ignores KVHeads.
	Width, Layers, Heads, KVHeads, FeedForward int
	// HeadWidth defaults to Width/Heads.
	HeadWidth int
	// Vocabulary is the number of embedding rows, by default Tokens.
	Vocabulary int
	// Context defaults to 1024.
	Context int
	// DType is F32 (the default), F16 or BF16.
	DType string
	// Tied leaves out the output matrix.
	Tied bool
	// Biases gives a Llama's matrices biases. Qwen2 and GPT-2 always have theirs.
	Biases bool
	Seed   uint64
	// Shards, if above 1, splits the weights and writes an index.
	Shards int
	// Phrases are further tokens, after the others. Template replaces the chat template.
	Phrases  []string
	Template string
	// Config is laid over config.json; a nil value removes the key.
	Config map[string]any
	// Edit may change the tensors, by their stored names, before they are written.
	Edit func(tensors map[string]*Tensor)
}

func (o Options) withDefaults() Options {
	o.Architecture = cmp.Or(o.Architecture, "llama")
	o.Width = cmp.Or(o.Width, 64)
	if o.Architecture == "smollm3" { // its fourth layer differs
		o.Layers = cmp.Or(o.Layers, 4)
	}
	if slices.Contains(Hybrids, o.Architecture) {
		o.Layers = 3
	}
	if o.Architecture == "gemma4_text" {
		o.Layers = gemma4Layers
	}
	o.Layers = cmp.Or(o.Layers, 2)
	o.Heads = cmp.Or(o.Heads, 4)
	o.KVHeads = cmp.Or(o.KVHeads, 2-o.Heads%2)
	o.FeedForward = cmp.Or(o.FeedForward, 2*o.Width)
	o.HeadWidth = cmp.Or(o.HeadWidth, o.Width/o.Heads)
	o.Vocabulary = cmp.Or(o.Vocabulary, Tokens+len(o.Phrases))
	o.Context = cmp.Or(o.Context, 1024)
	o.DType = strings.ToUpper(cmp.Or(o.DType, "F32"))
	return o
}

var classes = map[string]string{
	"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM", "qwen2": "Qwen2ForCausalLM",
	"qwen3": "Qwen3ForCausalLM", "gpt2": "GPT2LMHeadModel", "qwen3_moe": "Qwen3MoeForCausalLM",
	"deepseek_v3": "DeepseekV3ForCausalLM", "gemma3_text": "Gemma3ForCausalLM",
	"phi3": "Phi3ForCausalLM", "bert": "BertModel",
	"smollm3": "SmolLM3ForCausalLM", "granite": "GraniteForCausalLM", "granitemoe": "GraniteMoeForCausalLM",
	"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_next": "Qwen3NextForCausalLM", "lfm2": "Lfm2ForCausalLM",
	"granitemoehybrid": "GraniteMoeHybridForCausalLM", "nemotron_h": "NemotronHForCausalLM",
	"gemma4_text": "Gemma4ForCausalLM", "gpt_oss": "GptOssForCausalLM", "glm4_moe": "Glm4MoeForCausalLM",
	"ministral3": "Ministral3ForCausalLM", "deepseek_v4": "DeepseekV4ForCausalLM",
}

// Write saves a checkpoint in a temporary folder named tiny-ARCHITECTURE: a
// config, a byte-level tokenizer with a ChatML template, and safetensors.
func Write(t testing.TB, o Options) (dir string) {
	t.Helper()
	o = o.withDefaults()
	if classes[o.Architecture] == "" {
		t.Fatalf("testmodel has no architecture %q", o.Architecture)
	}
	dir = filepath.Join(t.TempDir(), "tiny-"+o.Architecture)
	if err := os.Mkdir(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	writeJSON(t, filepath.Join(dir, "config.json"), o.config())
	writeTokenizer(t, dir, o)
	writeWeights(t, dir, Weights(o), o.Shards)
	return dir
}

func (o Options) config() map[string]any {
	config := map[string]any{
		"architectures":       []string{classes[o.Architecture]},
		"model_type":          o.Architecture,
		"vocab_size":          o.Vocabulary,
		"tie_word_embeddings": o.Tied,
		"bos_token_id":        EndOfText,
		"eos_token_id":        TurnEnd,
		"dtype":               map[string]string{"F32": "float32", "F16": "float16", "BF16": "bfloat16"}[o.DType],
	}
	if o.Architecture == "gpt2" {
		maps.Copy(config, map[string]any{
			"n_embd": o.Width, "n_layer": o.Layers, "n_head": o.Heads, "n_inner": o.FeedForward,
			"n_positions": o.Context, "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new",
		})
	} else {
		maps.Copy(config, map[string]any{
			"hidden_size": o.Width, "num_hidden_layers": o.Layers, "intermediate_size": o.FeedForward,
			"num_attention_heads": o.Heads, "num_key_value_heads": o.KVHeads, "head_dim": o.HeadWidth,
			"max_position_embeddings": o.Context, "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "hidden_act": "silu",
		})
	}
	maps.Copy(config, unusualConfigs[o.Architecture])
	maps.Copy(config, hybridConfigs[o.Architecture])
	maps.Copy(config, recentConfigs[o.Architecture])
	if o.Biases {
		config["attention_bias"], config["mlp_bias"] = true, true
	}
	for key, value := range o.Config {
		config[key] = value
		if value == nil {
			delete(config, key)
		}
	}
	return config
}

func writeJSON(t testing.TB, path string, value any) {
	t.Helper()
	data, err := json.MarshalIndent(value, "", "  ")
	if err == nil {
		err = os.WriteFile(path, data, 0o644)
	}
	if err != nil {
		t.Fatal(err)
	}
}
