package jinja

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

type tokenKind uint8

const (
	tokenEnd tokenKind = iota
	tokenName
	tokenNumber
	tokenString // text holds the value, with escapes read
	tokenSign
)

type token struct {
	kind tokenKind
	text string
}

// segment is a stretch of text, or the tokens of one tag.
type segment struct {
	opener byte // '{' for an expression, '%' for a statement, 0 for text
	text   string
	tokens []token
	line   int
}

var (
	tagStart   = regexp.MustCompile(`\{[{%#][-+]?`)
	rawStart   = regexp.MustCompile(`^\s*raw\s*(-%\}\s*|%\})`)
	rawEnd     = regexp.MustCompile(`\{%[-+]?\s*endraw\s*[-+]?%\}`)
	wordOrSign = regexp.MustCompile(`^(?:[A-Za-z_]\w*|\d+(?:_\d+)*(?:\.\d+)?(?:[eE][-+]?\d+)?|` +
		`\*\*|//|[=!<>]=|[-+*/%~<>=|.,:()\[\]{}])`)
)

// scan cuts a template into segments, with Jinja's trim_blocks and lstrip_blocks on.
func scan(source string) ([]segment, error) {
	source = strings.ReplaceAll(strings.ReplaceAll(source, "\r\n", "\n"), "\r", "\n")
	source = strings.TrimSuffix(source, "\n")
	var segments []segment
	line, counted := 1, 0
	// addText adds the text up to a tag, which may take white space from its end.
	addText := func(from, tag int) {
		text := source[from:tag]
		lineStart := strings.LastIndexByte(text, '\n') + 1
		switch opener := source[tag:min(tag+3, len(source))]; {
		case strings.HasSuffix(opener, "-"):
			text = strings.TrimRightFunc(text, isSpace)
		case opener == "" || opener[1] == '{' || strings.HasSuffix(opener, "+"):
		case (lineStart > 0 || from == 0 || source[from-1] == '\n') &&
			strings.TrimFunc(text[lineStart:], isSpace) == "":
			text = text[:lineStart]
		}
		if text != "" {
			segments = append(segments, segment{text: text})
		}
	}
	for at := 0; at < len(source); {
		found := tagStart.FindStringIndex(source[at:])
		if found == nil {
			addText(at, len(source))
			break
		}
		tag, inside := at+found[0], at+found[1]
		addText(at, tag)
		line, counted = line+strings.Count(source[counted:tag], "\n"), tag
		opener := source[tag+1]
		if opener == '#' {
			length := strings.Index(source[inside:], "#}")
			if length < 0 {
				return nil, fmt.Errorf("line %d: the comment is not closed", line)
			}
			at = inside + length + 2
		} else if raw := rawStart.FindString(source[inside:]); opener == '%' && raw != "" {
			inside += len(raw)
			found = rawEnd.FindStringIndex(source[inside:])
			if found == nil {
				return nil, fmt.Errorf("line %d: raw has no endraw", line)
			}
			addText(inside, inside+found[0])
			at = inside + found[1]
		} else {
			tokens, length, err := scanTag(source[inside:], opener)
			if err != nil {
				return nil, fmt.Errorf("line %d: %w", line, err)
			}
			segments, at = append(segments, segment{opener: opener, tokens: tokens, line: line}), inside+length
		}
		if mark := source[at-3]; mark == '-' && at-3 >= inside {
			at = len(source) - len(strings.TrimLeftFunc(source[at:], isSpace))
		} else if opener != '{' && mark != '+' && strings.HasPrefix(source[at:], "\n") {
			at++
		}
	}
	return segments, nil
}

// scanTag reads the tokens of a tag, and returns them with the length up to its end.
func scanTag(source string, opener byte) ([]token, int, error) {
	closer := "%}"
	if opener == '{' {
		closer = "}}"
	}
	var tokens []token
	braces := 0
	for rest := source; ; {
		rest = strings.TrimLeftFunc(rest, isSpace)
		for _, mark := range []string{"", "-", "+"} {
			if after, ok := strings.CutPrefix(rest, mark+closer); ok && braces == 0 {
				return tokens, len(source) - len(after), nil
			}
		}
		if rest == "" {
			return nil, 0, errors.New("the tag is not closed")
		}
		if rest[0] == '\'' || rest[0] == '"' {
			value, after, err := scanString(rest)
			if err != nil {
				return nil, 0, err
			}
			tokens, rest = append(tokens, token{tokenString, value}), after
			continue
		}
		word, kind := wordOrSign.FindString(rest), tokenSign
		switch {
		case word == "":
			return nil, 0, fmt.Errorf("unexpected %.1q", rest)
		case word == "{":
			braces++
		case word == "}":
			braces--
		case '0' <= word[0] && word[0] <= '9':
			kind = tokenNumber
		case word[0] == '_' || 'a' <= word[0]|0x20 && word[0]|0x20 <= 'z':
			kind = tokenName
		}
		tokens, rest = append(tokens, token{kind, word}), rest[len(word):]
	}
}

// scanString reads a Python string literal from the start of source.
func scanString(source string) (value, rest string, err error) {
	var text strings.Builder
	quote := source[0]
	for rest = source[1:]; rest != ""; {
		switch {
		case rest[0] == quote:
			return text.String(), rest[1:], nil
		case rest[0] != '\\' || len(rest) == 1:
		case rest[1] == '\n':
			rest = rest[2:]
			continue
		case rest[1] == '\'' || rest[1] == '"':
			rest = rest[1:]
		default:
			// An escape that Python does not know keeps its backslash.
			if r, _, after, err := strconv.UnquoteChar(rest, 0); err == nil {
				text.WriteRune(r)
				rest = after
				continue
			}
		}
		text.WriteByte(rest[0])
		rest = rest[1:]
	}
	return "", "", errors.New("a string is not closed")
}
