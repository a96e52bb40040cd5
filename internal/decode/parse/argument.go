package parse

import "strings"

// argumentState is the argument that is being read, in a syntax that writes them one by one.
type argumentState struct {
	// count is how many arguments have begun.
	count int
	form  form
	// enders are the patterns that end the value: its closing marker, but only before something that may follow it.
	// So a value can hold that marker, and a Python string a bare quotation mark.
	enders []string
	key    string
	// schema is the argument's own.
	schema schema
	// isText says that the value is known to be a string, and is passed on as it comes. Any other is gathered in value.
	isText bool
	value  []byte
	// depth is how many elements of the same name are open in the first counted bytes of value.
	depth, counted int
}

// forms returns those that the parser takes, with the most specific first.
func (k *keyed) forms() []form {
	var forms []form
	for _, f := range []form{k.wrapped, k.text, k.other} {
		if f != (form{}) && (forms == nil || forms[len(forms)-1] != f) {
			forms = append(forms, f)
		}
	}
	return forms
}

// betweenArguments is the step before each argument, and after the last.
func (p *Parser) betweenArguments() bool {
	a, k := &p.call.argument, p.call.keyed
	if !p.skipSpace() && !p.ended {
		return false
	}
	patterns, forms := append([]string{}, p.call.finishes...), k.forms()
	for _, f := range forms {
		if a.count > 0 {
			f.open = k.separator + f.open
		}
		patterns = append(patterns, trim(f.open))
	}
	index, f, s := p.firstOf(patterns, p.pending)
	index -= len(p.call.finishes)
	switch {
	case s == partial:
		return false
	case s == whole && index < 0, p.pending == "" && trim(p.call.closing) == "":
		p.addArguments("}")
		return p.finish(true)
	case s == wrong:
		p.step = p.inBrokenCall
		return true
	}
	p.take(f.length)
	p.beginArgument(forms[index], f.key)
	return true
}

func (p *Parser) beginArgument(f form, key string) {
	a, k := &p.call.argument, p.call.keyed
	if a.count > 0 {
		p.addArguments(", ")
	}
	p.addArguments(quoted(key) + ": ")
	*a = argumentState{count: a.count + 1, form: form{f.open, withKey(f.close, key)}, key: key}
	if f.close == "" {
		p.call.literal = literal{quote: k.quote}
		p.step = p.inLiteralArgument
		return
	}
	a.schema = p.prompt.schemas[p.call.name].property(key)
	for _, follower := range p.call.finishes {
		a.enders = append(a.enders, trimLeft(a.form.close+lookahead+follower))
	}
	for _, next := range k.forms() {
		a.enders = append(a.enders, trimLeft(a.form.close+lookahead+k.separator+next.open))
	}
	if f != k.other || f == k.text && a.schema.types() == typeString {
		p.beginText()
	}
	p.step = p.atValue
}

func (p *Parser) beginText() {
	a := &p.call.argument
	p.addArguments(`"` + escape(string(a.value)))
	a.isText, a.value = true, nil
}

// inLiteralArgument passes on a value that shows its own end.
func (p *Parser) inLiteralArgument() bool {
	s := p.readLiteral()
	p.addArguments(p.call.literal.take())
	switch s {
	case whole:
		p.step = p.betweenArguments
	case wrong:
		p.step = p.inBrokenCall
	}
	return s != partial
}

// atValue drops the white space that the template puts before a value, and no more: the rest is the value's.
func (p *Parser) atValue() bool {
	open := p.call.argument.form.open
	space := open[len(strings.TrimRight(open, blank)):]
	if strings.HasPrefix(p.pending, space) {
		p.take(len(space))
	} else if strings.HasPrefix(space, p.pending) && !p.ended {
		return false
	}
	p.step = p.inValue
	return true
}

// inValue reads a value up to its closing marker.
func (p *Parser) inValue() bool {
	a := &p.call.argument
	at, length, s := p.endOfValue()
	p.addToValue(p.take(at))
	switch {
	case s == whole && p.isWithinElement():
		// The marker's end may be the start of the next one.
		p.addToValue(p.take(1))
	case s == whole:
		p.take(length)
		p.endArgument()
		p.step = p.betweenArguments
	case p.ended:
		if !a.isText {
			p.beginText()
		}
		p.finish(false)
	default:
		return false
	}
	return true
}

// endOfValue returns where in pending the value may end, and the length of its closing marker.
func (p *Parser) endOfValue() (at, length int, s status) {
	a := &p.call.argument
	marker := trimLeft(a.form.close)
	space := strings.TrimSuffix(a.form.close, marker)
	for at := range len(p.pending) {
		c, rest := p.pending[at], p.pending[at:]
		if c != a.form.close[0] && (marker == "" || c != marker[0]) {
			continue
		}
		if strings.HasPrefix(space, rest) && !p.ended {
			return at, 0, partial
		}
		after, spaced := strings.CutPrefix(rest, space)
		if !spaced && marker == "" {
			continue
		}
		_, f, s := p.firstOf(a.enders, after)
		if s != wrong {
			return at, len(rest) - len(after) + f.length, s
		}
		if p.ended && len(after) < maxMatch && trim(after) == trim(marker) {
			return at, len(rest), whole
		}
	}
	return len(p.pending), 0, wrong
}

func (p *Parser) addToValue(text string) {
	a, k := &p.call.argument, p.call.keyed
	if a.isText {
		p.addArguments(escape(text))
		return
	}
	a.value = append(a.value, text...)
	// A value that can be no literal is a string whatever its schema says, and need not wait for its end.
	const looksAt = 16
	if len(a.value) >= looksAt && !k.mayBeLiteral(string(a.value[:looksAt])) {
		p.beginText()
	}
}

func (k *keyed) mayBeLiteral(start string) bool {
	start = trim(start)
	if len(start) <= len("false") || k.elements && start[0] == firstAtom(k.other.close)[0] {
		return true
	}
	return isDigit(start[0]) || strings.IndexByte(`[{-"'`, start[0]) >= 0
}

// isWithinElement reports whether the closing marker belongs to a nested element that has the argument's own name.
func (p *Parser) isWithinElement() bool {
	a := &p.call.argument
	if !p.call.keyed.elements || a.isText {
		return false
	}
	fresh := string(a.value[a.counted:])
	a.counted = len(a.value)
	prefix := p.call.keyed.elementPrefix()
	a.depth += strings.Count(fresh, prefix+"<"+a.key+">") - strings.Count(fresh, prefix+"</"+a.key+">")
	return a.depth > 0
}

func (p *Parser) endArgument() {
	a := &p.call.argument
	if a.isText {
		p.addArguments(`"`)
	} else {
		p.addArguments(p.call.keyed.typed(string(a.value), a.schema))
	}
}
