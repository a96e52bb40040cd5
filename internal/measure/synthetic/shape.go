// Package synthetic writes models of well-known sizes with random weights, which run as
// fast as the real ones and need no download.
package synthetic

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/job"
)

// Shape is a decoder's sizes.
type Shape struct {
	architecture                                                    string
	width, layers, heads, kvHeads, feedForward, vocabulary, context int
	tied                                                            bool
	// With experts, each has the feed-forward width.
	experts, used int
	name          string
	// conversion, if not nil, describes the model in place of the sizes.
	conversion *arch.Conversion
}

const headWidth = 128

// The sizes are those in each model's config.json. qwen3-moe is an eighth of Qwen3-30B-A3B's blocks.
var shapes = map[string]Shape{
	"qwen3-0.6b": {"qwen3", 1024, 28, 16, 8, 3072, 151936, 40960, true, 0, 0, "", nil},
	"qwen3-4b":   {"qwen3", 2560, 36, 32, 8, 9728, 151936, 40960, true, 0, 0, "", nil},
	"qwen3-moe":  {"qwen3moe", 2048, 6, 32, 4, 768, 151936, 40960, false, 128, 8, "", nil},
	"llama3-8b":  {"llama", 4096, 32, 32, 8, 14336, 128256, 8192, false, 0, 0, "", nil},
}

// Parse finds a shape by name, in any letter case.
func Parse(name string) (Shape, error) {
	if config := configs[strings.ToLower(name)]; config != "" {
		return fromConfig(strings.ToLower(name), config)
	}
	s, ok := shapes[strings.ToLower(name)]
	if !ok {
		names := slices.AppendSeq(slices.Collect(maps.Keys(shapes)), maps.Keys(configs))
		slices.Sort(names)
		return s, fmt.Errorf("%q is not a shape: use one of %s", name, strings.Join(names, ", "))
	}
	s.name = strings.ToLower(name)
	return s, nil
}

func (s Shape) metadata(m mix.Mix) *gguf.Metadata {
	meta := &gguf.Metadata{}
	meta.Set("general.architecture", s.architecture)
	meta.Set("general.name", s.name+" with random weights")
	meta.Set("general.file_type", m.FileType)
	meta.Set("general.quantization_version", uint32(2))
	meta.Set("tokenizer.ggml.model", "none")
	if s.conversion != nil {
		s.conversion.Spec.WriteKeys(meta)
		return meta
	}
	sizes := map[string]int{
		"context_length": s.context, "embedding_length": s.width, "block_count": s.layers,
		"feed_forward_length":  s.feedForward,
		"attention.head_count": s.heads, "attention.head_count_kv": s.kvHeads, "vocab_size": s.vocabulary,
		"attention.key_length": headWidth, "attention.value_length": headWidth, "rope.dimension_count": headWidth,
	}
	if s.experts > 0 {
		sizes["expert_count"] = s.experts
		sizes["expert_used_count"] = s.used
		sizes["expert_feed_forward_length"] = s.feedForward
	}
	for _, key := range slices.Sorted(maps.Keys(sizes)) {
		meta.Set(s.architecture+"."+key, uint32(sizes[key]))
	}
	meta.Set(s.architecture+".attention.layer_norm_rms_epsilon", float32(1e-6))
	meta.Set(s.architecture+".rope.freq_base", float32(1e6))
	return meta
}

// tensors returns them all as F32.
func (s Shape) tensors() (all []gguf.TensorInfo) {
	if s.conversion != nil {
		return s.convertedTensors()
	}
	add := func(name string, shape ...int) {
		all = append(all, gguf.TensorInfo{Name: name + ".weight", Type: gguf.F32, Shape: shape})
	}
	add("token_embd", s.width, s.vocabulary)
	for layer := range s.layers {
		prefix := fmt.Sprintf("blk.%d.", layer)
		add(prefix+"attn_norm", s.width)
		add(prefix+"attn_q", s.width, s.heads*headWidth)
		add(prefix+"attn_k", s.width, s.kvHeads*headWidth)
		add(prefix+"attn_v", s.width, s.kvHeads*headWidth)
		if strings.HasPrefix(s.architecture, "qwen3") {
			add(prefix+"attn_q_norm", headWidth)
			add(prefix+"attn_k_norm", headWidth)
		}
		add(prefix+"attn_output", s.heads*headWidth, s.width)
		add(prefix+"ffn_norm", s.width)
		if s.experts > 0 {
			add(prefix+"ffn_gate_inp", s.width, s.experts)
			add(prefix+"ffn_gate_exps", s.width, s.feedForward, s.experts)
			add(prefix+"ffn_up_exps", s.width, s.feedForward, s.experts)
			add(prefix+"ffn_down_exps", s.feedForward, s.width, s.experts)
			continue
		}
		add(prefix+"ffn_gate", s.width, s.feedForward)
		add(prefix+"ffn_up", s.width, s.feedForward)
		add(prefix+"ffn_down", s.feedForward, s.width)
	}
	add("output_norm", s.width)
	if !s.tied {
		add("output", s.width, s.vocabulary)
	}
	return all
}

// Write saves a model with the tensor types of a stock mix. It has no tokenizer.
func (s Shape) Write(ctx context.Context, path string, m mix.Mix, progress job.Progress) error {
	meta, tensors := s.metadata(m), s.tensors()
	choices, err := m.Plan(meta, tensors, mix.Options{Importance: true})
	if err != nil {
		return err
	}
	for i, choice := range choices {
		tensors[i].Type = choice.Type
	}
	file, err := gguf.Create(path, meta, tensors)
	if err != nil {
		return err
	}
	defer file.Abort()
	random := rand.New(rand.NewPCG(1, 1))
	for i, t := range tensors {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := fill(file, t, random); err != nil {
			return err
		}
		progress.Steps("making a random model", int64(i+1), int64(len(tensors)))
	}
	return file.Commit()
}

// fill encodes a few rows and repeats them, which no kernel can tell from fresh ones.
func fill(file *gguf.Writer, t gguf.TensorInfo, random *rand.Rand) error {
	const distinctRows = 263 // more than a router has
	values := slices.Repeat([]float32{1}, min(distinctRows, t.Rows())*t.Columns())
	if strings.HasSuffix(t.Name, ".ssm_a") { // a state must decay
		values = slices.Repeat([]float32{-0.1}, len(values))
	}
	isMatrix := t.Rows() > 1 || strings.Contains(t.Name, "ffn_gate_inp")
	for i := 0; isMatrix && i < len(values); i++ {
		values[i] = float32(0.02 * random.NormFloat64())
	}
	data := make([]byte, t.Type.RowBytes(len(values)))
	err := quantblock.Encode(t.Type, values, t.Columns(), nil, data)
	for left := t.Bytes(); left > 0 && err == nil; left -= int64(len(data)) {
		_, err = file.Write(data[:min(left, int64(len(data)))])
	}
	return err
}
