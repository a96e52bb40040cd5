package parse

import (
	"strings"
	"unicode/utf8"
)

// untilStop returns the whole characters that are now certain to come before any stop string.
func (p *Parser) untilStop(text string, end bool) string {
	text = p.unstopped + text
	cut, finish := len(text), len(text)+1
	for _, stop := range p.stop {
		// The first to be complete counts.
		at := strings.Index(text, stop)
		if at >= 0 && at+len(stop) < finish {
			cut, finish, p.Stopped = at, at+len(stop), stop
		}
	}
	if p.Stopped == "" && !end {
		cut = wholeCharacters(text[:cut-overlap(text, p.stop)])
	}
	p.unstopped = text[cut:]
	return text[:cut]
}

// overlap returns the length of the longest end of text that begins one of the stop strings.
func overlap(text string, stops []string) (longest int) {
	for _, stop := range stops {
		for count := min(len(stop)-1, len(text)); count > longest; count-- {
			if strings.HasSuffix(text, stop[:count]) {
				longest = count
			}
		}
	}
	return longest
}

// wholeCharacters returns the length of text without an unfinished character at its end.
func wholeCharacters(text string) int {
	for at := len(text) - 1; at >= 0 && at > len(text)-utf8.UTFMax; at-- {
		if utf8.RuneStart(text[at]) && !utf8.FullRuneInString(text[at:]) {
			return at
		}
	}
	return len(text)
}
