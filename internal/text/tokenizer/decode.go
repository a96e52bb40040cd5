package tokenizer

import (
	"strings"
	"unicode/utf8"
)

// Piece returns the bytes that a token stands for, which may be part of a
// character. A control token gives its spelling; an unused token, or an id outside
// the vocabulary, gives nothing.
func (t *Tokenizer) Piece(id int32) []byte {
	if !t.has(id) {
		return nil
	}
	switch t.types[id] {
	case typeUnused:
		return nil
	case typeControl, typeUnknown:
		return []byte(t.tokens[id])
	case typeUserDefined:
		return t.model.addedPiece(t.tokens[id])
	}
	return t.model.piece(t.tokens[id])
}

// Content returns the text that an added token is matched as, or "" for another token.
func (t *Tokenizer) Content(id int32) string {
	if !t.IsAdded(id) {
		return ""
	}
	return t.content(id)
}

// Decode returns what a Stream gives for ids. The space that SentencePiece puts
// before a text is kept, since ids may as well continue one.
func (t *Tokenizer) Decode(ids []int32) string {
	var text strings.Builder
	s := t.NewStream()
	for _, id := range ids {
		text.WriteString(s.Push(id))
	}
	return text.String() + s.Flush()
}

// DecodeText is Decode for the ids of a whole text: it drops the space that the model puts before one.
func (t *Tokenizer) DecodeText(ids []int32) string {
	text := t.Decode(ids)
	if t.leadingSpace {
		return strings.TrimPrefix(text, " ")
	}
	return text
}

// Stream turns tokens into text as they come, in whole characters. Each byte that
// can be no part of one becomes U+FFFD.
type Stream struct {
	t       *Tokenizer
	pending []byte // the start of a character
}

// NewStream returns an empty Stream.
func (t *Tokenizer) NewStream() *Stream { return &Stream{t: t} }

// Push returns the text that a token completes.
func (s *Stream) Push(id int32) string {
	s.pending = append(s.pending, s.t.Piece(id)...)
	end := 0
	for end < len(s.pending) && utf8.FullRune(s.pending[end:]) {
		_, size := utf8.DecodeRune(s.pending[end:])
		end += size
	}
	return s.take(end)
}

// Flush returns what is left of an unfinished character.
func (s *Stream) Flush() string { return s.take(len(s.pending)) }

func (s *Stream) take(count int) string {
	text := string(s.pending[:count])
	s.pending = s.pending[:copy(s.pending, s.pending[count:])]
	if !utf8.ValidString(text) {
		text = string([]rune(text))
	}
	return text
}
