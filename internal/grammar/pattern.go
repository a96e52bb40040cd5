package grammar

import (
	"fmt"
	"regexp/syntax"
	"unicode"
	"unicode/utf8"

	"github.com/zenlm/zq/internal/pyjson"
)

const (
	datePattern = `[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|(19|20)([02468][48]|[2468]0|[13579][26])-02-29`
	timePattern = `([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)`
	// maxListed is how many characters beyond ASCII one class keeps, unless it has them all.
	maxListed = 1 << 10
)

// formats are those that are held. Any other is only a note.
var formats = map[string]string{
	"date": datePattern, "time": timePattern, "date-time": "(" + datePattern + ")T" + timePattern,
	"uuid":  `[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`,
	"email": `[\w+-]{1,32}(\.[\w+-]{1,32})?@([a-z0-9]{1,32}\.){1,3}[a-z]{2,12}`,
}

// matching takes a string that a pattern matches from its start to its end.
func (b *Builder) matching(pattern string, next Place) (Place, error) {
	parsed, err := syntax.Parse(pattern, syntax.Perl)
	if err != nil {
		return End, fmt.Errorf("the pattern %.80q is not supported: %w", pattern, err)
	}
	return b.Text(`"`, b.expression(parsed, b.Text(`"`, next))), nil
}

func (b *Builder) expression(e *syntax.Regexp, next Place) Place {
	inner := func(next Place) Place { return b.expression(e.Sub[0], next) }
	switch e.Op {
	case syntax.OpLiteral:
		return b.Text(escaped(string(e.Rune)), next)
	case syntax.OpCharClass:
		return b.class(e.Rune, next)
	case syntax.OpAnyChar, syntax.OpAnyCharNotNL:
		return b.class([]rune{' ', unicode.MaxRune}, next)
	case syntax.OpCapture:
		return inner(next)
	case syntax.OpStar:
		return b.Repeat(0, -1, inner, next)
	case syntax.OpPlus:
		return b.Repeat(1, -1, inner, next)
	case syntax.OpQuest:
		return b.Repeat(0, 1, inner, next)
	case syntax.OpRepeat:
		return b.Repeat(e.Min, e.Max, inner, next)
	case syntax.OpConcat:
		for i := len(e.Sub) - 1; i >= 0; i-- {
			next = b.expression(e.Sub[i], next)
		}
	case syntax.OpAlternate:
		var choices []Place
		for _, choice := range e.Sub {
			choices = append(choices, b.expression(choice, next))
		}
		return b.Either(choices...)
	case syntax.OpNoMatch, syntax.OpWordBoundary, syntax.OpNoWordBoundary:
		b.fail(fmt.Errorf("%.80q in a pattern is not supported", e))
	}
	return next
}

// escaped returns a text as it stands within a JSON string.
func escaped(text string) string {
	quoted, _ := pyjson.Dump(text, pyjson.Style{}) // any string can be written
	return quoted[1 : len(quoted)-1]
}

// class takes a character in any of some ranges, which are pairs of first and last.
func (b *Builder) class(ranges []rune, next Place) Place {
	return b.rule(b.shared, fmt.Sprint(ranges), func() Place {
		var choices []Place
		for i := 0; i < len(ranges); i += 2 {
			first, last := ranges[i], ranges[i+1]
			if first <= utf8.RuneSelf && last == unicode.MaxRune {
				choices, last = append(choices, b.wide(End)), utf8.RuneSelf-1
			}
			for c := first; c <= last && len(choices) < maxListed; c++ {
				if utf8.ValidRune(c) {
					choices = append(choices, b.Text(escaped(string(c)), End))
				}
			}
		}
		return b.Either(choices...)
	}, next)
}
