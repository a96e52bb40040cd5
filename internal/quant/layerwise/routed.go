package layerwise

import (
	"slices"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/graph"
)

// routes remembers which experts the student sends each token to. Where the memory has room for only a few
// experts' sums, a pass for those then takes only their tokens, and not the whole text.
type routes struct {
	used int
	// chosen is [chunk][token][used]. It is nil if a token's inputs cannot be had without the other tokens.
	chosen [][]int32
}

func newRoutes(b *graph.Block, site *graph.Site, chunks int) routes {
	if !site.Input.Routed {
		return routes{}
	}
	// Nodes come after their inputs, so one walk back finds all between the stream and the site.
	needed := map[*graph.Node]bool{site.Input: true, b.Route: true}
	for _, n := range slices.Backward(b.Nodes) {
		if !needed[n] || n == site.Stream {
			continue
		}
		if n == b.Attention || slices.Contains(b.Recurrent, n) || graph.Is[graph.RoPE](n) {
			return routes{}
		}
		for _, input := range n.Inputs {
			needed[input] = true
		}
	}
	return routes{b.Route.Op.(graph.Route).Used, make([][]int32, chunks)}
}

// learn takes the choices of a pass that had the whole chunk.
func (r routes) learn(chunk int, chosen []int32) {
	if r.chosen != nil && r.chosen[chunk] == nil {
		r.chosen[chunk] = slices.Clone(chosen)
	}
}

// tokensOf returns those of a chunk that go to any expert from first to end. It returns nil for the whole chunk,
// if they are not known or are most of it.
func (r routes) tokensOf(chunk, first, end int) []int32 {
	if r.chosen == nil || r.chosen[chunk] == nil {
		return nil
	}
	among := func(expert int32) bool { return int(expert) >= first && int(expert) < end }
	tokens, length := []int32{0}, len(r.chosen[chunk])/r.used // with the first, no pass is empty
	for token := 1; token < length; token++ {
		if slices.ContainsFunc(r.chosen[chunk][token*r.used:][:r.used], among) {
			tokens = append(tokens, int32(token))
		}
	}
	if 4*len(tokens) > 3*length {
		return nil
	}
	return tokens
}

// inChunk numbers an input's tokens by their places in the chunk, where a pass had only the given ones.
func inChunk(in engine.Input, tokens []int32) engine.Input {
	if tokens == nil {
		return in
	}
	in.Tokens = slices.Clone(in.Tokens)
	for i, token := range in.Tokens {
		in.Tokens[i] = tokens[token]
	}
	return in
}
