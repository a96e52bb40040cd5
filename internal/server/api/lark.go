package api

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// A custom tool's input is a string among a call's arguments, so a JSON Schema can hold it only to a pattern.
// This file turns a Lark grammar without recursion, such as those of Codex, into one.

const (
	maxLarkBytes   = 32 << 10
	maxLarkPattern = 64 << 10
	maxLarkDepth   = 64
)

var (
	larkToken = regexp.MustCompile(`^(?://.*|#.*|\s+|"(?:\\.|[^"\\\n])*"i?|/(?:\\.|[^/\\\n])+/[a-z]*|` +
		`%?\w+|->|\.\.|\{\d*,?\d*\}|[:|()\[\]?*+~.!,])`)
	larkName = regexp.MustCompile(`^[A-Za-z_]\w*$`)
)

// larkCommon has the terminals of Lark's module "common".
var larkCommon = map[string]string{
	"DIGIT": `[0-9]`, "HEXDIGIT": `[0-9a-fA-F]`, "INT": `[0-9]+`, "SIGNED_INT": `[+-]?[0-9]+`,
	"NUMBER": larkNumber, "SIGNED_NUMBER": `[+-]?` + larkNumber, "ESCAPED_STRING": `"(?:[^"\\\n]|\\.)*"`,
	"LCASE_LETTER": `[a-z]`, "UCASE_LETTER": `[A-Z]`, "LETTER": `[a-zA-Z]`, "WORD": `[a-zA-Z]+`,
	"CNAME": `[a-zA-Z_][a-zA-Z0-9_]*`, "WS_INLINE": `[ \t]+`, "WS": `[ \t\f\r\n]+`,
	"CR": `\r`, "LF": `\n`, "NEWLINE": `(?:\r?\n)+`,
}

const larkNumber = `(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?`

// lark translates a grammar. The first error is kept, and ends the work.
type lark struct {
	rules map[string][]string // as tokens
	// patterns has each rule that is translated, and open those that are being so.
	patterns map[string]string
	open     map[string]bool
	ignored  []string
	// gap is the pattern of what may come before each terminal.
	gap         string
	depth, work int
	err         error
}

// larkPattern returns a regular expression for the texts of a Lark grammar.
func larkPattern(source string) (string, error) {
	if len(source) > maxLarkBytes {
		return "", fmt.Errorf("it is longer than %d bytes", maxLarkBytes)
	}
	l := &lark{rules: map[string][]string{}, patterns: map[string]string{}, open: map[string]bool{}}
	for _, statement := range l.statements(source) {
		l.define(statement)
	}
	if l.ignored != nil {
		l.gap = l.whole(l.ignored[1:], true) + "*"
	}
	pattern := l.rule("start") + l.gap
	return pattern, l.err
}

func (l *lark) fail(format string, args ...any) {
	if l.err == nil {
		l.err = fmt.Errorf(format, args...)
	}
}

// statements returns the tokens of each line, with those of the lines after it that begin with a bar.
func (l *lark) statements(source string) (statements [][]string) {
	for line := range strings.Lines(source) {
		var tokens []string
		for line != "" {
			token := larkToken.FindString(line)
			if token == "" {
				l.fail("%.20q is not Lark", line)
				return nil
			}
			line = line[len(token):]
			if strings.TrimSpace(token) != "" && !strings.HasPrefix(token, "//") && token[0] != '#' {
				tokens = append(tokens, token)
			}
		}
		switch last := len(statements) - 1; {
		case tokens == nil:
		case tokens[0] == "|" && last >= 0:
			statements[last] = append(statements[last], tokens...)
		default:
			statements = append(statements, tokens)
		}
	}
	return statements
}

func (l *lark) define(tokens []string) {
	if tokens[0] == "?" || tokens[0] == "!" { // These shape only the parse tree.
		tokens = tokens[1:]
	}
	switch {
	case len(tokens) >= 2 && tokens[0] == "%ignore":
		l.ignored = append(append(l.ignored, "|"), tokens[1:]...)
	case len(tokens) >= 4 && tokens[0] == "%import" && tokens[1] == "common":
		for i, token := range tokens {
			if token == "->" && i+1 < len(tokens) {
				l.rules[tokens[i+1]] = tokens[i-1 : i]
			}
		}
	case len(tokens) >= 2 && tokens[1] == ":":
		l.rules[tokens[0]] = tokens[2:]
	case len(tokens) >= 4 && tokens[1] == "." && tokens[3] == ":": // A priority only picks among parses.
		l.rules[tokens[0]] = tokens[4:]
	default:
		l.fail("%.40q is neither a rule, %%ignore nor %%import common", strings.Join(tokens, " "))
	}
}

func isTerminal(name string) bool { return name == strings.ToUpper(name) }

func (l *lark) rule(name string) string {
	if pattern, done := l.patterns[name]; done {
		return pattern
	}
	tokens, defined := l.rules[name]
	if pattern, common := larkCommon[name]; common && !defined {
		return "(?:" + pattern + ")"
	}
	switch {
	case !defined:
		l.fail("it has no rule %.40s", name)
	case l.open[name]:
		l.fail("the rule %.40s refers to itself, and only grammars without recursion can be", name)
	default:
		l.open[name] = true
		l.patterns[name] = l.whole(tokens, isTerminal(name))
	}
	return l.patterns[name]
}

// whole translates the right side of a rule. Within a terminal, nothing is ignored.
func (l *lark) whole(tokens []string, terminal bool) string {
	pattern, rest := l.choices(tokens, terminal)
	if len(rest) > 0 {
		l.fail("it has a stray %s", rest[0])
	}
	return pattern
}

// choices translates up to a closing bracket, and returns a group.
func (l *lark) choices(tokens []string, terminal bool) (pattern string, rest []string) {
	l.depth++
	defer func() { l.depth-- }()
	if l.depth > maxLarkDepth {
		l.fail("it nests more than %d deep", maxLarkDepth)
	}
	var group strings.Builder
	for l.err == nil && len(tokens) > 0 && tokens[0] != ")" && tokens[0] != "]" {
		var piece string
		switch tokens[0] {
		case "|":
			piece, tokens = "|", tokens[1:]
		case "->": // An alias names a node of the parse tree.
			tokens = tokens[min(2, len(tokens)):]
		default:
			piece, tokens = l.atom(tokens, terminal)
			piece, tokens = repeated(piece, tokens)
		}
		group.WriteString(piece)
		l.work += len(piece)
		if group.Len() > maxLarkPattern || l.work > 16*maxLarkPattern {
			l.fail("it expands to more than %d bytes", maxLarkPattern)
		}
	}
	return "(?:" + group.String() + ")", tokens
}

// repeated adds the repetition that follows an atom, if one does.
func repeated(atom string, tokens []string) (pattern string, rest []string) {
	switch {
	case len(tokens) >= 4 && tokens[0] == "~" && tokens[2] == "..":
		return atom + "{" + tokens[1] + "," + tokens[3] + "}", tokens[4:]
	case len(tokens) >= 2 && tokens[0] == "~":
		return atom + "{" + tokens[1] + "}", tokens[2:]
	case len(tokens) >= 1 && strings.ContainsAny(tokens[0][:1], "?*+{"):
		return atom + strings.Replace(tokens[0], "{,", "{0,", 1), tokens[1:]
	}
	return atom, tokens
}

// atom translates the atom at the start of tokens, and returns a group.
func (l *lark) atom(tokens []string, terminal bool) (pattern string, rest []string) {
	first, rest := tokens[0], tokens[1:]
	switch {
	case first == "(" || first == "[":
		pattern, rest = l.choices(rest, terminal)
		if len(rest) == 0 || first+rest[0] != "()" && first+rest[0] != "[]" {
			l.fail("a %s is not closed", first)
			return "", nil
		}
		if first == "[" {
			pattern = "(?:" + pattern + "?)"
		}
		return pattern, rest[1:]
	case larkName.MatchString(first) && !isTerminal(first):
		return l.rule(first), rest
	case larkName.MatchString(first):
		pattern = l.rule(first)
	case first[0] == '"' && len(rest) >= 2 && rest[0] == "..":
		pattern, rest = "["+l.literal(first)+"-"+l.literal(rest[1])+"]", rest[2:]
	case first[0] == '"':
		pattern = l.literal(first)
	case first[0] == '/' && strings.HasSuffix(first, "/"):
		pattern = "(?:" + first[1:len(first)-1] + ")"
	default:
		l.fail("%.40s is out of place, or has flags", first)
	}
	if !terminal {
		pattern = l.gap + pattern
	}
	return "(?:" + pattern + ")", rest
}

func (l *lark) literal(quoted string) string {
	text, err := strconv.Unquote(strings.TrimSuffix(quoted, "i"))
	if err != nil {
		l.fail("%.40s is no string", quoted)
	}
	var pattern strings.Builder
	for _, r := range text {
		lower, upper := strings.ToLower(string(r)), strings.ToUpper(string(r))
		if strings.HasSuffix(quoted, "i") && lower != upper {
			pattern.WriteString("[" + lower + upper + "]")
		} else {
			pattern.WriteString(regexp.QuoteMeta(string(r)))
		}
	}
	return pattern.String()
}
