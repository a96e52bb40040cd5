package tokenizer

import (
	"fmt"
	"strconv"
	"strings"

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
	ids      map[string]int32
	scores   []float32
	fallback byteFallback
	pairs    pairSet // bytes adjacent within some token
	prefix   bool
	prepend  string
	// marksEarly says that spaces are marked before normalized added tokens are looked for.
	marksEarly bool
}

func loadSentencePiece(meta *gguf.Metadata, t *Tokenizer) (model, error) {
	m := &sentencePiece{
		ids:        make(map[string]int32, len(t.tokens)),
		prefix:     boolOr(meta, keySpacePrefix, true),
		marksEarly: boolOr(meta, keyNormalizesSpaces, false),
	}
	m.prepend, _ = meta.String(keyPrepend)
	var err error
	m.scores, err = readScores(meta, len(t.tokens))
	if err != nil {
		return nil, err
	}
	t.addBOS, t.leadingSpace = true, m.prefix
	t.doublesSpace = m.marksEarly && m.prefix && boolOr(meta, keyDoublesSpace, false)
	if m.marksEarly && m.prefix && m.prepend == "" && !t.doublesSpace {
		t.normalPrefix = spaceMark
	}
	for id, role := range []string{"unk", "bos", "eos"} {
		if _, named := t.roles[role]; !named && id < len(t.tokens) {
			t.roles[role] = int32(id)
		}
	}
	m.fallback = newByteFallback(t.tokens, t.roles["unk"])
	for id := range int32(len(t.tokens)) {
		token, kind := t.tokens[id], t.types[id]
		_, isByte := parseByteToken(token)
		if isByte || kind != typeNormal && kind != typeUserDefined || t.flags.has(id, unmerged) {
			continue
		}
		if t.flags.has(id, normalized) {
			token = m.normalize(t.content(id))
		}
		m.ids[token] = id
		m.pairs.addAll(token)
	}
	return m, nil
}

func readScores(meta *gguf.Metadata, tokens int) ([]float32, error) {
	scores, _ := meta.Floats(keyScores)
	if whole, ok := meta.Ints(keyScores); ok {
		for _, score := range whole {
			scores = append(scores, float32(score))
		}
	}
	if len(scores) < tokens {
		return nil, fmt.Errorf("%s has %d numbers for %d tokens", keyScores, len(scores), tokens)
	}
	return scores, nil
}

// parseByteToken reads a token such as <0x0A>.
func parseByteToken(token string) (byte, bool) {
	if len(token) != 6 || token[:3] != "<0x" || token[5] != '>' {
		return 0, false
	}
	value, err := strconv.ParseUint(token[3:5], 16, 8)
	return byte(value), err == nil
}

func markSpaces(text string) string { return strings.ReplaceAll(text, " ", spaceMark) }

func unmarkSpaces(text string) string { return strings.ReplaceAll(text, spaceMark, " ") }

// unmark returns the bytes that a token in SentencePiece's spelling stands for.
func unmark(token string) []byte {
	if b, ok := parseByteToken(token); ok {
		return []byte{b}
	}
	return []byte(unmarkSpaces(token))
}

func (m *sentencePiece) normalize(text string) string {
	if m.marksEarly {
		return markSpaces(text)
	}
	return text
}

func (m *sentencePiece) encode(w *work, text string, at place) error {
	text = markSpaces(text)
	if m.prefix && at != afterText {
		regardless := m.prepend == "" && at != afterDoubling || w.alwaysPrefix
		wanted := at == atStart || at == afterDoubling || m.prepend == prependAlways
		if regardless || wanted && !strings.HasPrefix(text, spaceMark) {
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
	w.mergeCharacters(word, m.ids, func(left, right symbol) (int32, float32) {
		if id, ok := m.ids[word[left.start:right.end]]; ok {
			return id, -m.scores[id]
		}
		return none, 0
	}, &m.fallback)
}

func (*sentencePiece) piece(token string) []byte { return unmark(token) }

// addedPiece is piece, because merges make user-defined tokens too.
func (*sentencePiece) addedPiece(token string) []byte { return unmark(token) }

func (m *sentencePiece) joins(before, after byte) bool {
	if after == ' ' {
		after = spaceMark[0]
	}
	return m.pairs.has(before, after)
}
