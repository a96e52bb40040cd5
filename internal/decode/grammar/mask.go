package grammar

import (
	"math"

	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
)

// Mask has a bit for each token that is allowed.
type Mask []uint64

func newMask(tokens int) Mask { return make(Mask, (tokens+63)/64) }

func (m Mask) add(token int32) { m[token>>6] |= 1 << (token & 63) }

// Allows reports whether a token is in the mask.
func (m Mask) Allows(token int32) bool {
	return token >= 0 && int(token>>6) < len(m) && m[token>>6]>>(token&63)&1 != 0
}

// Apply sets the logits of all other tokens to minus infinity.
func (m Mask) Apply(logits []float32) {
	banned := float32(math.Inf(-1))
	for id := range logits {
		if !m.Allows(int32(id)) {
			logits[id] = banned
		}
	}
}

func (g *Grammar) mask(rest *term.Term) Mask {
	v := g.vocabulary
	mask := newMask(v.Size())
	g.table.Meter.Spend(len(mask))
	if rest == term.Nothing {
		return mask
	}
	if length, ok := g.automaton.plainLimit(g.automaton.state(rest)); ok {
		copy(mask, v.plainUpTo[length])
	} else {
		g.walk(&v.plain, rest, mask)
	}
	g.walk(&v.others, rest, mask)
	for _, set := range g.table.FirstTokens(rest) {
		for _, ids := range set.IDs {
			g.table.Meter.Spend(1 + int(ids.High-ids.Low)/8)
			for id := ids.Low; id <= ids.High; id++ {
				mask.add(id)
			}
		}
	}
	return mask
}

// walk adds the tokens of a trie that may follow. It passes over all that begin with a prefix which may not.
func (g *Grammar) walk(t *trie, rest *term.Term, mask Mask) {
	a, nodes := g.automaton, t.nodes
	// path has the row of the state before each byte of the prefix.
	path := make([]*[256]state, t.height+1)
	states := make([]state, t.height+1)
	states[0] = a.state(rest)
	path[0] = a.rows[states[0]]
	for i := int32(0); int(i) < len(nodes)-1; {
		node := &nodes[i]
		next := path[node.depth][node.char]
		if next == unknown {
			next = a.fill(states[node.depth], node.char)
		}
		if next >= firstState {
			states[node.depth+1], path[node.depth+1] = next, a.rows[next]
			i++
			for _, id := range t.tokens[node.first:nodes[i].first] {
				mask.add(id)
			}
			continue
		}
		i = node.end
		if next == unsure {
			g.try(t.tokens[node.first:nodes[i].first], rest, mask)
		}
	}
}

// try adds those of some tokens that may follow, by the way that Accept takes.
func (g *Grammar) try(tokens []int32, rest *term.Term, mask Mask) {
	for _, id := range tokens {
		if g.table.After(rest, g.vocabulary.pieces[id]) != term.Nothing {
			mask.add(id)
		}
	}
}
