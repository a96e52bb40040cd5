package graph

// Draft is a head for multi-token prediction (MTP): one more layer, which guesses the token after the next.
// It shares the model's Embedding and Head. A row of its input is a token's embedding, and then the final state
// of the token before. What Final makes can stand in for the model's state, to guess further.
type Draft struct {
	// Join makes the layer's stream from that input. State is its node for the second half.
	Join, Layer, Final *Block
	State              *Node
	// ReadsStreams says that a state is the residual streams before Final. Join then has a row for each stream.
	ReadsStreams bool
}

// Blocks returns those of a draft, which may be nil.
func (d *Draft) Blocks() []*Block {
	if d == nil {
		return nil
	}
	return []*Block{d.Join, d.Layer, d.Final}
}

// rotateStates follows a model whose final states are rotated for its head.
func (d *Draft) rotateStates(rotation Hadamard) {
	d.Final = d.Final.Insert(d.Final.Output, rotation)
	rotation.Inverse = true
	d.Join = d.Join.Insert(d.State, rotation)
}
