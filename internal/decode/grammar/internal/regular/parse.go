package regular

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

const maxGroupDepth = 200

// mode is what holds within a group.
type mode struct {
	reading                       Reading
	ignoreCase, dotAll, multiline bool
}

type parser struct {
	mode
	t            *Table
	source, rest string
	depth        int
}

// Parse reads a pattern in the syntax of ECMA-262, or with Python's spelling of flags, names and anchors. It fails on
// one that is wrong, and on back references and lookbehind.
func (t *Table) Parse(pattern string, reading Reading) *Expr {
	t.meter.Spend(len(pattern))
	p := &parser{mode: mode{reading: reading}, t: t, source: pattern, rest: pattern}
	if !utf8.ValidString(pattern) {
		p.fail("it is not UTF-8")
	}
	e := p.alternatives()
	if p.rest != "" {
		p.fail("a ) closes no group")
	}
	return e
}

func (p *parser) fail(format string, args ...any) {
	at := len(p.source) - len(p.rest)
	work.Fail("the pattern %.80q cannot be enforced: %s, near byte %d", p.source, fmt.Sprintf(format, args...), at)
}

func (p *parser) at(prefix string) bool { return strings.HasPrefix(p.rest, prefix) }

// take passes over a text if it comes next.
func (p *parser) take(prefix string) (taken bool) {
	p.rest, taken = strings.CutPrefix(p.rest, prefix)
	return taken
}

// takeForm passes over a match if one comes next, and returns its groups.
func (p *parser) takeForm(form *regexp.Regexp) []string {
	groups := form.FindStringSubmatch(p.rest)
	if groups != nil {
		p.rest = p.rest[len(groups[0]):]
	}
	return groups
}

func (p *parser) takeRune() rune {
	if p.rest == "" {
		p.fail("it ends too early")
	}
	r, size := utf8.DecodeRuneInString(p.rest)
	p.rest = p.rest[size:]
	return r
}

func (p *parser) alternatives() *Expr {
	choices := []*Expr{p.sequence()}
	for p.take("|") {
		choices = append(choices, p.sequence())
	}
	return p.t.Or(choices...)
}

func (p *parser) sequence() *Expr {
	var items []*Expr
	for p.rest != "" && !p.at("|") && !p.at(")") {
		items = append(items, p.quantified(p.atom()))
	}
	e := Empty
	for _, item := range slices.Backward(items) {
		e = p.t.Cat(item, e)
	}
	return e
}

var countsForm = regexp.MustCompile(`^\{(?:(\d+)|(\d+),(\d*)|,(\d+))\}`)

func (p *parser) quantified(e *Expr) *Expr {
	least, most := 0, Unbounded
	switch {
	case p.take("*"):
	case p.take("+"):
		least = 1
	case p.take("?"):
		most = 1
	case p.at("{") && countsForm.MatchString(p.rest):
		counts := p.takeForm(countsForm)
		least = p.count(counts[1]+counts[2], 0)
		most = p.count(counts[1]+counts[3]+counts[4], Unbounded)
	default:
		return e
	}
	if least > most {
		p.fail("a repetition's counts are out of order")
	}
	p.take("?") // Laziness does not change which texts match.
	return p.t.Repeat(e, least, most)
}

func (p *parser) count(digits string, absent int) int {
	if digits == "" {
		return absent
	}
	n, err := strconv.ParseInt(digits, 10, 31)
	if err != nil {
		p.fail("the count %.20s is too large", digits)
	}
	return int(n)
}

func (p *parser) atom() *Expr {
	t := p.t
	switch {
	case p.at("*") || p.at("+") || p.at("?") || p.at("{") && countsForm.MatchString(p.rest):
		p.fail("a quantifier has nothing to repeat")
	case p.take("("):
		return p.group()
	case p.take("["):
		return t.Char(p.class())
	case p.dotAll && p.take("."):
		return Any
	case p.take("."):
		return t.Char(lineEnd.class(!p.reading).Complement())
	case p.multiline && p.take("^"):
		return t.assert(atLineStart)
	case p.multiline && p.take("$"):
		return t.assert(atLineEnd)
	case p.reading == Wide && p.take("$"):
		// Python's also matches before a last newline.
		return t.look(t.Repeat(t.Literal("\n"), 0, 1))
	case p.take("^") || p.take(`\A`):
		return t.assert(atStart)
	case p.take("$") || p.take(`\z`) || p.take(`\Z`):
		return t.assert(atEnd)
	case p.take(`\b`):
		return t.assert(atBoundary(true, p.reading == Wide))
	case p.take(`\B`):
		return t.assert(atBoundary(false, p.reading == Wide))
	}
	return t.Char(p.fold(p.member(p.reading), p.reading))
}

var (
	nameForm  = regexp.MustCompile(`^\?P?<[\pL_$][\pL\pN_$]*>`)
	flagsForm = regexp.MustCompile(`^\?([imsu]*)(?:-([ims]+))?([:)])`)
)

// group reads what follows an opening parenthesis.
func (p *parser) group() *Expr {
	outer := p.mode
	wrap := func(e *Expr) *Expr { return e }
	switch {
	case p.take("?="):
		wrap = func(e *Expr) *Expr { return p.t.look(p.t.Cat(e, All)) }
	case p.take("?!"):
		p.reading = !p.reading
		wrap = func(e *Expr) *Expr { return p.t.look(p.t.Not(p.t.Cat(e, All))) }
	case p.at("?<=") || p.at("?<!"):
		p.fail("lookbehind is not supported")
	case nameForm.MatchString(p.rest):
		p.takeForm(nameForm)
	case p.at("?"):
		flags := p.takeForm(flagsForm)
		if flags == nil {
			p.fail("the group (%.3s is not supported", p.rest)
		}
		p.setFlags(flags[1], true)
		p.setFlags(flags[2], false)
		if flags[3] == ")" {
			return Empty // They hold to the end of the group around them.
		}
	}
	p.depth++
	if p.depth > maxGroupDepth {
		p.fail("groups nest more than %d deep", maxGroupDepth)
	}
	e := p.alternatives()
	if !p.take(")") {
		p.fail("a group is not closed")
	}
	p.depth--
	p.mode = outer
	return wrap(e)
}

func (p *parser) setFlags(flags string, on bool) {
	for _, flag := range flags {
		switch flag {
		case 'i':
			p.ignoreCase = on
		case 'm':
			p.multiline = on
		case 's':
			p.dotAll = on
		}
	}
}

var (
	// To Python a ] at the start of a class is a member, and to ECMA-262 the end. It is a member if another closes.
	bracketFirstForm = regexp.MustCompile(`^\](?:\\.|[^\[\]\\]){0,200}\]`)
	posixForm        = regexp.MustCompile(`^\[:\^?[a-z]+:\]`)
)

// class reads what follows an opening bracket.
func (p *parser) class() Class {
	negated := p.take("^")
	reading := p.reading.under(negated)
	var ranges []Range
	if bracketFirstForm.MatchString(p.rest) {
		ranges = p.member(reading)
	}
	for !p.take("]") {
		if posixForm.MatchString(p.rest) {
			p.fail("POSIX classes are not supported")
		}
		ranges = append(ranges, p.span(reading)...)
	}
	c := p.fold(NewClass(ranges...), reading)
	if negated {
		return c.Complement()
	}
	return c
}

// span reads a member of a class, or a range between two.
func (p *parser) span(reading Reading) Class {
	isChar := func(c Class) bool { return len(c) == 1 && c[0].Low == c[0].High }
	low := p.member(reading)
	if !isChar(low) || p.at("-]") || !p.take("-") {
		return low
	}
	high := p.member(reading)
	if !isChar(high) {
		return slices.Concat(low, Class{{'-', '-'}}, high)
	}
	if low[0].Low > high[0].Low {
		p.fail("the range %c-%c is out of order", low[0].Low, high[0].Low)
	}
	return Class{{low[0].Low, high[0].Low}}
}

var (
	shorthands   = map[rune]shorthand{'d': digit, 's': space, 'w': word}
	propertyForm = regexp.MustCompile(`^(?:\{([\w=]{1,60})\}|([A-Z]))`)
)

// member reads a character, or an escape that stands for one or for a class.
func (p *parser) member(reading Reading) (c Class) {
	r := p.takeRune()
	if r != '\\' {
		return Class{{r, r}}
	}
	if p.rest == "" || !strings.ContainsRune("dswpDSWP", rune(p.rest[0])) {
		r = p.escape()
		return Class{{r, r}}
	}
	r = p.takeRune()
	negated := unicode.IsUpper(r)
	if s, ok := shorthands[unicode.ToLower(r)]; ok {
		c = s.class(reading.under(negated))
	} else {
		c = p.property()
	}
	p.t.meter.Spend(4 * len(c))
	if negated {
		return c.Complement()
	}
	return c
}

func (p *parser) property() Class {
	name := p.takeForm(propertyForm)
	if name == nil {
		p.fail(`\p needs the name of a property in braces`)
	}
	c, ok := p.t.property(name[1] + name[2])
	if !ok {
		p.fail("%s is no Unicode property", name[0])
	}
	return c
}

var (
	controls   = map[rune]rune{'0': 0, 'a': '\a', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t', 'v': '\v'}
	numberForm = regexp.MustCompile(
		strings.ReplaceAll(`^(?:[ux]\{(H{1,6})\}|x(HH)|u(H{4})|U(00H{6}))`, "H", "[[:xdigit:]]"))
	lowForm   = regexp.MustCompile(`^\\u([dD][c-fC-F][[:xdigit:]]{2})`)
	caretForm = regexp.MustCompile(`^c([A-Za-z])`)
	octalForm = regexp.MustCompile(`^0([0-7]{1,2})`)
)

// escape reads what follows a backslash and stands for one character.
func (p *parser) escape() rune {
	number := func(groups []string, base int) rune {
		n, _ := strconv.ParseInt(strings.Join(groups[1:], ""), base, 32) // The forms take only digits, and few.
		return rune(n)
	}
	switch {
	case numberForm.MatchString(p.rest):
		r := number(p.takeForm(numberForm), 16)
		if utf16.IsSurrogate(r) && lowForm.MatchString(p.rest) {
			return utf16.DecodeRune(r, number(p.takeForm(lowForm), 16))
		}
		return r
	case octalForm.MatchString(p.rest):
		return number(p.takeForm(octalForm), 8)
	case caretForm.MatchString(p.rest):
		return rune(p.takeForm(caretForm)[1][0] % 32)
	}
	r := p.takeRune()
	if control, ok := controls[r]; ok {
		return control
	}
	switch {
	case r == 'k' || '1' <= r && r <= '9':
		p.fail("back references are not supported")
	case r <= unicode.MaxASCII && unicode.IsLetter(r):
		p.fail(`the escape \%c is not supported`, r)
	}
	return r
}
