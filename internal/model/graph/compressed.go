package graph

// Pool makes one row of each group of Ratio tokens: in each channel, the mean of its first input under the softmax
// of its second. The group's last token has that row, and the others have zeros.
type Pool struct {
	// Bias has a row for each place in a group, which is added to the second input.
	Bias  string
	Ratio int
	// With Overlap the inputs have two halves. A token's second half counts in its own group, and its
	// first in the next.
	Overlap bool
}

// Halves returns how many times as wide as the output the inputs are.
func (p Pool) Halves() int {
	if p.Overlap {
		return 2
	}
	return 1
}

// CompressedAttention is DeepSeek V4's. All heads share one vector, which is both key and value. A token sees the
// vectors of the last Window tokens, and with a Ratio also the row that a Pool has made of each whole group so far.
// Those rows are in the KV cache, and the window is a recurrent state.
type CompressedAttention struct {
	Heads, Width int
	// These are as in Attention.
	Scale  float32
	Window int
	Sinks  string
	// Ratio is 0, 4 or 128.
	Ratio int
	// Indexer, unless it is zero, narrows the rows that a token sees.
	Indexer Indexer
}

// The inputs of a CompressedAttention. Without a Ratio it has two, and without an Indexer three.
const (
	AttendedQueries = iota
	AttendedVectors
	AttendedRows
	IndexerKeys
	IndexerQueries
	IndexerWeights
)

// Indexer chooses the TopK rows with the highest scores. Each row has a key. Its score is the sum, under the token's
// weights for the Heads, of the positive parts of that key's products with their queries.
type Indexer struct{ Heads, Width, TopK int }

func (p Pool) tensors() []string                { return p.Vectors() }
func (a CompressedAttention) tensors() []string { return a.Vectors() }

// Vectors lists the tensors that are read as floats.
func (p Pool) Vectors() []string { return []string{p.Bias} }

// Vectors lists the tensors that are read as floats.
func (a CompressedAttention) Vectors() []string { return []string{a.Sinks} }

// Remembered returns the inputs that the state of one of a block's Recurrent nodes is made from.
func (n *Node) Remembered() []*Node {
	if Is[CompressedAttention](n) {
		return n.Inputs[AttendedVectors:min(len(n.Inputs), IndexerKeys)]
	}
	return n.Inputs
}

// Compressed returns the block's CompressedAttention, or nil.
func (b *Block) Compressed() *Node {
	if last := len(b.Recurrent) - 1; last >= 0 && Is[CompressedAttention](b.Recurrent[last]) {
		return b.Recurrent[last]
	}
	return nil
}
