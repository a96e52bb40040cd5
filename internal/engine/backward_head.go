package engine

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/engine/weights"
)

const (
	// headRows is the height of the pieces that the head is cut into, so that a panel
	// of a piece's transpose stays in cache.
	headRows = 4096
	// maxLogits bounds how many logits are held at once.
	maxLogits = 1 << 24
)

// headPieces is the head with its transpose, and the logits of some tokens.
type headPieces struct {
	*backward
	pieces []*weights.Linear
	logits [][]float32 // for each piece
	// teacher is the Teacher's head, without a transpose, or nil.
	teacher *headPieces
}

func (b *backward) loadHeadPieces() (*headPieces, error) {
	loader := b.loader(b.headDevice())
	loader.Pack = b.repacker.Pack
	h, err := b.loadPieces(loader)
	if err == nil && b.options.Teacher != nil {
		h.teacher, err = b.loadPieces(b.options.Teacher.Model.loader(b.headDevice()))
	}
	return h, err
}

func (b *backward) loadPieces(loader weights.Loader) (*headPieces, error) {
	h, op := &headPieces{backward: b}, *b.Spec.Graph.Head
	for op.First = 0; op.First < b.Spec.Vocabulary; op.First += headRows {
		op.Rows = min(headRows, b.Spec.Vocabulary-op.First)
		piece, err := loader.Linear(op)
		if err != nil {
			return nil, err
		}
		h.pieces = append(h.pieces, piece)
	}
	h.logits = make([][]float32, len(h.pieces))
	return h, nil
}

// gradient returns the gradient of a chunk's loss at its final states.
func (h *headPieces) gradient(ctx context.Context, chunk int) ([]float32, error) {
	result, width := &h.results[chunk], h.Spec.Width
	tokens := len(result.States) / width
	together := min(batchTokens, max(1, maxLogits/h.Spec.Vocabulary))
	figures := make([]float32, tokens)
	if h.teacher == nil {
		result.Head = figures
	} else {
		result.Divergence = figures
	}
	g := matmul.Grow(nil, len(result.States))
	label := h.labeller(chunk, tokens)
	for first := 0; first < tokens; first += together {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		count := min(together, tokens-first)
		h.multiply(result.States[first*width:][:count*width], count)
		if h.teacher != nil {
			h.teacher.multiply(h.options.Teacher.States[chunk][first*width:][:count*width], count)
		}
		h.Pool().Run(count, func(thread, token int) {
			padded := (h.Spec.Vocabulary + simd.RunWidth - 1) / simd.RunWidth * simd.RunWidth
			buffer := h.runner.Scratch(thread, 2*padded)
			p := h.probabilities(buffer[:padded], token)
			switch {
			case first+token < h.options.From, len(h.images[chunk].Within(first+token, first+token+2)) > 0:
				// Nothing is trained to predict an image's rows, or the token after one.
				clear(p)
			case h.teacher != nil:
				figures[first+token] = toDivergenceGradient(p, h.teacher.probabilities(buffer[padded:], token))
			default:
				figures[first+token] = toLogitGradient(p, label(first+token, p))
			}
			for piece := range h.pieces {
				row := h.row(piece, token)
				throughCap(p, row, h.Spec.Graph.LogitCap)
				p = p[copy(row, p):]
			}
		})
		if h.options.LossOnly {
			continue
		}
		for i, piece := range h.pieces {
			product := matmul.Product{Matrix: piece.Transposed, Out: g[first*width:], Add: i > 0}
			h.Multiplier().Multiply(h.logits[i], product)
		}
	}
	if err := h.Err(); err != nil {
		return nil, err
	}
	if math.IsNaN(float64(simd.Sum(figures))) {
		return nil, fmt.Errorf("the logits of %s are not finite: "+
			"%s is damaged or overflows, so fetch or convert it again",
			h.Source.Name, h.HeadName())
	}
	return g, nil
}

func (h *headPieces) multiply(states []float32, tokens int) {
	var products []matmul.Product
	for i, piece := range h.pieces {
		h.logits[i] = matmul.Grow(h.logits[i], tokens*piece.Rows())
		products = append(products, matmul.Product{Matrix: piece.Matrix, Out: h.logits[i]})
	}
	h.Multiplier().Multiply(states, products...)
	for _, logits := range h.logits {
		h.SoftCap(logits, h.Spec.Graph.LogitCap)
	}
}

// throughCap takes the start of g from some capped logits back to the head's outputs. A limit of 0 is no cap.
func throughCap(g, logits []float32, limit float32) {
	if limit == 0 {
		return
	}
	inverse := 1 / (limit * limit)
	for i, logit := range logits {
		g[i] *= 1 - logit*logit*inverse
	}
}

func (h *headPieces) row(piece, token int) []float32 {
	rows := h.pieces[piece].Rows()
	return h.logits[piece][token*rows:][:rows]
}

// probabilities returns the softmax of one token's logits, in a buffer of whole runs.
func (h *headPieces) probabilities(p []float32, token int) []float32 {
	rest := p
	for piece := range h.pieces {
		rest = rest[copy(rest, h.row(piece, token)):]
	}
	for i := range rest {
		rest[i] = float32(math.Inf(-1))
	}
	logits := simd.Runs{Data: p, Count: len(p) / simd.RunWidth, Stride: simd.RunWidth}
	simd.Affine(p, p, 0, 1/logits.Exponentiate(-logits.Maximum(), 1))
	return p[:h.Spec.Vocabulary]
}

// toLogitGradient replaces the probabilities p with the gradient of -log p[label]
// at the logits, and returns 1 - Σ p². Both take 1 - p[label] as the sum of the
// others, which keeps its digits where the model is sure.
func toLogitGradient(p []float32, label int) float32 {
	own := p[label]
	p[label] = 0
	others := simd.Sum(p)
	spread := others*(1+own) - simd.Dot(p, p)
	p[label] = -others
	return max(spread, 0)
}

// labeller returns a function that gives the label at a position of one chunk,
// from the prediction there. It may be called in any order, and concurrently.
func (b *backward) labeller(chunk, tokens int) func(position int, p []float32) int {
	if b.options.Labels != nil {
		return func(position int, _ []float32) int { return int(b.options.Labels[chunk][position]) }
	}
	random := rand.New(rand.NewPCG(b.options.Seed, uint64(b.options.FirstChunk+chunk)))
	draws := make([]float64, tokens)
	for i := range draws {
		draws[i] = random.Float64()
	}
	return func(position int, p []float32) int { return quantile(p, draws[position]) }
}

// quantile returns the first index at which the running sum of p passes share.
// If rounding leaves the sum short, it is the last index that has any probability.
func quantile(p []float32, share float64) int {
	const skip = 256
	index := 0
	for ; index+skip < len(p); index += skip {
		sum := float64(simd.Sum(p[index:][:skip]))
		if sum > share {
			break
		}
		share -= sum
	}
	for ; index < len(p)-1; index++ {
		share -= float64(p[index])
		if share < 0 {
			break
		}
	}
	for index > 0 && p[index] == 0 {
		index--
	}
	return index
}
