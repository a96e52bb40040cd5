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
			err = checkBlock(d)
		}
		if err != nil {
			return fmt.Errorf("%s fails its self-check: %w", d.GPU, err)
		}
		return nil
	})
	for _, t := range tensors {
		if err == nil && len(t.Shape) > 1 {
			err = d.Check(t.Type)
		}
	}
	return err
}

var checkedShape = graph.HeadShape{Heads: 2, KVHeads: 1, KeyWidth: 32, ValueWidth: 32}

func checkedBlock() *graph.Block {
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

// checkBlock takes a prompt, and then enough single tokens that their step is recorded and replayed.
func checkBlock(d *device) error {
	const prompt, tokens = 3, 6
	g, pool := checkedBlock(), parallel.NewPool(1)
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
	page := d.Zeros(offload.CacheOf(g, gguf.F16).PageBytes())
	for first, end := 0, prompt; end <= tokens; first, end = end, end+1 {
		d.Run(offload.Pass{
			Blocks: []*offload.Block{loaded}, CacheType: gguf.F16, Resident: true,
			Stream: got[first*g.Input.Width : end*g.Input.Width],
			Spans:  []gpu.Span{{Pages: []gpu.Memory{page}, Position: first, Tokens: end - first}},
		})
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
		case graph.Attention:
			w.Sinks = []float32{1, -1}
		case graph.RoPE:
			w.Rope = weights.NewRopeTable(op.Rope, nil)
			w.LongRope = w.Rope
		}
	}
	return b
}
