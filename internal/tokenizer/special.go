package tokenizer

import "github.com/zenlm/zq/gguf"

// pairSet is a set of adjacent bytes.
type pairSet [256][4]uint64

func (p *pairSet) addAll(text string) {
	for i := 1; i < len(text); i++ {
		p[text[i-1]][text[i]>>6] |= 1 << (text[i] & 63)
	}
}

func (p *pairSet) has(before, after byte) bool { return p[before][after>>6]>>(after&63)&1 != 0 }

// specials finds the tokens that are matched whole, before any other rule.
type specials struct {
	// The trie's nodes are numbered from the root, 0.
	edges  map[edge]int32
	ends   []int32 // by node: the token that ends there, or none
	starts [256]bool
	pairs  *pairSet // bytes adjacent within some token
	// stripLeft and stripRight hold the tokens that swallow the white space beside them.
	stripLeft, stripRight map[int32]bool
}

type edge struct{ node, label int32 }

func newSpecials(meta *gguf.Metadata, tokens []string, types []int32) specials {
	s := specials{
		edges: map[edge]int32{}, ends: []int32{none}, pairs: new(pairSet),
		stripLeft: idSet(meta, keyStripLeft), stripRight: idSet(meta, keyStripRight),
	}
	for id, token := range tokens {
		kind := types[id]
		if token == "" || len(token) > maxSpecialBytes || kind != typeControl && kind != typeUserDefined && kind != typeUnknown {
			continue
		}
		s.starts[token[0]] = true
		s.pairs.addAll(token)
		node := int32(0)
		for i := range len(token) {
			step := edge{node, int32(token[i])}
			if node = s.edges[step]; node == 0 {
				node = int32(len(s.ends))
				s.edges[step], s.ends = node, append(s.ends, none)
			}
		}
		s.ends[node] = int32(id)
	}
	return s
}

// maxSpecialBytes bounds the work at one place of a text. Longer tokens are never matched.
const maxSpecialBytes = 1024

func idSet(meta *gguf.Metadata, key string) map[int32]bool {
	ids, _ := meta.Ints(key)
	set := make(map[int32]bool, len(ids))
	for _, id := range ids {
		set[id] = true
	}
	return set
}

// Span is the bytes of a text from Start up to End.
type Span struct{ Start, End int }

// nextSpecial finds the leftmost, and there the longest, special token in text[from:].
// A control token counts only if control allows it there. With no match it returns
// an empty span at the end of text.
func (t *Tokenizer) nextSpecial(text string, from int, control func(Span) bool) (Span, int32) {
	s := &t.specials
	for start := from; start < len(text); start++ {
		if !s.starts[text[start]] {
			continue
		}
		best, bestID := Span{}, none
		for node, end := int32(0), start; end < len(text); {
			if node = s.edges[edge{node, int32(text[end])}]; node == 0 {
				break
			}
			end++
			if id := s.ends[node]; id != none && (t.types[id] == typeUserDefined || control(Span{start, end})) {
				best, bestID = Span{start, end}, id
			}
		}
		if bestID != none {
			return best, bestID
		}
	}
	return Span{len(text), len(text)}, none
}

// FindControl returns where text spells control tokens, in order.
func (t *Tokenizer) FindControl(text string) []Span {
	var spans []Span
	for at := 0; at < len(text); {
		span, id := t.nextSpecial(text, at, everywhere)
		if id != none && t.types[id] != typeUserDefined {
			spans = append(spans, span)
		}
		at = span.End
	}
	return spans
}

func everywhere(Span) bool { return true }
func nowhere(Span) bool    { return false }
