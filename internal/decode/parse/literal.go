package parse

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
)

// maxDepth limits how deep arguments and their schemas nest.
const maxDepth = 100

// literal turns one value into JSON as it comes. JSON passes through unchanged. It also takes what templates print
// and models write in its place: Python's literals, bare keys, trailing commas, and line breaks within strings.
type literal struct {
	// quote, if not empty, is a marker that stands on both sides of a string that has no escapes.
	quote string

	expects expectation
	closers []byte // of the lists and objects that are open
	within  string // the quote that ends the present string, or ""
	comma   []byte // with the white space after it; it is held back because it may be a trailing one
	json    []byte // what has been made, and not yet taken
}

type expectation int

const (
	aValue expectation = iota
	aKey
	aColon
	aComma // or a closing bracket
)

// literalOf returns the JSON of a text that is one value and nothing else.
func literalOf(text, quote string) (string, bool) {
	l := literal{quote: quote}
	rest, s := l.read(trim(text) + " ")
	return l.take(), s == whole && rest == " "
}

// take returns the JSON that has been made since it was last called.
func (l *literal) take() string {
	made := string(l.json)
	l.json = l.json[:0]
	return made
}

// read returns what it has not used of the text. After partial, that must be given again with what follows.
func (l *literal) read(text string) (rest string, s status) {
	for l.within != "" || l.expects != aComma || len(l.closers) > 0 {
		var length int
		switch {
		case text == "":
			return "", partial
		case l.within != "":
			length, s = l.readString(text)
		default:
			length, s = l.readToken(text)
		}
		if s != whole {
			return text, s
		}
		text = text[length:]
	}
	return text, whole
}

// write adds to the JSON, after any comma that was held back.
func (l *literal) write(text string) {
	l.json = append(append(l.json, l.comma...), text...)
	l.comma = l.comma[:0]
}

func (l *literal) readToken(text string) (int, status) {
	c, closer := text[0], byte(0)
	if len(l.closers) > 0 {
		closer = l.closers[len(l.closers)-1]
	}
	first := aValue
	if closer == '}' {
		first = aKey
	}
	switch {
	case isBlank(c) && len(l.comma) > 0:
		l.comma = append(l.comma, c)
	case isBlank(c):
		if closer != 0 {
			l.write(text[:1])
		}
	case c == closer && c != 0 && (l.expects == aComma || l.expects == first):
		l.comma = l.comma[:0]
		l.write(text[:1])
		l.closers, l.expects = l.closers[:len(l.closers)-1], aComma
	case c == ',' && l.expects == aComma:
		l.comma, l.expects = append(l.comma, c), first
	case c == ':' && l.expects == aColon:
		l.write(":")
		l.expects = aValue
	case l.expects == aComma || l.expects == aColon:
		return 0, wrong
	case c == '{' || c == '[':
		return l.open(c)
	default:
		return l.readScalar(text)
	}
	return 1, whole
}

func (l *literal) open(bracket byte) (int, status) {
	if l.expects != aValue || len(l.closers) == maxDepth {
		return 0, wrong
	}
	l.write(string(bracket))
	if bracket == '{' {
		l.closers, l.expects = append(l.closers, '}'), aKey
	} else {
		l.closers = append(l.closers, ']')
	}
	return 1, whole
}

var pythonWords = map[string]string{"True": "true", "False": "false", "None": "null"}

// readScalar reads a word, or the start of a string.
func (l *literal) readScalar(text string) (length int, s status) {
	switch {
	case l.quote != "" && strings.HasPrefix(text, l.quote):
		l.within, length = l.quote, len(l.quote)
		l.write(`"`)
	case strings.HasPrefix(l.quote, text):
		return 0, partial
	case text[0] == '"' || text[0] == '\'':
		l.within, length = text[:1], 1
		l.write(`"`)
	default:
		length, s = l.readWord(text)
	}
	switch {
	case s != whole:
	case l.expects == aKey:
		l.expects = aColon
	default:
		l.expects = aComma
	}
	return length, s
}

func (l *literal) readWord(text string) (int, status) {
	length, s := matchRun(text[:min(len(text), maxMatch)], func(c byte) bool {
		return isName(c) || c == '+' || l.expects == aKey && (c >= 0x80 || strings.IndexByte("$@/ ", c) >= 0)
	})
	word := text[:length]
	switch {
	case length == maxMatch:
		return 0, wrong
	case s != whole:
		return 0, s
	case l.expects == aKey:
		l.write(`"` + trim(word) + `"`)
	case pythonWords[word] != "":
		l.write(pythonWords[word])
	case json.Valid([]byte(word)):
		l.write(word)
	default:
		return 0, wrong
	}
	return length, whole
}

func (l *literal) readString(text string) (int, status) {
	switch {
	case strings.HasPrefix(text, l.within):
		length := len(l.within)
		l.within = ""
		l.write(`"`)
		return length, whole
	case strings.HasPrefix(l.within, text):
		return 0, partial
	case text[0] == '\\' && l.within != l.quote:
		return l.readEscape(text)
	}
	length := 1
	for length < len(text) && text[length] != l.within[0] && text[length] != '\\' {
		length++
	}
	l.write(escape(text[:length]))
	return length, whole
}

// escapeDigits says how many hexadecimal digits follow a backslash and a letter.
var escapeDigits = map[byte]int{'x': 2, 'u': 4, 'U': 8}

func (l *literal) readEscape(text string) (int, status) {
	if len(text) < 2 {
		return 0, partial
	}
	length := 2 + escapeDigits[text[1]]
	digits := text[2:min(length, len(text))]
	code, err := strconv.ParseUint("0"+digits, 16, 31)
	switch {
	case err != nil || strings.IndexByte(`"'\/bfnrtxuU`, text[1]) < 0:
		// As in Python, a backslash that begins no escape stands for itself.
		l.write(`\\`)
		return 1, whole
	case len(text) < length:
		return 0, partial
	case text[1] == '\'':
		l.write("'")
	case text[1] == 'x' || text[1] == 'U':
		l.write(escape(string(rune(code))))
	default:
		l.write(text[:length])
	}
	return length, whole
}

// escape spells text for the inside of a JSON string. It goes by bytes, so the text may be cut anywhere.
var escape = func() func(string) string {
	pairs := []string{`"`, `\"`, `\`, `\\`, "\n", `\n`, "\r", `\r`, "\t", `\t`}
	for c := range ' ' {
		pairs = append(pairs, string(c), fmt.Sprintf(`\u%04x`, c))
	}
	return strings.NewReplacer(pairs...).Replace
}()

func quoted(text string) string { return `"` + escape(text) + `"` }
