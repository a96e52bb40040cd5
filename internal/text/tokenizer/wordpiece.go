package tokenizer

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"

	"github.com/zenlm/zq/gguf"
)

// maxWordLength is the number of characters past which BERT takes a word as unknown.
const maxWordLength = 100

// wordPiece is BERT's kind: each word is cut into the longest tokens that fit. In GGUF
// a token that starts a word has spaceMark before it, and one that goes on has nothing.
type wordPiece struct {
	ids                     map[string]int32
	unknown                 int32
	lowercase, stripAccents bool
}

func loadWordPiece(meta *gguf.Metadata, t *Tokenizer) (model, error) {
	m := &wordPiece{ids: make(map[string]int32, len(t.tokens)), lowercase: boolOr(meta, keyLowercase, true)}
	m.stripAccents = boolOr(meta, keyStripAccents, m.lowercase)
	for id, token := range t.tokens {
		if t.types[id] == typeNormal {
			m.ids[token] = int32(id)
		}
		for role, name := range usualNames[modelWordPiece] { // llama.cpp's converter names few of them
			if _, known := t.roles[role]; token == name && !known {
				t.roles[role] = int32(id)
			}
		}
	}
	var ok bool
	m.unknown, ok = t.Role("unk")
	if !ok {
		return nil, fmt.Errorf("the tokenizer is WordPiece, but %s is missing: convert the model again", keyUnknown)
	}
	t.addBOS, t.addEOS, t.leadingSpace = true, true, true
	return m, nil
}

// ideographs are each a word. The ranges are those of the tokenizers library.
var ideographs = &unicode.RangeTable{
	R16: []unicode.Range16{
		{Lo: 0x3400, Hi: 0x4dbf, Stride: 1},
		{Lo: 0x4e00, Hi: 0x9fff, Stride: 1},
		{Lo: 0xf900, Hi: 0xfaff, Stride: 1},
	},
	R32: []unicode.Range32{
		{Lo: 0x20000, Hi: 0x2a6df, Stride: 1},
		{Lo: 0x2a700, Hi: 0x2b81f, Stride: 1},
		{Lo: 0x2b920, Hi: 0x2ceaf, Stride: 1},
		{Lo: 0x2f800, Hi: 0x2fa1f, Stride: 1},
	},
}

// normalize does what BertNormalizer does.
func (m *wordPiece) normalize(text string) string {
	var spaced strings.Builder
	for _, r := range m.fold(text) {
		switch {
		case unicode.IsSpace(r):
			spaced.WriteByte(' ')
		case unicode.Is(ideographs, r):
			spaced.WriteString(" " + string(r) + " ")
		default:
			spaced.WriteRune(r)
		}
	}
	return spaced.String()
}

// fold drops control characters, and accents and case where the vocabulary has none.
func (m *wordPiece) fold(text string) string {
	text = strings.Map(func(r rune) rune {
		isControl := unicode.In(r, unicode.Cc, unicode.Cf, unicode.Co) && r != '\t' && r != '\n' && r != '\r'
		if r == utf8.RuneError || isControl {
			return -1
		}
		return r
	}, text)
	if m.stripAccents {
		text = strings.Map(func(r rune) rune {
			if unicode.Is(unicode.Mn, r) {
				return -1
			}
			return r
		}, norm.NFD.String(text))
	}
	if m.lowercase {
		text = lowercase(text)
	}
	return text
}

func (m *wordPiece) encode(w *work, text string, _ place) error {
	for field := range strings.FieldsSeq(m.fold(text)) {
		start := 0
		for at, r := range field {
			if unicode.In(r, unicode.P, ideographs) || r < utf8.RuneSelf && unicode.IsSymbol(r) {
				end := at + utf8.RuneLen(r)
				w.word(field[start:at], m.cut)
				w.word(field[at:end], m.cut)
				start = end
			}
		}
		w.word(field[start:], m.cut)
	}
	return nil
}

func (m *wordPiece) cut(w *work, word string) {
	if utf8.RuneCountInString(word) > maxWordLength {
		w.ids = append(w.ids, m.unknown)
		return
	}
	for first, mark := len(w.ids), spaceMark; word != ""; mark = "" {
		end := len(word)
		for end > 0 && lookup(m.ids, mark+word[:end]) == none {
			end--
		}
		if end == 0 {
			w.ids = append(w.ids[:first], m.unknown)
			return
		}
		w.ids, word = append(w.ids, m.ids[mark+word[:end]]), word[end:]
	}
}

func (*wordPiece) piece(token string) []byte {
	return []byte(strings.Replace(token, spaceMark, " ", 1))
}

// addedPiece gives the token a space, because it starts a word.
func (*wordPiece) addedPiece(token string) []byte { return []byte(" " + token) }

// checkpointSpelling returns an ordinary token as vocab.txt has it.
func checkpointSpelling(token string) string {
	if word, starts := strings.CutPrefix(token, spaceMark); starts {
		return word
	}
	return continuation + token
}

func (*wordPiece) joins(_, _ byte) bool { return false }
