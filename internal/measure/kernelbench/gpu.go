package kernelbench

import (
	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
)

// gpuFootprint is well beyond any GPU's cache.
const gpuFootprint = 1 << 30

// gpuPlace is a place on a GPU.
type gpuPlace struct {
	*gpu.Queue
	footprint int
	memory    gpu.Memory
	x, out    gpu.Buffer
}

func (c *gpuPlace) names() (device, kernels string) { return c.GPU.String(), gpu.Arithmetic(c.GPU) }

func (c *gpuPlace) raise(l *Limits) error {
	const spells = 3
	if !c.memory.Exists() {
		c.memory = c.Zeros(c.footprint)
	}
	l.Memory = max(l.Memory, float64(c.footprint)*bestRate(spells, func() {
		c.Stream(c.memory, c.footprint)
		c.Wait()
	}))
	spin := func(floats bool) (operations float64) {
		rate := bestRate(spells, func() {
			operations = c.Spin(floats, max(1, c.footprint>>18))
			c.Wait()
		})
		return rate * operations
	}
	l.Integer, l.Float = max(l.Integer, spin(false)), max(l.Float, spin(true))
	return c.Err()
}

func (c *gpuPlace) hold(m *matmul.Matrix) { c.Take(m) }

// rate times graphs of products whose inputs are on the GPU, as a step's are.
func (c *gpuPlace) rate(copies []*matmul.Matrix, x, out []float32, spells int) (float64, error) {
	const most = 256
	copies = copies[:min(len(copies), most)]
	in := gpu.Input{
		Rows: gpu.Rows{Memory: c.Fill(&c.x, x), Stride: copies[0].Columns}, Tokens: len(x) / copies[0].Columns,
	}
	rows := gpu.Rows{Memory: c.Grow(&c.out, len(out)), Stride: copies[0].Rows}
	all := func() {
		c.Repeat(nil, func() {
			for _, m := range copies {
				c.Multiply(in, gpu.Output{Weights: gpu.Of(m), Rows: rows})
			}
		})
		c.Wait()
	}
	defer c.ForgetGraphs()
	all()
	all()
	return float64(len(copies)) * bestRate(spells, all), c.Err()
}
