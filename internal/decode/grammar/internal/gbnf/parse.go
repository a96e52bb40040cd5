// Package gbnf reads llama.cpp's notation for grammars.
package gbnf

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

const maxGroupDepth = 256

// Vocabulary finds the tokens that a grammar names.
type Vocabulary interface {
	// Lookup returns the token that is spelled so.
	Lookup(text string) (id int32, ok bool)
	// Size returns the number of tokens.
	Size() int
	// Written returns the ids of the tokens that have a text in an answer.
	Written() regular.Class
}

type parser struct {
	t            *term.Table
	vocabulary   Vocabulary
	source, rest string
	depth        int
	rules        map[string]*node
	// nodes are all that were made, in order.
	nodes []*node
}

// Compile returns the term of a grammar's rule root. It fails on a grammar that is wrong or matches nothing.
func Compile(t *term.Table, source string, vocabulary Vocabulary) *term.Term {
	t.Meter.Spend(len(source))
	p := &parser{t: t, vocabulary: vocabulary, source: source, rest: source, rules: map[string]*node{}}
	if !utf8.ValidString(source) {
		work.Fail("the grammar is not UTF-8")
	}
	for p.space(true); p.rest != ""; p.space(true) {
		p.rule()
	}
	return link(t, p.rules["root"], p.nodes)
}

func (p *parser) fail(format string, args ...any) {
	line := 1 + strings.Count(p.source[:len(p.source)-len(p.rest)], "\n")
	near, _, _ := strings.Cut(p.rest, "\n")
	work.Fail("line %d of the grammar, at %.30q: %s", line, near, fmt.Sprintf(format, args...))
}

func (p *parser) at(prefix string) bool { return strings.HasPrefix(p.rest, prefix) }

// take passes over a text if it comes next.
func (p *parser) take(prefix string) (taken bool) {
	p.rest, taken = strings.CutPrefix(p.rest, prefix)
	return taken
}

func (p *parser) expect(text string) {
	if !p.take(text) {
		p.fail("%s is expected", text)
	}
}

// run passes over the characters of a set that come next, and returns them.
func (p *parser) run(set string) string {
	before := p.rest
	p.rest = strings.TrimLeft(p.rest, set)
	return before[:len(before)-len(p.rest)]
}

const (
	digits    = "0123456789"
	nameChars = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-" + digits
)

// space passes over blanks and comments. Outside a group, the end of a line ends the rule.
func (p *parser) space(newlines bool) {
	blanks := " \t"
	if newlines {
		blanks += "\r\n"
	}
	for p.run(blanks); p.at("#"); p.run(blanks) {
		p.rest = strings.TrimLeftFunc(p.rest, func(r rune) bool { return r != '\r' && r != '\n' })
	}
}

func (p *parser) add(n node) *node {
	p.t.Meter.Spend(work.Node / 2)
	p.nodes = append(p.nodes, &n)
	return &n
}

func (p *parser) terminal(e *term.Term) *node { return p.add(node{kind: terminal, term: e}) }

func (p *parser) named(name string) *node {
	if p.rules[name] == nil {
		p.rules[name] = p.add(node{kind: rule, name: name})
	}
	return p.rules[name]
}

func (p *parser) rule() {
	name := p.run(nameChars)
	if name == "" {
		p.fail("a rule's name is expected, of letters, digits and dashes")
	}
	p.space(false)
	p.expect("::=")
	p.space(true)
	// As in llama.cpp, the last definition of a name holds.
	defined := p.named(name)
	defined.parts = []*node{p.alternatives()}
	if p.rest != "" && !p.at("\n") && !p.at("\r") {
		p.fail("the end of the line is expected")
	}
}

func (p *parser) alternatives() *node {
	choices := []*node{p.sequence()}
	for p.take("|") {
		p.space(true)
		choices = append(choices, p.sequence())
	}
	return p.add(node{kind: choice, parts: choices})
}

func (p *parser) sequence() *node {
	var items []*node
	for item := p.item(); item != nil; item = p.item() {
		p.space(p.depth > 0)
		for p.at("*") || p.at("+") || p.at("?") || p.at("{") {
			least, most := p.counts()
			item = p.add(node{kind: repeat, parts: []*node{item}, least: least, most: most})
			p.space(p.depth > 0)
		}
		items = append(items, item)
	}
	return p.add(node{kind: sequence, parts: items})
}

func (p *parser) counts() (least, most int) {
	switch {
	case p.take("*"):
		return 0, term.Unbounded
	case p.take("+"):
		return 1, term.Unbounded
	case p.take("?"):
		return 0, 1
	}
	p.expect("{")
	p.space(p.depth > 0)
	least = p.number()
	most = least
	p.space(p.depth > 0)
	if p.take(",") {
		p.space(p.depth > 0)
		most = term.Unbounded
		if !p.at("}") {
			most = p.number()
			p.space(p.depth > 0)
		}
	}
	if least > most {
		p.fail("the counts %d and %d are out of order", least, most)
	}
	p.expect("}")
	return least, most
}

func (p *parser) number() int {
	n, err := strconv.ParseInt(p.run(digits), 10, 31)
	if err != nil {
		p.fail("a number below 2^30 is expected")
	}
	return int(n)
}

// item returns nil if none comes next.
func (p *parser) item() *node {
	switch {
	case p.take(`"`):
		return p.terminal(p.literal())
	case p.take("["):
		return p.terminal(p.t.Char(p.class()))
	case p.take("."):
		return p.terminal(p.t.Char(regular.Scalars))
	case p.at("<"):
		return p.terminal(p.t.Token(&term.Tokens{IDs: p.tokens()}))
	case p.take("!"):
		others := p.tokens().Outside(p.vocabulary.Written())
		return p.terminal(p.t.Token(&term.Tokens{IDs: others}))
	case p.take("("):
		p.depth++
		if p.depth > maxGroupDepth {
			p.fail("groups nest more than %d deep", maxGroupDepth)
		}
		p.space(true)
		group := p.alternatives()
		p.expect(")")
		p.depth--
		return group
	}
	name := p.run(nameChars)
	if name == "" {
		return nil
	}
	return p.named(name)
}

func (p *parser) literal() *term.Term {
	var text []byte
	for !p.take(`"`) {
		r := p.char()
		if !utf8.ValidRune(r) {
			p.fail("U+%04X is no character", r)
		}
		text = utf8.AppendRune(text, r)
	}
	return p.t.Text(string(text))
}

func (p *parser) class() regular.Class {
	negated := p.take("^")
	var ranges []regular.Range
	for !p.take("]") {
		low := p.char()
		high := low
		if !p.at("-]") && p.take("-") {
			high = p.char()
		}
		ranges = append(ranges, regular.Range{Low: low, High: min(high, unicode.MaxRune)})
	}
	if negated {
		return regular.NewClass(ranges...).Complement()
	}
	return regular.NewClass(ranges...)
}

var (
	escapes    = map[rune]rune{'t': '\t', 'r': '\r', 'n': '\n', '\\': '\\', '"': '"', '[': '[', ']': ']', '-': '-'}
	numberForm = regexp.MustCompile(`^\\(?:x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8})`)
)

func (p *parser) char() rune {
	if p.rest == "" {
		p.fail("the grammar ends within quotes or brackets")
	}
	if !p.at(`\`) {
		r, size := utf8.DecodeRuneInString(p.rest)
		p.rest = p.rest[size:]
		return r
	}
	if form := numberForm.FindString(p.rest); form != "" {
		p.rest = p.rest[len(form):]
		n, _ := strconv.ParseUint(form[2:], 16, 32) // The form takes only digits, and few.
		return rune(min(n, unicode.MaxRune+1))
	}
	letter, _ := utf8.DecodeRuneInString(p.rest[1:])
	r, ok := escapes[letter]
	if !ok {
		p.fail("this is no escape of GBNF")
	}
	p.rest = p.rest[2:]
	return r
}

// tokens reads <text> or <[id,id-id]>.
func (p *parser) tokens() regular.Class {
	if !p.take("<[") {
		end := strings.IndexByte(p.rest, '>')
		if !p.at("<") || end < 0 {
			p.fail("a token is expected, as <text> or <[id]>")
		}
		id, ok := p.vocabulary.Lookup(p.rest[:end+1])
		if !ok {
			p.fail("this is not one token of the model")
		}
		p.rest = p.rest[end+1:]
		return regular.Class{{Low: id, High: id}}
	}
	var ranges []regular.Range
	for more := true; more; more = p.take(",") {
		low := p.number()
		high := low
		if p.take("-") {
			high = p.number()
		}
		if low > high || low >= p.vocabulary.Size() {
			p.fail("%d to %d is no range of the model's %d tokens", low, high, p.vocabulary.Size())
		}
		ranges = append(ranges, regular.Range{Low: rune(low), High: rune(min(high, p.vocabulary.Size()-1))})
	}
	p.expect("]>")
	return regular.NewClass(ranges...)
}
