// Package forecast tells how long the steps of a job take, and how much memory. It counts their work from the
// model's graph, and times the kernels that do it for a few milliseconds each.
package forecast

import (
	"runtime/metrics"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

// Types has those of a file's tensors, by name. A tensor that it lacks is as in the source, so nil is the original.
type Types map[string]gguf.Type

// Text is some chunks of one length.
type Text struct{ Chunks, Length int }

func (t Text) tokens() float64 { return float64(t.Chunks * t.Length) }

// sweptText is a text of which some chunks go through each block together.
type sweptText struct {
	Text
	together int
}

func (t Text) inSweeps() sweptText { return sweptText{t, engine.SweepChunks(t.Length)} }

// sweeps is how often each block is loaded.
func (t sweptText) sweeps() float64 { return float64((t.Chunks + t.together - 1) / t.together) }

// swept is the most tokens in one sweep.
func (t sweptText) swept() float64 { return float64(min(t.Chunks, t.together) * t.Length) }

// Model is the shape of one, on this machine.
type Model struct {
	// Room, if not 0, is the Bytes of the engines' engine.Room.
	Room int64

	machine
	source *source.Model
	spec   *arch.Spec
	blocks []block
	// head is nil in a model that embeds or ranks.
	head *source.Tensor
	// streamWidth is more than width in a model with several residual streams.
	width, streamWidth float64
}

// block is a layer, as its sublayers' sites in order.
type block struct {
	sites []site
	// attention is the multiplications for a token and each position that it sees, of which there are at most window.
	attention, window float64
	// values is the number of floats that its operations make for a token.
	values float64
	// bytes is as in engine.BlockBytes, or 0 without a graph.
	bytes int64
}

// site is the matrices that read one value.
type site struct {
	matrices []matrix
	columns  float64
	// groups is the number of experts or heads, or 1. A token goes through used of them.
	groups, used float64
	// adds says that the output goes to the residual stream, and attends that attention comes before the site.
	adds, attends, grouped bool
	// after is how many of the sites before it are in its sublayer.
	after int
}

type matrix struct {
	*source.Tensor
	rows float64 // of one group
}

// New describes a model. spec may be nil, or lack a graph: every token then goes through each matrix.
func New(src *source.Model, spec *arch.Spec, threads int) *Model {
	if spec == nil {
		spec = &arch.Spec{}
	}
	m := &Model{source: src, spec: spec, width: float64(spec.Width), streamWidth: float64(spec.Width)}
	m.machine = machine{threads: parallel.Threads(threads), level: simd.Current(), side: narrowest}
	for m.side < min(spec.Width, widest) {
		m.side *= 2
	}
	if spec.Pooling == arch.NoPooling {
		m.head = src.Counterpart(arch.Output)
	}
	if spec.Graph != nil {
		m.streamWidth = float64(spec.Graph.StreamWidth())
		for _, b := range spec.Graph.Layers {
			m.blocks = append(m.blocks, m.blockOf(b))
		}
		return m
	}
	for _, t := range src.Tensors {
		if len(t.Shape) > 1 && t.Name != arch.Embedding && t.Name != arch.Output {
			s := site{matrices: []matrix{{t, float64(t.Shape[1])}}, columns: float64(t.Columns())}
			s.groups, s.used = float64(t.Rows()/max(t.Shape[1], 1)), 1
			if s.groups > 1 {
				s.used = float64(max(spec.Experts.Used, 1))
			}
			m.blocks = append(m.blocks, block{sites: []site{s}})
		}
	}
	return m
}

func (m *Model) blockOf(b *graph.Block) (own block) {
	for _, n := range b.Nodes {
		if n.Routed {
			own.values += float64(n.Width * m.spec.Experts.Used)
		} else {
			own.values += float64(n.Width)
		}
	}
	if b.Attention != nil {
		a := b.Attention.Op.(graph.Attention)
		own.attention, own.window = float64(a.Heads*(a.KeyWidth+a.ValueWidth)), float64(a.Window)
	}
	own.values += 2 * float64(b.StateSize())
	own.bytes = engine.BlockBytes(b)
	for _, sublayer := range b.Sublayers() {
		for i, s := range sublayer.Sites {
			op := s.Linears[0].Op.(graph.Linear)
			next := site{columns: float64(op.Columns), groups: float64(max(op.Groups(), 1)), after: i}
			next.used, next.grouped = float64(max(op.Heads, 1)), op.Groups() > 0
			if op.Experts > 0 {
				next.used = float64(m.spec.Experts.Used)
			}
			next.adds = s.StreamScale != 0 || s.ExpertScale != 0
			next.attends = i > 0 && b.Attention != nil && dependsOn(s.Input, b.Attention, sublayer.In)
			for _, n := range s.Linears {
				op := n.Op.(graph.Linear)
				next.matrices = append(next.matrices, matrix{m.source.Tensor(op.Weight), float64(op.Rows)})
			}
			own.sites = append(own.sites, next)
		}
	}
	return own
}

// dependsOn looks no further back than a stream.
func dependsOn(n, on, stream *graph.Node) bool {
	return n == on ||
		n != stream && slices.ContainsFunc(n.Inputs, func(in *graph.Node) bool { return dependsOn(in, on, stream) })
}

// Count returns how much of a text a job would read. A length of 0 is the usual one, and a limit of 0 is all.
// see is as in package corpus.
func (m *Model) Count(text corpus.Text, length, limit int, see corpus.See) (Text, error) {
	lang, err := prompt.Load(m.source.Meta)
	if err != nil {
		return Text{}, err
	}
	if length == 0 {
		length, lang.Longest = engine.DefaultChunk(m.spec), engine.LongestChunk(m.spec)
	}
	lang.See = see
	chunks, err := lang.Chunks(text, length, limit, nil)
	if err != nil {
		return Text{}, err
	}
	return Text{chunks.Chunks(), chunks.Length()}, chunks.Close()
}

// engineOf is how a model's matrices are held while it runs.
type engineOf struct {
	types     Types
	precision weights.Precision
	// fast has every float matrix in Q8_0, as gradients and the writing of text do.
	fast bool
}

func (e engineOf) typeOf(t *source.Tensor) gguf.Type {
	if typ, planned := e.types[t.Name]; planned {
		return typ
	}
	if e.fast && quantblock.IsFloat(t.Type) && t.Columns()%gguf.Q8_0.BlockSize() == 0 {
		return gguf.Q8_0
	}
	return t.Type
}

func (e engineOf) bytes(t *source.Tensor) float64 {
	if t == nil {
		return 0
	}
	return float64(gguf.TensorInfo{Type: e.typeOf(t), Shape: t.Shape}.Bytes())
}

func (s site) rows() (rows float64) {
	for _, w := range s.matrices {
		rows += w.rows
	}
	return rows
}

// multiply returns the seconds for one token at a site.
func (m *Model) multiply(s site, e engineOf) (seconds float64) {
	for _, w := range s.matrices {
		seconds += s.used * w.rows * s.columns * m.product(e.typeOf(w.Tensor), e.precision)
	}
	return seconds
}

// attend returns the seconds for a token of a chunk.
func (m *Model) attend(b block, length int) float64 {
	positions := float64(length) / 2
	if m.spec.Encoder {
		positions *= 2
	}
	if b.window > 0 {
		positions = min(positions, b.window)
	}
	const softmax = 1.6 // its exponentials, and the tiles that straddle the diagonal
	return softmax * b.attention * positions * m.product(gguf.F32, weights.Exact)
}

// forward returns the seconds for a token's way through all blocks.
func (m *Model) forward(e engineOf, length int) (seconds float64) {
	for _, b := range m.blocks {
		seconds += m.attend(b, length) + b.values*m.stream()
		for _, s := range b.sites {
			seconds += m.multiply(s, e)
		}
	}
	return seconds
}

// logits returns the seconds for a token's.
func (m *Model) logits(e engineOf) float64 {
	if m.head == nil {
		return 0
	}
	const passes = 8 // over them, for a softmax
	rows := float64(m.head.Rows())
	return rows * (m.width*m.product(e.typeOf(m.head), e.precision) + passes*m.stream())
}

// loading returns the seconds that reading and packing all blocks takes.
func (m *Model) loading(e engineOf) (seconds float64) {
	for _, b := range m.blocks {
		for _, s := range b.sites {
			for _, w := range s.matrices {
				typ := e.typeOf(w.Tensor)
				rate := m.load(typ, e.precision) + m.stream()
				if e.fast {
					rate += m.encode(typ, false)
				}
				seconds += s.groups * w.rows * s.columns * rate
			}
		}
	}
	return seconds
}

// matrixBytes returns the size of a block's matrices.
func (b block) matrixBytes(e engineOf) (bytes float64) {
	for _, s := range b.sites {
		for _, w := range s.matrices {
			bytes += s.groups * w.rows * s.columns * quantblock.BitsPerWeight(e.typeOf(w.Tensor)) / 8
		}
	}
	return bytes
}

// largestBlock returns the size of its matrices.
func (m *Model) largestBlock(e engineOf) (most float64) {
	for _, b := range m.blocks {
		most = max(most, b.matrixBytes(e))
	}
	return most
}

// blockBytes returns the most of a block's matrices that are in memory.
func (m *Model) blockBytes(e engineOf) (most float64) {
	for _, b := range m.blocks {
		bytes := b.matrixBytes(e)
		if m.spills(float64(b.bytes)) {
			bytes = min(bytes, matmul.SpilledRound)
		}
		most = max(most, bytes)
	}
	return most
}

// blockOnDisk returns the most of them that are not.
func (m *Model) blockOnDisk(e engineOf) float64 { return m.largestBlock(e) - m.blockBytes(e) }

func (m *Model) spills(bytes float64) bool { return m.Room > 0 && bytes > float64(m.Room) }

// Bytes returns the size of all tensors.
func (m *Model) Bytes(types Types) (bytes int64) { return int64(m.allBytes(engineOf{types: types})) }

func (m *Model) allBytes(e engineOf) (bytes float64) {
	for _, t := range m.source.Tensors {
		bytes += e.bytes(t)
	}
	return bytes
}

// bufferBytes returns the size of a chunk's values within a block, of which about half are needed at once.
func (m *Model) bufferBytes(length int) (most float64) {
	for _, b := range m.blocks {
		most = max(most, 4*b.values*float64(length)/2)
	}
	return most
}

// step counts memory as the system does: the heap with the garbage that the collector lets grow, and mapped pages.
func (m *Model) step(stage string, seconds, heap, mapped float64) job.Step {
	const programBytes, tokenBytes = 30e6, 400
	sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
	metrics.Read(sample)
	// The jobs also collect between blocks, so their garbage gets only about half as far as the collector would let it.
	growth := 1 + 0.55*float64(min(sample[0].Value.Uint64(), 1000))/100
	heap += tokenBytes * float64(m.spec.Vocabulary)
	return job.Step{Stage: stage, Seconds: seconds, MemoryBytes: int64(programBytes + growth*heap + mapped)}
}
