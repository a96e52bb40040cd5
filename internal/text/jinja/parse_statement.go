package jinja

import "slices"

func (p *parser) template() block {
	body, _ := p.until()
	return body
}

// until reads up to a tag that begins with one of some keywords, and returns that, or "" at the template's end.
func (p *parser) until(keywords ...string) (body block, keyword string) {
	for len(p.segments) > 0 {
		s := p.segments[0]
		p.segments = p.segments[1:]
		if s.opener == 0 {
			body = append(body, output{constant{s.text}})
			continue
		}
		p.tokens, p.line = s.tokens, s.line
		switch {
		case s.opener == '{':
			body = append(body, output{p.tuple(p.expression)})
		case p.sees(keywords...):
			return body, p.next()
		default:
			body = append(body, p.statement())
		}
		p.endTag()
	}
	return body, ""
}

// body ends the present tag, and reads up to the end of its statement or to one of its other branches.
func (p *parser) body(statement string, branches ...string) (body block, keyword string) {
	p.accept(":") // Jinja lets a colon end a block's tag.
	p.endTag()
	line := p.line
	p.blocks++
	if p.blocks > maxDepth {
		panic(fault("blocks are nested more than %d deep", maxDepth))
	}
	body, keyword = p.until(append(branches, "end"+statement)...)
	if keyword == "" {
		p.line = line
		panic(fault("%s has no end%[1]s", statement))
	}
	p.blocks--
	return body, keyword
}

// closedBody is the body of a statement that has no branches, and that no break or continue can leave.
func (p *parser) closedBody(statement string) block {
	loops := p.loops
	p.loops = 0
	body, _ := p.body(statement)
	p.loops = loops
	return body
}

func (p *parser) statement() statement {
	switch keyword := p.name(); {
	case keyword == "if":
		return p.branches()
	case keyword == "for":
		return p.loop()
	case keyword == "break" && p.loops > 0:
		return breaks
	case keyword == "continue" && p.loops > 0:
		return continues
	case keyword == "set":
		return p.assignment()
	case keyword == "with":
		return p.with()
	case keyword == "filter":
		text := new(captured)
		e := p.filters(p.filter(text))
		text.body = p.closedBody(keyword)
		return output{e}
	case keyword == "macro":
		name := p.name()
		return assignment{target{name: name}, p.macro(keyword, p.parameters())}
	case keyword == "call":
		return p.callBlock()
	case keyword == "generation":
		return with{body: p.closedBody(keyword)}
	default:
		panic(fault("the statement %.40q is unknown or out of place", keyword))
	}
}

func (p *parser) branches() statement {
	var all branches
	keyword := "elif"
	for keyword == "elif" {
		b := branch{condition: p.tuple(p.expression)}
		b.body, keyword = p.body("if", "elif", "else")
		all = append(all, b)
	}
	if keyword == "else" {
		body, _ := p.body("if")
		all = append(all, branch{constant{true}, body})
	}
	return all
}

func (p *parser) loop() statement {
	l := &forLoop{target: p.target()}
	p.expect("in")
	l.items = p.tuple(p.unconditional)
	if p.accept("if") {
		l.condition = p.expression()
	}
	l.recursive = p.accept("recursive")
	p.loops++
	body, keyword := p.body("for", "else")
	p.loops--
	l.body = body
	if keyword == "else" {
		l.orElse, _ = p.body("for")
	}
	return l
}

// target reads a name, a field of a namespace, or several of them to unpack a value into.
func (p *parser) target() target {
	var parts []target
	for more := true; more; more = p.accept(",") && !p.sees("in", "=", ")") {
		if p.accept("(") {
			parts = append(parts, nested(p, p.target))
			p.expect(")")
		} else {
			parts = append(parts, p.simpleTarget())
		}
		if len(parts) == 1 && !p.sees(",") {
			return parts[0]
		}
	}
	return target{parts: parts}
}

func (p *parser) simpleTarget() target {
	t := target{name: p.name()}
	if p.accept(".") {
		t.field = p.name()
	}
	return t
}

func (p *parser) assignment() statement {
	t := p.target()
	if p.accept("=") {
		return assignment{t, p.tuple(p.expression)}
	}
	text := new(captured)
	e := p.filters(text)
	text.body = p.closedBody("set")
	return assignment{t, e}
}

func (p *parser) with() statement {
	var w with
	for more := len(p.tokens) > 0; more; more = p.accept(",") {
		t := p.target()
		p.expect("=")
		w.assignments = append(w.assignments, assignment{t, p.expression()})
	}
	w.body, _ = p.body("with")
	return w
}

func (p *parser) parameters() (list []parameter) {
	p.expect("(")
	p.list(")", func() {
		own := parameter{p.name(), constant{undefined{}}}
		if p.accept("=") {
			own.initial = p.expression()
		}
		list = append(list, own)
	})
	return list
}

func (p *parser) macro(statement string, parameters []parameter) expression {
	return &macro{parameters, p.closedBody(statement)}
}

// callBlock is a call whose further argument, caller, is a macro of the block's body.
func (p *parser) callBlock() statement {
	var parameters []parameter
	if p.sees("(") {
		parameters = p.parameters()
	}
	c, ok := p.expression().(call)
	if !ok {
		panic(fault("the statement call needs a call of a macro"))
	}
	c.arguments = append(slices.Clip(c.arguments), argument{"caller", p.macro("call", parameters)})
	return output{c}
}
