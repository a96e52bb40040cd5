package graph

// Op is one of the operations in this package.
// Their strings name tensors, and are "" for one that the model lacks.
type Op interface {
	tensors() []string
}

// Input is the residual stream as a block finds it.
type Input struct{}

// Embed looks up a row of a table for each token. It has no inputs.
type Embed struct {
	Table string
	By    Index
	// Experts, if not 0, says that the table has the numbers of experts, in I32, and how many there are.
	Experts int
}

// Index is what chooses the row of an Embed.
type Index int

// The segment is 1 after the separator in a ranker's input, and otherwise 0.
const (
	ByToken Index = iota
	ByPosition
	BySegment
)

// Linear multiplies by a matrix, and adds a bias.
type Linear struct {
	Weight, Bias string
	// A matrix has Rows outputs and Columns inputs. In a fused tensor its rows begin at First.
	First, Rows, Columns int
	// The tensor is a stack of matrices if one of these is not 0. Each of Heads parts of a row has
	// its own matrix. With Experts the input is Routed, and each row takes its expert's.
	Heads, Experts int
	// Router says that the outputs choose experts, rows to attend to, or the weights of streams.
	// A small error can send a token elsewhere, so such a matrix is never rounded.
	Router bool
}

// Groups returns the number of matrices in a stack, or 0 for a plain matrix.
func (l Linear) Groups() int { return l.Heads + l.Experts }

// Norm is an RMS norm, or if Centered a layer norm. It applies to the first Width values of each of a
// row's Heads, and leaves the rest as they are. With several heads it is a QK-norm. It may lack a Weight.
type Norm struct {
	Weight, Bias string
	Heads, Width int
	Epsilon      float32
	Centered     bool
}

// GroupNorm is an RMS norm of each of a row's Groups, which unlike a Norm's heads have weights of their own.
type GroupNorm struct {
	Weight  string
	Groups  int
	Epsilon float32
}

// Activation is a nonlinearity of each value.
type Activation int

// GELU is the tanh form. gpt-oss multiplies ClampedSiLU by ClampedPlusOne: see package simd.
const (
	SiLU Activation = iota
	GELU
	ExactGELU
	SquaredReLU
	ClampedSiLU
	ClampedPlusOne
)

// Add is the sum of two inputs. Where one is the residual stream, it is the first.
type Add struct{}

// Mul is the product of two inputs, value by value.
type Mul struct{}

// Gate multiplies its first input by the sigmoid of its second, which has as many values or else one.
type Gate struct{}

// Scale multiplies by a constant.
type Scale struct{ Factor float32 }

// Clamp keeps each value within two limits.
type Clamp struct{ Low, High float32 }

// Gain multiplies by a tensor of one value.
type Gain struct{ Weight string }

// Slice makes each of Heads from a range of that head in each input, one after another.
type Slice struct {
	Heads  int
	Ranges []Range // one for each input
}

// Range is some neighbouring values.
type Range struct{ First, Width int }

// Attention takes queries, keys and values, and keeps the last two in the KV cache. Latent attention
// has no third input.
type Attention struct {
	HeadShape
	// Scale multiplies the scores.
	Scale float32
	// Window, if not 0, is how many positions a token sees, its own among them.
	Window int
	// Bidirectional lets a token see those after it too, as far as those before it.
	Bidirectional bool
	// WholeImages lets a token of an image see the rest of that image, if its tower asks for it.
	WholeImages bool
	// Sinks has a score for each head, which takes part in the softmax but has no value.
	Sinks string
	// Shared says that the keys and values are those of the layer Source, and so lie in its KV cache.
	Shared bool
	Source int
}

// HeadShape is the number and size of an Attention's heads. Heads queries share KVHeads keys and values.
type HeadShape struct {
	Heads, KVHeads       int
	KeyWidth, ValueWidth int
	// Latent says that a key begins with its value.
	Latent bool
}

// Group returns the number of query heads that share a key.
func (h HeadShape) Group() int { return h.Heads / h.KVHeads }

// Route chooses each token's experts from a router's logits. Its value is their scores.
// With a second input, that has the chosen experts' numbers.
type Route struct {
	Router
	// Bias is added to the scores for the choice, but not for the weights.
	Bias string
	// Scales has a factor on each expert's weight.
	Scales string
}

// Router is the rule of a Route.
type Router struct {
	// Each token goes through Used of the Count experts.
	Count, Used int
	// Sigmoid scores each expert alone, in place of a softmax over them.
	Sigmoid bool
	// SqrtSoftplus does so with the square root of the softplus.
	SqrtSoftplus bool
	// The weights of a token's experts are their scores, brought to a sum of 1 if Normalized, times Scale.
	Normalized bool
	Scale      float32
	// With several Groups, a token's experts come from the best GroupsUsed of them.
	Groups, GroupsUsed int
}

// Dispatch repeats each row of its first input for the experts that its second, a Route, chose.
type Dispatch struct{}

// Combine sums each token's rows of its first input under the weights of its second, a Route.
// The first is a Linear by expert, which nothing else reads.
type Combine struct{}

// Shift adds a constant vector to each row.
type Shift struct{ Vector []float32 }

// Ablate takes from each row Scale times its part along a direction.
type Ablate struct {
	Direction []float32
	Scale     float32
}

func (e Embed) tensors() []string  { return []string{e.Table} }
func (l Linear) tensors() []string { return []string{l.Weight, l.Bias} }
func (n Norm) tensors() []string   { return []string{n.Weight, n.Bias} }
func (r RoPE) tensors() []string   { return []string{r.Factors, r.LongFactors} }
func (r Route) tensors() []string  { return []string{r.Bias, r.Scales} }

func (g GroupNorm) tensors() []string { return []string{g.Weight} }
func (g Gain) tensors() []string      { return []string{g.Weight} }
func (a Attention) tensors() []string { return []string{a.Sinks} }

func (Gate) tensors() []string       { return nil }
func (Input) tensors() []string      { return nil }
func (Activation) tensors() []string { return nil }
func (Add) tensors() []string        { return nil }
func (Mul) tensors() []string        { return nil }
func (Scale) tensors() []string      { return nil }
func (Clamp) tensors() []string      { return nil }
func (Slice) tensors() []string      { return nil }
func (Dispatch) tensors() []string   { return nil }
func (Combine) tensors() []string    { return nil }
func (Shift) tensors() []string      { return nil }
func (Ablate) tensors() []string     { return nil }
