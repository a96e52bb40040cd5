package tokenizer

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/zenlm/zq/gguf"
)

// maxPieceBytes limits a Unigram token, since each length up to the longest is tried at each place.
// Real ones have at most 16 characters.
const maxPieceBytes = 512

// unknownPenalty is how far a character without a token scores below the rarest token.
const unknownPenalty = 10

// unigram is SentencePiece's other kind, which T5 and XLM-RoBERTa have. Each token has a log probability,
// and a text gets the tokens whose sum is greatest.
type unigram struct {
	ids          map[string]int32
	scores       []float32
	longest      [256]int // the most bytes in a token, by its first
	unknown      int32
	unknownScore float64
	characters   characterMap
	// prefix puts a space before a text, and collapse leaves just one before each word.
	prefix, collapse bool
	// trained is the value of keyTrainedSplit: the text is prepared as the tokenizers library does it.
	trained bool
	// spansWords says that a token may have a space after its start, so that words cannot be cut alone.
	spansWords bool
}

func loadUnigram(meta *gguf.Metadata, t *Tokenizer) (model, error) {
	m := &unigram{
		ids: make(map[string]int32, len(t.tokens)), prefix: boolOr(meta, keySpacePrefix, false),
		collapse: boolOr(meta, keyCollapseSpaces, false), trained: boolOr(meta, keyTrainedSplit, false),
	}
	var err error
	m.scores, err = readScores(meta, len(t.tokens))
	if err != nil {
		return nil, err
	}
	m.characters, err = parseCharacterMap(byteList(meta, keyCharacterMap))
	if err != nil {
		return nil, fmt.Errorf("%s cannot be read, as %w: convert the model again", keyCharacterMap, err)
	}
	if id := slices.Index(t.types, typeUnknown); id >= 0 && lookup(t.roles, "unk") == none {
		t.roles["unk"] = int32(id)
	}
	m.unknown = lookup(t.roles, "unk")
	if m.unknown == none {
		return nil, fmt.Errorf("the tokenizer is Unigram, but %s is missing: convert the model again", keyUnknown)
	}
	t.leadingSpace = m.prefix || m.collapse
	t.addEOS = boolOr(meta, keyAddEOS, true)
	return m, m.index(t)
}

// index takes the tokens that plain text may become.
func (m *unigram) index(t *Tokenizer) error {
	var least float32
	for id := range int32(len(t.tokens)) {
		token, kind := t.tokens[id], t.types[id]
		if token == "" || kind != typeNormal && kind != typeUserDefined || t.flags.has(id, unmerged) {
			continue
		}
		if len(token) > maxPieceBytes {
			if kind == typeUserDefined { // it is matched whole
				continue
			}
			return fmt.Errorf("token %d has %d bytes, and a Unigram token may have up to %d",
				id, len(token), maxPieceBytes)
		}
		m.ids[token] = id
		m.longest[token[0]] = max(m.longest[token[0]], len(token))
		m.spansWords = m.spansWords || !m.trained && strings.Contains(token[1:], spaceMark)
		if kind == typeNormal {
			least = min(least, m.scores[id])
		}
	}
	m.unknownScore = float64(least) - unknownPenalty
	return nil
}

// byteList reads an array of bytes, which converters store with or without a sign.
func byteList(meta *gguf.Metadata, key string) []byte {
	values, _ := meta.Ints(key)
	data := make([]byte, len(values))
	for i, value := range values {
		data[i] = byte(value)
	}
	return data
}

func (m *unigram) normalize(text string) string {
	if m.trained {
		return m.characters.replaceGraphemes(text)
	}
	return m.characters.replaceLongest(text)
}

func (m *unigram) isBlank(r rune) bool {
	return r == ' ' || m.trained && m.collapse && unicode.IsSpace(r)
}

// mark spells a normalized text's spaces, and adds or drops those that the settings ask for.
func (m *unigram) mark(text string, at place) string {
	switch {
	case m.collapse:
		var marked strings.Builder
		for word := range strings.FieldsFuncSeq(text, m.isBlank) {
			if !m.trained || !strings.HasPrefix(word, spaceMark) {
				marked.WriteString(spaceMark)
			}
			marked.WriteString(word)
		}
		return marked.String()
	case !m.prefix || at == afterText || text == "":
		return markSpaces(text)
	case m.trained:
		return spaceMark + strings.TrimPrefix(markSpaces(text), spaceMark)
	case strings.Trim(text, " ") == "": // llama.cpp's space goes before the first word
		return markSpaces(text)
	}
	return spaceMark + markSpaces(text)
}

func (m *unigram) encode(w *work, text string, at place) error {
	if !w.normalized {
		text = m.normalize(text)
	}
	text = m.mark(text, at)
	cut := m.cut
	for text != "" {
		end := len(text)
		if next := strings.Index(text[1:], spaceMark); next >= 0 && !m.spansWords {
			end = 1 + next
		}
		w.word(text[:end], cut)
		text = text[end:]
	}
	return nil
}

// ending is the best way to cut a word up to some byte: its score, and its last token with that token's start.
type ending struct {
	score     float64
	id, start int32
}

// cut appends the likeliest tokens of a word, which the Viterbi algorithm finds.
func (m *unigram) cut(w *work, word string) {
	best := slices.Repeat([]ending{{id: none}}, len(word)+1)
	offer := func(start, end int, id int32, score float64) {
		score += best[start].score
		if best[end].id == none || score > best[end].score {
			best[end] = ending{score, id, int32(start)}
		}
	}
	for start, size := 0, 0; start < len(word); start += size {
		_, size = utf8.DecodeRuneInString(word[start:])
		if lookup(m.ids, word[start:start+size]) == none {
			offer(start, start+size, m.unknown, m.unknownScore)
		}
		for end := start + size; end <= min(len(word), start+m.longest[word[start]]); end++ {
			if end < len(word) && end > start+size && !utf8.RuneStart(word[end]) {
				continue
			}
			if id, ok := m.ids[word[start:end]]; ok {
				offer(start, end, id, float64(m.scores[id]))
			}
		}
	}
	first := len(w.ids)
	for end := len(word); end > 0; end = int(best[end].start) {
		// A run of unknown characters is one token.
		if id := best[end].id; id != m.unknown || len(w.ids) == first || w.ids[len(w.ids)-1] != id {
			w.ids = append(w.ids, id)
		}
	}
	slices.Reverse(w.ids[first:])
}

func (*unigram) piece(token string) []byte { return []byte(unmarkSpaces(token)) }

func (*unigram) addedPiece(token string) []byte { return []byte(unmarkSpaces(token)) }

// joins allows a cut only where a word ends.
func (m *unigram) joins(_, after byte) bool {
	if m.spansWords || after > ' ' {
		return true
	}
	replaced, _ := utf8.DecodeRuneInString(m.normalize(string(rune(after))))
	return !m.isBlank(replaced)
}
