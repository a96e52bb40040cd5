package weights

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/base/spill"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
)

// Precision says which float matrices may multiply in 16 bits.
type Precision int

// Each is faster than the last, and less exact.
const (
	// Exact rounds nothing.
	Exact Precision = iota
	// BF16Inputs rounds the inputs of matrices that are stored in bfloat16, as llama.cpp does.
	BF16Inputs
	// Rounded16Bit multiplies the matrices that are stored in 16 bits in bfloat16, or with AVX2 alone in int16.
	Rounded16Bit
	// RoundedFloats does so for all float matrices, which is still exact enough to calibrate on.
	RoundedFloats
)

func (p Precision) rounds(t *source.Tensor) bool {
	switch t.Type {
	case gguf.BF16:
		return p >= BF16Inputs
	case gguf.F16:
		return p >= Rounded16Bit
	}
	return p == RoundedFloats && quantblock.IsFloat(t.Type)
}

// Loader reads tensors. A model's graph has been checked against them, so each one that it names exists.
type Loader struct {
	Source    *source.Model
	Pool      *parallel.Pool
	Precision Precision
	Ropes     RopeTables
	// Move, if not nil, takes a stack of matrices to another device. Under RoundedFloats, MoveRounded does
	// so for all but routers.
	Move, MoveRounded func(stack ...*matmul.Matrix)
	// Pack, if not nil, sets a Linear's matrices from some rows of a tensor, in place of packing them as stored.
	Pack func(w *Linear, t *source.Tensor, first, count int, exact bool) error
	// KeepDeltas loads a fine-tune's tensors as their parts. Otherwise they are summed.
	KeepDeltas bool
	// Shared, if not nil, has the matrices that a base and its fine-tunes pack only once.
	Shared Shared
	// Residence, if not nil, leaves the CPU's matrices in the mapped file where it can.
	Residence *Residence
	// Spill, if not nil, keeps the packed matrices in files. It needs Move, Shared and Residence to be nil.
	Spill *spill.Store

	err error // the first one
}

// Shared is packed rows of tensors.
type Shared map[tensorRows]*matmul.Matrix

type tensorRows struct {
	tensor       *source.Tensor
	first, count int
}

// Block loads all of a block's weights.
func (l Loader) Block(g *graph.Block) (*Block, error) {
	b := &Block{Graph: g, Nodes: make([]Node, len(g.Nodes))}
	err := l.Reload(b, g.Nodes)
	return b, err
}

// Reload reads the weights of some nodes as the source has them now.
func (l Loader) Reload(b *Block, nodes []*graph.Node) error {
	for _, n := range nodes {
		w := b.Of(n)
		switch op := n.Op.(type) {
		case graph.Linear:
			w.Matrices = l.matrices(op)
			b.HasDeltas = b.HasDeltas || w.Matrices[0].Delta != Delta{}
		case graph.Norm:
			w.Norm = &Norm{l.vector(op.Weight), l.vector(op.Bias), op.Epsilon, op.Centered}
			if op.Weight == "" {
				w.Norm.Weight = slices.Repeat([]float32{1}, op.Width)
			}
		case graph.Gain:
			w.Scales = l.vector(op.Weight)
		case graph.Attention:
			w.Sinks = l.vector(op.Sinks)
		case graph.GroupNorm:
			w.GroupNorms = nil
			for group := range slices.Chunk(l.vector(op.Weight), n.Width/op.Groups) {
				w.GroupNorms = append(w.GroupNorms, Norm{Weight: group, Epsilon: op.Epsilon})
			}
		case graph.Conv:
			w.Recurrence = &Recurrence{Taps: transposed(l.vector(op.Weight), op.Taps), Bias: l.vector(op.Bias)}
		case graph.Scan:
			w.Recurrence = &Recurrence{Bias: l.vector(op.StepBias), Decay: l.vector(op.Decay), Skip: l.vector(op.Skip)}
		case graph.Route:
			w.Bias, w.Scales = l.vector(op.Bias), l.vector(op.Scales)
		case graph.RoPE:
			w.Rope = l.rope(op.Rope, op.Factors)
			w.LongRope = l.rope(op.Rope, cmp.Or(op.LongFactors, op.Factors))
		case graph.Embed:
			w.Table = l.Source.Tensor(op.Table)
		case interface{ Vectors() []string }:
			w.Vectors = nil
			for _, name := range op.Vectors() {
				w.Vectors = append(w.Vectors, l.vector(name))
			}
		}
	}
	l.Residence.endGroup()
	return l.err
}

// Linear loads a matrix that belongs to no block, such as a head.
func (l Loader) Linear(op graph.Linear) (*Linear, error) {
	matrices := l.matrices(op)
	l.Residence.endGroup()
	return &matrices[0], l.err
}

// Vector returns all the values of a tensor, or nil for the name "".
func (l Loader) Vector(name string) ([]float32, error) {
	values := l.vector(name)
	return values, l.err
}

func (l *Loader) vector(name string) []float32 {
	if name == "" || l.err != nil {
		return nil
	}
	t := l.Source.Tensor(name)
	values := make([]float32, t.Elements())
	l.err = t.Floats(0, t.Rows(), values, nil)
	return values
}

func transposed(values []float32, columns int) []float32 {
	turned, rows := make([]float32, len(values)), len(values)/columns
	for i, v := range values {
		turned[i%columns*rows+i/columns] = v
	}
	return turned
}

func (l *Loader) rope(rope graph.Rope, factors string) *RopeTable {
	key := ropeKey{rope, factors}
	if l.Ropes[key] == nil {
		values := l.vector(factors)
		if l.err != nil {
			return nil
		}
		l.Ropes[key] = NewRopeTable(rope, values)
	}
	return l.Ropes[key]
}

func (l *Loader) matrices(op graph.Linear) []Linear {
	stack, biases := make([]Linear, max(op.Groups(), 1)), l.vector(op.Bias)
	if l.Spill != nil {
		l.spill(stack, op, biases)
		return stack
	}
	for group := range stack {
		l.linear(&stack[group], op, op.First+group*op.Rows, biases)
	}
	if l.Move == nil || l.err != nil {
		return stack
	}
	var matrices []*matmul.Matrix
	for _, w := range stack {
		matrices = append(matrices, w.Matrix)
		for _, other := range []*matmul.Matrix{w.Transposed, w.Added, w.Codes, w.Down, w.Up} {
			move(l.Move, other)
		}
	}
	if l.Precision == RoundedFloats && !op.Router {
		move(l.MoveRounded, matrices...)
	} else {
		move(l.Move, matrices...)
	}
	return stack
}

// spill fills a stack with matrices that lie in one file. It holds only one of them in memory at a time.
func (l *Loader) spill(stack []Linear, op graph.Linear, biases []float32) {
	part := l.Spill.NewPart()
	for group := range stack {
		w := &stack[group]
		l.linear(w, op, op.First+group*op.Rows, biases)
		if l.err != nil {
			return
		}
		w.Matrix.Spill(part)
		if w.Transposed != nil {
			w.Transposed.Spill(part)
		}
		mmap.Release() // of the source's pages
	}
	l.err = part.Map()
}

// move leaves alone a matrix that is shared, and so has been moved already.
func move(to func(...*matmul.Matrix), stack ...*matmul.Matrix) {
	if stack[0] != nil && stack[0].Remote() == nil {
		to(stack...)
	}
}

func (l *Loader) linear(w *Linear, op graph.Linear, first int, biases []float32) {
	if l.err != nil {
		return
	}
	if biases != nil {
		w.Bias = biases[first:][:op.Rows]
	}
	precision := l.Precision
	if op.Router || l.Move != nil {
		precision = Exact
	}
	t := l.Source.Tensor(op.Weight)
	switch {
	case l.Pack != nil:
		l.err = l.Pack(w, t, first, op.Rows, op.Router)
	case l.KeepDeltas && t.Parts != nil:
		l.parts(w, t, first, op.Rows, precision)
	default:
		w.Matrix = l.pack(t, first, op.Rows, precision)
	}
}

// parts loads some rows of each. Only a head has added rows, and it is loaded whole.
func (l *Loader) parts(w *Linear, t *source.Tensor, first, count int, precision Precision) {
	p := t.Parts
	own := min(count, p.Base.Rows()-first)
	if own < count && first > 0 {
		l.err = fmt.Errorf("the delta gives %s more rows than a block can take: create it again", t.Name)
	}
	w.Matrix = l.pack(p.Base, first, own, precision)
	w.Added = l.pack(p.Added, 0, count-own, precision)
	w.Codes = l.pack(p.Codes, first, count, precision)
	w.Up = l.pack(p.Up, first, count, precision)
	if p.Down != nil {
		w.Down = l.pack(p.Down, 0, p.Down.Rows(), precision)
	}
}

// pack returns nil for no tensor.
func (l *Loader) pack(t *source.Tensor, first, count int, precision Precision) *matmul.Matrix {
	if t == nil || l.err != nil {
		return nil
	}
	key := tensorRows{t, first, count}
	packed := l.Shared[key]
	if packed == nil && l.Residence != nil && l.Move == nil && !precision.rounds(t) {
		packed = l.Residence.mapRows(t, first, count)
	}
	if packed == nil {
		packed, l.err = PackRows(l.Pool, t, first, count, precision)
		stored, _ := t.Values().Mapped(first, count)
		mmap.ReleasePart(stored)
	}
	if l.Shared != nil {
		l.Shared[key] = packed
	}
	return packed
}

// PackRows lays out some rows of a tensor for the kernels.
func PackRows(pool *parallel.Pool, t *source.Tensor, first, count int, precision Precision) (*matmul.Matrix, error) {
	pack := matmul.Pack16Bit
	switch {
	case !precision.rounds(t):
		pack = matmul.Pack
	case precision == BF16Inputs:
		pack = matmul.PackBF16
	}
	return pack(pool, t.Type, count, t.Columns(), func(row, rows int, scratch *[]byte) ([]byte, error) {
		return t.Read(first+row, rows, scratch)
	})
}
