package graph

import "slices"

// Site is the Linears of one kind that read one value. They share a covariance, so calibration
// rounds them together. A router belongs to no site.
type Site struct {
	Input   *Node
	Linears []*Node

	// Block.Sublayers sets the rest. Stream is the residual stream as the sublayer finds it.
	Stream *Node
	// StreamScale is not 0 if the sublayer does no more than add that times the site's output to the stream.
	StreamScale float32
	// ExpertScale is not 0 if the site's experts are combined, and that times the result is one of
	// the terms that the sublayer adds to the stream.
	ExpertScale float32
}

// Tensors returns the names of the site's matrices. The parts of a fused one share a name.
func (s *Site) Tensors() []string {
	var names []string
	for _, n := range s.Linears {
		names = append(names, n.Op.(Linear).Weight)
	}
	return slices.Compact(names)
}

// Groups returns the number of experts or heads that have a matrix and an input of their own, or 0.
func (s *Site) Groups() int { return s.Linears[0].Op.(Linear).Groups() }

// MakesKeys reports whether one of the site's outputs becomes the keys of the block's attention.
func (s *Site) MakesKeys(b *Block) bool {
	if b.Attention == nil {
		return false
	}
	keys := b.Attention.Inputs[1]
	for Is[RoPE](keys) || Is[Norm](keys) {
		keys = keys.Inputs[0]
	}
	return slices.Contains(s.Linears, keys)
}

// ReadsDispatch reports whether the site's experts all read the same row of a token.
func (s *Site) ReadsDispatch() bool { return Is[Dispatch](s.Input) }

// ReadsActivations reports whether the site is the down projection of a feed-forward network.
func (s *Site) ReadsActivations() bool {
	x := s.Input
	if Is[Hadamard](x) {
		x = x.Inputs[0]
	}
	return Is[Activation](x) || Is[Mul](x)
}

// Siblings returns the Linears that read what a Linear does in the same way, itself among them.
func (n *Node) Siblings() []*Node {
	own := n.Op.(Linear)
	return slices.DeleteFunc(slices.Clone(n.Inputs[0].Readers), func(reader *Node) bool {
		op, ok := reader.Op.(Linear)
		return !ok || op.Groups() != own.Groups() || op.Router != own.Router
	})
}

// Sites returns the block's sites, each after those that it depends on.
func (b *Block) Sites() []*Site {
	var sites []*Site
	for _, n := range b.Nodes {
		op, ok := n.Op.(Linear)
		if ok && !op.Router && n == n.Siblings()[0] {
			sites = append(sites, &Site{Input: n.Inputs[0], Linears: n.Siblings()})
		}
	}
	return sites
}

// Sublayer is a stretch of a block with one addition to the residual stream, such as its attention
// or its feed-forward network.
type Sublayer struct {
	// In and Out are the stream before and after it. Branch is what it adds.
	In, Branch, Out *Node
	Sites           []*Site
}

// AddsLastSite reports whether the sublayer's last site has a StreamScale.
func (s *Sublayer) AddsLastSite() bool {
	return len(s.Sites) > 0 && s.Sites[len(s.Sites)-1].StreamScale != 0
}

// Sublayers cuts a layer's block along the stream, which leads back from the output through first inputs.
func (b *Block) Sublayers() []*Sublayer {
	var sublayers []*Sublayer
	out := b.Output
	for n := out; n != b.Input; n = n.Inputs[0] {
		if Is[Add](n) || Is[Expand](n) {
			sublayers = slices.Insert(sublayers, 0, &Sublayer{In: n.Inputs[0], Branch: n.Inputs[1], Out: out})
			out = n.Inputs[0]
		}
	}
	rest := sublayers
	for _, site := range b.Sites() {
		for b.isBefore(rest[0].Out, site.Linears[0]) {
			rest = rest[1:]
		}
		site.Stream, site.StreamScale = rest[0].In, rest[0].scaleOf(site)
		if Is[Add](rest[0].Out) {
			site.ExpertScale = expertScale(rest[0].Branch, site)
		}
		rest[0].Sites = append(rest[0].Sites, site)
	}
	return sublayers
}

func (b *Block) isBefore(first, second *Node) bool {
	return slices.Index(b.Nodes, first) < slices.Index(b.Nodes, second)
}

// expertScale returns the factor on a site's combined experts in a sum, or 0.
func expertScale(sum *Node, site *Site) float32 {
	switch op := sum.Op.(type) {
	case Add:
		return expertScale(sum.Inputs[0], site) + expertScale(sum.Inputs[1], site)
	case Scale:
		return op.Factor * expertScale(sum.Inputs[0], site)
	case Combine:
		if slices.Equal(site.Linears, sum.Inputs[:1]) {
			return 1
		}
	}
	return 0
}

func (s *Sublayer) scaleOf(site *Site) float32 {
	branch, factor := s.Branch, float32(1)
	if scale, ok := branch.Op.(Scale); ok {
		branch, factor = branch.Inputs[0], scale.Factor
	}
	if !Is[Add](s.Out) || site.Groups() > 0 || !slices.Equal(site.Linears, []*Node{branch}) {
		return 0
	}
	return factor
}
