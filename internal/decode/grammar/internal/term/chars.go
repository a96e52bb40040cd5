package term

import (
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
)

// Encoding is a way to spell characters as bytes.
type Encoding uint8

const (
	// UTF8 is plain text.
	UTF8 Encoding = iota
	// JSON is the inside of a JSON string. Printable ASCII is never spelled by its number.
	JSON
	// CanonicalJSON has one spelling for each character, the shortest.
	CanonicalJSON
	// SingleQuoted is the inside of a Python string between apostrophes.
	SingleQuoted
)

// chars is a regular language's state.
type chars struct {
	state    regular.State
	encoding Encoding
}

// Chars matches the texts of a regular language.
func (t *Table) Chars(e *regular.Expr, encoding Encoding) *Term {
	start := regular.Start(e)
	if !t.Regular.Live(start) {
		return Nothing
	}
	return t.Lazy(chars{start, encoding}, start.Accepts())
}

func (c chars) Expand(t *Table) *Term {
	var choices []*Term
	if c.state.Accepts() {
		choices = append(choices, Empty)
	}
	for _, edge := range t.Regular.Edges(c.state) {
		rest := t.Lazy(chars{edge.Next, c.encoding}, edge.Next.Accepts())
		choices = append(choices, t.Cat(t.encode(edge.Chars, c.encoding), rest))
	}
	return t.Or(choices...)
}

// EndedBy matches a text of a language and then a marker, which does not occur earlier.
func (t *Table) EndedBy(texts *regular.Expr, marker string) *Term {
	r := t.Regular
	if marker == "" {
		return t.Chars(texts, UTF8)
	}
	early := []*regular.Expr{r.Containing(r.Literal(marker))}
	// A marker that overlaps itself could also begin in the text and end in the marker.
	for i := range marker {
		if i > 0 && strings.HasPrefix(marker, marker[i:]) {
			early = append(early, r.Cat(regular.All, r.Literal(marker[:i])))
		}
	}
	return t.Cat(t.Chars(r.And(texts, r.Not(r.Or(early...))), UTF8), t.Text(marker))
}

// Char matches one character of a class, in UTF-8.
func (t *Table) Char(c regular.Class) *Term { return t.encode(t.Regular.Char(c), UTF8) }

type encoded struct {
	chars    *regular.Expr
	encoding Encoding
}

func (t *Table) encode(chars *regular.Expr, encoding Encoding) *Term {
	e, ok := t.encodings[encoded{chars, encoding}]
	if ok {
		return e
	}
	c := chars.Class()
	switch encoding {
	case UTF8:
		e = t.utf8(c)
	case SingleQuoted:
		e = t.Or(t.utf8(c.Intersect(unescapedInPython)), t.Cat(t.Text(`\`), t.escapes(c, encoding)))
	default:
		e = t.Or(t.utf8(c.Intersect(unescaped)), t.Cat(t.Text(`\`), t.escapes(c, encoding)))
	}
	t.encodings[encoded{chars, encoding}] = e
	return e
}

func span(low, high rune) regular.Class { return regular.Class{{Low: low, High: high}} }

var (
	unescaped         = slices.Concat(span(' ', '!'), span('#', '['), span(']', unicode.MaxRune))
	unescapedInPython = slices.Concat(span(' ', '&'), span('(', '['), span(']', unicode.MaxRune))
	shortForms        = []struct {
		char rune
		form string
	}{{'"', `"`}, {'\\', `\`}, {'\b', "b"}, {'\f', "f"}, {'\n', "n"}, {'\r', "r"}, {'\t', "t"}}
)

// escapes matches what may follow a backslash.
func (t *Table) escapes(c regular.Class, encoding Encoding) *Term {
	var choices []*Term
	numbered := c.Intersect(span(0, 0x1f))
	for _, short := range shortForms {
		if c.Has(short.char) {
			choices = append(choices, t.Text(short.form))
			numbered = numbered.Intersect(span(short.char, short.char).Complement())
		}
	}
	if encoding == CanonicalJSON {
		for _, r := range numbered {
			for char := r.Low; char <= r.High; char++ {
				choices = append(choices, t.Text(fmt.Sprintf("u%04x", char)))
			}
		}
		return t.Or(choices...)
	}
	if encoding == SingleQuoted && c.Has('\'') {
		choices = append(choices, t.Text(`'`))
	}
	if c.Has('/') {
		choices = append(choices, t.Text("/"))
	}
	hex := func(c regular.Class) *Term { return t.Cat(t.Text("u"), t.digits(c, 0, 4, hexadecimal)) }
	choices = append(choices, hex(c.Intersect(slices.Concat(span(0, 0x1f), span(0x7f, 0xffff)))))
	if _, all := c.Covers(0x10000, unicode.MaxRune); all {
		choices = append(choices, t.Cat(hex(span(0xd800, 0xdbff)), t.Text(`\`), hex(span(0xdc00, 0xdfff))))
	}
	return t.Or(choices...)
}

// numerals are the digits of a base, and the bytes that spell them, in the order of those bytes.
type numerals struct {
	bits      int
	spellings []spelling
}

type spelling struct {
	char  byte
	digit rune
}

func spell(first byte, low, high rune) []spelling {
	var list []spelling
	for digit := low; digit <= high; digit++ {
		list = append(list, spelling{first + byte(digit-low), digit})
	}
	return list
}

var (
	continuation = numerals{6, spell(0x80, 0, 63)}
	hexadecimal  = numerals{4, slices.Concat(spell('0', 0, 9), spell('A', 10, 15), spell('a', 10, 15))}
)

// digits matches the last digits of those code points of a class whose earlier ones are those of base.
func (t *Table) digits(c regular.Class, base rune, count int, n numerals) *Term {
	t.Meter.Spend(1)
	some, all := c.Covers(base, base+1<<(n.bits*count)-1)
	switch {
	case !some:
		return Nothing
	case count == 0:
		return Empty
	}
	branches := make([]branch, len(n.spellings))
	for i, s := range n.spellings {
		if all && i > 0 {
			branches[i] = branch{s.char, s.char, branches[0].next}
		} else {
			branches[i] = branch{s.char, s.char, t.digits(c, base+s.digit<<(n.bits*(count-1)), count-1, n)}
		}
	}
	return t.branching(branches)
}

// utf8Forms are the sequences of one to four bytes, by the code points that they spell and their first byte's mark.
var utf8Forms = [...]struct {
	low, high rune
	mark      byte
}{{0, 0x7f, 0}, {0x80, 0x7ff, 0xc0}, {0x800, 0xffff, 0xe0}, {0x10000, unicode.MaxRune, 0xf0}}

func (t *Table) utf8(c regular.Class) *Term {
	var branches []branch
	for more, form := range utf8Forms {
		own := c.Intersect(span(form.low, form.high))
		if own == nil {
			continue
		}
		shift := continuation.bits * more
		for first := own[0].Low >> shift; first <= own[len(own)-1].High>>shift; first++ {
			lead := form.mark | byte(first)
			branches = append(branches, branch{lead, lead, t.digits(own, first<<shift, more, continuation)})
		}
	}
	return t.branching(branches)
}
