package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/zenlm/zq/gguf"
)

// characterLevel is BPE whose words are made of characters, with byte tokens for those that have no token.
type characterLevel struct {
	bpe
	ids      map[string]int32
	fallback byteFallback
	// markStart puts a space before a text that has none.
	markStart bool
	// dropBlanks and lower are for modelWhitespace.
	dropBlanks, lower bool
}

func newCharacterLevel(meta *gguf.Metadata, t *Tokenizer, shared bpe, ids map[string]int32) *characterLevel {
	kind, _ := meta.String(keyModel)
	prepend, _ := meta.String(keyPrepend)
	m := &characterLevel{bpe: shared, ids: ids, markStart: prepend == prependFirst, dropBlanks: kind == modelWhitespace}
	m.lower = m.dropBlanks && boolOr(meta, keyLowercase, false)
	m.fallback = newByteFallback(t.tokens, none)
	if m.rule == ruleNamed("soprano") {
		m.fallback.unknown, _ = t.Role("unk")
	}
	m.findPairs(t.tokens, m.piece)
	return m
}

func (m *characterLevel) encode(w *work, text string, at place) error {
	text = m.normalize(text)
	if m.lower {
		text = strings.ToLower(text)
	}
	if m.rule.alphabet == markedCharacters {
		text = markSpaces(text)
	}
	if m.markStart && at == atStart && !strings.HasPrefix(text, spaceMark) {
		text = spaceMark + text
	}
	if m.rule.markLines {
		text = markLines(text, at)
	}
	merge := m.merge
	return m.splitter.split(text, func(word string) {
		if !m.dropBlanks || strings.TrimFunc(word, unicode.IsSpace) != "" {
			w.word(word, merge)
		}
	})
}

// markLines puts spaceMark at the start of each line that has text, but no such start.
func markLines(text string, at place) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		goesOn := i == 0 && at == afterText
		if line != "" && !goesOn && !strings.HasPrefix(line, spaceMark) {
			lines[i] = spaceMark + line
		}
	}
	return strings.Join(lines, "\n")
}

func (m *characterLevel) merge(w *work, word string) {
	if id, ok := m.ids[word]; ok && m.rule.wholeNewlines && strings.Trim(word, "\n") == "" {
		w.ids = append(w.ids, id)
		return
	}
	w.mergeCharacters(word, m.ids, m.pair, &m.fallback)
}

func (m *characterLevel) piece(token string) []byte {
	if _, isByte := parseByteToken(token); isByte || m.rule.alphabet == markedCharacters {
		return unmark(token)
	}
	return []byte(token)
}

func (*characterLevel) addedPiece(token string) []byte { return []byte(token) }

// joins cannot go by the bytes of a text that is yet to be put in lower case.
func (m *characterLevel) joins(before, after byte) bool {
	if m.lower {
		return after > ' '
	}
	return m.spans(after) && m.pairs.has(before, after)
}

// mergeCharacters appends the ids of a word whose first symbols are its characters.
func (w *work) mergeCharacters(word string, ids map[string]int32, pair pairing, fallback *byteFallback) {
	w.merger.reset()
	for at := 0; at < len(word); {
		_, size := utf8.DecodeRuneInString(word[at:])
		w.merger.add(lookup(ids, word[at:at+size]), at, at+size)
		at += size
	}
	for _, s := range w.merger.merge(pair) {
		if s.id != none {
			w.ids = append(w.ids, s.id)
		} else {
			w.ids = fallback.append(w.ids, word[s.start:s.end])
		}
	}
}

// byteFallback has the tokens for a character that has none of its own. Any may be absent.
type byteFallback struct {
	bytes   [256]int32
	unknown int32
}

func newByteFallback(tokens []string, unknown int32) byteFallback {
	f := byteFallback{unknown: unknown}
	for b := range f.bytes {
		f.bytes[b] = none
	}
	for id, token := range tokens {
		if b, ok := parseByteToken(token); ok {
			f.bytes[b] = int32(id)
		}
	}
	return f
}

// append spells a character in byte tokens, or else as the unknown token.
func (f *byteFallback) append(ids []int32, character string) []int32 {
	first := len(ids)
	for i := range len(character) {
		id := f.bytes[character[i]]
		switch {
		case id != none:
			ids = append(ids, id)
		case f.unknown != none:
			return append(ids[:first], f.unknown)
		}
	}
	return ids
}
