package gptq

import (
	"context"
	"errors"
	"math"
	"sync"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
)

// stripRows is how many rows share one reading of the factor.
const stripRows = 2 * linalg.Tile

// Problem is one matrix W to round. Where the inputs X are those of a model that is
// already partly quantized, the outputs XWᵀ fall short of the original's by some R.
// Given XᵀR in either form, the rounding makes up for part of that.
type Problem struct {
	// Format is nil for no rounding. The result is then the best weights, in F32.
	Format *quantblock.Format
	Rows   int
	// Read decodes some rows of W. It is called concurrently.
	Read func(first, count int, dst []float32) error

	// Shortfall is XᵀR, [columns][rows], or nil.
	Shortfall *linalg.Matrix
	// Drift is (X₀ - X)ᵀX, for when R is only (X₀ - X)Wᵀ, or nil.
	Drift *linalg.Matrix
	// Aim is the share of the shortfall to make up for.
	Aim float32
}

func (p Problem) resultType() gguf.Type {
	if p.Format == nil {
		return gguf.F32
	}
	return p.Format.Type
}

// Result is a rounded matrix.
type Result struct {
	Data []byte
	// Loss is the squared error of the outputs, under the damped covariance.
	Loss float64
}

// Round rounds a matrix in a format that the factor was made for.
func (f *Factor) Round(ctx context.Context, pool *parallel.Pool, p Problem) (Result, error) {
	results, err := RoundAll(ctx, pool, []Job{{f, p}})
	if err != nil {
		return Result{}, err
	}
	return results[0], nil
}

// Job is a matrix and its factor.
type Job struct {
	Factor *Factor
	Problem
}

// RoundAll is Round for several matrices side by side, which keeps the threads busy where each has few rows.
func RoundAll(ctx context.Context, pool *parallel.Pool, jobs []Job) ([]Result, error) {
	results, outcomes := make([]Result, len(jobs)), make([][]outcome, len(jobs))
	var tasks []task
	for i, job := range jobs {
		data := make([]byte, job.Rows*job.resultType().RowBytes(len(job.Factor.columns)))
		results[i].Data, outcomes[i] = data, make([]outcome, (job.Rows+stripRows-1)/stripRows)
		if job.Factor.cholesky.Queue != nil {
			job.Factor.roundOnGPU(ctx, pool, job.Problem, data, outcomes[i])
			continue
		}
		for index := range outcomes[i] {
			tasks = append(tasks, task{&jobs[i], data, index * stripRows, &outcomes[i][index]})
		}
	}
	pool.Run(len(tasks), func(_, i int) { *tasks[i].outcome = tasks[i].run(ctx) })
	for i := range results {
		for _, o := range outcomes[i] {
			if o.err != nil {
				return nil, o.err
			}
			results[i].Loss += o.loss
		}
		if math.IsNaN(results[i].Loss) {
			return nil, errors.New("the error feedback overflowed: use --method rtn")
		}
	}
	return results, nil
}

// outcome is one strip's share of a Result.
type outcome struct {
	loss float64
	err  error
}

// task is the strip of a job that begins at a row.
type task struct {
	job     *Job
	out     []byte
	first   int
	outcome *outcome
}

func (t task) run(ctx context.Context) outcome {
	if err := ctx.Err(); err != nil {
		return outcome{err: err}
	}
	s := t.job.Factor.newStrip(t.job.Problem, t.out)
	defer s.release()
	if err := s.load(t.first, min(stripRows, s.Rows-t.first)); err != nil {
		return outcome{err: err}
	}
	return outcome{loss: s.round(0, len(s.columns))}
}

// strip is one thread's state for some rows. Its matrices are [position][row].
type strip struct {
	*Factor
	Problem
	out         []byte
	first, rows int
	values      []float32 // W's rows, as read

	weights   linalg.Matrix // W, and W - Q where that is rounded
	owed      linalg.Matrix // what the positions not yet rounded should cancel of E Uᵀ
	targets   linalg.Matrix // one block's best values, given those rounded before
	unordered linalg.Matrix // one panel of a block, in the matrix's own column order
	lanes     [quantblock.MaxSize]simd.Lanes
	decoded   [quantblock.MaxSize]float32

	rounder       quantblock.Rounder
	rounderFormat *quantblock.Format
}

// spareStrips keeps their buffers, which for an expert's matrix take as long to get as to use.
var spareStrips = sync.Pool{New: func() any { return &strip{} }}

func (s *strip) release() {
	s.Factor, s.Problem, s.out = nil, Problem{}, nil
	spareStrips.Put(s)
}

func (f *Factor) newStrip(p Problem, out []byte) *strip {
	s, columns := spareStrips.Get().(*strip), len(f.columns)
	s.Factor, s.Problem, s.out = f, p, out
	s.values = matmul.Grow(s.values, stripRows*columns)
	s.weights.Resize(columns, stripRows)
	s.owed.Resize(columns, stripRows)
	s.targets.Resize(f.size, stripRows)
	s.unordered.Resize(f.size, linalg.Tile)
	if p.Format != nil && p.Format != s.rounderFormat {
		s.rounder, s.rounderFormat = p.Format.NewRounder(), p.Format
	}
	return s
}

func (s *strip) load(first, rows int) error {
	if err := s.read(first, rows); err != nil {
		return err
	}
	if s.Drift != nil {
		s.multiplyDrift()
	}
	s.arrange()
	if s.Drift != nil || s.Shortfall != nil {
		s.cholesky.SolveTransposed(&s.owed)
	}
	return nil
}

// read takes some rows of W. With a Drift, s.owed gets them too, in the matrix's own column order.
func (s *strip) read(first, rows int) error {
	columns := len(s.columns)
	s.first, s.rows = first, rows
	clear(s.values[rows*columns:])
	if err := s.Read(first, rows, s.values[:rows*columns]); err != nil {
		return err
	}
	if !(simd.Magnitude(s.values) <= math.MaxFloat32) {
		return errors.New("it holds a NaN or an infinity, so the source is damaged: fetch or export it again")
	}
	for row := 0; s.Drift != nil && row < stripRows; row += linalg.Tile {
		linalg.TransposeRows(s.owed.Panel(row, 0, columns), s.values[row*columns:], columns, columns)
	}
	return nil
}

// arrange puts the weights and the shortfall in the order of positions.
func (s *strip) arrange() {
	first, rows := s.first, s.rows
	shortfall, offset := s.Shortfall, first
	if s.Drift != nil {
		shortfall, offset = &s.weights, 0
	}
	s.owed.Clear()
	for row := 0; shortfall != nil && row < rows; row += linalg.Tile {
		for position, column := range s.columns {
			missed := shortfall.Panel(offset+row, column, column+1)
			simd.Affine(s.owed.Panel(row, position, position+1), missed, 0, s.Aim)
		}
	}
	for row := 0; row < stripRows; row += linalg.Tile {
		for block := 0; block < len(s.columns); block += s.size {
			values := s.values[row*len(s.columns)+s.columns[block]/s.size*s.size:]
			linalg.TransposeRows(s.unordered.Panel(0, 0, s.size), values, s.size, len(s.columns))
			for position := block; position < block+s.size; position++ {
				copy(s.weights.Panel(row, position, position+1), s.unorderedAt(position))
			}
		}
	}
}

func (s *strip) unorderedAt(position int) []float32 {
	column := s.columns[position] % s.size
	return s.unordered.Panel(0, column, column+1)
}

// multiplyDrift leaves XᵀR in s.weights, in the matrix's own column order.
func (s *strip) multiplyDrift() {
	columns := len(s.columns)
	s.weights.Clear()
	for column := 0; column < columns; column += linalg.Tile {
		for row := 0; row < s.rows; row += linalg.Tile {
			drift := s.Drift.Panel(column, 0, columns)
			simd.AddProduct(s.weights.Square(column, row), drift, s.owed.Panel(row, 0, columns), 1)
		}
	}
}

// round rounds the positions between two, and returns their loss. What those after them pass on must be owed already.
func (s *strip) round(start, stop int) (loss float64) {
	for index := stop/s.size - 1; index >= start/s.size; index-- {
		first := index * s.size
		s.findTargets(first, stop, s.blocks[index].inverse)
		if s.Format == nil {
			s.keepBlock(first)
			continue
		}
		for row := 0; row < s.rows; row += simd.Width {
			s.roundBlock(first, row, &s.blocks[index].metric)
		}
		loss += s.settle(first)
	}
	return loss
}

func (s *strip) findTargets(first, stop int, inverse *linalg.Matrix) {
	end := first + s.size
	for position := first; position < end; position += linalg.Tile {
		for row := 0; row < s.rows; row += linalg.Tile {
			upper := s.cholesky.Upper.Panel(position, end, stop)
			simd.AddProduct(s.owed.Square(position, row), upper, s.weights.Panel(row, end, stop), 1)
		}
	}
	for at := 0; at < s.size; at += linalg.Tile {
		for row := 0; row < s.rows; row += linalg.Tile {
			targets := s.targets.Square(at, row)
			copy(targets, s.weights.Square(first+at, row))
			simd.AddProduct(targets, inverse.Panel(at, at, s.size), s.owed.Panel(row, first+at, end), 1)
		}
	}
}

// keepBlock takes one block's targets as they are.
func (s *strip) keepBlock(first int) {
	for row := 0; row < s.rows; row += linalg.Tile {
		targets := s.targets.Panel(row, 0, s.size)
		for at := range s.size {
			copy(s.unorderedAt(first+at), targets[at*linalg.Tile:])
		}
		var square [linalg.Tile * linalg.Tile]float32
		for at := 0; at < s.size; at += linalg.Tile {
			linalg.Transpose(square[:], s.unordered.Square(at, 0))
			column := s.columns[first]/s.size*s.size + at
			for lane := range min(linalg.Tile, s.rows-row) {
				out := s.out[4*((s.first+row+lane)*len(s.columns)+column):]
				copy(out, simd.AsBytes(square[lane*linalg.Tile:][:linalg.Tile]))
			}
		}
		simd.Affine(targets, targets, 0, -1)
		simd.Add(s.weights.Panel(row, first, first+s.size), targets)
	}
}

// roundBlock rounds simd.Width rows of one block, and takes the result off their weights.
func (s *strip) roundBlock(first, row int, metric *quantblock.Metric) {
	t, last := s.Format.Type, s.size-1
	targets := s.targets.Panel(row&^(linalg.Tile-1), 0, s.size)[row%linalg.Tile:]
	for place := range s.size {
		s.lanes[place] = simd.Lanes(targets[(last-place)*linalg.Tile:])
	}
	s.rounder.RoundBlock(s.lanes[:s.size], metric)
	weights := s.weights.Panel(row&^(linalg.Tile-1), first, first+s.size)[row%linalg.Tile:]
	rowBytes, offset := t.RowBytes(len(s.columns)), s.columns[first]/s.size*t.BlockBytes()
	for lane := range min(simd.Width, s.rows-row) {
		packed := s.out[(s.first+row+lane)*rowBytes+offset:][:t.BlockBytes()]
		s.rounder.Pack(lane, packed)
		_ = quantblock.Decode(t, packed, s.decoded[:s.size]) // the sizes match by construction
		for place, column := range metric.Columns {
			weights[(last-place)*linalg.Tile+lane] -= s.decoded[column]
		}
	}
}

// settle adds a rounded block's own errors to what was owed at its positions, and
// returns the squares of what is left there: the block's share of the loss.
func (s *strip) settle(first int) (loss float64) {
	end, upper := first+s.size, s.cholesky.Upper
	var lower [linalg.Tile * linalg.Tile]float32
	for position := first; position < end; position += linalg.Tile {
		linalg.Transpose(lower[:], upper.Square(position, position))
		for row := 0; row < s.rows; row += linalg.Tile {
			owed, next := s.owed.Square(position, row), position+linalg.Tile
			simd.AddProduct(owed, lower[:], s.weights.Square(position, row), 1)
			simd.AddProduct(owed, upper.Panel(position, next, end), s.weights.Panel(row, next, end), 1)
			loss += float64(simd.Dot(owed, owed))
		}
	}
	return loss
}
