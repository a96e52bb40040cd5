package distill

import (
	"cmp"
	"math"
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/linalg"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/autograd"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
)

// stripRows is how many rows of a matrix's gradient exist at once.
const stripRows = 512

// Collector turns what a backward pass shows of one block into the gradients at its tensors' factors.
// It keeps the matrices' inputs until Slopes, so that all chunks share one product and one reading of the weights.
type Collector struct {
	model  *source.Model
	pool   *parallel.Pool
	parts  []*part
	slopes map[string][]float32

	// These are reused.
	spare             []*part
	inputs, atOutputs linalg.Samples
	gradient          linalg.Matrix
	picked            []float32
}

// part is one matrix, which may be some rows of a tensor, and the tokens that went through it.
type part struct {
	place
	rows         int
	x, atOutputs []float32
}

type place struct {
	name  string
	first int
}

// NewCollector returns one for a model's tensors as they are when Slopes is called. q may be nil.
func NewCollector(model *source.Model, pool *parallel.Pool, q *gpu.Queue) *Collector {
	c := &Collector{model: model, pool: pool, slopes: map[string][]float32{}}
	c.inputs.Queue, c.atOutputs.Queue = q, q
	return c
}

// Add takes in one chunk at one node.
func (c *Collector) Add(f autograd.Factors) {
	name := TensorOf(f.Node, c.model)
	if name == "" {
		return
	}
	if c.slopes[name] == nil {
		c.slopes[name] = make([]float32, Count(c.model.Tensor(name)))
	}
	switch op := f.Node.Op.(type) {
	case graph.Norm:
		addNorm(c.slopes[name], op, f)
	case graph.Linear:
		c.addLinear(op, f)
	}
}

// addNorm leaves out the factor of the weight itself, which Slopes puts in.
func addNorm(slopes []float32, op graph.Norm, f autograd.Factors) {
	normalized, stride := make([]float32, op.Width), f.Node.Width/op.Heads
	for first := 0; first < len(f.AtOutput); first += stride {
		x := f.Input[first:][:op.Width]
		var mean float32
		if op.Centered {
			mean = simd.Sum(x) / float32(op.Width)
		}
		simd.Affine(normalized, x, -mean, 1)
		variance := simd.Dot(normalized, normalized)/float32(op.Width) + op.Epsilon
		simd.Affine(normalized, normalized, 0, float32(1/math.Sqrt(float64(variance))))
		simd.Multiply(normalized, f.AtOutput[first:])
		simd.Add(slopes[first/stride*op.Width%len(slopes):][:op.Width], normalized)
	}
}

func (c *Collector) addLinear(op graph.Linear, f autograd.Factors) {
	for group := range max(1, op.Groups()) {
		p := c.partAt(place{op.Weight, op.First + group*op.Rows}, op.Rows)
		switch {
		case op.Experts > 0:
			first, end := f.Starts[group], f.Starts[group+1]
			p.x = append(p.x, f.Input[first*op.Columns:end*op.Columns]...)
			p.atOutputs = append(p.atOutputs, f.AtOutput[first*op.Rows:end*op.Rows]...)
		case op.Heads > 0:
			p.x = appendColumns(p.x, f.Input, op.Heads*op.Columns, group*op.Columns, op.Columns)
			p.atOutputs = appendColumns(p.atOutputs, f.AtOutput, op.Heads*op.Rows, group*op.Rows, op.Rows)
		default:
			p.x, p.atOutputs = append(p.x, f.Input...), append(p.atOutputs, f.AtOutput...)
		}
	}
}

func (c *Collector) partAt(at place, rows int) *part {
	if i := slices.IndexFunc(c.parts, func(p *part) bool { return p.place == at }); i >= 0 {
		return c.parts[i]
	}
	p := &part{}
	if len(c.spare) > 0 {
		p, c.spare = c.spare[0], c.spare[1:]
	}
	*p = part{at, rows, p.x[:0], p.atOutputs[:0]}
	c.parts = append(c.parts, p)
	return p
}

func appendColumns(dst, rows []float32, width, first, count int) []float32 {
	for row := range slices.Chunk(rows, width) {
		dst = append(dst, row[first:][:count]...)
	}
	return dst
}

// Slopes returns the gradients of all that was added since it was last called, by tensor.
func (c *Collector) Slopes() (map[string][]float32, error) {
	for _, p := range c.parts {
		if err := c.reduce(p); err != nil {
			return nil, err
		}
	}
	slopes := c.slopes
	c.slopes, c.spare, c.parts = map[string][]float32{}, c.parts, nil
	for name, own := range slopes {
		if t := c.model.Tensor(name); quantblock.IsFloat(t.Type) {
			weights := make([]float32, len(own))
			if err := t.Floats(0, t.Rows(), weights, nil); err != nil {
				return nil, err
			}
			simd.Multiply(own, weights)
		}
	}
	return slopes, nil
}

// reduce takes the gradient at a matrix's weights, and from that the one at its factors.
func (c *Collector) reduce(p *part) error {
	t := c.model.Tensor(p.name)
	tokens := len(p.x) / t.Columns()
	if tokens == 0 {
		return nil
	}
	ones := slices.Repeat([]float32{1}, tokens)
	c.inputs.Set(c.pool, p.x, t.Columns(), ones)
	for first := 0; first < p.rows; first += stripRows {
		rows := min(stripRows, p.rows-first)
		c.picked = appendColumns(c.picked[:0], p.atOutputs, p.rows, first, rows)
		c.atOutputs.Set(c.pool, c.picked, rows, ones)
		c.gradient.Resize(rows, t.Columns())
		c.gradient.Clear()
		c.gradient.AddProduct(c.pool, &c.atOutputs, &c.inputs)
		c.gradient.Settle()
		failures := make([]error, (rows+linalg.Tile-1)/linalg.Tile)
		c.pool.Ranges(rows, linalg.Tile, func(_, row, end int) {
			failures[row/linalg.Tile] = c.reduceRows(t, p.first+first, row, end)
		})
		if err := cmp.Or(failures...); err != nil {
			return err
		}
	}
	return nil
}

// reduceRows is for some rows of the gradient, whose first is that of the tensor at offset.
func (c *Collector) reduceRows(t *source.Tensor, offset, first, end int) error {
	data, err := t.Read(offset+first, end-first, nil)
	if err != nil {
		return err
	}
	f, columns := quantblock.Lookup(t.Type), t.Columns()
	slopes := c.slopes[t.Name][(offset+first)*(columns/f.Size)*f.Factors():]
	gradient := matmul.Grow(nil, columns)
	var b quantblock.Block
	for row := first; row < end; row++ {
		for column := 0; column < columns; column += linalg.Tile {
			copy(gradient[column:], c.gradient.Panel(column, row, row+1))
		}
		for column := 0; column < columns; column += f.Size {
			f.Unpack(data, &b)
			f.AddSlopes(&b, gradient[column:], slopes)
			data, slopes = data[t.Type.BlockBytes():], slopes[f.Factors():]
		}
	}
	return nil
}
