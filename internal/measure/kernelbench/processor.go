package kernelbench

import (
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/matmul/panel"
	"github.com/zenlm/zq/internal/compute/simd"
)

// processor is the CPU.
type processor struct {
	pool       *parallel.Pool
	multiplier *matmul.Multiplier
	memory     []byte
}

func (*processor) names() (device, kernels string) { return "cpu", simd.Current().String() }
func (*processor) hold(*matmul.Matrix)             {}
func (*processor) Close()                          {}

const pieceBytes = 1 << 20

// footprint returns a size well beyond the last cache.
func footprint() int {
	text, _ := os.ReadFile("/sys/devices/system/cpu/cpu0/cache/index3/size") // only Linux has it
	kilobytes, _ := strconv.Atoi(strings.TrimSuffix(strings.TrimSpace(string(text)), "K"))
	return min(max(512<<20, 8*kilobytes<<10), 2047<<20)
}

func newMemory(size int) []byte {
	memory := matmul.Allocate(max(size, pieceBytes))
	for at := 0; at < len(memory); at += 1024 { // untouched pages would all be one
		memory[at] = 1
	}
	return memory
}

func (p *processor) raise(l *Limits) error {
	pool, memory := p.pool, p.memory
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
	return nil
}

func (p *processor) rate(copies []*matmul.Matrix, x, out []float32, spells int) (float64, error) {
	next := 0
	multiply := func() {
		next = (next + 1) % len(copies)
		p.multiplier.Multiply(x, matmul.Product{Matrix: copies[next], Out: out})
	}
	for p.multiplier.Tuning() {
		multiply()
	}
	return bestRate(spells, multiply), nil
}
