// Package offload runs whole blocks of a graph on a GPU, which then also keeps their KV cache and recurrent states.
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
	exposed gpu.Memory // see Parts.Input
	place   place
	carried int          // floats for each token
	values  []gpu.Memory // by node ID
}

// NewDevice returns one that takes over a queue.
func NewDevice(q *gpu.Queue) *Device {
	return &Device{Queue: q, ropes: map[*weights.RopeTable]gpu.Rope{}}
}

// Block is a program with its weights on a device.
type Block struct {
	// PageAt is the byte at which its share of a page begins.
	PageAt int

	program   *Program
	weights   *weights.Block
	constants []constants // by node ID
}

func (b *Block) graph() *graph.Block { return b.program.Block }

// constants are a node's vectors on the device.
type constants struct {
	weight, bias, skip gpu.Memory
	rope, longRope     gpu.Rope
}

// Load compiles a block, whose matrices the device's queue has taken, and uploads its vectors.
func (d *Device) Load(w *weights.Block) (*Block, error) {
	program, err := Compile(w.Graph)
	if err != nil {
		return nil, err
	}
	b := &Block{program: program, weights: w, constants: make([]constants, len(w.Nodes))}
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
		case graph.GroupNorm:
			var all []float32
			for _, norm := range own.GroupNorms {
				all = append(all, norm.Weight...)
			}
			c.weight = d.Constant(all)
		case graph.Conv:
			c.weight, c.bias = d.Constant(own.Recurrence.Taps), d.Constant(own.Recurrence.Bias)
		case graph.Scan:
			r := own.Recurrence
			c.weight, c.bias, c.skip = d.Constant(r.Decay), d.Constant(r.Bias), d.Constant(r.Skip)
		case graph.Route:
			c.weight, c.bias = d.Constant(own.Scales), d.Constant(own.Bias)
		case graph.Gain:
			c.weight = d.Constant(own.Scales)
		case graph.Scale:
			c.weight = d.Constant([]float32{op.Factor})
		case graph.RoPE:
			c.rope, c.longRope = d.rope(own.Rope, op.Axes), d.rope(own.LongRope, op.Axes)
		case graph.Shift:
			c.weight = d.Constant(op.Vector)
		case graph.Ablate:
			c.weight = d.Constant(op.Direction)
		}
	}
	return b, nil
}

func (d *Device) rope(t *weights.RopeTable, axes string) gpu.Rope {
	if !d.ropes[t].Frequencies.Exists() {
		var indices []float32
		for _, axis := range []byte(axes) {
			indices = append(indices, float32(axis-graph.ByTime[0]))
		}
		rope := gpu.Rope{Axes: d.Constant(indices), Magnitude: t.Magnitude, Pairs: int32(len(t.Frequencies))}
		rope.Frequencies = d.Constant(t.Frequencies) // last, so that it is none after any failure
		d.ropes[t] = rope
	}
	return d.ropes[t]
}

// CacheOf returns the shape of a block's keys and values. Without attention that is the zero value.
func CacheOf(b *graph.Block, t gguf.Type) gpu.Cache {
	if b.Attention == nil {
		return gpu.Cache{}
	}
	h := b.Attention.Op.(graph.Attention).HeadShape
	return gpu.Cache{
		Type: t, Heads: h.KVHeads, Group: h.Group(), KeyWidth: h.KeyWidth, ValueWidth: h.ValueWidth, Latent: h.Latent,
	}
}

// Pass is tokens of some sequences on their way through some blocks.
type Pass struct {
	// Blocks have no more shapes than gpu.Caches holds. Their shares lie in the spans' states in this order.
	Blocks    []*Block
	CacheType gguf.Type
	Spans     []gpu.Span
	// Stream is changed in place, from the token First on, unless there is a Head.
	Stream []float32
	// Carried is as in cpu.Pass. It comes back, if Carries says that later blocks need it.
	Carried []float32
	Carries bool
	First   int
	Head    *Head
	// Resident says that the blocks stay, and that each such pass of the device has the same ones.
	Resident bool
}

// graphTokens is the most in a step that is replayed as a CUDA graph. A prompt's shape seldom comes again.
const graphTokens = 64

// Run reports a failure through the queue's Err.
func (d *Device) Run(p Pass) {
	var caches gpu.Caches
	for _, b := range p.Blocks {
		caches.Add(CacheOf(b.graph(), p.CacheType))
	}
	d.Set(&d.batch, caches, p.Spans, p.Stream, p.Carried)
	d.carried = len(p.Carried) / d.batch.Shape.Tokens
	work := func() {
		var at place
		for _, b := range p.Blocks {
			d.runProgram(b.program, b, &d.batch, at, d.batch.Rows())
			at = at.after(b.graph())
		}
	}
	if p.Resident && d.batch.Shape.Tokens <= graphTokens {
		d.Repeat(d.batch.Shape, work)
	} else {
		work()
	}
	if p.Carries {
		gpu.Download(d.Queue, p.Carried, d.batch.Carried())
	}
	if p.Head != nil {
		d.predict(p.Head, p.Spans)
		return
	}
	from := p.First * p.Blocks[0].graph().Input.Width
	gpu.Download(d.Queue, p.Stream[from:], d.batch.Rows().Plus(from))
}

// runProgram runs some of a block on the stream of a batch's tokens.
func (d *Device) runProgram(p *Program, b *Block, batch *gpu.Batch, at place, stream gpu.Memory) {
	d.block, d.running, d.place = b, batch, at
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
