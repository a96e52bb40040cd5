package testmodel

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Tensor is a stored tensor. Shape is in PyTorch's order.
type Tensor struct {
	// DType is F32, F16, BF16 or I64. Under any other name a value takes one byte.
	DType  string
	Shape  []int
	Values []float32
}

// Weights returns the tensors that Write stores, by name. Unless Edit changes
// them, the values are exact in their DType.
func Weights(o Options) map[string]*Tensor {
	o = o.withDefaults()
	g := &generator{random: rand.New(rand.NewPCG(o.Seed, 1)), dtype: o.DType, tensors: map[string]*Tensor{}}
	switch {
	case o.Architecture == "deepseek_v4":
		g.deepSeek4(o)
	case slices.Contains(Hybrids, o.Architecture):
		g.hybrid(o)
	case o.Architecture == "gpt2":
		g.gpt2(o)
	case o.Architecture == "bert":
		g.bert(o)
	default:
		g.decoder(o)
		g.vary(o)
	}
	if !o.Tied && o.Architecture != "bert" && g.tensors["head.weight"] == nil {
		g.linear("lm_head", o.Vocabulary, o.Width, false)
	}
	if o.Edit != nil {
		o.Edit(g.tensors)
	}
	return g.tensors
}

type generator struct {
	random  *rand.Rand
	dtype   string
	tensors map[string]*Tensor
}

// add draws bell-shaped values from integers alone, so that they are the same on every machine.
func (g *generator) add(name string, mean, deviation float32, shape ...int) {
	count := 1
	for _, size := range shape {
		count *= size
	}
	values := make([]float32, count)
	for i := range values {
		bits := g.random.Uint64()
		sum := int(int16(bits)) + int(int16(bits>>16)) + int(int16(bits>>32)) // its deviation is 2^15
		value := mean + float32(float32(sum)/(1<<15)*deviation)
		switch g.dtype {
		case "BF16":
			value = math.Float32frombits(math.Float32bits(value) &^ 0xffff)
		case "F16":
			value = math.Float32frombits(math.Float32bits(value) &^ 0x1fff)
			if value > -0x1p-14 && value < 0x1p-14 {
				value = 0
			}
		}
		values[i] = value
	}
	g.tensors[name] = &Tensor{DType: g.dtype, Shape: shape, Values: values}
}

// spread keeps a matrix's outputs about as large as its inputs.
func spread(inputs int) float32 { return float32(1 / math.Sqrt(float64(inputs))) }

func (g *generator) linear(name string, outputs, inputs int, bias bool) {
	g.add(name+".weight", 0, spread(inputs), outputs, inputs)
	if bias {
		g.add(name+".bias", 0, 0.1, outputs)
	}
}

func (g *generator) norm(name string, width int, bias bool) {
	g.add(name+".weight", 1, 0.1, width)
	if bias {
		g.add(name+".bias", 0, 0.1, width)
	}
}

func (g *generator) decoder(o Options) {
	g.add("model.embed_tokens.weight", 0, 2*spread(o.Width), o.Vocabulary, o.Width)
	outputBias := o.Biases || o.Architecture == "gpt_oss"
	inputBias := outputBias || o.Architecture == "qwen2"
	for i := range o.Layers {
		layer := fmt.Sprintf("model.layers.%d.", i)
		g.norm(layer+"input_layernorm", o.Width, false)
		g.linear(layer+"self_attn.q_proj", o.Heads*o.HeadWidth, o.Width, inputBias)
		g.linear(layer+"self_attn.k_proj", o.KVHeads*o.HeadWidth, o.Width, inputBias)
		g.linear(layer+"self_attn.v_proj", o.KVHeads*o.HeadWidth, o.Width, inputBias)
		g.linear(layer+"self_attn.o_proj", o.Width, o.Heads*o.HeadWidth, outputBias)
		if strings.HasPrefix(o.Architecture, "qwen3") || o.Architecture == "gemma3_text" {
			g.norm(layer+"self_attn.q_norm", o.HeadWidth, false)
			g.norm(layer+"self_attn.k_norm", o.HeadWidth, false)
		}
		g.norm(layer+"post_attention_layernorm", o.Width, false)
		g.linear(layer+"mlp.gate_proj", o.FeedForward, o.Width, o.Biases)
		g.linear(layer+"mlp.up_proj", o.FeedForward, o.Width, o.Biases)
		g.linear(layer+"mlp.down_proj", o.Width, o.FeedForward, o.Biases)
	}
	g.norm("model.norm", o.Width, false)
}

func (g *generator) gpt2(o Options) {
	conv1D := func(name string, inputs, outputs int) {
		g.add(name+".weight", 0, spread(inputs), inputs, outputs)
		g.add(name+".bias", 0, 0.1, outputs)
	}
	g.add("transformer.wte.weight", 0, 2*spread(o.Width), o.Vocabulary, o.Width)
	g.add("transformer.wpe.weight", 0, spread(o.Width), o.Context, o.Width)
	for i := range o.Layers {
		layer := fmt.Sprintf("transformer.h.%d.", i)
		g.norm(layer+"ln_1", o.Width, true)
		conv1D(layer+"attn.c_attn", o.Width, 3*o.Width)
		conv1D(layer+"attn.c_proj", o.Width, o.Width)
		g.norm(layer+"ln_2", o.Width, true)
		conv1D(layer+"mlp.c_fc", o.Width, o.FeedForward)
		conv1D(layer+"mlp.c_proj", o.FeedForward, o.Width)
	}
	g.norm("transformer.ln_f", o.Width, true)
}

// appendTo stores the values, rounding towards zero.
func (t *Tensor) appendTo(data []byte) []byte {
	for _, value := range t.Values {
		switch bits := math.Float32bits(value); t.DType {
		case "F32":
			data = binary.LittleEndian.AppendUint32(data, bits)
		case "I64":
			data = binary.LittleEndian.AppendUint64(data, uint64(int64(value)))
		case "BF16":
			data = binary.LittleEndian.AppendUint16(data, uint16(bits>>16))
		case "F16":
			half := uint16(bits>>16) & 0x8000
			if exponent := int(bits>>23&0xff) - 127 + 15; exponent > 0 {
				half |= uint16(min(exponent, 31))<<10 | uint16(bits>>13)&0x3ff
			}
			data = binary.LittleEndian.AppendUint16(data, half)
		default:
			data = append(data, byte(value))
		}
	}
	return data
}

// Safetensors returns the bytes of a file that holds tensors.
func Safetensors(t testing.TB, tensors map[string]*Tensor) []byte {
	t.Helper()
	entries := map[string]any{"__metadata__": map[string]string{"format": "pt"}}
	var data []byte
	for _, name := range slices.Sorted(maps.Keys(tensors)) {
		tensor, start := tensors[name], len(data)
		data = tensor.appendTo(data)
		entries[name] = map[string]any{
			"dtype": tensor.DType, "shape": append([]int{}, tensor.Shape...), "data_offsets": []int{start, len(data)},
		}
	}
	header, err := json.Marshal(entries)
	if err != nil {
		t.Fatal(err)
	}
	for len(header)%8 != 0 {
		header = append(header, ' ')
	}
	return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, data)
}

// writeWeights deals the tensors out to the shards in turn, in the order of their names.
func writeWeights(t testing.TB, dir string, tensors map[string]*Tensor, shards int) {
	t.Helper()
	files, index := map[string]map[string]*Tensor{}, map[string]string{}
	for i, name := range slices.Sorted(maps.Keys(tensors)) {
		file := "model.safetensors"
		if shards > 1 {
			file = fmt.Sprintf("model-%05d-of-%05d.safetensors", i%shards+1, shards)
		}
		if files[file] == nil {
			files[file] = map[string]*Tensor{}
		}
		files[file][name], index[name] = tensors[name], file
	}
	for file, held := range files {
		if err := os.WriteFile(filepath.Join(dir, file), Safetensors(t, held), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if shards > 1 {
		content := map[string]any{"metadata": map[string]any{}, "weight_map": index}
		writeJSON(t, filepath.Join(dir, "model.safetensors.index.json"), content)
	}
}
