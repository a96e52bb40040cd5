package offload

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
)

// Parts runs parts of one block on whole chunks that stay on the device, for calibration.
// It copies nothing to or from the host.
type Parts struct {
	device *Device
	block  *Block
	batch  gpu.Batch
	pages  []gpu.Memory // to which the batch's tables point
	// These are by a site's first Linear, and by a sublayer's Out.
	inputs, sublayers map[*graph.Node]*Program
}

// LoadParts is Load for chunks of a length, whose tokens carry nothing.
// The sites lie in the sublayers, and may have a router's among them.
func (d *Device) LoadParts(
	w *weights.Block, sublayers []*graph.Sublayer, sites []*graph.Site, cacheType gguf.Type, chunk gpu.Span,
) (p *Parts, err error) {
	p = &Parts{device: d, inputs: map[*graph.Node]*Program{}, sublayers: map[*graph.Node]*Program{}}
	p.block, err = d.Load(w)
	for i := 0; err == nil && i < len(sublayers); i++ {
		p.sublayers[sublayers[i].Out], err = compileSublayer(w.Graph, sublayers[i])
	}
	for i := 0; err == nil && i < len(sites); i++ {
		p.inputs[sites[i].Linears[0]], err = compileInput(w.Graph, sites[i])
	}
	if err != nil {
		return nil, err
	}
	cache := CacheOf(w.Graph, cacheType)
	for cache.Heads > 0 && len(p.pages)*matmul.PagePositions < chunk.Tokens {
		p.pages = append(p.pages, d.Zeros(cache.PageBytes()))
	}
	chunk.Pages = p.pages
	d.Set(&p.batch, gpu.Caches{cache}, []gpu.Span{chunk}, nil, nil)
	return p, nil
}

func compileSublayer(b *graph.Block, s *graph.Sublayer) (*Program, error) {
	part := lower.Part{Block: b, Given: []*graph.Node{s.In}, Wanted: []*graph.Node{s.Out}, InPlace: true}
	return compile(part, func(c *compiler) { c.Need(s.Out) })
}

// compileInput stops where the site's product would begin.
func compileInput(b *graph.Block, s *graph.Site) (*Program, error) {
	linear := s.Linears[0]
	part := lower.Part{Block: b, Given: []*graph.Node{s.Stream}, Wanted: []*graph.Node{linear}}
	return compile(part, func(c *compiler) {
		in := c.input(linear)
		c.Emit(expose{input: in, width: s.Input.Width, routed: s.Input.Routed && in.Dispatch == nil}, in.reads())
	})
}

// Input writes what a site multiplies, given a chunk's stream. Experts that read a token's one row have that row
// once. Others have a row for each of the Routing's slots.
func (p *Parts) Input(site *graph.Site, stream, to gpu.Memory) {
	p.device.exposed = to
	p.device.runProgram(p.inputs[site.Linears[0]], p.block, &p.batch, place{}, stream)
	p.device.exposed = gpu.Memory{}
}

// Complete takes a chunk's stream through a sublayer.
func (p *Parts) Complete(s *graph.Sublayer, stream gpu.Memory) {
	p.device.runProgram(p.sublayers[s.Out], p.block, &p.batch, place{}, stream)
}

// AddOutput adds to some rows what the first matrix of a site without groups makes of a chunk's inputs.
func (p *Parts) AddOutput(site *graph.Site, x, to gpu.Memory) {
	n := site.Linears[0]
	p.device.Multiply(gpu.Input{Rows: gpu.Rows{Memory: x, Stride: site.Input.Width}, Tokens: p.batch.Shape.Tokens},
		gpu.Output{
			Weights: gpu.Of(p.block.weights.Linear(n).Matrix), Bias: p.block.constants[n.ID].bias,
			Rows: gpu.Rows{Memory: to, Stride: n.Width}, Add: true,
		})
}

// Routing returns where the device's last pass sent its tokens.
func (p *Parts) Routing() *gpu.Routing { return &p.device.routing }
