package engine

import (
	"cmp"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/softtoken"
)

// Input is what some matrices are about to multiply.
type Input struct {
	X []float32 // [rows][columns]
	// Group is the expert or the head. An expert has a row for each of some Tokens,
	// and its output counts for them by Weights.
	Group   int
	Tokens  []int32
	Weights []float32
}

// Observer sees the inputs of the named tensors: one, or one for each group.
type Observer func(names []string, inputs []Input)

// inputsOf takes apart the input of a site for each of its groups.
func (n *Native) inputsOf(site *graph.Site, x []float32) []Input {
	op := site.Linears[0].Op.(graph.Linear)
	n.inputs = n.inputs[:0]
	switch {
	case op.Experts > 0:
		r := &n.runner.Routing
		for expert := range op.Experts {
			first, end := r.Starts[expert], r.Starts[expert+1]
			own := x[first*op.Columns : end*op.Columns]
			n.inputs = append(n.inputs, Input{own, expert, r.Tokens[first:end], r.PairWeights[first:end]})
		}
	case op.Heads > 0:
		tokens := len(x) / site.Input.Width
		n.byHead = matmul.Grow(n.byHead, len(x))
		for head := range op.Heads {
			own := n.byHead[head*tokens*op.Columns:][:tokens*op.Columns]
			for token := range tokens {
				copy(own[token*op.Columns:][:op.Columns], x[(token*op.Heads+head)*op.Columns:])
			}
			n.inputs = append(n.inputs, Input{X: own, Group: head})
		}
	default:
		n.inputs = append(n.inputs, Input{X: x})
	}
	return n.inputs
}

// Block runs parts of one layer on whole chunks, for the methods that change its matrices in between.
// Their hidden is as the sublayer finds it: see HiddenWidth. What they return is valid until the
// model next runs. A Student's block takes the original's sublayers and sites too.
type Block struct {
	Graph     *graph.Block
	Sublayers []*graph.Sublayer

	engine  *Native
	index   int
	weights *weights.Block
}

// Focus says which chunk the hidden floats belong to that Blocks run on from now, those of students too.
// A chunk without images needs no call, unless it follows one with some.
func (n *Native) Focus(images softtoken.Layout) { *n.focus = images }

// LoadBlock reads one layer's weights as the source has them now.
func (n *Native) LoadBlock(index int) (*Block, error) {
	l, err := n.load(n.streamingLoader(index), index, nil)
	return &Block{l.Graph, l.Graph.Sublayers(), n, index, l.Block}, err
}

// Reload reads one site's matrices again, after the source has changed them.
func (b *Block) Reload(site *graph.Site) error {
	err := b.engine.streamingLoader(b.index).Reload(b.weights, site.Linears)
	return cmp.Or(b.engine.Err(), err)
}

// WholeBlockQueue returns that of the GPU which holds a layer that LoadBlock reads, if it can run all of it
// and tokens carry nothing. Otherwise it returns nil.
func (n *Native) WholeBlockQueue(index int) *gpu.Queue {
	d := n.deviceOf(index, false)
	if d != nil && n.wholeBlocks && index < n.Spec.Layers && n.Spec.Graph.Carried == 0 {
		return d.Queue
	}
	return nil
}

// OnGPU returns what runs the given parts of a block that has a WholeBlockQueue, on chunks of a length.
// It sees what Reload changes.
func (b *Block) OnGPU(sublayers []*graph.Sublayer, sites []*graph.Site, length int) (*offload.Parts, error) {
	n := b.engine
	chunk := gpu.Span{Tokens: length, Long: n.IsLong(length)}
	return n.deviceOf(b.index, false).LoadParts(b.weights, sublayers, sites, n.CacheType, chunk)
}

func (b *Block) run(part lower.Part, hidden []float32) []float32 {
	n := b.engine
	tokens := len(hidden) / n.HiddenWidth()
	pass := cpu.Pass{Weights: b.weights, Spans: n.alone(n.cacheFor(b.Graph), 0, tokens, tokens, *n.focus)}
	pass.Rows, pass.Carried = n.Split(hidden)
	part.Block = b.Graph
	return n.runner.Run(cpu.Compile(part, cpu.Options{}), pass)
}

func (b *Block) compute(wanted *graph.Node, hidden []float32, given ...*graph.Node) []float32 {
	return b.run(lower.Part{Given: given, Wanted: []*graph.Node{wanted}}, hidden)
}

// Input returns what a site without groups multiplies.
func (b *Block) Input(site *graph.Site, hidden []float32) []float32 {
	return b.compute(site.Input, hidden, site.Stream)
}

// TokenInput returns each token's row of what a site's experts multiply, before the tokens are shared
// out. It needs a site that ReadsDispatch.
func (b *Block) TokenInput(site *graph.Site, hidden []float32) []float32 {
	return b.compute(site.Input.Inputs[0], hidden, site.Stream)
}

// Inputs returns what a site's groups from first to end multiply. With a guide, tokens go to
// the experts that its last call of Inputs sent them to.
func (b *Block) Inputs(site *graph.Site, hidden []float32, first, end int, guide *Block) []Input {
	given := []*graph.Node{site.Stream}
	if site.Input.Routed {
		if guide == nil {
			b.compute(b.Graph.Route, hidden, site.Stream)
			guide = b
		}
		b.engine.runner.Routing.Follow(&guide.engine.runner.Routing, first, end)
		given = append(given, b.Graph.Route)
	}
	return b.engine.inputsOf(site, b.compute(site.Input, hidden, given...))[first:end]
}

// AddOutput adds to hidden what a site with a StreamScale makes of the input x.
func (b *Block) AddOutput(site *graph.Site, x, hidden []float32) {
	w := b.weights.Linear(site.Linears[0])
	b.engine.Multiplier().Multiply(x,
		matmul.Product{Matrix: w.Matrix, Bias: w.Bias, Scale: site.StreamScale, Out: hidden, Add: true})
}

// Complete takes hidden through a sublayer.
func (b *Block) Complete(s *graph.Sublayer, hidden []float32) {
	b.run(lower.Part{Given: []*graph.Node{s.In}, Wanted: []*graph.Node{s.Out}, InPlace: true}, hidden)
}

// Routing returns where the last pass sent its tokens.
func (b *Block) Routing() *cpu.Routing { return &b.engine.runner.Routing }
