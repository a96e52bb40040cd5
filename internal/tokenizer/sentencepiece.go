package tokenizer

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/zenlm/zq/gguf"
)

// spaceMark is how SentencePiece spells a space.
const spaceMark = "▁"

// Values of keyPrepend. With either, text that starts with a space gets no other.
// Without the key, one goes before the text and after each special token regardless.
const (
	prependFirst  = "first"
	prependAlways = "always"
)

// sentencePiece is SentencePiece's BPE: characters merged by the score of the
// result, with byte tokens for characters that have none.
type sentencePiece struct {
	ids     map[string]int32
	scores  []float32
	byteIDs [256]int32
	unknown int32
	pairs   pairSet // bytes adjacent within some token
	prefix  bool
	prepend string
}

func loadSentencePiece(meta *gguf.Metadata, t *Tokenizer) (model, error) {
	m := &sentencePiece{ids: make(map[string]int32, len(t.tokens)), prefix: boolOr(meta, keySpacePrefix, true)}
	m.prepend, _ = meta.String(keyPrepend)
	m.scores, _ = meta.Floats(keyScores)
	if whole, ok := meta.Ints(keyScores); ok {
		for _, score := range whole {
			m.scores = append(m.scores, float32(score))
		}
	}
	if len(m.scores) < len(t.tokens) {
		return nil, fmt.Errorf("%s has %d numbers for %d tokens", keyScores, len(m.scores), len(t.tokens))
	}
	t.addBOS = true
	for id, role := range []string{"unk", "bos", "eos"} {
		if _, named := t.roles[role]; !named && id < len(t.tokens) {
			t.roles[role] = int32(id)
		}
	}
	m.unknown = t.roles["unk"]
	for b := range m.byteIDs {
		m.byteIDs[b] = none
	}
	for id, token := range t.tokens {
		if b, ok := parseByteToken(token); ok {
			m.byteIDs[b] = int32(id)
		} else if kind := t.types[id]; kind == typeNormal || kind == typeUserDefined {
			m.ids[token] = int32(id)
			m.pairs.addAll(token)
		}
	}
	return m, nil
}

// parseByteToken reads a token such as <0x0A>.
func parseByteToken(token string) (byte, bool) {
	if len(token) != 6 || token[:3] != "<0x" || token[5] != '>' {
		return 0, false
	}
	value, err := strconv.ParseUint(token[3:5], 16, 8)
	return byte(value), err == nil
}

func (m *sentencePiece) encode(w *work, text string, at place) error {
	text = strings.ReplaceAll(text, " ", spaceMark)
	if m.prefix && at != afterText {
		regardless := m.prepend == "" || w.alwaysPrefix
		if regardless || !strings.HasPrefix(text, spaceMark) && (at == atStart || m.prepend == prependAlways) {
			text = spaceMark + text
		}
	}
	// No merge crosses two bytes that no token holds together, so the text between
	// such places can be merged, and remembered, by itself.
	start, merge := 0, m.merge
	for end := range text {
		if end > 0 && !m.pairs.has(text[end-1], text[end]) {
			w.word(text[start:end], merge)
			start = end
		}
	}
	w.word(text[start:], merge)
	return nil
}

func (m *sentencePiece) merge(w *work, word string) {
	w.merger.reset()
	for at := 0; at < len(word); {
		_, size := utf8.DecodeRuneInString(word[at:])
		w.merger.add(lookup(m.ids, word[at:at+size]), at, at+size)
		at += size
	}
	symbols := w.merger.merge(func(left, right symbol) (int32, float32) {
		if id, ok := m.ids[word[left.start:right.end]]; ok {
			return id, -m.scores[id]
		}
		return none, 0
	})
	for _, s := range symbols {
		if s.id != none {
			w.ids = append(w.ids, s.id)
		} else {
			w.ids = m.appendBytes(w.ids, word[s.start:s.end])
		}
	}
}

// appendBytes spells a character in byte tokens, or else as the unknown token.
func (m *sentencePiece) appendBytes(ids []int32, character string) []int32 {
	for i := range len(character) {
		id := m.byteIDs[character[i]]
		if id == none {
			return append(ids[:len(ids)-i], m.unknown)
		}
		ids = append(ids, id)
	}
	return ids
}

func (*sentencePiece) piece(token string) []byte {
	if b, ok := parseByteToken(token); ok {
		return []byte{b}
	}
	return []byte(strings.ReplaceAll(token, spaceMark, " "))
}

func (m *sentencePiece) joins(before, after byte) bool {
	if after == ' ' {
		after = spaceMark[0]
	}
	return m.pairs.has(before, after)
}
