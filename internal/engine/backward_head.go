package engine

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/simd"
)

const (
	// headRows is the height of the pieces that the head is cut into, so that a panel
	// of a piece's transpose stays in cache.
	headRows = 4096
	// maxLogits bounds how many logits are held at once.
	maxLogits = 1 << 24
)

// throughHead replaces each chunk's stream after the last block with the gradient there.
func (b *backward) throughHead(ctx context.Context, r *repacker) error {
	spec, l := b.Spec, loader{model: b.Model, card: b.headCard(), repacker: r}
	var head []applied
	for first := 0; first < spec.Vocabulary; first += headRows {
		head = append(head, applied{linear: l.rows(b.HeadName(), "output.bias", first, min(headRows, spec.Vocabulary-first))})
	}
	if l.err != nil {
		return l.err
	}
	streams, slice := b.streams[spec.Layers], min(batchTokens, max(1, maxLogits/spec.Vocabulary))
	for i, stream := range streams {
		result, tokens := &b.results[i], len(stream)/spec.Width
		result.Head = make([]float32, tokens)
		label := b.labeller(i, tokens)
		for first := 0; first < tokens; first += slice {
			if err := ctx.Err(); err != nil {
				return err
			}
			count := min(slice, tokens-first)
			var products []matrix.Product
			for j := range head {
				products = append(products, head[j].into(&head[j].out, count))
			}
			b.multiplier.Multiply(result.States[first*spec.Width:][:count*spec.Width], products...)
			b.pool.Run(count, func(worker, token int) {
				p := b.probabilities(worker, head, token)
				result.Head[first+token] = toLogitGradient(p, label(first+token, p))
				if first+token < b.options.From {
					clear(p)
					result.Head[first+token] = 0
				}
				for _, piece := range head {
					p = p[copy(piece.out[token*piece.matrix.Rows:][:piece.matrix.Rows], p):]
				}
			})
			hidden := stream[first*spec.Width:][:count*spec.Width]
			b.multiplyTransposed(&b.gradients.input, head)
			b.throughNorm(b.gradients.input, hidden, b.finalNorm)
			copy(hidden, b.gradients.input)
		}
		if err := b.Err(); err != nil {
			return err
		}
		if math.IsNaN(float64(simd.Sum(result.Head))) {
			return fmt.Errorf("the logits of %s are not finite: %s is damaged or overflows, so fetch or convert it again", b.Source.Name, b.HeadName())
		}
	}
	return nil
}

// probabilities returns the softmax of one token's logits, in the worker's buffer.
func (b *backward) probabilities(worker int, head []applied, token int) []float32 {
	runs := tilesFor(b.Spec.Vocabulary)
	p := b.row(worker, runs*simd.RunWidth)
	rest := p
	for _, piece := range head {
		rest = rest[copy(rest, piece.out[token*piece.matrix.Rows:][:piece.matrix.Rows]):]
	}
	for i := range rest {
		rest[i] = float32(math.Inf(-1))
	}
	logits := simd.Runs{Data: p, Count: runs, Stride: simd.RunWidth}
	simd.Affine(p, p, 0, 1/logits.Exponentiate(-logits.Maximum(), 1))
	return p[:b.Spec.Vocabulary]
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
		if share -= float64(p[index]); share < 0 {
			break
		}
	}
	for index > 0 && p[index] == 0 {
		index--
	}
	return index
}
