package recurrent

import (
	"slices"

	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/compute/simd"
	"github.com/zenlm/zq/internal/model/graph"
)

// ScanGradient finds the gradients of a Scan, and keeps its buffers between calls.
//
// It stores no token's state. The gradient G at the state follows a recurrence of the same form backwards, and each
// vector that is needed is a product with S, with G, or with the transpose of one. So there are four scans on the
// forward kernel. The gradient of the decay, which would take S and G together, is a running sum of scalars.
type ScanGradient struct{ heads []headGradient }

// Add adds to the gradient at each input of a span that is a whole sequence.
func (g *ScanGradient) Add(pool *parallel.Pool, s *Span, atInputs [3][]float32, atOutput []float32) {
	op := s.Node.Op.(graph.Scan)
	if g.heads == nil {
		g.heads = make([]headGradient, pool.Threads())
	}
	for first := 0; first < op.Heads; first += len(g.heads) {
		heads := g.heads[:min(len(g.heads), op.Heads-first)]
		pool.Run(len(heads), func(_, i int) {
			h := &heads[i]
			h.Span, h.op, h.head, h.atInputs, h.atOutput = s, &op, first+i, atInputs, atOutput
			h.compute()
		})
		// Heads share queries and keys, so their parts are added in order.
		pool.Ranges(s.Tokens, runTokens, func(_, from, to int) {
			for i := range heads {
				heads[i].addShared(from, to)
			}
		})
	}
	for i := range g.heads {
		g.heads[i].Span = nil // so that the weights can be freed
	}
}

// table has a vector for each token.
type table struct {
	values []float32
	width  int
}

func (t *table) reset(tokens, width int) {
	t.values, t.width = matmul.Grow(t.values, tokens*width), width
	clear(t.values)
}

func (t *table) at(token int) []float32 { return t.values[token*t.width:][:t.width] }

// headGradient is the work for one head. Its queries and keys have their final lengths.
type headGradient struct {
	*Span
	op       *graph.Scan
	head     int
	atInputs [3][]float32
	atOutput []float32

	tokenGates               []gates
	queries, keys            table
	atQueries, atKeys        table
	held, changes, atChanges table // what S has under a key, what is written there, and the gradient at that
	matrix, vector           []float32
}

// begin makes the matrix zeros.
func (h *headGradient) begin(rows, columns int) {
	h.matrix = matmul.Grow(h.matrix, simd.ScanSize(rows, columns))
	clear(h.matrix)
}

// step makes the matrix M = decay × M + rate × left × rightᵀ, and then sets out to Mᵀ × probe.
func (h *headGradient) step(out []float32, decay, rate float32, left, right, probe []float32) {
	f := simd.ScanFactors{Decay: decay, Rate: rate, Gain: 1}
	for column := 0; column < len(right); column += simd.ScanStrip {
		strip := h.matrix[column*len(left):]
		simd.Scan(out[column:], strip, strip, probe, left, right[column:min(len(right), column+simd.ScanStrip)], f)
	}
}

func (h *headGradient) atOut(token int) []float32 {
	return h.atOutput[token*h.Node.Width+h.head*h.op.ValueWidth:][:h.op.ValueWidth]
}

func (h *headGradient) addScaled(sum, x []float32, scale float32) {
	scaled := h.vector[:len(sum)]
	simd.Affine(scaled, x, 0, scale)
	simd.Add(sum, scaled)
}

func (h *headGradient) compute() {
	for _, t := range []*table{&h.queries, &h.keys, &h.atQueries, &h.atKeys} {
		t.reset(h.Tokens, h.op.KeyWidth)
	}
	for _, t := range []*table{&h.held, &h.changes, &h.atChanges} {
		t.reset(h.Tokens, h.op.ValueWidth)
	}
	h.vector = matmul.Grow(h.vector, max(h.op.KeyWidth, h.op.ValueWidth))
	h.tokenGates = h.tokenGates[:0]
	for token := range h.Tokens {
		g := h.gates(h.op, token, h.head)
		query, key, _ := h.vectors(h.Inputs[0], h.op, token, h.head)
		simd.Affine(h.queries.at(token), query, 0, g.queryScale)
		simd.Affine(h.keys.at(token), key, 0, g.keyScale)
		h.tokenGates = append(h.tokenGates, g)
	}
	h.findChanges()
	h.scanBack(false)
	h.scanBack(true)
	h.scanTransposed()
	h.addOwn()
}

// findChanges scans S again. held is after the token's decay.
func (h *headGradient) findChanges() {
	h.begin(h.op.KeyWidth, h.op.ValueWidth)
	for token, g := range h.tokenGates {
		_, _, value := h.vectors(h.Inputs[0], h.op, token, h.head)
		held, change := h.held.at(token), h.changes.at(token)
		simd.Affine(held, held, 0, g.decay)
		simd.Affine(change, value, 0, g.rate)
		h.addScaled(change, held, -g.rate)
		if h.op.Delta && token+1 < h.Tokens {
			h.step(h.held.at(token+1), g.decay, 1, h.keys.at(token), change, h.keys.at(token+1))
		}
	}
}

// scanBack scans G, which gives the gradients at the changes. Its transpose then gives a part of those at the keys.
func (h *headGradient) scanBack(transposed bool) {
	if transposed {
		h.begin(h.op.ValueWidth, h.op.KeyWidth)
	} else {
		h.begin(h.op.KeyWidth, h.op.ValueWidth)
	}
	decay := float32(1)
	for token, g := range slices.Backward(h.tokenGates) {
		query, key, atChange := h.queries.at(token), h.keys.at(token), h.atChanges.at(token)
		left, right := key, atChange
		if transposed {
			left, right = atChange, key
			h.step(h.atKeys.at(token), decay, 1, h.atOut(token), query, h.changes.at(token))
		} else {
			h.step(atChange, decay, 1, query, h.atOut(token), key)
		}
		if h.op.Delta {
			h.step(h.vector, 1, -g.rate, left, right, left)
		}
		decay = g.decay
	}
}

// scanTransposed scans Sᵀ, which gives the gradients at the queries, and what the delta rule adds to the keys'.
func (h *headGradient) scanTransposed() {
	h.begin(h.op.ValueWidth, h.op.KeyWidth)
	for token, g := range h.tokenGates {
		key, change, atQuery := h.keys.at(token), h.changes.at(token), h.atQueries.at(token)
		decay := g.decay
		if h.op.Delta {
			h.step(atQuery, decay, 0, change, key, h.atChanges.at(token))
			h.addScaled(h.atKeys.at(token), atQuery, -g.rate)
			decay = 1
		}
		h.step(atQuery, decay, 1, change, key, h.atOut(token))
	}
}

// addOwn adds the gradients that no other head shares: those at the values and at the gates' inputs.
func (h *headGradient) addOwn() {
	var atLogDecay float64
	for token, g := range slices.Backward(h.tokenGates) {
		_, _, value := h.vectors(h.Inputs[0], h.op, token, h.head)
		_, _, atValue := h.vectors(h.atInputs[0], h.op, token, h.head)
		atChange, at := h.atChanges.at(token), token*h.op.Heads+h.head
		h.addScaled(atValue, atChange, g.rate)
		if h.Weights.Skip != nil {
			h.addScaled(atValue, h.atOut(token), h.Weights.Skip[h.head])
		}
		// More decay here is less of all that was written before, in all that is read from now on.
		written := simd.Dot(value, atChange)
		atLogDecay += float64(simd.Dot(h.queries.at(token), h.atQueries.at(token))) - float64(g.rate*written)
		var atStep float32
		if token > 0 && g.decay > 0 { // or else it is 0, but for the rounding in the sum
			atStep = float32(atLogDecay) * h.Weights.Decay[h.head]
		}
		if h.op.Delta {
			h.atInputs[2][at] += (written - simd.Dot(h.held.at(token), atChange)) * g.rate * (1 - g.rate)
			h.throughLength(h.atQueries.at(token), h.queries.at(token), g.queryScale, float32(h.op.KeyWidth))
			h.throughLength(h.atKeys.at(token), h.keys.at(token), g.keyScale, 1)
		} else {
			atStep += written
		}
		h.atInputs[1][at] += atStep * sigmoid(h.Inputs[1][at]+h.Weights.Bias[h.head])
	}
}

// throughLength takes g back through the scale that gave x a squared length of 1/size.
func (h *headGradient) throughLength(g, x []float32, scale, size float32) {
	h.addScaled(g, x, -size*simd.Dot(g, x))
	simd.Affine(g, g, 0, scale)
}

func (h *headGradient) addShared(first, end int) {
	for token := first; token < end; token++ {
		atQuery, atKey, _ := h.vectors(h.atInputs[0], h.op, token, h.head)
		simd.Add(atQuery, h.atQueries.at(token))
		simd.Add(atKey, h.atKeys.at(token))
	}
}
