package tokenizer

import (
	"fmt"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// splitter applies a rule's patterns. They come from the table and never from a
// file, and each takes linear time, so matching needs no time limit.
type splitter []*regexp2.Regexp

func newSplitter(patterns []string) splitter {
	s := make(splitter, len(patterns))
	for i, pattern := range patterns {
		s[i] = regexp2.MustCompile(pattern)
	}
	return s
}

// split calls emit with each word of text, in order.
func (s splitter) split(text string, emit func(word string)) error {
	at := 0
	return s.splitRunes([]rune(text), func(count int) {
		// An invalid byte is one rune in both walks.
		start := at
		for range count {
			_, size := utf8.DecodeRuneInString(text[at:])
			at += size
		}
		emit(text[start:at])
	})
}

// splitRunes calls emit with the length of each word.
func (s splitter) splitRunes(text []rune, emit func(count int)) error {
	if len(text) == 0 {
		return nil
	}
	if len(s) == 0 || len(text) == 1 {
		emit(len(text))
		return nil
	}
	matches, err := s[0].FindAllRunesIndex(text, -1)
	if err != nil {
		return fmt.Errorf("splitting text into words: %w", err)
	}
	done := 0
	for _, match := range matches {
		for _, end := range match {
			if err := s[1:].splitRunes(text[done:end], emit); err != nil {
				return err
			}
			done = end
		}
	}
	return s[1:].splitRunes(text[done:], emit)
}
