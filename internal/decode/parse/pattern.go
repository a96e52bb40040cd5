package parse

import (
	"regexp"
	"strings"
)

// A pattern is text as a template prints it, with a control byte in each place that varies. Models are less exact
// about white space than templates are, so it is optional wherever the pattern has some, and around brackets.
const (
	holeName  = "\x01" // the name of a tool on offer
	holeKey   = "\x02" // the name of an argument
	holeID    = "\x03" // a call's id
	holeCount = "\x04" // a call's number
	holeWord  = "\x05" // any word
	holeSkip  = "\x06" // anything up to the pattern's next tag
	lookahead = "\x07" // what follows must be there, but is not part of the match

	holes = holeName + holeKey + holeID + holeCount + holeWord + holeSkip + lookahead
	blank = " \t\r\n"
)

// maxMatch is the most text that one pattern takes. It bounds what the parser holds back and reads again.
const maxMatch = 1024

type status int

const (
	whole   status = iota
	partial        // the text ends before it can be told
	wrong
)

// found is what a pattern took.
type found struct {
	length    int
	name, key string
}

// match compares the start of a text with a pattern. names are the tools on offer.
func match(pattern, text string, names []string) (found, status) {
	f, s := matchAll(pattern, text[:min(len(text), maxMatch)], names)
	if s == partial && len(text) >= maxMatch {
		return f, wrong
	}
	return f, s
}

func matchAll(pattern, text string, names []string) (f found, s status) {
	rest, end := text, -1
	for i := range len(pattern) {
		want := pattern[i : i+1]
		switch {
		case want == lookahead:
			end = len(text) - len(rest)
			continue
		case isBlank(want[0]) && (i == 0 || !isWord(pattern[i-1]) || trim(pattern[i:]) != ""):
			continue
		case isBlank(want[0]):
			// A pattern that ends with a word and a space must not take the start of a longer word.
		case maySpace(pattern[:i], want[0]):
			rest = trimLeft(rest)
		}
		length := 1
		switch {
		case rest == "":
			return f, partial
		case want == holeName:
			length, s = matchName(rest, names)
			f.name = rest[:length]
		case want == holeSkip:
			length, s = skipTo(firstAtom(pattern[i+1:]), rest)
		case strings.Contains(holes, want):
			length, s = matchRun(rest, allowedIn(pattern, i))
			if want == holeKey {
				f.key = trim(rest[:length])
			}
		case rest[0] != want[0]:
			s = wrong
		}
		if s != whole {
			return f, s
		}
		rest = rest[length:]
	}
	f.length = len(text) - len(rest)
	if end >= 0 {
		f.length = end
	}
	return f, whole
}

// maySpace reports whether white space may stand between a part of a pattern and its next byte.
func maySpace(before string, next byte) bool {
	before = strings.TrimSuffix(before, lookahead)
	if before == "" {
		return false
	}
	last := before[len(before)-1]
	return strings.IndexByte(blank+">{[],:", last) >= 0 || strings.IndexByte("<{}[],:", next) >= 0
}

// matchName finds the longest of the names that the text begins with, as a whole word.
func matchName(text string, names []string) (length int, s status) {
	s = wrong
	for _, name := range names {
		if strings.HasPrefix(name, text) {
			return 0, partial
		}
		if len(name) > length && strings.HasPrefix(text, name) && !isName(text[len(name)]) {
			length, s = len(name), whole
		}
	}
	return length, s
}

func skipTo(tag, text string) (int, status) {
	if at := strings.Index(text, tag); at >= 0 {
		return at, whole
	}
	return 0, partial
}

// matchRun takes one or more allowed bytes.
func matchRun(text string, allowed func(byte) bool) (int, status) {
	length := 0
	for length < len(text) && allowed(text[length]) {
		length++
	}
	switch length {
	case len(text):
		return length, partial
	case 0:
		return 0, wrong
	}
	return length, whole
}

// allowedIn tells which bytes may fill the hole at an index of a pattern.
func allowedIn(pattern string, index int) func(byte) bool {
	switch pattern[index : index+1] {
	case holeCount:
		return isDigit
	case holeKey:
		next := trimLeft(pattern[index+1:])
		stops := `<>"'(){},` + next[:min(1, len(next))]
		return func(c byte) bool { return c >= ' ' && strings.IndexByte(stops, c) < 0 }
	}
	return isName
}

func isBlank(c byte) bool { return c == ' ' || c == '\n' || c == '\t' || c == '\r' }
func isDigit(c byte) bool { return '0' <= c && c <= '9' }
func isWord(c byte) bool  { return c == '_' || isDigit(c) || 'a' <= c|0x20 && c|0x20 <= 'z' }
func isName(c byte) bool  { return isWord(c) || c == '-' || c == '.' }

func trim(text string) string     { return strings.Trim(text, blank) }
func trimLeft(text string) string { return strings.TrimLeft(text, blank) }

// An atom is a tag, a word or one other character. Renderings are compared by atoms, so that <think> and
// <tool_call> have no common start.
const tagForm = `<[^<>\s\x00-\x08]+>|\[/?[A-Z][A-Z_ ]+\]`

var (
	atomForm = regexp.MustCompile(`(?s)` + tagForm + `|\w+|.`)
	anyTag   = regexp.MustCompile(tagForm)
)

func atoms(text string) []string { return atomForm.FindAllString(text, -1) }

// firstAtom returns the first atom that is not white space, or "".
func firstAtom(text string) string { return atomForm.FindString(trimLeft(text)) }

// lastAtom returns the last atom that is not white space, or "".
func lastAtom(text string) string {
	all := atoms(trim(text))
	if all == nil {
		return ""
	}
	return all[len(all)-1]
}

func isTag(atom string) bool { return len(atom) > 1 && (atom[0] == '<' || atom[0] == '[') }

// throughFirstTag returns a text up to the end of its first tag, or all of it.
func throughFirstTag(text string) string {
	if at := anyTag.FindStringIndex(text); at != nil {
		return text[:at[1]]
	}
	return text
}

// commonStart returns the atoms that both texts begin with.
func commonStart(a, b string) string {
	length, others := 0, atoms(b)
	for i, atom := range atoms(a) {
		if i == len(others) || atom != others[i] {
			break
		}
		length += len(atom)
	}
	return a[:length]
}
