package calibrate

import (
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/job"
)

// sums belongs to the matrices that share one input.
type sums struct {
	names   []string
	width   int
	columns []float64 // [groups][width]
	tokens  []int     // [groups]
}

type collector struct {
	model  *engine.Model
	byName map[string]*sums
	order  []*sums
	batch  []float32
	sweep  engine.SweepOptions
	err    error
}

func newCollector(m *engine.Model, chunks int, progress job.Progress) *collector {
	m.Precision = max(m.Precision, weights.Rounded16Bit)
	c, done := &collector{model: m, byName: map[string]*sums{}}, int64(0)
	c.sweep = engine.SweepOptions{Observe: c.observe, Draft: true, Step: func() error {
		done++
		progress.Steps("calibrating", done, int64(chunks*m.Spec.Layers))
		return c.err
	}}
	return c
}

func (c *collector) observe(names []string, inputs []engine.Input) {
	s := c.byName[names[0]]
	if s == nil {
		width := c.model.Source.Tensor(names[0]).Columns()
		s = &sums{names, width, make([]float64, len(inputs)*width), make([]int, len(inputs))}
		c.byName[names[0]], c.order = s, append(c.order, s)
	}
	c.batch = append(c.batch[:0], make([]float32, len(s.columns))...)
	// Threads take columns, not tokens, so the order of each sum is fixed.
	c.model.Pool().Ranges(s.width, 512, func(_, first, end int) {
		for group, in := range inputs {
			for row := 0; row < len(in.X); row += s.width {
				simd.AddSquares(c.batch[group*s.width:][first:end], in.X[row+first:])
			}
		}
	})
	for group, in := range inputs {
		s.tokens[group] += len(in.X) / s.width
	}
	for column, v := range c.batch {
		s.columns[column] += float64(v)
		if !(s.columns[column] <= math.MaxFloat32) && c.err == nil {
			c.err = fmt.Errorf("the input of %s overflows or is not a number, in column %d: "+
				"the weights before it in %s are damaged, so fetch or convert the model again",
				names[0], column%s.width, c.model.Source.Name)
		}
	}
}

func (c *collector) entries() []imatrixfile.Entry {
	var entries []imatrixfile.Entry
	for _, s := range c.order {
		for _, name := range s.names {
			e := imatrixfile.Entry{Name: name, Columns: s.width}
			for _, v := range s.columns {
				e.Sums = append(e.Sums, float32(v))
			}
			for _, count := range s.tokens {
				e.Counts = append(e.Counts, float32(count))
			}
			entries = append(entries, e)
		}
	}
	return entries
}
