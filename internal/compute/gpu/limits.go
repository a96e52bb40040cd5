package gpu

import "github.com/zenlm/zq/internal/compute/cuda"

type limitArguments struct {
	memory cuda.Address
	count  int64
}

const limitThreads = 256

func (q *Queue) fullGrid() cuda.Shape { return grid(8*q.GPU.Processors, 1, 1, limitThreads, 0) }

// Stream reads memory that holds zeros, as fast as the GPU can.
func (q *Queue) Stream(m Memory, bytes int) {
	launch(q, kernel{"limits", "stream"}, q.fullGrid(), limitArguments{m.at, int64(bytes / 16)})
}

// Spin runs nothing but the products' instruction, for bytes or for floats, and returns the number of operations.
func (q *Queue) Spin(floats bool, turns int) float64 {
	name, depth, shape := "spin_integers", 32, q.fullGrid()
	if floats {
		name, depth = "spin_floats", 8
	}
	launch(q, kernel{"limits", name}, shape, limitArguments{count: int64(turns)})
	return float64(shape.Grid[0]*limitThreads/lanes) * float64(turns) * float64(4*2*16*8*depth)
}
