package tokenizer

import (
	"fmt"
	"iter"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// cutter returns the places, in order, at which one pattern cuts a text. A place may repeat.
type cutter func(text []rune) ([]int, error)

// splitter applies a rule's patterns in turn.
type splitter []cutter

// newSplitter compiles patterns. Those of the table take linear time, and need no time limit.
func newSplitter(patterns []string, limit time.Duration) (splitter, error) {
	var s splitter
	for _, pattern := range patterns {
		pattern, digits := linearForm(pattern)
		if pattern != "" {
			compiled, err := regexp2.Compile(pattern)
			if err != nil {
				return nil, err
			}
			compiled.MatchTimeout = limit
			s = append(s, atMatches(compiled))
		}
		if digits != nil {
			s = append(s, digits)
		}
	}
	return s, nil
}

// linearForm returns a pattern and a cutter to follow it, which together cut as the given pattern
// does. Either may be absent. As written, some patterns read a long run again from each of its characters.
func linearForm(pattern string) (string, cutter) {
	switch pattern {
	case trailingBlanks:
		return `(?<!\s)(?>\s+)\z`, nil
	case jais2Words + jais2Blanks:
		return jais2Words + `(?<![^\S\r\n])` + jais2Blanks, nil
	case patternExaoneMoE: // a repeated group takes memory for each turn
		return strings.Replace(pattern, exaoneWords, `\p{L}[\p{L}\p{M} ]*?(?![\p{L}\p{M}]| \p{L})`, 1), nil
	case patternHorizon:
		return strings.Replace(pattern, horizonLetter, `[\p{L}\p{M}\u200C\u200D]`, 1), nil
	case trainedKimi: // regexp2 has differences of classes, and no intersections
		return strings.ReplaceAll(pattern, `&&[^`, `-[`), nil
	case patternTekkenNum3:
		return strings.Replace(pattern, thousandsTekken, `\p{N}+`, 1), cutAfterThousands
	case afterThousands:
		return "", cutAfterThousands
	case beforeThousands:
		return "", cutBeforeThousands
	case thousandsOfWord:
		return "", cutThousandsOfWord
	}
	return pattern, nil
}

func atMatches(pattern *regexp2.Regexp) cutter {
	return func(text []rune) ([]int, error) {
		matches, err := pattern.FindAllRunesIndex(text, -1)
		cuts := make([]int, 0, 2*len(matches))
		for _, match := range matches {
			cuts = append(cuts, match...)
		}
		return cuts, err
	}
}

// runs yields the start and end of each run of characters of one class.
func runs(text []rune, in func(rune) bool) iter.Seq2[int, int] {
	return func(yield func(start, end int) bool) {
		for start := 0; start < len(text); start++ {
			end := start
			for end < len(text) && in(text[end]) {
				end++
			}
			if end > start && !yield(start, end) {
				return
			}
			start = end
		}
	}
}

// appendThousands appends the places from first to last that lie a multiple of three before last.
func appendThousands(cuts []int, first, last int) []int {
	for at := first + (last-first)%3; at <= last; at += 3 {
		cuts = append(cuts, at)
	}
	return cuts
}

func cutAfterThousands(text []rune) (cuts []int, _ error) {
	for start, end := range runs(text, unicode.IsNumber) {
		cuts = appendThousands(cuts, start+1, end)
	}
	return cuts, nil
}

func cutBeforeThousands(text []rune) (cuts []int, _ error) {
	for start, end := range runs(text, func(r rune) bool { return '0' <= r && r <= '9' }) {
		if end-start >= 3 {
			cuts = appendThousands(cuts, start, end-3)
		}
	}
	return cuts, nil
}

func cutThousandsOfWord(text []rune) (cuts []int, _ error) {
	for start, end := range runs(text, unicode.IsDigit) {
		if end == len(text) || !isWordCharacter(text[end]) {
			cuts = appendThousands(append(cuts, start), start, end)
		}
	}
	return cuts, nil
}

// isWordCharacter is \w as Unicode defines it.
func isWordCharacter(r rune) bool {
	return unicode.In(r, unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc,
		unicode.Other_Alphabetic, unicode.Join_Control)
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
	cuts, err := s[0](text)
	if err != nil {
		return fmt.Errorf("splitting text into words: %w", err)
	}
	done := 0
	for _, cut := range cuts {
		if err := s[1:].splitRunes(text[done:cut], emit); err != nil {
			return err
		}
		done = cut
	}
	return s[1:].splitRunes(text[done:], emit)
}
