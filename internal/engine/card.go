package engine

import (
	"cmp"

	"github.com/zenlm/zq/internal/cuda"
	"github.com/zenlm/zq/internal/gpu"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
)

// card is a GPU, which holds the blocks from first to end of a model that stays in memory.
type card struct {
	*gpu.Queue
	first, end int
	room       int64 // what was free when it was opened
	ropes      [len(rotaries{})]gpu.Rope

	batch   gpu.Batch
	spans   []gpu.Span
	routing gpu.Routing
	// These are [tokens][width], as in buffers.
	hidden, queries, keys, values, attended, gated, raised, output, low, own, scores, experts, logits gpu.Buffer
}

func (m *Model) openCard(device *cuda.Card) (*card, error) {
	q, err := gpu.Open(device)
	if err != nil {
		return nil, err
	}
	c := &card{Queue: q}
	for i, r := range m.rotaries {
		c.ropes[i] = gpu.Rope{Frequencies: q.Constant(r.frequencies), Magnitude: r.magnitude, Pairs: int32(len(r.frequencies))}
	}
	c.room, err = device.FreeBytes()
	if err = cmp.Or(q.Err(), err); err != nil {
		q.Close()
	}
	return c, err
}

func (m *Model) cardCache() gpu.Cache {
	spec := m.Spec
	return gpu.Cache{Type: m.CacheType, Heads: spec.KVHeads, Group: spec.Heads / spec.KVHeads, KeyWidth: spec.HeadWidth, ValueWidth: spec.ValueWidth()}
}

// pageBytes returns the card's share of a page.
func (c *card) pageBytes(m *Model) int {
	if !m.whole {
		return 0
	}
	return (c.end - c.first) * m.cardCache().PageBytes()
}

// constant returns a copy on the card, which may be nil.
func (c *card) constant(values []float32) gpu.Memory {
	if c == nil {
		return gpu.Memory{}
	}
	return c.Constant(values)
}

// take moves a stack of matrices to the card, which may be nil, unless they are shared and there already.
func (c *card) take(stack ...*matrix.Matrix) {
	if c != nil && stack[0] != nil && stack[0].Remote() == nil {
		c.Take(stack...)
	}
}

func (n *norm) onCard() gpu.Norm {
	if n == nil {
		return gpu.Norm{}
	}
	return gpu.Norm{Weight: n.cardWeight, Bias: n.cardBias, Epsilon: n.epsilon, Width: len(n.weight), Centred: n.centred}
}

// graphTokens is the most in a step that is replayed as a graph. A prompt's shape seldom comes again.
const graphTokens = 64

// run takes the tokens of c.spans through some blocks, whose shares lie in the pages in that order.
// It leaves the states of those before the token "from" as they were. Only blocks that stay may be repeated.
func (c *card) run(m *Model, blocks []*layer, hidden []float32, from int, repeated bool) {
	c.Set(&c.batch, m.cardCache(), c.spans)
	clear(c.spans)
	c.spans = c.spans[:0]
	c.Fill(&c.hidden, hidden)
	work := func() {
		for place, w := range blocks {
			c.attention(m, w, place)
			c.feedForward(m, w)
		}
	}
	if repeated && c.batch.Shape.Tokens <= graphTokens {
		c.Repeat(c.batch.Shape, work)
	} else {
		work()
	}
	gpu.Download(c.Queue, hidden[from*m.Spec.Width:], c.hidden.Plus(from*m.Spec.Width))
}

// from returns a buffer as an input.
func (c *card) from(b *gpu.Buffer, width int, n *norm) gpu.Input {
	return gpu.Input{Rows: gpu.Rows{Memory: b.Memory, Stride: width}, Tokens: c.batch.Shape.Tokens, Norm: n.onCard()}
}

// into returns a map's output in a buffer, with some rows.
func (c *card) into(l *linear, b *gpu.Buffer, rows int) gpu.Output {
	return gpu.Output{Weights: gpu.Of(l.matrix), Bias: l.cardBias, Rows: gpu.Rows{Memory: c.Grow(b, rows*l.matrix.Rows), Stride: l.matrix.Rows}}
}

func (c *card) attention(m *Model, w *layer, place int) {
	spec, tokens := m.Spec, c.batch.Shape.Tokens
	stream := c.from(&c.hidden, spec.Width, w.attentionNorm)
	h := gpu.Heads{
		Layer: place, Out: c.Grow(&c.attended, tokens*spec.Heads*spec.ValueWidth()), QueryNorm: w.queryNorm.onCard(), KeyNorm: w.keyNorm.onCard(),
		Usual: c.ropes[0], Stretched: c.ropes[2], RopeAt: spec.Latent.Rank, Adjacent: spec.Rope.Kind == model.RopeAdjacent,
		Scale: spec.ScoreScale(), Window: m.window(w), Whole: spec.Encoder,
	}
	if spec.Window.HasOwnRope(w.index) {
		h.Usual, h.Stretched = c.ropes[1], c.ropes[1]
	}
	if w.latent == nil {
		c.Multiply(stream, c.into(w.query, &c.queries, tokens), c.into(w.key, &c.keys, tokens), c.into(w.value, &c.values, tokens))
		h.Values = c.values.Memory
	} else {
		c.projectLatent(spec, w, stream)
	}
	h.Queries, h.Keys = c.queries.Memory, c.keys.Memory
	c.Attend(&c.batch, h)
	attended := &c.attended
	if w.latent != nil {
		c.multiplyHeads(w.latent.values, attended, spec.Latent.Rank, &c.values, spec.Latent.ValueWidth)
		attended = &c.values
	}
	c.finish(w.attentionEnd, w.output, c.from(attended, w.output.matrix.Columns, nil), gpu.Ending{Width: spec.Width})
}

func (c *card) projectLatent(spec *model.Spec, w *layer, stream gpu.Input) {
	tokens, l := stream.Tokens, spec.Latent
	if w.latent.query == nil {
		c.Multiply(stream, c.into(w.query, &c.own, tokens), c.into(w.key, &c.keys, tokens))
	} else {
		c.Multiply(stream, c.into(w.query, &c.low, tokens), c.into(w.key, &c.keys, tokens))
		c.Multiply(c.from(&c.low, w.query.matrix.Rows, w.latent.queryNorm), c.into(w.latent.query, &c.own, tokens))
	}
	c.multiplyHeads(w.latent.keys, &c.own, l.KeyWidth, &c.queries, spec.HeadWidth)
	c.Copy(gpu.Rows{Memory: c.queries.Plus(l.Rank), Stride: spec.HeadWidth}, gpu.Rows{Memory: c.own.Plus(l.KeyWidth - spec.Rope.Width), Stride: l.KeyWidth},
		tokens*spec.Heads, spec.Rope.Width)
}

// multiplyHeads is the card's Model.multiplyHeads.
func (c *card) multiplyHeads(maps []*linear, x *gpu.Buffer, width int, out *gpu.Buffer, outWidth int) {
	in, heads := c.from(x, len(maps)*width, nil), len(maps)
	in.GroupStride, in.Heads = width, heads
	c.Multiply(in, gpu.Output{
		Weights: gpu.Of(maps[0].matrix), Rows: gpu.Rows{Memory: c.Grow(out, in.Tokens*heads*outWidth), Stride: heads * outWidth, GroupStride: outWidth},
	})
}

func (c *card) feedForward(m *Model, w *layer) {
	spec, tokens := m.Spec, c.batch.Shape.Tokens
	stream, end := c.from(&c.hidden, spec.Width, w.feedForwardNorm), gpu.Ending{Width: spec.Width}
	if e, x := w.experts, spec.Experts; e != nil {
		c.Multiply(stream, c.into(e.router, &c.scores, tokens))
		c.Route(&c.routing, gpu.Router{
			Count: x.Count, Used: x.Used, Groups: x.Groups, GroupsUsed: x.GroupsUsed, Sigmoid: x.Sigmoid, Normalized: x.Normalized, Scale: x.Scale, Bias: e.cardBias,
		}, c.scores.Memory, tokens)
		routed, slots := stream, c.routing.Slots()
		routed.Routing, routed.Gather = &c.routing, true
		activations := c.activate(spec, routed, e.gates[0], e.ups[0], slots)
		activations.Routing = &c.routing
		c.Multiply(activations, c.into(e.downs[0], &c.experts, slots))
		end.Routing, end.Experts = &c.routing, c.experts.Memory
	}
	var activations gpu.Input
	if w.down != nil {
		activations = c.activate(spec, stream, w.gate, w.up, tokens)
	}
	c.finish(w.feedForwardEnd, w.down, activations, end)
}

var cardActivations = [...]gpu.Activation{model.SiLU: gpu.SiLU, model.GELU: gpu.GELU, model.ExactGELU: gpu.ExactGELU}

// activate returns what a down matrix multiplies. The nonlinearity is part of that product.
func (c *card) activate(spec *model.Spec, in gpu.Input, gate, up *linear, rows int) gpu.Input {
	var factor gpu.Memory
	if gate == nil {
		c.Multiply(in, c.into(up, &c.gated, rows))
	} else {
		c.Multiply(in, c.into(gate, &c.gated, rows), c.into(up, &c.raised, rows))
		factor = c.raised.Memory
	}
	activations := c.from(&c.gated, up.matrix.Rows, nil)
	activations.Activation, activations.Factor = cardActivations[spec.Activation], factor
	return activations
}

// finish ends half a block with its last map, which may be nil, and the experts that steps may have.
func (c *card) finish(e ending, last *linear, in gpu.Input, steps gpu.Ending) {
	tokens := c.batch.Shape.Tokens
	if e == (ending{}) && steps.Routing == nil {
		out := c.into(last, &c.hidden, tokens)
		out.Add = true
		c.Multiply(in, out)
		return
	}
	steps.Out, steps.Hidden, steps.Tokens, steps.Dense = c.Grow(&c.output, tokens*steps.Width), c.hidden.Memory, tokens, last != nil
	if last != nil {
		c.Multiply(in, c.into(last, &c.output, tokens))
	}
	if steps.Output, steps.Stream = e.output.onCard(), e.stream.onCard(); e.remove != nil {
		steps.Remove, steps.RemoveScale = e.remove.onCard, e.remove.scale
	}
	if e.add != nil {
		steps.Add = e.add.onCard
	}
	c.End(steps)
}

// CardLogits is Logits for a model that has a Queue. They stay on its card until the next call.
func (m *Model) CardLogits(states []float32) (gpu.Memory, error) {
	if err := m.loadHead(); err != nil {
		return gpu.Memory{}, err
	}
	c, tokens := m.headCard(), len(states)/m.Spec.Width
	if m.head.change != (change{}) {
		m.buffers.output = matrix.Grow(m.buffers.output, tokens*m.Spec.Vocabulary)
		if err := m.Logits(states, m.buffers.output); err != nil {
			return gpu.Memory{}, err
		}
		return c.Fill(&c.logits, m.buffers.output), m.Err()
	}
	c.Multiply(gpu.Input{Rows: gpu.Rows{Memory: c.Fill(&c.hidden, states), Stride: m.Spec.Width}, Tokens: tokens}, c.into(m.head, &c.logits, tokens))
	return c.logits.Memory, m.Err()
}
