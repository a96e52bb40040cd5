package layerwise

import (
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/linalg"
)

// summedRows are laid out in panels at a time.
const summedRows = 4096

// pick is one token's part in a matrix's sums on a GPU.
type pick struct {
	token         int // in the text
	row, errorRow int // in gpuPasses.x and gpuPasses.errors
	// The row of errors counts times share, and both rows times scale. weight is the scale of a chunk's
	// first token in the sink.
	share, scale, weight float32
}

// gpuSums has the buffers for adding up picks.
type gpuSums struct {
	inputs, errors linalg.Samples
	rows, scales   gpu.Buffer
}

func newGPUSums(q *gpu.Queue) gpuSums {
	return gpuSums{inputs: linalg.Samples{Queue: q}, errors: linalg.Samples{Queue: q}}
}

// selections sends picks to the GPU, and returns their inputs and errors.
func (p *gpuPasses) selections(picks []pick, columns, errorWidth int) (x, errors gpu.Selection) {
	count := len(picks)
	rows, scales := make([]int32, 2*count), make([]float32, 2*count)
	for i, own := range picks {
		rows[i], rows[count+i] = int32(own.row), int32(own.errorRow)
		scales[i], scales[count+i] = own.scale, own.scale*own.share
	}
	gpu.Upload(p.queue, p.queue.Grow(&p.sums.rows, len(rows)), rows)
	x, errors = gpu.All(p.x, count, columns), gpu.All(p.errors, count, errorWidth)
	x.Picks, x.Scales = p.sums.rows.Memory, p.queue.Fill(&p.sums.scales, scales)
	errors.Picks, errors.Scales = x.Picks.Plus(count), x.Scales.Plus(count)
	return x, errors
}

// sum is Run.take for a whole text's picks, which are in the order of their tokens.
func (p *gpuPasses) sum(s *statistics, picks []pick) {
	fitted, _ := slices.BinarySearchFunc(picks, p.fitted*p.length, func(own pick, token int) int {
		return own.token - token
	})
	var firsts []pick
	for _, own := range picks[:fitted] {
		s.weight += float64(own.scale * own.scale)
		if own.token%p.length == 0 {
			own.scale = 1
			firsts = append(firsts, own)
		}
	}
	s.tokens += fitted
	errorWidth := 0
	if s.shortfall != nil {
		errorWidth = p.width
	} else if s.drift != nil {
		errorWidth = s.columns
	}
	all := slices.Concat(picks, firsts)
	x, errors := p.selections(all, s.columns, errorWidth)
	for first := 0; first < fitted; first += summedRows {
		end := min(fitted, first+summedRows)
		p.sums.inputs.Gather(x.Part(first, end))
		if errorWidth > 0 {
			p.sums.errors.Gather(errors.Part(first, end))
		}
		s.addProducts(p.original.Pool(), &p.sums.inputs, &p.sums.errors)
	}
	s.settle()

	// The host checks matrices on the held-out tokens, and takes the mean of the first ones.
	held := len(picks) - fitted
	inputRows := p.queue.Rows(x.Part(fitted, len(all)))
	var errorRows []float32
	if errorWidth > 0 {
		errorRows = p.queue.Rows(errors.Part(fitted, len(all)))
	}
	for i, own := range firsts {
		x, errors := inputRows[(held+i)*s.columns:], errorRows[(held+i)*errorWidth:]
		s.sink.add(x[:s.columns], errors[:errorWidth], own.weight*own.weight)
	}
	s.held = heldOut{x: inputRows[:held*s.columns], errors: errorRows[:held*errorWidth], tokens: held}
}
