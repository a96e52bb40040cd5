package gpu

import (
	"fmt"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/cuda"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

// layout is how one tensor type is multiplied. Weights lie in panels, as on the CPU.
type layout struct {
	kernels        map[string]kernel // by kind; floats have only the narrow and the wide one
	columns, bytes int               // of a block
	stagedBytes    int               // of a block in shared memory, or 0 for floats
	rounding       int               // the block size of its input, or 0 for floats
	levels         levels
}

type levels struct {
	table   [16]int8
	lift    uint32
	unit    float32
	bf16, _ int32
}

var (
	layouts     = makeLayouts()
	roundedBF16 = layouts[gguf.BF16].named("bf16_rounded")
)

func (l layout) named(name string) *layout {
	l.kernels = map[string]kernel{}
	for _, kind := range []string{"lone", "narrow", "wide", "staged"} {
		l.kernels[kind] = kernel{"product_" + name, kind + "_" + name}
	}
	return &l
}

func makeLayouts() map[gguf.Type]*layout {
	all := map[gguf.Type]*layout{}
	add := func(t gguf.Type, name string, l layout) { all[t] = l.named(name) }
	for _, t := range []gguf.Type{gguf.F32, gguf.F16, gguf.BF16} {
		add(t, strings.ToLower(t.String()), layout{columns: panel.Unit, bytes: panel.Rows * t.RowBytes(panel.Unit)})
	}
	for _, f := range quantblock.Readable() {
		p := panel.Of(f.Grid)
		l := layout{
			columns: p.Size, bytes: p.Bytes, rounding: p.Size,
			stagedBytes: p.CodesAt + (p.Bytes-p.CodesAt)/panel.VectorBytes*stagedPitch,
			levels:      levels{unit: p.Unit(), bf16: flag(p.BF16Scale)},
		}
		copy(l.levels.table[:], p.Levels)
		l.levels.lift = 0x01010101 * uint32(128-p.Bias)
		name := fmt.Sprintf("%d_%d_%d", p.Size, p.Group, p.Bits)
		switch {
		case p.Table != nil:
			name += "_table"
		case p.Nibbles:
			name += "_nibbles"
		case p.HasMin:
			name += "_mins"
		}
		add(f.Type, name, l)
	}
	return all
}

// Multiplies reports whether there are kernels for a type as it is stored.
func Multiplies(t gguf.Type) bool { return layouts[t] != nil }

// Bytes returns what a tensor takes on a GPU.
func Bytes(t gguf.TensorInfo) int64 {
	if l := layouts[t.Type]; l != nil && len(t.Shape) > 1 {
		return int64(ceilDivide(t.Rows(), panel.Rows)) * int64(ceilDivide(t.Columns(), l.columns)) * int64(l.bytes)
	}
	return 4 * t.Elements()
}

// Weights is a matrix on a GPU. Those of a stack follow each other.
type Weights struct {
	queue         *Queue
	layout        *layout
	memory        Memory
	rows, columns int
}

// Take moves matrices of one type and shape to the GPU, as a stack.
func (q *Queue) Take(stack ...*matmul.Matrix) {
	t, _ := stack[0].Packed()
	if err := q.Check(t); q.err == nil {
		q.err = err
	}
	q.take(stack, layouts[t])
}

// TakeRounded is Take, except that matrices in bfloat16 will round their inputs to that.
func (q *Queue) TakeRounded(stack ...*matmul.Matrix) {
	if t, _ := stack[0].Packed(); t != gguf.BF16 {
		q.Take(stack...)
		return
	}
	if err := q.check(gguf.BF16, roundedBF16, roundedShare); q.err == nil {
		q.err = err
	}
	q.take(stack, roundedBF16)
}

func (q *Queue) take(stack []*matmul.Matrix, l *layout) {
	memory := q.Allocate(len(stack) * stack[0].Bytes())
	for _, m := range stack {
		_, data := m.Packed()
		Upload(q, memory, data)
		m.MoveTo(&Weights{q, l, memory, m.Rows, m.Columns})
		memory.at += cuda.Address(len(data))
	}
}

// Of returns the weights of a matrix that was taken.
func Of(m *matmul.Matrix) *Weights { return m.Remote().(*Weights) }

// Multiply is part of matmul.Remote.
func (w *Weights) Multiply(x, out []float32, sameInput bool) {
	q := w.queue
	if !sameInput {
		q.Fill(&q.hostInputs, x)
	}
	result := q.Grow(&q.hostOutputs, len(out))
	q.Multiply(Input{Rows: Rows{Memory: q.hostInputs.Memory, Stride: w.columns}, Tokens: len(x) / w.columns},
		Output{Weights: w, Rows: Rows{Memory: result, Stride: w.rows}})
	Download(q, out, result)
}
