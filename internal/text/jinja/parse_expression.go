package jinja

import (
	"encoding/json"
	"strconv"
	"strings"
)

// tuple is an expression, or several with commas between them.
func (p *parser) tuple(item func() expression) expression {
	items := []expression{item()}
	if !p.sees(",") {
		return items[0]
	}
	for p.accept(",") && len(p.tokens) > 0 && !p.sees(")") {
		items = append(items, item())
	}
	return listDisplay{tuple, items}
}

func (p *parser) expression() expression {
	return nested(p, func() expression {
		e := p.unconditional()
		for p.accept("if") {
			choice := conditional{then: e, condition: p.unconditional(), orElse: constant{undefined{}}}
			if p.accept("else") {
				choice.orElse = p.expression()
			}
			e = choice
		}
		return e
	})
}

func (p *parser) unconditional() expression { return p.binary(0) }

// levels lists the operators from the loosest to the tightest.
var levels = [][]string{
	{"or"}, {"and"}, {"==", "!=", "<", ">", "<=", ">=", "in", "not"}, {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"},
}

const comparisons = 2 // their index in levels

func (p *parser) binary(level int) expression {
	switch level {
	case len(levels):
		return p.filters(p.unary())
	case comparisons:
		return p.comparison()
	}
	e := p.binary(level + 1)
	for p.sees(levels[level]...) {
		operator := p.next()
		e = binary{operator, e, p.binary(level + 1)}
	}
	return e
}

func (p *parser) comparison() expression {
	if p.accept("not") {
		return unary{"not", nested(p, p.comparison)}
	}
	c := comparison{first: p.binary(comparisons + 1)}
	for p.sees(levels[comparisons]...) {
		operator := p.next()
		if operator == "not" {
			p.expect("in")
			operator = "not in"
		}
		c.operators, c.others = append(c.operators, operator), append(c.others, p.binary(comparisons+1))
	}
	if c.others == nil {
		return c.first
	}
	return c
}

func (p *parser) unary() expression {
	if p.sees("-", "+") {
		operator := p.next()
		return unary{operator, nested(p, p.unary)}
	}
	return p.postfix(p.primary())
}

var words = map[string]any{"true": true, "True": true, "false": false, "False": false, "none": nil, "None": nil}

func (p *parser) primary() expression {
	switch kind := p.peek(0).kind; {
	case kind == tokenString:
		// Adjacent literals join.
		var text strings.Builder
		for p.peek(0).kind == tokenString {
			text.WriteString(p.next())
		}
		return constant{text.String()}
	case kind == tokenNumber:
		return constant{numberOf(p.next())}
	case kind == tokenName:
		name := p.next()
		if value, ok := words[name]; ok {
			return constant{value}
		}
		return variable(name)
	case p.accept("("):
		if p.accept(")") {
			return listDisplay{kind: tuple}
		}
		e := p.tuple(p.expression)
		p.expect(")")
		return e
	case p.accept("["):
		var l listDisplay
		p.list("]", func() { l.items = append(l.items, p.expression()) })
		return l
	case p.accept("{"):
		var d dictDisplay
		p.list("}", func() {
			d.keys = append(d.keys, p.expression())
			p.expect(":")
			d.values = append(d.values, p.expression())
		})
		return d
	}
	panic(p.unexpected("a value"))
}

func numberOf(text string) any {
	text = strings.ReplaceAll(text, "_", "")
	if strings.ContainsAny(text, ".eE") {
		f, _ := strconv.ParseFloat(text, 64) // One that is too large is infinite, as in Python.
		return f
	}
	if n, err := strconv.ParseInt(text, 10, 64); err == nil {
		return n
	}
	return json.Number(text)
}

// postfix reads the lookups and calls after a value.
func (p *parser) postfix(e expression) expression {
	for {
		switch {
		case p.sees(".") && p.peek(1).kind == tokenNumber:
			p.next()
			// The scanner takes the end of x.0.1 for one number.
			for index := range strings.SplitSeq(p.next(), ".") {
				e = subscript{e, constant{numberOf(index)}}
			}
		case p.accept("."):
			e = attribute{e, p.name()}
		case p.accept("["):
			e = p.subscript(e)
		case p.sees("("):
			e = call{e, p.arguments()}
		default:
			return e
		}
	}
}

func (p *parser) subscript(e expression) expression {
	bounds := [3]expression{constant{}, constant{}, constant{}}
	count := 0
	for more := true; more && count < len(bounds); more = p.accept(":") {
		if !p.sees(":", "]") {
			bounds[count] = p.expression()
		}
		count++
	}
	p.expect("]")
	if count == 1 {
		return subscript{e, bounds[0]}
	}
	return slice{e, bounds}
}

// arguments reads those in brackets, if there are any.
func (p *parser) arguments() (list argumentList) {
	if !p.accept("(") {
		return nil
	}
	p.list(")", func() {
		var a argument
		switch {
		case p.sees("*", "**"):
			a.name = p.next()
		case p.peek(0).kind == tokenName && p.peek(1) == token{tokenSign, "="}:
			a.name = p.next()
			p.next()
		}
		a.expression = p.expression()
		list = append(list, a)
	})
	return list
}

// filters reads the filters and tests after a value.
func (p *parser) filters(e expression) expression {
	for {
		switch {
		case p.accept("|"):
			e = p.filter(e)
		case p.accept("is"):
			e = p.test(e)
		default:
			return e
		}
		e = p.postfix(e)
	}
}

func (p *parser) filter(e expression) expression {
	name := p.name()
	return filtered{e, name, p.arguments()}
}

func (p *parser) test(e expression) expression {
	negated := p.accept("not")
	t := tested{input: e, name: p.name()}
	switch next := p.peek(0); {
	case p.sees("("):
		t.arguments = p.arguments()
	case p.sees("else", "or", "and", "if", "is", "in", "not"):
	case next.kind != tokenEnd && next.kind != tokenSign || p.sees("[", "{"):
		t.arguments = argumentList{{expression: p.unary()}}
	}
	if negated {
		return unary{"not", t}
	}
	return t
}
