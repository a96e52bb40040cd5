package engine

import (
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// plain is a transformer in float64, straight from the papers. It reads the
// checkpoint's tensors under their own names, so it checks the conversion too.
type plain struct {
	tensors map[string]*testmodel.Tensor
	spec    *arch.Spec
	gpt2    bool
}

func (p plain) tensor(name string) *testmodel.Tensor {
	for _, prefix := range []string{"model.", "transformer.", ""} {
		if t := p.tensors[prefix+name]; t != nil {
			return t
		}
	}
	return nil
}

func (p plain) row(name string, index int) []float64 {
	row := make([]float64, p.spec.Width)
	for i := range row {
		row[i] = float64(p.tensor(name).Values[index*len(row)+i])
	}
	return row
}

func (p plain) withBias(name string, y []float64) []float64 {
	for i := 0; p.tensor(name+".bias") != nil && i < len(y); i++ {
		y[i] += float64(p.tensor(name + ".bias").Values[i])
	}
	return y
}

func (p plain) linear(name string, x []float64) []float64 {
	w := p.tensor(name + ".weight").Values
	y := make([]float64, len(w)/len(x))
	rowStep, columnStep := len(x), 1
	if p.gpt2 && name[0] == 'h' { // Conv1D
		rowStep, columnStep = 1, len(y)
	}
	for row := range y {
		for column, v := range x {
			y[row] += float64(w[row*rowStep+column*columnStep]) * v
		}
	}
	return p.withBias(name, y)
}

func (p plain) norm(name string, x []float64) []float64 {
	y := slices.Clone(x)
	if p.tensor(name+".weight") == nil {
		return y
	}
	var mean, variance float64
	for i := 0; p.gpt2 && i < len(x); i++ {
		mean += x[i] / float64(len(x))
	}
	for _, v := range x {
		variance += (v - mean) * (v - mean) / float64(len(x))
	}
	for i, w := range p.tensor(name + ".weight").Values {
		y[i] = (x[i] - mean) / math.Sqrt(variance+float64(p.spec.Epsilon)) * float64(w)
	}
	return p.withBias(name, y)
}

func (p plain) rotated(norm string, x []float64, position int) (out []float64) {
	half := p.spec.HeadWidth / 2
	for head := range slices.Chunk(x, 2*half) {
		head = p.norm(norm, head)
		for i := range half {
			sin, cos := math.Sincos(float64(position) * math.Pow(float64(p.spec.Rope.Base), -float64(i)/float64(half)))
			head[i], head[i+half] = head[i]*cos-head[i+half]*sin, head[i+half]*cos+head[i]*sin
		}
		out = append(out, head...)
	}
	return out
}

func (p plain) attention(query []float64, keys, values [][]float64) []float64 {
	out, width := make([]float64, len(query)), p.spec.HeadWidth
	for head := range p.spec.Heads {
		shared := head / (p.spec.Heads / p.spec.KVHeads) * width
		weights, total := make([]float64, len(keys)), 0.0
		for position, key := range keys {
			for i := range width {
				weights[position] += query[head*width+i] * key[shared+i]
			}
			weights[position] = math.Exp(weights[position] / math.Sqrt(float64(width)))
			total += weights[position]
		}
		for position, value := range values {
			for i := range width {
				out[head*width+i] += weights[position] / total * value[shared+i]
			}
		}
	}
	return out
}

func addTo(x, y []float64) {
	for i := range x {
		x[i] += y[i]
	}
}

func (p plain) llamaBlock(at string, stream [][]float64) {
	var keys, values [][]float64
	for position, h := range stream {
		x := p.norm(at+"input_layernorm", h)
		keys = append(keys, p.rotated(at+"self_attn.k_norm", p.linear(at+"self_attn.k_proj", x), position))
		values = append(values, p.linear(at+"self_attn.v_proj", x))
		query := p.rotated(at+"self_attn.q_norm", p.linear(at+"self_attn.q_proj", x), position)
		addTo(h, p.linear(at+"self_attn.o_proj", p.attention(query, keys, values)))
		x = p.norm(at+"post_attention_layernorm", h)
		up := p.linear(at+"mlp.up_proj", x)
		for i, gate := range p.linear(at+"mlp.gate_proj", x) {
			up[i] *= gate / (1 + math.Exp(-gate))
		}
		addTo(h, p.linear(at+"mlp.down_proj", up))
	}
}

func (p plain) gpt2Block(at string, stream [][]float64) {
	var keys, values [][]float64
	for _, h := range stream {
		fused := p.linear(at+"attn.c_attn", p.norm(at+"ln_1", h))
		keys, values = append(keys, fused[len(h):]), append(values, fused[2*len(h):])
		addTo(h, p.linear(at+"attn.c_proj", p.attention(fused[:len(h)], keys, values)))
		up := p.linear(at+"mlp.c_fc", p.norm(at+"ln_2", h))
		for i, v := range up {
			up[i] = v * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(v+0.044715*v*v*v))) / 2
		}
		addTo(h, p.linear(at+"mlp.c_proj", up))
	}
}

func plainLogits(
	tensors map[string]*testmodel.Tensor, architecture string, spec *arch.Spec, tokens []int32,
) [][]float64 {
	p := plain{tensors, spec, architecture == "gpt2"}
	embedding, layers, block, final := "embed_tokens", "layers", p.llamaBlock, "norm"
	if p.gpt2 {
		embedding, layers, block, final = "wte", "h", p.gpt2Block, "ln_f"
	}
	var stream [][]float64
	for position, token := range tokens {
		stream = append(stream, p.row(embedding+".weight", int(token)))
		if p.gpt2 {
			addTo(stream[position], p.row("wpe.weight", position))
		}
	}
	for layer := range spec.Layers {
		block(fmt.Sprintf("%s.%d.", layers, layer), stream)
	}
	head := "lm_head"
	if p.tensor(head+".weight") == nil {
		head = embedding
	}
	for position, h := range stream {
		stream[position] = p.linear(head, p.norm(final, h))
	}
	return stream
}
