package grammar

import (
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
)

// Vocabulary is a model's tokens, arranged for masks. It is safe for concurrent use.
type Vocabulary struct {
	pieces []string
	lookup func(text string) (token int32, ok bool)
	// written are the ids of the tokens that have a piece.
	written regular.Class

	plain, others trie
	// plainUpTo has the mask of the plain tokens of at most each length.
	plainUpTo [longestPlain + 1]Mask
}

// NewVocabulary takes each token's bytes in an answer. A token that has none is allowed only where a GBNF grammar names
// it. lookup finds such a token by its spelling, and may be nil.
func NewVocabulary(pieces []string, lookup func(text string) (token int32, ok bool)) *Vocabulary {
	v := &Vocabulary{pieces: pieces, lookup: lookup}
	for length := range v.plainUpTo {
		v.plainUpTo[length] = newMask(len(pieces))
	}
	var plain, others []int32
	var written []regular.Range
	for id := range int32(len(pieces)) {
		if pieces[id] == "" {
			continue
		}
		written = append(written, regular.Range{Low: id, High: id})
		if length := plainLength(pieces[id]); length > 0 {
			plain = append(plain, id)
			v.plainUpTo[length].add(id)
		} else {
			others = append(others, id)
		}
	}
	for length, mask := range v.plainUpTo[1:] {
		for i := range mask {
			mask[i] |= v.plainUpTo[length][i]
		}
	}
	v.written, v.plain, v.others = regular.NewClass(written...), newTrie(pieces, plain), newTrie(pieces, others)
	return v
}

// Size returns the number of tokens.
func (v *Vocabulary) Size() int { return len(v.pieces) }

// Written returns the ids of the tokens that have a piece.
func (v *Vocabulary) Written() regular.Class { return v.written }

// Lookup returns the token that is spelled so.
func (v *Vocabulary) Lookup(text string) (token int32, ok bool) {
	if v.lookup != nil {
		token, ok = v.lookup(text)
	}
	if ok && int(token) < len(v.pieces) {
		return token, true
	}
	for _, t := range []*trie{&v.plain, &v.others} {
		i, found := slices.BinarySearchFunc(t.tokens, text, func(id int32, text string) int {
			return strings.Compare(v.pieces[id], text)
		})
		if found {
			return t.tokens[i], true
		}
	}
	return 0, false
}

// trie has its nodes in the order of a walk, so that one goes through memory from start to end.
type trie struct {
	// nodes ends in one that is not walked, and only says where the last one's tokens end.
	nodes []trieNode
	// tokens are in the order of their pieces.
	tokens []int32
	height int
}

type trieNode struct {
	char  byte
	depth uint16 // from 0 for a piece's first byte
	// end is the index of the first node that is not below this one.
	end int32
	// The tokens that end here are those from first to the next node's first.
	first int32
}

func newTrie(pieces []string, tokens []int32) trie {
	tokens = slices.DeleteFunc(tokens, func(id int32) bool { return len(pieces[id]) > math.MaxUint16 })
	slices.SortFunc(tokens, func(a, b int32) int { return strings.Compare(pieces[a], pieces[b]) })
	t := trie{tokens: tokens}
	var path []int // the nodes of the piece before
	leave := func(depth int) {
		for _, index := range path[depth:] {
			t.nodes[index].end = int32(len(t.nodes))
		}
		path = path[:depth]
	}
	for i, id := range tokens {
		piece, shared := pieces[id], 0
		for shared < min(len(path), len(piece)) && t.nodes[path[shared]].char == piece[shared] {
			shared++
		}
		leave(shared)
		for depth := shared; depth < len(piece); depth++ {
			path = append(path, len(t.nodes))
			t.nodes = append(t.nodes, trieNode{char: piece[depth], depth: uint16(depth), first: int32(i)})
		}
		t.height = max(t.height, len(piece))
	}
	leave(0)
	t.nodes = append(t.nodes, trieNode{first: int32(len(tokens))})
	return t
}
