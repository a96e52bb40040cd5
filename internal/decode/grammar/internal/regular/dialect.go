package regular

import (
	"slices"
	"sync"
	"unicode"

	"github.com/dlclark/regexp2/v2"
)

// Reading settles the points on which the dialects of ECMA-262, Python and Rust differ, such as whether é is in \w.
// An answer may be checked in any of them.
type Reading bool

const (
	// Narrow matches what all the dialects match.
	Narrow Reading = false
	// Wide matches what any of them matches.
	Wide Reading = true
)

// under returns the reading of a part that may be negated: a narrow complement is that of a wide class.
func (r Reading) under(negated bool) Reading { return r != Reading(negated) }

// shorthand is a class on which the dialects differ.
type shorthand struct {
	narrow Class
	wide   func() Class
}

func newShorthand(narrow, more Class, tables ...*unicode.RangeTable) shorthand {
	return shorthand{narrow, sync.OnceValue(func() Class {
		return NewClass(slices.Concat(narrow, more, classOf(tables...))...)
	})}
}

var (
	digit = newShorthand(Class{{'0', '9'}}, nil, unicode.Nd)
	word  = newShorthand(Class{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}, Class{{0x200c, 0x200d}},
		unicode.L, unicode.M, unicode.N, unicode.Pc, unicode.Other_Alphabetic)
	space = newShorthand(NewClass(append(classOf(unicode.Z), Range{'\t', '\r'})...),
		Class{{0x1c, 0x1f}, {0x85, 0x85}, {0xfeff, 0xfeff}})
	lineEnd = newShorthand(Class{{'\n', '\n'}}, Class{{'\r', '\r'}, {0x2028, 0x2029}})
)

func (s shorthand) class(r Reading) Class {
	if r == Wide {
		return s.wide()
	}
	return s.narrow
}

// lastCased is the last code point that has another case.
const lastCased = 0x1e943

// fold adds the other cases of a class's letters. Only some dialects take the Kelvin sign for a K.
func (p *parser) fold(c Class, reading Reading) Class {
	if !p.ignoreCase {
		return c
	}
	ranges := slices.Clone(c)
	for _, r := range c.Intersect(Class{{'A', lastCased}}) {
		p.t.meter.Spend(int(r.High-r.Low) + 1)
		for char := r.Low; char <= r.High; char++ {
			for other := unicode.SimpleFold(char); other != char; other = unicode.SimpleFold(other) {
				if reading == Wide || (other <= unicode.MaxASCII) == (char <= unicode.MaxASCII) {
					ranges = append(ranges, Range{other, other})
				}
			}
		}
	}
	return NewClass(ranges...)
}

// propertyWork is the price of a look through all code points.
const propertyWork = 1 << 18

// properties holds the Class of each of ECMA-262's names that has been asked for.
var properties sync.Map

// property returns the class of \p{name}.
func (t *Table) property(name string) (c Class, ok bool) {
	for _, tables := range []map[string]*unicode.RangeTable{unicode.Categories, unicode.Scripts} {
		if table := tables[name]; table != nil {
			return classOf(table), true
		}
	}
	if known, ok := properties.Load(name); ok {
		return known.(Class), true
	}
	// Go has no tables of emoji or of long names, and regexp2 does not export its own.
	runs, err := regexp2.Compile(`\p{`+name+`}+`, regexp2.ECMAScript|regexp2.Unicode)
	if err != nil {
		return nil, false
	}
	t.meter.Spend(propertyWork)
	all := make([]rune, unicode.MaxRune+1)
	for i := range all {
		all[i] = rune(i)
	}
	// A match fails only at a time limit, and there is none.
	for run, _ := runs.FindRunesMatch(all); run != nil; run, _ = runs.FindNextMatch(run) {
		chars := run.Runes()
		c = append(c, Range{chars[0], chars[len(chars)-1]})
	}
	properties.Store(name, c)
	return c, true
}
