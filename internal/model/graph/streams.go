package graph

// With hyper-connections the residual stream is several, side by side in one row. A sublayer reads a weighted sum
// of them, and then each becomes a mixture of them all and of the sublayer's output.

// Streams is how many there are.
const Streams = 4

// A row of StreamWeights has the weights for Collapse, those of the output in Expand, and a matrix with a row for
// each stream before Expand and a column for each after it.
const (
	OutputWeightsAt = Streams
	MixingWeightsAt = 2 * Streams
	AllWeights      = MixingWeightsAt + Streams*Streams
)

// StreamWeights turns logits into weights: AllWeights, or only those for Collapse. Each of the three parts of a row
// is multiplied by a value of Scale, and Bias is added. The first two parts then take a sigmoid, and the matrix
// Sinkhorn's iteration, which brings the sums of its rows and columns near 1.
type StreamWeights struct {
	Scale, Bias string
	Iterations  int
	Epsilon     float32
}

// Collapse sums the streams of its first input under its second, a StreamWeights.
type Collapse struct{}

// Expand takes the streams, a sublayer's output and a StreamWeights, and makes the next streams.
type Expand struct{}

// Vectors lists the tensors that are read as floats.
func (w StreamWeights) Vectors() []string { return []string{w.Scale, w.Bias} }

func (w StreamWeights) tensors() []string { return w.Vectors() }
func (Collapse) tensors() []string        { return nil }
func (Expand) tensors() []string          { return nil }

// StreamWidth returns the number of floats in a row of the residual stream, or of all of them.
func (m *Model) StreamWidth() int { return m.Embedding.Output.Width }
