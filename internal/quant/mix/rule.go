package mix

import (
	"slices"

	"github.com/zenlm/zq/gguf"
)

// rule gives a type to the tensors of one role that meet all its conditions.
type rule struct {
	role role
	to   gguf.Type
	when []condition
}

func give(r role, to gguf.Type, when ...condition) rule { return rule{r, to, when} }

// place is all that a rule may know about a tensor.
type place struct {
	*traits
	role role
	// index out of count is the tensor's depth among those of its role.
	index, count int
	// rank is its index when each matrix of a layer of experts counts.
	rank, columns int
	// chosen is the type that the rules so far have left it with.
	chosen gguf.Type
	ruled  bool // whether any has applied
}

type condition func(place) bool

// choose runs the rules over a tensor, starting from the mix's base.
func (m Mix) choose(p place, name string) gguf.Type {
	switch {
	case m.Keeps(name):
		return m.others
	case p.role == pooler: // it is small, and nothing after it could make up for its error
		return gguf.Q8_0
	case slices.ContainsFunc(eightBitsByArchitecture[p.architecture], inName(name)):
		return gguf.Q8_0
	}
	p.chosen = m.Base
	lists := [][]rule{m.rules, sharedRules}
	if m.alone {
		lists = lists[:1]
	}
	for _, rules := range lists {
		for _, r := range rules {
			if r.role == p.role && !slices.ContainsFunc(r.when, func(met condition) bool { return !met(p) }) {
				p.chosen, p.ruled = r.to, true
			}
		}
	}
	return p.chosen
}

func not(met condition) condition { return func(p place) bool { return !met(p) } }

// first holds for the first n tensors of a role.
func first(n int) condition { return func(p place) bool { return p.index < n } }

// firstPart holds for the first 1/n of a role's tensors, rounded down.
func firstPart(n int) condition { return func(p place) bool { return p.index < p.count/n } }

// firstMatrices is firstPart by rank.
func firstMatrices(n int) condition { return func(p place) bool { return p.rank < p.count/n } }

// oddRows holds where a row is not whole blocks of 256.
func oddRows(p place) bool { return p.columns%256 != 0 }

func soFar(types ...gguf.Type) condition {
	return func(p place) bool { return slices.Contains(types, p.chosen) }
}

// inner holds for all but the outer eighths of a role's tensors.
func inner(p place) bool { return p.count/8 <= p.index && p.index < 7*p.count/8 }

// favoured holds for about half the layers: the outer eighths, and every third between.
func favoured(p place) bool {
	return !inner(p) || (p.index-p.count/8+1)%3 == 0
}

// grouped holds where at least four query heads share each key and value head.
func grouped(p place) bool { return p.kvHeads > 0 && p.heads/p.kvHeads >= 4 }

func ruled(p place) bool        { return p.ruled }
func calibrated(p place) bool   { return p.importance }
func manyExperts(p place) bool  { return p.experts >= 4 }
func eightExperts(p place) bool { return p.experts == 8 }
func falcon(p place) bool       { return p.architecture == "falcon" }
func notFalcon(p place) bool    { return !falcon(p) }

// class70B holds for the models that llama.cpp labels 70B, which it does by
// architecture and depth. A Llama of that depth without grouped heads is its 65B.
func class70B(p place) bool {
	switch p.architecture {
	case "llama", "llama-embed":
		return p.layers == 80 && p.heads != p.kvHeads
	case "qwen2", "deci", "olmo":
		return p.layers == 80
	case "jais2":
		return p.layers == 68
	}
	return false
}
