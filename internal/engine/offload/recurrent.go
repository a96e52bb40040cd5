package offload

import (
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/recurrent"
	"github.com/zenlm/zq/internal/model/graph"
)

// place is where a block has its share of a gpu.State.
type place struct {
	// state counts the floats of the earlier blocks' states, and record those that they record for each token.
	state, record int
}

// after returns the place of the next block.
func (p place) after(b *graph.Block) place {
	return place{p.state + b.StateSize(), p.record + RecordWidth(b)}
}

// RecordWidth returns how many floats of a gpu.State's Record a block takes for each token.
func RecordWidth(b *graph.Block) int { return recordWidth(b.Recurrent) }

func recordWidth(nodes []*graph.Node) (floats int) {
	for _, n := range nodes {
		for _, input := range n.Inputs {
			floats += input.Width
		}
	}
	return floats
}

// recur takes the state of one of a block's Recurrent nodes, by its index, past the tokens.
type recur struct {
	block *graph.Block
	index int
}

func (k recur) String() string {
	n := k.block.Recurrent[k.index]
	return lower.Describe(n.String(), n.Inputs...)
}

func (k recur) launch(d *Device) {
	n, before := k.block.Recurrent[k.index], d.place.record+recordWidth(k.block.Recurrent[:k.index])
	var inputs [3]gpu.Memory
	for i, input := range n.Inputs {
		inputs[i] = d.values[input.ID]
		d.Record(d.running, d.rows(input), before)
		before += input.Width
	}
	k.advance(d, inputs, d.values[n.ID])
}

// advance takes none for out, to make only the state.
func (k recur) advance(d *Device, inputs [3]gpu.Memory, out gpu.Memory) {
	n, stateAt := k.block.Recurrent[k.index], d.place.state+recurrent.Offset(k.block, k.index)
	c := d.constantsOf(n)
	switch op := n.Op.(type) {
	case graph.Conv:
		conv := gpu.Conv{X: inputs[0], Out: out, Weights: c.weight, Bias: c.bias, Width: n.Width, Taps: op.Taps}
		d.Convolve(d.running, conv, stateAt)
	case graph.Scan:
		d.Scan(d.running, gpu.Scan{
			X: gpu.Rows{Memory: inputs[0], Stride: n.Inputs[0].Width}, Steps: inputs[1], Rates: inputs[2], Out: out,
			Decay: c.weight, StepBias: c.bias, Skip: c.skip, Queries: op.Queries, Keys: op.Keys, Values: op.Values,
			Heads: op.Heads, KeyHeads: op.KeyHeads, Tiled: op.Tiled, KeyWidth: op.KeyWidth, ValueWidth: op.ValueWidth,
		}, stateAt)
	}
}

// Replay takes a state past the first tokens of a pass that recorded some more, with the bits that
// a shorter pass would give. It needs no matrix product.
func (d *Device) Replay(blocks []*Block, span gpu.Span, recorded int) {
	record := span.State.Record
	span.State.Record = gpu.Memory{}
	d.Set(&d.batch, gpu.Caches{}, []gpu.Span{span}, nil, nil)
	d.running, d.place = &d.batch, place{}
	for _, b := range blocks {
		d.block = b
		for index, n := range b.graph().Recurrent {
			var inputs [3]gpu.Memory
			for i, input := range n.Inputs {
				inputs[i], record = record, record.Plus(recorded*input.Width)
			}
			recur{b.graph(), index}.advance(d, inputs, gpu.Memory{})
		}
		d.place = d.place.after(b.graph())
	}
	d.block, d.running = nil, nil
}
