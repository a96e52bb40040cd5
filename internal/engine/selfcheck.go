package engine

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/offload"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/model/source"
)

// selfCheck compares a GPU with the CPU: in every kernel but the products, and in those of some tensors' types.
// Any other type is checked when a matrix of it first goes there.
func selfCheck(hardware *cuda.GPU, tensors []*source.Tensor) error {
	d, err := openDevice(hardware)
	if err != nil {
		return err
	}
	defer d.Close()
	err = gpu.Once(hardware, "kernels", func() error {
		err := d.CheckKernels()
		if err == nil {
			err = cmp.Or(checkBlock(d, attentionBlock()), checkBlock(d, recurrentBlock()))
		}
		if err != nil {
			return fmt.Errorf("%s fails its self-check: %w", d.GPU, err)
		}
		return nil
	})
	for _, t := range tensors {
		if err == nil && len(t.Shape) > 1 && gpu.Multiplies(t.Type) {
			err = d.Check(t.Type)
		}
	}
	return err
}

var checkedShape = graph.HeadShape{Heads: 2, KVHeads: 1, KeyWidth: 32, ValueWidth: 32}

func attentionBlock() *graph.Block {
	m := nn.New(nn.Options{Layers: 1, Width: 64, Epsilon: 1e-5})
	heads := nn.Heads{
		Attention: graph.Attention{HeadShape: checkedShape, Scale: 0.18},
		Rope:      graph.RoPE{Rope: graph.Rope{Kind: graph.RopeHalves, Width: 32, Base: 100}},
		HasSinks:  true, Temperature: graph.Temperature{Growth: 0.5, Period: 2},
	}
	h := m.Embed("embed")
	for b := range m.Blocks("layers") {
		h = h.Add(nn.Attention(b, b.RMSNorm(h, "attn_norm", ""), heads))
		experts := nn.Experts{Router: graph.Router{Count: 3, Used: 2, Normalized: true, Scale: 1}, Width: 32}
		h = h.Add(nn.MoE(b, b.RMSNorm(h, "ffn_norm", ""), experts))
	}
	m.States(h)
	return m.Graph().Layers[0]
}

// recurrentBlock has each kind of recurrence, and a gate.
func recurrentBlock() *graph.Block {
	m := nn.New(nn.Options{Layers: 1, Width: 32, Epsilon: 1e-5})
	sizes := nn.StateSpace{Heads: 4, Inner: 160, KeyHeads: 2, KeyWidth: 10, Taps: 3} // a head has more than one strip
	h := m.Embed("embed")
	for b := range m.Blocks("layers") {
		x := b.RMSNorm(h, "attn_norm", "")
		x = nn.GatedDeltaNet(b, x, nn.DeltaNet{StateSpace: sizes}).Gate(x)
		h = h.Add(nn.Mamba2(b, x, sizes))
	}
	m.States(h)
	return m.Graph().Layers[0]
}

// checkBlock takes a prompt with one token too many, and goes back by that. Then it takes enough single tokens
// that their step is recorded as a graph and replayed.
func checkBlock(d *device, g *graph.Block) error {
	const prompt, tokens = 3, 6
	pool, width := parallel.NewPool(1), g.Input.Width
	defer pool.Close()
	want := gpu.ExactInputs(rand.New(rand.NewPCG(1, 1)), tokens*g.Input.Width)
	got := slices.Clone(want)

	cache := cpu.NewCache(g, gguf.F16)
	cpu.NewRunner(pool).Run(cpu.Compile(lower.Whole(g), cpu.Options{}), cpu.Pass{
		Weights: randomWeights(g, pool, nil), Rows: want,
		Spans: []cpu.Span{{Span: matmul.Span{Cache: cache, Tokens: tokens}}},
	})
	loaded, err := d.Load(randomWeights(g, pool, d))
	if err != nil {
		return err
	}
	blocks, pages := []*offload.Block{loaded}, []gpu.Memory{d.Zeros(offload.CacheOf(g, gguf.F16).PageBytes())}
	run := func(span gpu.Span, stream []float32) {
		span.Pages, span.Tokens = pages, len(stream)/width
		spans := []gpu.Span{span}
		d.Run(offload.Pass{Blocks: blocks, CacheType: gguf.F16, Resident: true, Stream: stream, Spans: spans})
	}
	state := gpu.State{
		Before: d.Zeros(4 * g.StateSize()), After: d.Zeros(4 * g.StateSize()),
		Record: d.Zeros(4 * (prompt + 1) * offload.RecordWidth(g)),
	}
	longer := slices.Clone(got[:(prompt+1)*width])
	run(gpu.Span{State: state}, longer)
	copy(got, longer[:prompt*width])
	d.Replay(blocks, gpu.Span{State: state, Tokens: prompt}, prompt+1)
	for position := prompt; position < tokens; position++ {
		state = gpu.State{Before: state.After, After: state.Before}
		run(gpu.Span{State: state, Position: position}, got[position*width:][:width])
	}
	return cmp.Or(d.Err(), gpu.Agree(got, want, 1e-2))
}

// randomWeights returns the same ones each time, on a GPU or for nil on the CPU.
func randomWeights(g *graph.Block, pool *parallel.Pool, d *device) *weights.Block {
	random := rand.New(rand.NewPCG(2, 2))
	b := &weights.Block{Graph: g, Nodes: make([]weights.Node, len(g.Nodes))}
	for _, n := range g.Nodes {
		w := b.Of(n)
		switch op := n.Op.(type) {
		case graph.Linear:
			var stack []*matmul.Matrix
			for range max(1, op.Experts) {
				stored := quantblock.Random(random, gguf.F32, op.Rows, op.Columns)
				read := func(first, _ int, _ *[]byte) ([]byte, error) {
					return stored[gguf.F32.RowBytes(first*op.Columns):], nil
				}
				packed, _ := matmul.Pack(pool, gguf.F32, op.Rows, op.Columns, read) // the reader cannot fail
				stack, w.Matrices = append(stack, packed), append(w.Matrices, weights.Linear{Matrix: packed})
			}
			if d != nil {
				d.Take(stack...)
			}
		case graph.Norm:
			w.Norm = &weights.Norm{Weight: slices.Repeat([]float32{0.25}, op.Width), Epsilon: op.Epsilon}
		case graph.GroupNorm:
			for range op.Groups {
				weight := gpu.ExactInputs(random, n.Width/op.Groups)
				w.GroupNorms = append(w.GroupNorms, weights.Norm{Weight: weight, Epsilon: op.Epsilon})
			}
		case graph.Conv:
			w.Recurrence = &weights.Recurrence{
				Taps: gpu.ExactInputs(random, op.Taps*n.Width), Bias: gpu.ExactInputs(random, n.Width),
			}
		case graph.Scan:
			w.Recurrence = &weights.Recurrence{
				Decay: slices.Repeat([]float32{-0.1}, op.Heads),
				Bias:  gpu.ExactInputs(random, op.Heads), Skip: gpu.ExactInputs(random, op.Heads),
			}
		case graph.Attention:
			w.Sinks = []float32{1, -1}
		case graph.RoPE:
			w.Rope = weights.NewRopeTable(op.Rope, nil)
			w.LongRope = w.Rope
		}
	}
	return b
}
