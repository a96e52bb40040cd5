package grammar

import "strings"

// maxIndent bounds white space, with which a model would otherwise fill its answer.
const maxIndent = 20

func (b *Builder) oneOf(characters string, next Place) Place {
	var choices []Place
	for i := range len(characters) {
		choices = append(choices, b.Text(characters[i:i+1], next))
	}
	return b.Either(choices...)
}

// Space takes nothing, a space, or a line's end and an indent.
func (b *Builder) Space(next Place) Place {
	return b.Either(next, b.rule(b.shared, "space", func() Place {
		indent := b.Repeat(0, maxIndent, func(next Place) Place { return b.oneOf(" \t\n", next) }, End)
		return b.Either(b.Text(" ", End), b.Text("\n", indent))
	}, next))
}

func (b *Builder) digit(next Place) Place { return b.between('0', '9', next) }

// wide takes the UTF-8 of a character beyond ASCII.
func (b *Builder) wide(next Place) Place {
	one := b.between(0x80, 0xbf, next)
	two := b.between(0x80, 0xbf, one)
	return b.Either(
		b.between(0xc2, 0xdf, one),
		b.Text("\xe0", b.between(0xa0, 0xbf, one)), b.between(0xe1, 0xec, two), b.Text("\xed", b.between(0x80, 0x9f, one)), b.between(0xee, 0xef, two),
		b.Text("\xf0", b.between(0x90, 0xbf, two)), b.between(0xf1, 0xf3, b.between(0x80, 0xbf, two)), b.Text("\xf4", b.between(0x80, 0x8f, two)),
	)
}

// character takes one of a string. Only control characters may be written by their number,
// so there are no lone surrogates.
func (b *Builder) character(next Place) Place {
	return b.rule(b.shared, "character", func() Place {
		numbered := b.Text("u00", b.oneOf("01", b.oneOf("0123456789abcdefABCDEF", End)))
		return b.Either(b.between(' ', '!', End), b.between('#', '[', End), b.between(']', 0x7f, End), b.wide(End),
			b.Text(`\`, b.Either(b.oneOf(`"\/bfnrt`, End), numbered)))
	}, next)
}

func (b *Builder) text(least, most int, next Place) Place {
	return b.Text(`"`, b.Repeat(least, most, b.character, b.Text(`"`, next)))
}

// list takes from least to most items between two brackets. item is told which it is, up to distinct.
func (b *Builder) list(brackets string, least, most, distinct int, item func(index int, next Place) Place, next Place) Place {
	end := b.Space(b.Text(brackets[1:], next))
	later := func(index int, next Place) Place { return b.Text(",", b.Space(item(index, next))) }
	written := max(1, distinct) // these are built one by one
	if most >= 0 {
		written = min(written, most)
	}
	rest := b.Repeat(max(0, least-written), max(-1, most-written), func(next Place) Place { return later(distinct, next) }, end)
	for index := written - 1; index >= 0; index-- {
		if index == 0 {
			rest = b.Space(item(0, rest))
		} else {
			rest = later(index, rest)
		}
		if index >= least {
			rest = b.Either(rest, end)
		}
	}
	return b.Text(brackets[:1], rest)
}

// mapping takes an object with any keys.
func (b *Builder) mapping(value func(next Place) Place, next Place) Place {
	return b.list("{}", 0, -1, 0, func(_ int, next Place) Place { return b.text(0, -1, b.Text(":", b.Space(value(next)))) }, next)
}

func (b *Builder) anything(next Place) Place {
	return b.rule(b.shared, "anything", func() Place {
		choices := []Place{
			b.mapping(b.anything, End), b.text(0, -1, End), b.number(End),
			b.list("[]", 0, -1, 0, func(_ int, next Place) Place { return b.anything(next) }, End),
		}
		for word := range strings.FieldsSeq("true false null") {
			choices = append(choices, b.Text(word, End))
		}
		return b.Either(choices...)
	}, next)
}
