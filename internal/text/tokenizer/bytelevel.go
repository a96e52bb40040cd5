package tokenizer

import (
	"unicode/utf8"

	"github.com/zenlm/zq/gguf"
)

// A byte-level vocabulary spells each byte as one visible character: itself where
// Latin-1 prints it, and the other 68 in order from U+0100. byteOf is -1 for a
// character that spells none.
var runeOf, byteOf = func() (runes [256]rune, bytes [256 + 68]int16) {
	for i := range bytes {
		bytes[i] = -1
	}
	spare := rune(256)
	for b := range rune(256) {
		runes[b] = b
		if b <= ' ' || 0x7f <= b && b <= 0xa0 || b == 0xad {
			runes[b] = spare
			spare++
		}
		bytes[runes[b]] = int16(b)
	}
	return runes, bytes
}()

// byteLevel is GPT-2's kind of BPE, whose words are made of bytes.
type byteLevel struct {
	bpe
	byteIDs [256]int32
	// words, if not nil, gives the tokens that are taken whole, by their bytes.
	words map[string]int32
	// merged has the user-defined tokens that merges make too.
	merged map[string]bool
}

func newByteLevel(meta *gguf.Metadata, t *Tokenizer, shared bpe, ids map[string]int32) *byteLevel {
	m := &byteLevel{bpe: shared, merged: map[string]bool{}}
	for b, r := range runeOf {
		m.byteIDs[b] = lookup(ids, string(r))
	}
	for _, result := range m.merges {
		if t.types[result.id] == typeUserDefined {
			m.merged[t.tokens[result.id]] = true
		}
	}
	m.findPairs(t.tokens, m.piece)
	if boolOr(meta, keyIgnoreMerges, m.rule.wholeWords) {
		m.words = make(map[string]int32, len(t.tokens))
		for id, token := range t.tokens {
			if t.types[id] == typeNormal && !t.flags.has(int32(id), unmerged) || m.merged[token] {
				m.words[string(m.piece(token))] = int32(id)
			}
		}
	}
	return m
}

func (m *byteLevel) encode(w *work, text string, _ place) error {
	merge := m.merge
	return m.splitter.split(m.normalize(text), func(word string) { w.word(word, merge) })
}

func (m *byteLevel) merge(w *work, word string) {
	if id, ok := m.words[word]; ok {
		w.ids = append(w.ids, id)
		return
	}
	w.merger.reset()
	for i := range len(word) {
		// A byte that has no token is left out, as transformers does.
		if id := m.byteIDs[word[i]]; id != none {
			w.merger.add(id, i, i+1)
		}
	}
	for _, s := range w.merger.merge(m.pair) {
		w.ids = append(w.ids, s.id)
	}
}

func (*byteLevel) piece(token string) []byte {
	if piece, ok := spelledBytes(token); ok {
		return piece
	}
	return []byte(token)
}

// spelledBytes returns the bytes that a token spells, or false if it has a character that spells none.
func spelledBytes(token string) ([]byte, bool) {
	piece := make([]byte, 0, utf8.RuneCountInString(token))
	for _, r := range token {
		if int(r) >= len(byteOf) || byteOf[r] < 0 {
			return nil, false
		}
		piece = append(piece, byte(byteOf[r]))
	}
	return piece, true
}

func (m *byteLevel) addedPiece(token string) []byte {
	if m.merged[token] {
		return m.piece(token)
	}
	return []byte(token)
}

// joins is true for every word that is taken whole, since a part of it might be taken so as well.
func (m *byteLevel) joins(before, after byte) bool {
	return m.spans(after) && (m.words != nil || m.pairs.has(before, after))
}
