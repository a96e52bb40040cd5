package grammar

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// Nearly all tokens are plain: short runs of the characters that stand for themselves in a JSON string. Within a string
// they are allowed or not by their length alone, and the vocabulary has a mask ready for each length.

const (
	// longestPlain is the most characters of a plain token.
	longestPlain = 24
	// maxPlainStates limits the states that are looked at before the plain tokens are walked one by one.
	maxPlainStates = 256
)

// plainLength returns the characters of a plain token, and 0 for any other.
func plainLength(piece string) int {
	special := func(r rune) bool {
		return r < ' ' || r == '"' || r == '\\' || r == 0x7f || r == '\u2028' || r == '\u2029'
	}
	length := utf8.RuneCountInString(piece)
	if length > longestPlain || !utf8.ValidString(piece) || strings.ContainsFunc(piece, special) {
		return 0
	}
	return length
}

// plainForms are the plain characters, as the first and the last value of each of their bytes.
var plainForms = []string{
	" !", "#[", "]~", "\xc2\xdf\x80\xbf", "\xe0\xe0\xa0\xbf\x80\xbf", "\xe1\xe1\x80\xbf\x80\xbf",
	"\xe2\xe2\x80\x80\x80\xa7", "\xe2\xe2\x80\x80\xaa\xbf", "\xe2\xe2\x81\xbf\x80\xbf", "\xe3\xec\x80\xbf\x80\xbf",
	"\xed\xed\x80\x9f\x80\xbf", "\xee\xef\x80\xbf\x80\xbf",
	"\xf0\xf0\x90\xbf\x80\xbf\x80\xbf", "\xf1\xf3\x80\xbf\x80\xbf\x80\xbf", "\xf4\xf4\x80\x8f\x80\xbf\x80\xbf",
}

// afterPlain returns the states to which the plain characters lead, which may include dead. It stops at the first sign
// that they are not all allowed or all refused, and then returns unsure among them.
func (a *automaton) afterPlain(start state) []state {
	if known, ok := a.plain[start]; ok {
		return known
	}
	var ends []state
	for _, form := range plainForms {
		states := []state{start}
		for ; form != ""; form = form[2:] {
			states = a.afterBytes(states, form[0], form[1])
		}
		ends = append(ends, states...)
		slices.Sort(ends)
		ends = slices.Compact(ends)
		if ends[0] < firstState && len(ends) > 1 {
			ends = []state{unsure}
			break
		}
	}
	a.plain[start] = ends
	return ends
}

func (a *automaton) afterBytes(states []state, low, high byte) []state {
	var ends []state
	for _, s := range states {
		a.table.Meter.Spend(4)
		if s < firstState {
			ends = append(ends, s)
			continue
		}
		for c := low; c <= high; c++ {
			if next := a.next(s, c); !slices.Contains(ends, next) {
				ends = append(ends, next)
			}
		}
	}
	return ends
}

// plainLimit reports whether a state allows all plain tokens up to some length and no others.
func (a *automaton) plainLimit(start state) (length int, ok bool) {
	states, looked := []state{start}, 0
	for length = range longestPlain {
		var ends []state
		for _, s := range states {
			if a.plain[s] == nil {
				looked++
			}
			if looked > maxPlainStates {
				return 0, false
			}
			ends = append(ends, a.afterPlain(s)...)
		}
		slices.Sort(ends)
		ends = slices.Compact(ends)
		switch {
		case ends[0] < firstState:
			return length, len(ends) == 1 && ends[0] == dead
		case slices.Equal(ends, states):
			return longestPlain, true
		case len(ends) > maxPlainStates:
			return 0, false
		}
		states = ends
	}
	return longestPlain, true
}
