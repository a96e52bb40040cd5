package jinja

import (
	"slices"
	"strconv"
)

// parser builds the tree of a template, one segment after another.
type parser struct {
	segments []segment // those that are left
	tokens   []token   // what is left of the present tag
	line     int
	// blocks and brackets are how many are open, and loops how many a break could leave.
	blocks, brackets, loops int
}

func (p *parser) unexpected(want string) failure {
	if len(p.tokens) == 0 {
		return fault("the tag ends where %s is expected", want)
	}
	return fault("%.40q stands where %s is expected", p.tokens[0].text, want)
}

func (p *parser) peek(ahead int) token {
	if ahead < len(p.tokens) {
		return p.tokens[ahead]
	}
	return token{}
}

func (p *parser) next() string {
	text := p.tokens[0].text
	p.tokens = p.tokens[1:]
	return text
}

// sees reports whether the next token is one of some words or signs.
func (p *parser) sees(words ...string) bool {
	next := p.peek(0)
	return (next.kind == tokenName || next.kind == tokenSign) && slices.Contains(words, next.text)
}

func (p *parser) accept(word string) bool {
	seen := p.sees(word)
	if seen {
		p.next()
	}
	return seen
}

func (p *parser) expect(word string) {
	if !p.accept(word) {
		panic(p.unexpected(strconv.Quote(word)))
	}
}

func (p *parser) name() string {
	if p.peek(0).kind != tokenName {
		panic(p.unexpected("a name"))
	}
	return p.next()
}

// list reads items with commas between them, and the closing bracket.
func (p *parser) list(closer string, item func()) {
	for !p.accept(closer) {
		item()
		if !p.sees(closer) {
			p.expect(",")
		}
	}
}

// nested reads a part of a tag that may hold its like.
func nested[T any](p *parser, part func() T) T {
	p.brackets++
	if p.brackets > maxDepth {
		panic(fault("an expression is nested more than %d deep", maxDepth))
	}
	result := part()
	p.brackets--
	return result
}

func (p *parser) endTag() {
	if len(p.tokens) > 0 {
		panic(p.unexpected("the end of the tag"))
	}
}
