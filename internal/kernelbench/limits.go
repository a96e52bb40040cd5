package kernelbench

import (
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/matrix/panel"
	"github.com/zenlm/zq/internal/parallel"
	"github.com/zenlm/zq/internal/simd"
)

// Limits is the best that the threads did in loops that only read memory, or only
// multiply and add in registers. The last two are 0 for the plain Go kernels.
type Limits struct {
	Memory  float64 `json:"memory_bytes_per_second"`
	Integer float64 `json:"integer_operations_per_second"`
	Float   float64 `json:"float_operations_per_second"`
}

const pieceBytes = 1 << 20

// footprint returns a size well beyond the last cache.
func footprint() int {
	text, _ := os.ReadFile("/sys/devices/system/cpu/cpu0/cache/index3/size") // only Linux has it
	kilobytes, _ := strconv.Atoi(strings.TrimSuffix(strings.TrimSpace(string(text)), "K"))
	return min(max(512<<20, 8*kilobytes<<10), 2047<<20)
}

func newMemory(size int) []byte {
	memory := matrix.Allocate(max(size, pieceBytes))
	for at := 0; at < len(memory); at += 1024 { // untouched pages would all be one
		memory[at] = 1
	}
	return memory
}

// raise measures again, and keeps what is higher.
func (l *Limits) raise(pool *parallel.Pool, memory []byte) {
	const spells, turns = 3, 1 << 17
	pieces := len(memory) / pieceBytes
	for _, ahead := range []int{0, panel.Ahead} {
		l.Memory = max(l.Memory, float64(pieces*pieceBytes)*bestRate(spells, func() {
			pool.Run(pieces, func(_, piece int) { simd.Stream(memory[piece*pieceBytes:][:pieceBytes], ahead) })
		}))
	}
	spin := func(loop func(int) int) float64 {
		var pairs atomic.Int64
		tasks := 8 * pool.Threads()
		rate := bestRate(spells, func() { pool.Run(tasks, func(_, _ int) { pairs.Store(int64(loop(turns))) }) })
		return 2 * rate * float64(tasks) * float64(pairs.Load())
	}
	l.Integer, l.Float = max(l.Integer, spin(simd.SpinIntegers)), max(l.Float, spin(simd.SpinFloats))
}

// place gives a row its share of the nearest limit.
func (l Limits) place(row *Row, float bool) {
	row.Limit, row.Share = "memory", row.BytesPerSecond/l.Memory
	name, peak := "integer", l.Integer
	if float {
		name, peak = "float", l.Float
	}
	if peak > 0 && row.OperationsPerSecond/peak > row.Share {
		row.Limit, row.Share = name, row.OperationsPerSecond/peak
	}
}
