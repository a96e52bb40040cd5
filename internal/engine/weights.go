package engine

import (
	"cmp"
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/mapped"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/parallel"
	"github.com/zenlm/zq/internal/source"
)

// layer is one block's weights. What a model lacks is nil.
type layer struct {
	index   int
	changed bool // some matrix has a change

	attentionNorm, queryNorm, keyNorm *norm
	query, key, value, output         *linear
	latent                            *latent
	attentionEnd                      ending

	feedForwardNorm *norm
	gate, up, down  *linear // of a dense network, or of the experts that all tokens share
	experts         *experts
	feedForwardEnd  ending
}

// ending is the norms that follow half a block: one on its output before that is added to
// the residual stream, and one on the stream afterwards.
type ending struct {
	output, stream *norm
	remove, add    *nudge // likewise
}

// apart reports whether the output is needed on its own.
func (e ending) apart() bool { return e.output != nil || e.remove != nil }

type linear struct {
	name     string // of the tensor, which parts of a fused one share
	matrix   *matrix.Matrix
	bias     []float32
	cardBias gpu.Memory
	change

	transposed *matrix.Matrix // for the backward pass alone
}

// loader reads tensors, and keeps the first error. model.Read has checked which
// tensors exist and their shapes, so one that is absent is optional.
type loader struct {
	model    *Model
	card     *card     // or nil for the CPU
	repacker *repacker // nil takes matrices as they are stored
	exact    bool      // overrules the repacker's rounding, and the model's brevity
	apart    bool      // takes tensors as their parts, which only forward and the logits can multiply
	changed  bool      // some matrix has got a change
	err      error
}

// streaming returns a loader for a block that is held on its own. It lets go of the
// pages that earlier blocks read, or the whole file would end up resident.
func (m *Model) streaming(index int, r *repacker) *loader {
	mapped.Release()
	return &loader{model: m, card: m.cardOf(index, false), repacker: r}
}

func (l *loader) layer(index int) (*layer, error) {
	m, prefix := l.model, fmt.Sprintf("blk.%d.", index)
	w := &layer{
		index:           index,
		attentionNorm:   l.norm(prefix + "attn_norm"),
		queryNorm:       l.norm(prefix + "attn_q_norm"),
		keyNorm:         l.norm(prefix + "attn_k_norm"),
		attentionEnd:    ending{output: l.norm(prefix + "post_attention_norm"), stream: l.norm(prefix + "attn_output_norm")},
		feedForwardNorm: l.norm(prefix + "ffn_norm"),
		feedForwardEnd:  ending{output: l.norm(prefix + "post_ffw_norm"), stream: l.norm(prefix + "layer_output_norm")},
	}
	if m.Spec.Latent.Rank > 0 {
		w.latent, w.keyNorm = &latent{queryNorm: l.latentNorm(prefix + "attn_q_a_norm")}, l.latentNorm(prefix+"attn_kv_a_norm")
	}
	if m.Spec.Experts.In(index) {
		w.experts = &experts{router: l.router(prefix + "ffn_gate_inp"), bias: l.vector(prefix + "exp_probs_b.bias")}
		w.experts.cardBias = l.card.constant(w.experts.bias)
	}
	m.Steering.lay(w, l.card)
	for _, stage := range m.Stages(index) {
		l.stage(w, stage)
	}
	w.changed = l.changed
	return w, cmp.Or(m.Err(), l.err)
}

func (l *loader) stage(w *layer, stage Stage) {
	switch prefix, spec := fmt.Sprintf("blk.%d.", w.index), l.model.Spec; stage {
	case AttentionIn:
		w.query, w.key, w.value = l.linear(prefix+"attn_q", prefix+"attn_q_a"), l.linear(prefix+"attn_k", prefix+"attn_kv_a_mqa"), l.linear(prefix+"attn_v")
		if w.query == nil && l.err == nil {
			weight, bias := prefix+"attn_qkv.weight", prefix+"attn_qkv.bias"
			queries, keys := spec.Heads*spec.HeadWidth, spec.KVHeads*spec.HeadWidth
			w.query, w.key, w.value = l.rows(weight, bias, 0, queries), l.rows(weight, bias, queries, keys), l.rows(weight, bias, queries+keys, keys)
		}
	case QueryUp:
		w.latent.query = l.linear(prefix + "attn_q_b")
	case KeyUp:
		w.latent.keys = l.stack(prefix + "attn_k_b")
	case ValueUp:
		w.latent.values = l.stack(prefix + "attn_v_b")
	case AttentionOut:
		w.output = l.linear(prefix + "attn_output")
	case FeedForwardIn:
		if up := l.model.Source.Tensor(prefix + "ffn_up.weight"); up != nil && up.Rows() == 2*spec.FeedForward {
			w.gate, w.up = l.rows(up.Name, "", 0, spec.FeedForward), l.rows(up.Name, "", spec.FeedForward, spec.FeedForward)
		} else {
			w.gate, w.up = l.linear(prefix+"ffn_gate", prefix+"ffn_gate_shexp"), l.linear(prefix+"ffn_up", prefix+"ffn_up_shexp")
		}
	case ExpertsIn:
		w.experts.gates, w.experts.ups = l.stack(prefix+"ffn_gate_exps"), l.stack(prefix+"ffn_up_exps")
	case ExpertsOut:
		w.experts.downs = l.stack(prefix + "ffn_down_exps")
	default:
		w.down = l.linear(prefix+"ffn_down", prefix+"ffn_down_shexp")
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

func (l *loader) norm(name string) *norm {
	weight := l.vector(name + ".weight")
	if weight == nil {
		return nil
	}
	bias := l.vector(name + ".bias")
	return &norm{weight, bias, l.model.Spec.Epsilon, l.model.Spec.LayerNorm, l.card.constant(weight), l.card.constant(bias)}
}

// linear loads the first of the named maps that the model has.
func (l *loader) linear(names ...string) *linear {
	for _, name := range names {
		if t := l.model.Source.Tensor(name + ".weight"); t != nil {
			return l.rows(t.Name, name+".bias", 0, t.Rows())
		}
	}
	return nil
}

// stack loads a tensor that has a matrix for each expert or head.
func (l *loader) stack(name string) (maps []*linear) {
	t := l.model.Source.Tensor(name + ".weight")
	for first := 0; first < t.Rows(); first += t.Shape[1] {
		maps = append(maps, l.read(t.Name, "", first, t.Shape[1]))
	}
	l.move(maps...)
	return maps
}

// rows loads some rows of a matrix, with their share of its bias.
func (l *loader) rows(weight, bias string, first, count int) *linear {
	w := l.read(weight, bias, first, count)
	l.move(w)
	return w
}

// move puts a stack of maps on the loader's card.
func (l *loader) move(maps ...*linear) {
	if l.card == nil || l.err != nil {
		return
	}
	var matrices []*matrix.Matrix
	for _, w := range maps {
		matrices, w.cardBias = append(matrices, w.matrix), l.card.constant(w.bias)
		for _, other := range []*matrix.Matrix{w.transposed, w.added, w.codes, w.down, w.up} {
			l.card.take(other)
		}
	}
	l.card.take(matrices...)
}

func (l *loader) read(weight, bias string, first, count int) *linear {
	w := &linear{name: weight, bias: l.vector(bias)}
	if l.err != nil {
		return nil
	}
	if w.bias != nil {
		w.bias = w.bias[first:][:count]
	}
	t := l.model.Source.Tensor(weight)
	switch {
	case l.repacker != nil:
		l.err = l.repacker.load(w, t, first, count, l.exact)
	case l.apart && t.Parts != nil:
		l.parts(w, t.Parts, first, count)
	default:
		w.matrix = l.pack(t, first, count)
	}
	return w
}

func packRows(pool *parallel.Pool, t *source.Tensor, first, count int, brevity Brevity) (*matrix.Matrix, error) {
	pack := matrix.Pack
	switch brains := t.Type == gguf.BF16; {
	case brevity == AllFloats, brevity == Brains && brains:
		pack = matrix.PackRough
	case brevity == AsStored && brains:
		pack = matrix.PackBrief
	}
	return pack(pool, t.Type, count, t.Columns(), func(row, rows int, scratch *[]byte) ([]byte, error) {
		return t.Read(first+row, rows, scratch)
	})
}
