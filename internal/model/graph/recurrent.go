package graph

import "github.com/zenlm/zq/internal/compute/simd"

// Conv is a causal convolution of each channel on its own, over a token and the Taps-1 before it.
// Its state is the inputs of those.
type Conv struct {
	Weight, Bias string
	Taps         int
}

// Scan is linear attention: Mamba-2, or gated DeltaNet. Each head's state is a matrix S, with a row for each
// number of a key. For each token
//
//	S = decay × S + key × (rate × value)ᵀ
//	output = Sᵀ × query + Skip × value
//
// The first input has the queries, keys and values. The second has a number for each head, from
// which step = softplus(number + StepBias), and decay = exp(Decay × step). In Mamba-2 the rate is the step.
type Scan struct {
	Decay, StepBias, Skip string
	// Heads values share KeyHeads keys and queries. Neighbours share one, or if Tiled those KeyHeads apart.
	Heads, KeyHeads      int
	Tiled                bool
	KeyWidth, ValueWidth int
	// These are where each kind begins in a row of the first input.
	Queries, Keys, Values int
	// Delta is the delta rule: a value first loses what the decayed state already has under its key. The rate
	// is then the sigmoid of a third input. Keys have length 1, and queries 1/√KeyWidth.
	Delta bool
}

// KeyHead returns the head of keys and queries that a head of values uses.
func (s Scan) KeyHead(head int) int {
	if s.Tiled {
		return head % s.KeyHeads
	}
	return head / (s.Heads / s.KeyHeads)
}

func (c Conv) tensors() []string { return []string{c.Weight, c.Bias} }
func (s Scan) tensors() []string { return []string{s.Decay, s.StepBias, s.Skip} }

// StateSize returns the number of floats that one of a block's Recurrent nodes carries from token to token.
func (n *Node) StateSize() int {
	switch op := n.Op.(type) {
	case Conv:
		return (op.Taps - 1) * n.Width
	case Scan:
		return op.Heads * simd.ScanSize(op.KeyWidth, op.ValueWidth)
	case Pool: // a running softmax for each group under way: its largest logit, its sum of weights, and its sum
		return 3 * op.Halves() * n.Width
	case CompressedAttention: // the window, and the newest row
		return (op.Window + 1) * op.Width
	}
	return 0
}

// StateSize returns that of all the block's Recurrent nodes, whose states lie one after another.
func (b *Block) StateSize() (size int) {
	for _, n := range b.Recurrent {
		size += n.StateSize()
	}
	return size
}
