package engine

import (
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/parallel"
	"github.com/zenlm/zq/internal/source"
)

// layer is one block's weights. What a model lacks is nil.
type layer struct {
	attentionNorm, queryNorm, keyNorm, feedForwardNorm norm

	query, key, value, output *linear
	gate, up, down            *linear
}

type linear struct {
	name   string // of the tensor, which parts of a fused one share
	matrix *matrix.Matrix
	bias   []float32

	transposed *matrix.Matrix // for the backward pass alone
}

type norm struct {
	weight, bias []float32
	epsilon      float32
	centred      bool
}

// loader reads tensors, and keeps the first error. model.Read has checked which
// tensors exist and their shapes, so one that is absent is optional.
type loader struct {
	model    *Model
	repacker *repacker // nil takes matrices as they are stored
	err      error
}

func (m *Model) loadLayer(index int) (*layer, error) { return m.loadLayerWith(nil, index) }

func (m *Model) loadLayerWith(r *repacker, index int) (*layer, error) {
	l, prefix := loader{model: m, repacker: r}, fmt.Sprintf("blk.%d.", index)
	w := &layer{
		attentionNorm:   l.norm(prefix + "attn_norm"),
		queryNorm:       l.norm(prefix + "attn_q_norm"),
		keyNorm:         l.norm(prefix + "attn_k_norm"),
		feedForwardNorm: l.norm(prefix + "ffn_norm"),
	}
	for stage := range Stages {
		l.stage(w, index, stage)
	}
	return w, l.err
}

func (l *loader) stage(w *layer, index int, stage Stage) {
	switch prefix, spec := fmt.Sprintf("blk.%d.", index), l.model.Spec; stage {
	case AttentionIn:
		w.query, w.key, w.value = l.linear(prefix+"attn_q"), l.linear(prefix+"attn_k"), l.linear(prefix+"attn_v")
		if w.query == nil && l.err == nil {
			weight, bias := prefix+"attn_qkv.weight", prefix+"attn_qkv.bias"
			queries, keys := spec.Heads*spec.HeadWidth, spec.KVHeads*spec.HeadWidth
			w.query, w.key, w.value = l.rows(weight, bias, 0, queries), l.rows(weight, bias, queries, keys), l.rows(weight, bias, queries+keys, keys)
		}
	case AttentionOut:
		w.output = l.linear(prefix + "attn_output")
	case FeedForwardIn:
		w.gate, w.up = l.linear(prefix+"ffn_gate"), l.linear(prefix+"ffn_up")
	default:
		w.down = l.linear(prefix + "ffn_down")
	}
}

func (l *loader) vector(name string) []float32 {
	t := l.model.Source.Tensor(name)
	if t == nil || l.err != nil {
		return nil
	}
	values := make([]float32, t.Elements())
	l.err = t.Floats(0, t.Rows(), values, nil)
	return values
}

func (l *loader) norm(name string) norm {
	return norm{l.vector(name + ".weight"), l.vector(name + ".bias"), l.model.Spec.Epsilon, l.model.Spec.LayerNorm}
}

func (l *loader) linear(name string) *linear {
	t := l.model.Source.Tensor(name + ".weight")
	if t == nil {
		return nil
	}
	return l.rows(t.Name, name+".bias", 0, t.Rows())
}

// rows loads some rows of a matrix, with their share of its bias.
func (l *loader) rows(weight, bias string, first, count int) *linear {
	w := &linear{name: weight, bias: l.vector(bias)}
	if l.err != nil {
		return nil
	}
	if w.bias != nil {
		w.bias = w.bias[first:][:count]
	}
	t := l.model.Source.Tensor(weight)
	if l.repacker != nil {
		l.err = l.repacker.load(w, t, first, count)
	} else {
		w.matrix, l.err = packRows(l.model.pool, t, first, count, l.model.Brief)
	}
	return w
}

func packRows(pool *parallel.Pool, t *source.Tensor, first, count int, brevity Brevity) (*matrix.Matrix, error) {
	pack := matrix.Pack
	if brevity == AllFloats || brevity == AsStored && t.Type == gguf.BF16 {
		pack = matrix.PackBrief
	}
	return pack(pool, t.Type, count, t.Columns(), func(row, rows int, scratch *[]byte) ([]byte, error) {
		return t.Read(first+row, rows, scratch)
	})
}
