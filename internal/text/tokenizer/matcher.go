package tokenizer

// pairSet is a set of adjacent bytes.
type pairSet [256][4]uint64

func (p *pairSet) add(before, after byte) { p[before][after>>6] |= 1 << (after & 63) }

func (p *pairSet) addAll(text string) {
	for i := 1; i < len(text); i++ {
		p.add(text[i-1], text[i])
	}
}

// addAfterAny adds every pair that ends in a byte.
func (p *pairSet) addAfterAny(after byte) {
	for before := range p {
		p.add(byte(before), after)
	}
}

func (p *pairSet) has(before, after byte) bool { return p[before][after>>6]>>(after&63)&1 != 0 }

// Span is the bytes of a text from Start up to End.
type Span struct{ Start, End int }

// maxAddedBytes bounds the work at one place of a text. Longer tokens are never matched.
const maxAddedBytes = 1024

// matcher finds spellings of tokens in a text. The zero value finds none.
type matcher struct {
	// The trie's nodes are numbered from the root, 0.
	edges  map[edge]int32
	ends   []int32 // by node: the token that ends there, or none
	starts [256]bool
}

type edge struct{ node, label int32 }

func (m *matcher) empty() bool { return m.edges == nil }

func (m *matcher) add(spelling string, id int32) {
	if m.empty() {
		m.edges, m.ends = map[edge]int32{}, []int32{none}
	}
	m.starts[spelling[0]] = true
	node := int32(0)
	for i := range len(spelling) {
		step := edge{node, int32(spelling[i])}
		node = m.edges[step]
		if node == 0 {
			node = int32(len(m.ends))
			m.edges[step] = node
			m.ends = append(m.ends, none)
		}
	}
	m.ends[node] = id
}

// next finds the leftmost, and there the longest, token in text[from:] that accept takes.
// With no match it returns an empty span at the end of text.
func (m *matcher) next(text string, from int, accept func(Span, int32) bool) (Span, int32) {
	for start := from; start < len(text); start++ {
		if !m.starts[text[start]] {
			continue
		}
		best, bestID := Span{}, none
		for node, end := int32(0), start+1; end <= len(text); end++ {
			node = m.edges[edge{node, int32(text[end-1])}]
			if node == 0 {
				break
			}
			if id := m.ends[node]; id != none && accept(Span{start, end}, id) {
				best, bestID = Span{start, end}, id
			}
		}
		if bestID != none {
			return best, bestID
		}
	}
	return Span{len(text), len(text)}, none
}
