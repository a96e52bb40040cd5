package graph

import "slices"

// Fold is matrices whose input channels can be scaled without changing what the model computes,
// because one tensor makes that input and nothing else reads it.
type Fold struct {
	Matrices []string
	// Maker is a Norm or a Linear, whose weight and bias take the inverse scales.
	Maker Op
	// Output returns the maker's output that feeds a column. Query heads may share their values.
	Output func(column int) int
}

// Folds returns all the folds that the model allows. Each comes before any that scales the columns of its maker.
func (m *Model) Folds() []Fold {
	var folds []Fold
	for _, block := range m.Layers {
		for _, site := range slices.Backward(block.Sites()) {
			alone := site.Input != block.Output && len(site.Input.Readers) == len(site.Linears)
			if site.Groups() == 0 && alone {
				folds = appendFold(folds, site.Tensors(), site.Input)
			}
		}
	}
	// A tied head must stay the embedding. A draft reads both the final states and the head.
	tied := func(n *Node) bool { return n.reads(m.Head.Weight) }
	if m.Head != nil && m.Draft == nil && !slices.ContainsFunc(m.Embedding.Nodes, tied) {
		folds = appendFold(folds, []string{m.Head.Weight}, m.Final.Output)
	}
	return folds
}

func (n *Node) reads(tensor string) bool { return slices.Contains(n.Op.tensors(), tensor) }

func appendFold(folds []Fold, matrices []string, input *Node) []Fold {
	maker, output := makerOf(input)
	if maker == nil {
		return folds
	}
	return append(folds, Fold{Matrices: matrices, Maker: maker, Output: output})
}

// makerOf follows a value back through the operations that are linear in each channel. It returns
// nil if that does not end at a weight.
func makerOf(n *Node) (maker Op, output func(column int) int) {
	same := func(column int) int { return column }
	switch op := n.Op.(type) {
	case Norm:
		if op.Width == n.Width && op.Weight != "" {
			return op, same
		}
	case Linear:
		if op.Groups() == 0 {
			return op, same
		}
	case Scale, Mul:
		for _, input := range n.Inputs {
			maker, output = privateMakerOf(input)
			if maker != nil {
				return maker, output
			}
		}
	case Gate:
		return privateMakerOf(n.Inputs[0])
	case Attention:
		if len(n.Inputs) == 3 {
			maker, output := privateMakerOf(n.Inputs[2])
			return maker, func(column int) int {
				return output(column/op.ValueWidth/op.Group()*op.ValueWidth + column%op.ValueWidth)
			}
		}
	}
	return nil, nil
}

func privateMakerOf(n *Node) (Op, func(int) int) {
	if len(n.Readers) != 1 {
		return nil, nil
	}
	return makerOf(n)
}
