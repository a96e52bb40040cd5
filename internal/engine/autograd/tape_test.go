package autograd

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd/simdtest"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/engine/lower"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/nn"
	"github.com/zenlm/zq/internal/storage/lazytensor"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

const testWidth, testTokens = 48, 37

func linear(b nn.Scope, x nn.Value, name string, outputs int) nn.Value {
	return b.Linear(x, name, "", outputs, nn.Matrix{Bias: nn.Bias})
}

func attentionWith(change func(h *nn.Heads)) func(b nn.Scope, x nn.Value) nn.Value {
	return func(b nn.Scope, x nn.Value) nn.Value {
		h := nn.Heads{Attention: graph.Attention{
			HeadShape: graph.HeadShape{Heads: 4, KVHeads: 2, KeyWidth: 12, ValueWidth: 12}, Scale: 0.3,
		}}
		change(&h)
		return nn.Attention(b, x, h)
	}
}

func expertsWith(r graph.Router) func(b nn.Scope, x nn.Value) nn.Value {
	return func(b nn.Scope, x nn.Value) nn.Value { return nn.MoE(b, x, nn.Experts{Router: r, Width: 20}) }
}

func deltaNet(grouped bool) func(b nn.Scope, x nn.Value) nn.Value {
	sizes := nn.StateSpace{Heads: 6, Inner: 6 * 34, KeyHeads: 2, KeyWidth: 34, Taps: 4}
	return func(b nn.Scope, x nn.Value) nn.Value {
		return nn.GatedDeltaNet(b, x, nn.DeltaNet{StateSpace: sizes, Grouped: grouped})
	}
}

func compressed(ratio int, indexer graph.Indexer) func(b nn.Scope, x nn.Value) nn.Value {
	c := nn.Compressed{Rope: rope(graph.RopeAdjacent, 0, 8).Rope, QueryRank: 24, Groups: 2, OutputRank: 10}
	c.CompressedAttention = graph.CompressedAttention{Heads: 4, Width: 20, Window: 5, Ratio: ratio, Indexer: indexer}
	return func(b nn.Scope, x nn.Value) nn.Value { return nn.CompressedAttention(b, x, c) }
}

func rope(kind graph.RopeKind, offset, width int) graph.RoPE {
	return graph.RoPE{Rope: graph.Rope{Kind: kind, Width: width, Base: 50}, Offset: offset}
}

// operations each make a block's output from its input.
var operations = map[string]func(b nn.Scope, x nn.Value) nn.Value{
	"linear": func(b nn.Scope, x nn.Value) nn.Value { return linear(b, x, "w", testWidth) },
	"linear by head": func(b nn.Scope, x nn.Value) nn.Value {
		return b.Linear(x, "w", "", testWidth/3, nn.Matrix{Heads: 3})
	},
	"fused linear": func(b nn.Scope, x nn.Value) nn.Value {
		parts := b.FusedLinear(x, "w", "", []int{testWidth, testWidth}, nn.Matrix{})
		return parts[1].Add(parts[0].Scale(3))
	},
	"RMS norm":   func(b nn.Scope, x nn.Value) nn.Value { return b.RMSNorm(x, "n", "") },
	"layer norm": func(b nn.Scope, x nn.Value) nn.Value { return b.LayerNorm(x, "n", "") },
	"norm of part of each head": func(b nn.Scope, x nn.Value) nn.Value {
		return b.Norm(x, "n", "", graph.Norm{Heads: 3, Width: 10, Epsilon: 1e-5})
	},
	"SiLU":       func(_ nn.Scope, x nn.Value) nn.Value { return x.Activate(graph.SiLU) },
	"GELU":       func(_ nn.Scope, x nn.Value) nn.Value { return x.Activate(graph.GELU) },
	"exact GELU": func(_ nn.Scope, x nn.Value) nn.Value { return x.Activate(graph.ExactGELU) },
	"scale":      func(_ nn.Scope, x nn.Value) nn.Value { return x.Scale(-1.7) },
	"add":        func(b nn.Scope, x nn.Value) nn.Value { return x.Add(x).Add(linear(b, x, "w", testWidth)) },
	"mul":        func(b nn.Scope, x nn.Value) nn.Value { return x.Mul(linear(b, x, "w", testWidth)) },
	"gated": func(b nn.Scope, x nn.Value) nn.Value {
		return nn.GLU(b, x, nn.FeedForward{Width: 20, Bias: nn.Bias})
	},
	"slice": func(b nn.Scope, x nn.Value) nn.Value {
		return nn.Join(3, nn.Part{Of: x, First: 9, Width: 7}, nn.Part{Of: x, First: 6, Width: 5},
			nn.Part{Of: linear(b, x, "w", 15), First: 1, Width: 4})
	},
	"RoPE of neighbours": func(_ nn.Scope, x nn.Value) nn.Value { return x.Rotate(rope(graph.RopeAdjacent, 4, 10), 3) },
	"RoPE of halves":     func(_ nn.Scope, x nn.Value) nn.Value { return x.Rotate(rope(graph.RopeHalves, 0, 12), 3) },
	"attention":          attentionWith(func(*nn.Heads) {}),
	"attention with QK-norm and RoPE": attentionWith(func(h *nn.Heads) {
		h.QKNorm, h.Rope = true, rope(graph.RopeHalves, 0, 8)
	}),
	"sliding attention":       attentionWith(func(h *nn.Heads) { h.Window = 5 }),
	"bidirectional attention": attentionWith(func(h *nn.Heads) { h.Bidirectional = true }),
	"a window on both sides":  attentionWith(func(h *nn.Heads) { h.Bidirectional, h.Window = true, 5 }),
	"attention with sinks":    attentionWith(func(h *nn.Heads) { h.HasSinks = true }),
	"wider values than keys":  attentionWith(func(h *nn.Heads) { h.ValueWidth = 20 }),
	"latent attention": func(b nn.Scope, x nn.Value) nn.Value {
		shape := graph.HeadShape{Heads: 3, KVHeads: 1, KeyWidth: 20, ValueWidth: 16}
		h := nn.Heads{Attention: graph.Attention{HeadShape: shape, Scale: 0.2}}
		return h.Attend(linear(b, x, "q", 60), linear(b, x, "kv", 20), nn.Value{})
	},
	"squared ReLU":       func(_ nn.Scope, x nn.Value) nn.Value { return x.Activate(graph.SquaredReLU) },
	"gated attention":    attentionWith(func(h *nn.Heads) { h.Gated = true }),
	"one gate for a row": func(b nn.Scope, x nn.Value) nn.Value { return nn.GateShared(b, x, x, "g") },
	"short convolution":  func(b nn.Scope, x nn.Value) nn.Value { return nn.ShortConv(b, x, 3) },
	"Mamba-2": func(b nn.Scope, x nn.Value) nn.Value {
		return nn.Mamba2(b, x, nn.StateSpace{Heads: 6, Inner: 6 * 40, KeyHeads: 2, KeyWidth: 10, Taps: 4})
	},
	"gated DeltaNet":     deltaNet(false),
	"grouped DeltaNet":   deltaNet(true),
	"softmax experts":    expertsWith(graph.Router{Count: 5, Used: 2, Scale: 1.5}),
	"normalized experts": expertsWith(graph.Router{Count: 5, Used: 2, Scale: 1, Normalized: true}),
	"clamped experts under a softplus": func(b nn.Scope, x nn.Value) nn.Value {
		rule := graph.Router{Count: 5, Used: 2, Scale: 1.5, SqrtSoftplus: true, Normalized: true}
		return nn.MoE(b, x, nn.Experts{Router: rule, Width: 20, Limit: 2.5})
	},
	"hyper-connections": func(b nn.Scope, x nn.Value) nn.Value {
		c := nn.HyperConnections{Iterations: 3, Epsilon: 1e-2}
		x = c.Around(b, x, "attn", func(x nn.Value) nn.Value { return linear(b, x, "w", x.Width()) })
		return c.Spread(c.Merge(b, x))
	},
	"a window of shared vectors":        compressed(0, graph.Indexer{}),
	"compressed attention":              compressed(8, graph.Indexer{}),
	"compressed attention with overlap": compressed(4, graph.Indexer{Heads: 3, Width: 8, TopK: testTokens}),
	"sigmoid experts": expertsWith(graph.Router{
		Count: 6, Used: 2, Scale: 2, Sigmoid: true, Normalized: true, Groups: 3, GroupsUsed: 2,
	}),
}

func blocksUnderTest(random *rand.Rand) map[string]*graph.Block {
	blocks := map[string]*graph.Block{}
	for name, operation := range operations {
		m := nn.New(nn.Options{Layers: 1, Width: testWidth, Epsilon: 1e-5, Has: func(string) bool { return true }})
		h := m.Embed("")
		for b := range m.Blocks("") {
			h = operation(b, h)
		}
		m.States(h)
		blocks[name] = m.Graph().Layers[0]
	}
	plain := blocks["linear"]
	blocks["shift"] = plain.Insert(plain.Output, graph.Shift{Vector: simdtest.Bell(random, testWidth)})
	blocks["ablate"] = plain.Insert(plain.Output,
		graph.Ablate{Direction: simdtest.Bell(random, testWidth), Scale: 0.03})
	return blocks
}

func randomWeights(t *testing.T, g *graph.Block, pool *parallel.Pool, random *rand.Rand) *weights.Block {
	pack := func(values []float32, columns int) *matmul.Matrix {
		packed, err := matmul.Pack(pool, gguf.F32, len(values)/columns, columns, lazytensor.Of(values, columns).Read)
		testenv.Must(t, err)
		return packed
	}
	vector := func(name string, size int) []float32 {
		if name == "" {
			return nil
		}
		return simdtest.Bell(random, size)
	}
	b := &weights.Block{Graph: g, Nodes: make([]weights.Node, len(g.Nodes))}
	for _, n := range g.Nodes {
		w := b.Of(n)
		switch op := n.Op.(type) {
		case graph.Linear:
			for range max(op.Groups(), 1) {
				values, transposed := simdtest.Bell(random, op.Rows*op.Columns), make([]float32, op.Rows*op.Columns)
				for i := range values {
					values[i] /= float32(math.Sqrt(float64(op.Columns)))
					transposed[i%op.Columns*op.Rows+i/op.Columns] = values[i]
				}
				w.Matrices = append(w.Matrices, weights.Linear{
					Matrix: pack(values, op.Columns), Transposed: pack(transposed, op.Rows),
					Bias: vector(op.Bias, op.Rows),
				})
			}
		case graph.Norm:
			w.Norm = &weights.Norm{
				Weight: vector(op.Weight, op.Width), Bias: vector(op.Bias, op.Width),
				Epsilon: op.Epsilon, Centered: op.Centered,
			}
			if op.Weight == "" {
				w.Norm.Weight = slices.Repeat([]float32{1}, op.Width)
			}
		case interface{ Vectors() []string }:
			for _, name := range op.Vectors() {
				w.Vectors = append(w.Vectors, vector(name, 256)) // more than any needs
			}
		case graph.GroupNorm:
			for range op.Groups {
				norm := weights.Norm{Weight: vector(op.Weight, n.Width/op.Groups), Epsilon: op.Epsilon}
				w.GroupNorms = append(w.GroupNorms, norm)
			}
		case graph.Conv:
			w.Recurrence = &weights.Recurrence{Taps: vector(op.Weight, op.Taps*n.Width), Bias: vector(op.Bias, n.Width)}
		case graph.Scan:
			w.Recurrence = &weights.Recurrence{Bias: vector(op.StepBias, op.Heads), Skip: vector(op.Skip, op.Heads)}
			for head := range op.Heads {
				w.Recurrence.Decay = append(w.Recurrence.Decay, -0.02*float32(1+head*head))
			}
		case graph.RoPE:
			w.Rope = weights.NewRopeTable(op.Rope, nil)
		}
	}
	return b
}

func forward(r *cpu.Runner, w *weights.Block, part lower.Part, o cpu.Options, x []float32) []float32 {
	span := cpu.Span{Span: matmul.Span{Cache: cpu.NewCache(w.Graph, gguf.F32), Tokens: testTokens}}
	return r.Run(cpu.Compile(part, o), cpu.Pass{Weights: w, Rows: slices.Clone(x), Spans: []cpu.Span{span}})
}

func dot(a, b []float32) (sum float64) {
	for i, v := range a {
		sum += float64(v) * float64(b[i])
	}
	return sum
}

func TestEachOperationsGradientMatchesFiniteDifferences(t *testing.T) {
	const step = 1e-3
	pool := parallel.NewPool(2)
	defer pool.Close()
	for name, block := range blocksUnderTest(rand.New(rand.NewPCG(1, 1))) {
		t.Run(name, func(t *testing.T) {
			random, runner := rand.New(rand.NewPCG(3, 3)), cpu.NewRunner(pool)
			w := randomWeights(t, block, pool, random)
			x, atOutput := simdtest.Bell(random, testTokens*testWidth), simdtest.Bell(random, testTokens*testWidth)
			g := slices.Clone(atOutput)
			testenv.Must(t, New(runner).Backward(Pass{Weights: w, Rows: x, Observe: func(Gradient) {}}, g))
			chosen, compared := slices.Clone(runner.Routing.Chosen), 0
			for range 8 {
				direction, slope, sameExperts := simdtest.Bell(random, len(x)), 0.0, true
				for _, move := range []float32{-step, step} {
					moved := slices.Clone(x)
					for i, v := range direction {
						moved[i] += move * v
					}
					output := forward(runner, w, lower.Whole(block), cpu.Options{}, moved)
					slope += dot(output, atOutput) / float64(2*move)
					sameExperts = sameExperts && slices.Equal(chosen, runner.Routing.Chosen)
				}
				if !sameExperts { // the function jumps here
					continue
				}
				compared++
				if got, size := dot(g, direction), math.Sqrt(dot(g, g)); !(math.Abs(got-slope) < 2e-3*size) {
					t.Errorf("the gradient gives a slope of %g, and the differences %g", got, slope)
				}
			}
			if compared < 3 {
				t.Errorf("only %d directions kept the choice of experts", compared)
			}
		})
	}
}

// The gradients rest on this, since they run a block again with less of it fused.
func TestFusionChangesNoBit(t *testing.T) {
	pool := parallel.NewPool(2)
	defer pool.Close()
	for name, block := range blocksUnderTest(rand.New(rand.NewPCG(1, 1))) {
		random, runner := rand.New(rand.NewPCG(3, 3)), cpu.NewRunner(pool)
		w, x := randomWeights(t, block, pool, random), simdtest.Bell(random, testTokens*testWidth)
		want := forward(runner, w, lower.Whole(block), cpu.Options{}, x)
		unfused := lower.Whole(block)
		unfused.Visible = block.Nodes
		if !slices.Equal(forward(runner, w, unfused, cpu.Options{}, x), want) {
			t.Errorf("%s differs with nothing fused", name)
		}
		hasStacks := slices.ContainsFunc(block.Sites(), func(s *graph.Site) bool { return s.Groups() > 0 })
		if !hasStacks && !slices.Equal(forward(runner, w, lower.Whole(block), cpu.Options{Deltas: true}, x), want) {
			t.Errorf("%s differs when it is compiled for deltas", name)
		}
	}
}
