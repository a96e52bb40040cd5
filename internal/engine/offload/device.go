// Package offload runs whole blocks of a graph on a GPU, which then also keeps their keys and values.
package offload

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
)

// Device runs blocks on one queue. It keeps its buffers between passes.
type Device struct {
	*gpu.Queue

	ropes   map[*weights.RopeTable]gpu.Rope
	batch   gpu.Batch
	routing gpu.Routing
	buffers []gpu.Buffer
	// These are for what follows the last block.
	finals, scratch, logits gpu.Buffer

	// These belong to the current block.
	block   *Block
	running *gpu.Batch
	exposed gpu.Memory   // see Parts.Input
	place   int          // of its share in a page
	values  []gpu.Memory // by node ID
}

// NewDevice returns one that takes over a queue.
func NewDevice(q *gpu.Queue) *Device {
	return &Device{Queue: q, ropes: map[*weights.RopeTable]gpu.Rope{}}
}

// Block is a program with its weights on a device.
type Block struct {
	program   *Program
	weights   *weights.Block
	constants []constants // by node ID
}

// constants are a node's vectors on the device.
type constants struct {
	weight, bias   gpu.Memory
	rope, longRope gpu.Rope
}

// Load compiles a block, whose matrices the device's queue has taken, and uploads its vectors.
func (d *Device) Load(w *weights.Block) (*Block, error) {
	program, err := Compile(w.Graph)
	if err != nil {
		return nil, err
	}
	b := &Block{program, w, make([]constants, len(w.Nodes))}
	for _, n := range w.Graph.Nodes {
		c, own := &b.constants[n.ID], w.Of(n)
		switch op := n.Op.(type) {
		case graph.Linear:
			var biases []float32
			for _, m := range own.Matrices {
				biases = append(biases, m.Bias...)
			}
			c.bias = d.Constant(biases)
		case graph.Attention:
			c.bias = d.Constant(own.Sinks)
		case graph.Hadamard:
			if op.Signs != nil {
				c.weight = d.Constant(*op.Signs)
			}
		case graph.Norm:
			c.weight, c.bias = d.Constant(own.Norm.Weight), d.Constant(own.Norm.Bias)
		case graph.Route:
			c.bias = d.Constant(own.Bias)
		case graph.RoPE:
			c.rope, c.longRope = d.rope(own.Rope), d.rope(own.LongRope)
		case graph.Shift:
			c.weight = d.Constant(op.Vector)
		case graph.Ablate:
			c.weight = d.Constant(op.Direction)
		}
	}
	return b, nil
}

func (d *Device) rope(t *weights.RopeTable) gpu.Rope {
	if !d.ropes[t].Frequencies.Exists() {
		d.ropes[t] = gpu.Rope{
			Frequencies: d.Constant(t.Frequencies), Magnitude: t.Magnitude, Pairs: int32(len(t.Frequencies)),
		}
	}
	return d.ropes[t]
}

// CacheOf returns the shape of a block's keys and values. Compile has seen that it has some.
func CacheOf(b *graph.Block, t gguf.Type) gpu.Cache {
	h := b.Attention.Op.(graph.Attention).HeadShape
	return gpu.Cache{
		Type: t, Heads: h.KVHeads, Group: h.Group(), KeyWidth: h.KeyWidth, ValueWidth: h.ValueWidth, Latent: h.Latent,
	}
}

// Pass is tokens of some sequences on their way through some blocks.
type Pass struct {
	// Blocks have one shape of Cache, and their shares lie in the spans' pages in this order.
	Blocks    []*Block
	CacheType gguf.Type
	Spans     []gpu.Span
	// Stream is changed in place, from the token First on, unless there is a Head.
	Stream []float32
	First  int
	Head   *Head
	// Resident says that the blocks stay, and that each such pass of the device has the same ones.
	Resident bool
}

// graphTokens is the most in a step that is replayed as a CUDA graph. A prompt's shape seldom comes again.
const graphTokens = 64

// Run reports a failure through the queue's Err.
func (d *Device) Run(p Pass) {
	first := p.Blocks[0].program.Block
	d.Set(&d.batch, CacheOf(first, p.CacheType), p.Spans, p.Stream)
	work := func() {
		for place, b := range p.Blocks {
			d.runProgram(b.program, b, &d.batch, place, d.batch.Rows())
		}
	}
	if p.Resident && d.batch.Shape.Tokens <= graphTokens {
		d.Repeat(d.batch.Shape, work)
	} else {
		work()
	}
	if p.Head != nil {
		d.predict(p.Head, p.Spans)
		return
	}
	from := p.First * first.Input.Width
	gpu.Download(d.Queue, p.Stream[from:], d.batch.Rows().Plus(from))
}

// runProgram runs some of a block on the stream of a batch's tokens.
func (d *Device) runProgram(p *Program, b *Block, batch *gpu.Batch, place int, stream gpu.Memory) {
	d.block, d.running, d.place = b, batch, place
	d.values = append(d.values[:0], make([]gpu.Memory, len(p.Block.Nodes))...)
	d.values[p.Given[0].ID] = stream
	for len(d.buffers) < p.Buffers {
		d.buffers = append(d.buffers, gpu.Buffer{})
	}
	for _, step := range p.Steps {
		for _, w := range step.Writes {
			d.bind(w)
		}
		step.Kernel.launch(d)
	}
	if out := p.Wanted[0]; p.InPlace && d.values[out.ID] != stream {
		d.Copy(gpu.Rows{Memory: stream, Stride: out.Width}, d.rows(out), d.tokens(), out.Width)
	}
	d.block, d.running = nil, nil // so that the weights and the stream can be freed
	clear(d.values)
}

func (d *Device) tokens() int { return d.running.Shape.Tokens }

func (d *Device) bind(w lower.Write) {
	if w.Buffer == lower.TakenOver {
		d.values[w.Node.ID] = d.values[w.From.ID]
		return
	}
	count := d.count(w.Node)
	d.values[w.Node.ID] = d.Grow(&d.buffers[w.Buffer], count*w.Node.Width)
	if w.From != nil {
		d.Copy(d.rows(w.Node), d.rows(w.From), count, w.Node.Width)
	}
}

// count returns the number of a node's rows.
func (d *Device) count(n *graph.Node) int {
	if n.Routed {
		return d.routing.Slots()
	}
	return d.tokens()
}

func (d *Device) rows(n *graph.Node) gpu.Rows {
	return gpu.Rows{Memory: d.values[n.ID], Stride: n.Width}
}

// constantsOf returns none for nil.
func (d *Device) constantsOf(n *graph.Node) constants {
	if n == nil {
		return constants{}
	}
	return d.block.constants[n.ID]
}

func (d *Device) norm(n *graph.Node) gpu.Norm {
	if n == nil {
		return gpu.Norm{}
	}
	op, c := n.Op.(graph.Norm), d.constantsOf(n)
	return gpu.Norm{Weight: c.weight, Bias: c.bias, Epsilon: op.Epsilon, Width: op.Width, Centered: op.Centered}
}
