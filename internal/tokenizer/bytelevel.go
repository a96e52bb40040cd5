package tokenizer

import (
	"cmp"
	"fmt"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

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

// byteLevel is GPT-2's kind of BPE: words of bytes, merged by rank.
type byteLevel struct {
	splitter splitter
	nfc      bool
	byteIDs  [256]int32
	merges   map[[2]int32]mergeResult
	// words, if not nil, gives the tokens that are taken whole, by their bytes.
	words map[string]int32
}

type mergeResult struct{ id, rank int32 }

func loadByteLevel(meta *gguf.Metadata, t *Tokenizer) (model, error) {
	pre, _ := meta.String(keyPre)
	r := ruleNamed(cmp.Or(pre, "default"))
	if r == nil {
		return borrow(meta, t, fmt.Errorf("%s is %q, a split rule that zq does not know; it knows %s", keyPre, pre, ruleNames()))
	}
	merges, ok := meta.Strings(keyMerges)
	if !ok {
		return nil, fmt.Errorf("the tokenizer is BPE, but %s is missing: convert the model again", keyMerges)
	}
	t.addBOS = r.addBOS
	m := &byteLevel{
		splitter: newSplitter(r.patterns),
		nfc:      boolOr(meta, keyNFC, r.nfc),
		merges:   make(map[[2]int32]mergeResult, len(merges)),
	}
	ids := make(map[string]int32, len(t.tokens))
	for id, token := range t.tokens {
		ids[token] = int32(id)
	}
	for b, r := range runeOf {
		m.byteIDs[b] = lookup(ids, string(r))
	}
	for rank, merge := range merges {
		left, right, ok := strings.Cut(merge, " ")
		if !ok {
			return nil, fmt.Errorf("item %d of %s is %q, not two tokens with a space between", rank, keyMerges, merge)
		}
		pair, id := [2]int32{lookup(ids, left), lookup(ids, right)}, lookup(ids, left+right)
		if _, seen := m.merges[pair]; !seen && id != none && t.types[id] != typeControl {
			m.merges[pair] = mergeResult{id, int32(rank)}
		}
	}
	if boolOr(meta, keyIgnoreMerges, r.wholeWords) {
		m.words = make(map[string]int32, len(t.tokens))
		for id, token := range t.tokens {
			if t.types[id] == typeNormal {
				m.words[string(m.piece(token))] = int32(id)
			}
		}
	}
	return m, nil
}

func lookup(ids map[string]int32, token string) int32 {
	if id, ok := ids[token]; ok {
		return id
	}
	return none
}

func boolOr(meta *gguf.Metadata, key string, otherwise bool) bool {
	if value, ok := meta.Bool(key); ok {
		return value
	}
	return otherwise
}

func (m *byteLevel) encode(w *work, text string, _ place) error {
	if m.nfc {
		text = compose(text)
	}
	merge := m.merge
	return m.splitter.split(text, func(word string) { w.word(word, merge) })
}

// compose returns text in NFC, without the grapheme joiners that package norm puts
// into runs of more than 30 marks.
func compose(text string) string {
	if norm.NFC.QuickSpanString(text) == len(text) {
		return text
	}
	parts := strings.Split(text, norm.GraphemeJoiner)
	for i, part := range parts {
		parts[i] = strings.ReplaceAll(norm.NFC.String(part), norm.GraphemeJoiner, "")
	}
	return strings.Join(parts, norm.GraphemeJoiner)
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

func (m *byteLevel) pair(left, right symbol) (int32, float32) {
	if result, ok := m.merges[[2]int32{left.id, right.id}]; ok {
		return result.id, float32(result.rank)
	}
	return none, 0
}

func (*byteLevel) piece(token string) []byte {
	piece := make([]byte, 0, len(token))
	for _, r := range token {
		if int(r) < len(byteOf) && byteOf[r] >= 0 {
			piece = append(piece, byte(byteOf[r]))
		} else {
			piece = utf8.AppendRune(piece, r)
		}
	}
	return piece
}

// joins is false because tokens stay within words.
func (*byteLevel) joins(_, _ byte) bool { return false }
