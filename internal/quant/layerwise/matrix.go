package layerwise

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/quant/gptq"
)

// batchRows returns how many rows of a matrix to hold as floats: enough for all threads. No byte depends on it.
func (r *Run) batchRows() int { return max(2048, 128*r.original.Pool().Threads()) }

// matrix is one tensor, or one expert or head of it, on its way to being rounded. That takes two steps.
// Its weights are aimed: a ridge regression moves them to make up for some of the error so far. Then they
// are rounded with error feedback.
type matrix struct {
	*quantizer
	*statistics
	setting
	name           string
	typ            gguf.Type
	tensor, base   *source.Tensor
	offset, height int // of its rows in the tensor
	factors        map[factorKey]*gptq.Factor
}

// factorKey is a block layout, and a level of damping.
type factorKey struct{ size, group, cell, level int }

// roundGroup appends to each of the tensors of s one of its matrices. known has, and gets, the settings
// of the tensors' earlier matrices.
func (q *quantizer) roundGroup(
	ctx context.Context, s *statistics, group int, known settings, rounded map[string][]byte,
) error {
	factors := map[factorKey]*gptq.Factor{}
	defer func() {
		for _, f := range factors {
			q.factorer.Recycle(f)
		}
	}()
	for _, name := range s.names {
		t := q.original.Source.Tensor(name)
		height := q.heightOf(t)
		m := &matrix{
			quantizer: q, statistics: s, name: name, typ: q.types[name], tensor: t, base: q.Bases[name],
			offset: group * height, height: height, factors: factors,
		}
		if rounded[name] == nil { // growing by steps would leave as much again in garbage
			rounded[name] = make([]byte, 0, m.typ.RowBytes(t.Columns())*t.Rows())
		}
		err := m.choose(ctx, known, group)
		for first := 0; err == nil && first < m.height; first += q.batchRows() {
			var data []byte
			data, err = m.round(ctx, span(first, min(m.height, first+q.batchRows())))
			rounded[name] = append(rounded[name], data...)
		}
		if err != nil {
			return fmt.Errorf("tensor %q: %w", name, err)
		}
	}
	return nil
}

// heightOf returns the number of rows in one of a tensor's matrices. DeepSeek V4 stores those of its heads as one.
func (r *Run) heightOf(t *source.Tensor) int {
	if r.reference == nil {
		return t.Shape[1]
	}
	for _, block := range r.original.Spec.Graph.Layers {
		for _, n := range block.Nodes {
			if op, ok := n.Op.(graph.Linear); ok && op.Heads > 0 && op.Weight == t.Name {
				return op.Rows
			}
		}
	}
	return t.Shape[1]
}

// factor returns the covariance's factor under a level of damping.
func (m *matrix) factor(level int) (*gptq.Factor, error) {
	runs := []int{linalg.Tile, linalg.Tile, 1}
	if format := quantblock.Lookup(m.typ); format != nil {
		runs = format.Runs()
	}
	key := factorKey{runs[0], runs[1], runs[2], level}
	if f := m.factors[key]; f != nil {
		return f, nil
	}
	if int64(len(m.factors))*4*int64(m.columns)*int64(m.columns) > m.Memory/4 {
		for k, f := range m.factors {
			if k.level != m.feedbackLevel && k.level != m.aimLevel {
				m.factorer.Recycle(f)
				delete(m.factors, k)
			}
		}
	}
	damping := m.damping.Times(float32(math.Pow(dampingStep, float64(level))))
	f, err := m.factorer.Factor(m.covariance, damping, runs)
	if err == nil {
		m.factors[key] = f
	}
	return f, err
}

// sample is some rows of a matrix.
type sample struct {
	rows []int
	// values are the original's, and base, if not nil, what is taken off them before they are rounded.
	values, base []float32
}

func (m *matrix) read(rows []int) (s sample, err error) {
	s.rows = rows
	s.values, err = m.readRows(m.tensor, m.offset, rows)
	if err == nil && m.base != nil {
		s.base, err = m.readRows(m.base, m.offset, rows)
	}
	return s, err
}

// lessBase returns what is to be rounded, given the sample's values or some near them.
func (m *matrix) lessBase(s sample, values []float32) []float32 {
	if s.base == nil {
		return values
	}
	return m.difference(nil, values, s.base)
}

func (m *matrix) hasErrors() bool { return m.shortfall != nil || m.drift != nil }

// round returns the bytes of some rows.
func (m *matrix) round(ctx context.Context, rows []int) ([]byte, error) {
	s, err := m.read(rows)
	if err != nil {
		return nil, err
	}
	aimed, err := m.aimed(ctx, s, m.aimLevel, m.aim)
	if err != nil {
		return nil, err
	}
	if err := m.mendFirstToken(ctx, s, aimed); err != nil {
		return nil, err
	}
	target := m.lessBase(s, aimed)
	if quantblock.Clips(m.typ, target) {
		write.WarnClipped(m.Progress, m.name, m.typ)
	}
	data, err := m.roundAt(ctx, target, m.feedbackLevel)
	if err != nil {
		return nil, err
	}
	return data, m.guard(s, data)
}

// roundAt rounds with feedback under a level of damping, or at plainLevel without.
func (m *matrix) roundAt(ctx context.Context, values []float32, level int) ([]byte, error) {
	if level == plainLevel || quantblock.IsFloat(m.typ) {
		return m.roundPlainly(values)
	}
	f, err := m.factor(level)
	if err != nil {
		return nil, err
	}
	result, err := f.Round(ctx, m.original.Pool(), roundingOf(m.typ, values, m.columns))
	return result.Data, err
}

func (m *matrix) roundPlainly(values []float32) ([]byte, error) {
	return m.roundToNearest(m.typ, values, m.columns, m.covariance.Diagonal(m.columns))
}

// aimed returns new values that make up for a share of the ordinary tokens' errors.
func (m *matrix) aimed(ctx context.Context, s sample, level int, share float32) ([]float32, error) {
	if share == 0 || !m.hasErrors() {
		return slices.Clone(s.values), nil
	}
	f, err := m.factor(level)
	if err != nil {
		return nil, err
	}
	p := problemOf(s.values, m.columns)
	p.Aim, p.Drift = share, m.drift
	if m.shortfall != nil {
		p.Shortfall = pickPanelColumns(m.shortfall, s.rows)
	}
	return m.solve(ctx, f, p)
}

// shortfallOf returns what a sample's outputs lack, [tokens][rows], given some tokens' errors.
func (m *matrix) shortfallOf(s sample, errors []float32, tokens int) ([]float32, error) {
	switch {
	case m.shortfall != nil:
		return pickColumns(errors, len(errors)/tokens, s.rows), nil
	case m.drift != nil:
		return m.outputs(errors, s.values, m.columns)
	}
	return make([]float32, tokens*len(s.rows)), nil
}

// mendFirstToken moves the aimed values so that they make up for the mean first token's error, as far as its
// weight calls for. It takes the direction that disturbs other tokens least.
func (m *matrix) mendFirstToken(ctx context.Context, s sample, aimed []float32) error {
	if !m.sink.counts || !m.hasErrors() {
		return nil
	}
	f, err := m.factor(m.aimLevel)
	if err != nil {
		return err
	}
	p := problemOf(make([]float32, m.columns), m.columns)
	p.Aim, p.Shortfall = 1, linalg.New(m.columns, 1)
	for column, v := range m.sink.inputs {
		*p.Shortfall.At(column, 0) = v
	}
	direction, err := m.solve(ctx, f, p)
	if err != nil {
		return err
	}
	missed, err := m.shortfallOf(s, m.sink.errors, 1)
	step := make([]float32, m.columns)
	for row, size := range missed {
		simd.Affine(step, direction, 0, size)
		simd.Add(aimed[row*m.columns:][:m.columns], step)
	}
	return err
}
