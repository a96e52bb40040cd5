package gpu

import "github.com/zenlm/zq/internal/compute/cuda"

// Residual describes, in order, the steps that add the output of attention or of the feed-forward
// network to the residual stream.
type Residual struct {
	// Out has a dense network's output if Dense, and is otherwise scratch. Both are [Tokens][Width].
	// Without Hidden, the steps end with Scale, and leave their result in Out.
	Out, Hidden   Memory
	Tokens, Width int
	Dense         bool
	// Routing may be nil. Experts has a row for each of its slots.
	Routing *Routing
	Experts Memory
	// Scale multiplies the sum of the outputs.
	Scale  float32
	Output Norm
	// RemoveScale times the part along Remove is taken off, and the rest is added to the stream.
	Remove      Memory
	RemoveScale float32
	Stream      Norm
	Add         Memory
}

// AddResidual runs the steps of a Residual in one kernel.
func (q *Queue) AddResidual(e Residual) {
	a := struct {
		hidden, out, outputs, weights, slots, remove, add cuda.Address
		output, stream                                    normArgument
		width, used, dense                                int32
		removeScale, scale, _                             float32
	}{
		hidden: e.Hidden.at, out: e.Out.at, outputs: e.Experts.at, remove: e.Remove.at, add: e.Add.at,
		output: e.Output.argument(), stream: e.Stream.argument(), width: int32(e.Width), dense: flag(e.Dense),
		removeScale: e.RemoveScale, scale: e.Scale,
	}
	if r := e.Routing; r != nil {
		a.weights, a.slots, a.used = r.weights.at, r.slots.at, int32(r.used)
	}
	launch(q, kernel{"rows", "finish"}, grid(e.Tokens, 1, 1, rowThreads(e.Width), reductionFloats), a)
}

func rowThreads(width int) int { return min(256, ceilDivide(width, lanes)*lanes) }

// MultiplyRows multiplies some rows by factors, or with gate by their sigmoids. A row has as many
// factors as values, or one. With a stride of 0, all rows have the same one.
func (q *Queue) MultiplyRows(x, factors Rows, rows int, gate bool) {
	launch(q, kernel{"rows", "multiply_rows"}, grid(rows, 1, 1, rowThreads(x.Stride), 0), struct {
		x, factors                       cuda.Address
		width, factorWidth, gate, unused int32
	}{x.at, factors.at, int32(x.Stride), int32(factors.Stride), flag(gate), 0})
}

// NormalizeGroups applies a norm to each group of some rows. The groups' weights lie weightStride apart.
func (q *Queue) NormalizeGroups(x Rows, rows int, norm Norm, weightStride int) {
	shape := grid(rows, x.Stride/x.GroupStride, 1, rowThreads(norm.Width), reductionFloats)
	launch(q, kernel{"rows", "norm_groups"}, shape, struct {
		x                    rowsArgument
		norm                 normArgument
		weightStride, unused int32
	}{x.argument(), norm.argument(), int32(weightStride), 0})
}

// LargestHadamard is the size of the largest block that Hadamard takes.
const LargestHadamard = 8192

// Hadamard multiplies some rows by signs, which may be none, and then each block by the Walsh-Hadamard matrix.
func (q *Queue) Hadamard(rows, signs Memory, count, width, block int) {
	launch(q, kernel{"rows", "hadamard"}, grid(count, width/block, 1, rowThreads(block), block), struct {
		rows, signs  cuda.Address
		width, block int32
	}{rows.at, signs.at, int32(width), int32(block)})
}

// Copy copies the first floats of some rows.
func (q *Queue) Copy(to, from Rows, rows, width int) {
	launch(q, kernel{"rows", "copy_rows"}, grid(rows, 1, 1, rowThreads(width), 0), struct {
		to, from             cuda.Address
		toStride, fromStride int64
		width, _             int32
	}{to: to.at, from: from.at, toStride: int64(to.Stride), fromStride: int64(from.Stride), width: int32(width)})
}

// CopyBytes copies a whole number of floats.
func (q *Queue) CopyBytes(to, from Memory, bytes int) {
	const piece = 1024
	whole := bytes / 4 / piece
	q.Copy(Rows{Memory: to, Stride: piece}, Rows{Memory: from, Stride: piece}, whole, piece)
	if rest := bytes / 4 % piece; rest > 0 {
		q.Copy(Rows{Memory: to.Plus(whole * piece)}, Rows{Memory: from.Plus(whole * piece)}, 1, rest)
	}
}
