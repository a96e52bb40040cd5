package schema

import (
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// maxShapes limits the arrays, and the objects, that one value may be a choice of.
const maxShapes = 1 << 10

// types is a set of JSON's types, in which true and false are one each.
type types uint8

const (
	typeNull types = 1 << iota
	typeTrue
	typeFalse
	typeNumber
	typeString
	typeArray
	typeObject

	allTypes  = typeObject<<1 - 1
	wordTypes = typeNull | typeTrue | typeFalse
)

// language is a set of strings on which validators may disagree: all of them accept those of narrow, and none accepts
// any outside wide.
type language struct{ narrow, wide *regular.Expr }

func exactly(e *regular.Expr) language { return language{e, e} }

func (c *Compiler) complementOf(l language) language {
	return language{c.r.Not(l.wide), c.r.Not(l.narrow)}
}

// values is a set of JSON values, as a choice of shapes for each type.
type values struct {
	words   types
	numbers []*number
	strings language
	arrays  []*array
	objects []*object
	// meant are the types that the keywords speak of. A schema that has properties and no type is valid for a string
	// too, but its author wants an object.
	meant types
}

// valuesOf returns all values of some types.
func valuesOf(t types) *values {
	v := &values{words: t & wordTypes, strings: exactly(regular.Nothing)}
	if t&typeNumber != 0 {
		v.numbers = []*number{anyNumber}
	}
	if t&typeString != 0 {
		v.strings = exactly(regular.All)
	}
	if t&typeArray != 0 {
		v.arrays = []*array{anyArray}
	}
	if t&typeObject != 0 {
		v.objects = []*object{anyObject}
	}
	return v
}

// types returns those of which there may be values.
func (v *values) types() types {
	t := v.words
	if len(v.numbers) > 0 {
		t |= typeNumber
	}
	if v.strings.wide != regular.Nothing {
		t |= typeString
	}
	if len(v.arrays) > 0 {
		t |= typeArray
	}
	if len(v.objects) > 0 {
		t |= typeObject
	}
	return t
}

// outline has any array and any object in place of particular ones.
func (v *values) outline() *values {
	outline := valuesOf(v.types())
	outline.numbers, outline.strings = v.numbers, v.strings
	return outline
}

func (c *Compiler) union(parts []*values) *values {
	c.meter.Spend(work.Node)
	v := &values{}
	var narrow, wide []*regular.Expr
	open := false
	for _, part := range parts {
		v.words |= part.words
		v.numbers = append(v.numbers, part.numbers...)
		v.arrays = append(v.arrays, part.arrays...)
		v.objects = append(v.objects, part.objects...)
		narrow, wide = append(narrow, part.strings.narrow), append(wide, part.strings.wide)
		v.meant |= part.meant & part.types()
		open = open || part.types() != 0 && part.meant&part.types() == 0
		c.meter.Spend(2 + len(part.numbers) + len(part.arrays) + len(part.objects))
	}
	if open {
		v.meant = 0
	}
	v.strings = language{c.r.Or(narrow...), c.r.Or(wide...)}
	v.numbers, v.arrays, v.objects = once(v.numbers), once(v.arrays), once(v.objects)
	return v.checked()
}

func once[T comparable](list []T) []T {
	if len(list) < 2 {
		return list
	}
	seen := map[T]bool{}
	return slices.DeleteFunc(list, func(item T) bool {
		repeated := seen[item]
		seen[item] = true
		return repeated
	})
}

func (v *values) checked() *values {
	if max(len(v.arrays), len(v.objects)) > maxShapes {
		work.Fail("%w: its anyOf, oneOf, not, if and dependencies make more than %d cases of one value",
			work.ErrTooComplex, maxShapes)
	}
	return v
}

// intersect returns new values, which the caller may change.
func (c *Compiler) intersect(a, b *values) *values {
	c.meter.Spend(8)
	v := &values{
		words:   a.words & b.words,
		numbers: pairs(a.numbers, b.numbers, c.intersectNumbers),
		strings: language{
			c.r.Intersect(a.strings.narrow, b.strings.narrow), c.r.Intersect(a.strings.wide, b.strings.wide),
		},
		arrays:  pairs(a.arrays, b.arrays, c.intersectArrays),
		objects: pairs(a.objects, b.objects, c.intersectObjects),
		meant:   a.meant | b.meant,
	}
	return v.checked()
}

// pairs returns the intersections of each shape with each of the others. That of two which plainly do not meet is nil.
func pairs[S any](shapes, others []*S, intersect func(a, b *S) *S) []*S {
	var all []*S
	for _, a := range shapes {
		for _, b := range others {
			if both := intersect(a, b); both != nil {
				all = append(all, both)
			}
		}
	}
	return once(all)
}

// ofTypes is the keyword type.
func (c *Compiler) ofTypes(t types) *formula {
	v := valuesOf(t)
	v.meant = t
	return c.leaf(v, func() *formula { return c.leaf(valuesOf(allTypes&^t), nil) })
}

// restricting is a keyword for one type, which leaves the values of all others alone. set puts in what it allows of
// that type, and breaches are the ways in which such a value may fail it.
func (c *Compiler) restricting(t types, set func(*values), breaches func() []*values) *formula {
	v := valuesOf(allTypes &^ t)
	v.meant = t
	set(v)
	return c.leaf(v, func() *formula { return c.leaf(c.union(breaches()), nil) })
}

// stringsIn is a keyword that restricts strings.
func (c *Compiler) stringsIn(l language) *formula {
	return c.restricting(typeString, func(v *values) { v.strings = l }, func() []*values {
		return []*values{{strings: c.complementOf(l)}}
	})
}

func (c *Compiler) numbersIn(n *number, breaches ...*number) *formula {
	return c.restricting(typeNumber, func(v *values) { v.numbers = []*number{n} }, func() []*values {
		return []*values{{numbers: breaches, strings: exactly(regular.Nothing)}}
	})
}

func (c *Compiler) arraysIn(a *array, breaches func() []*array) *formula {
	return c.restricting(typeArray, func(v *values) { v.arrays = []*array{a} }, func() []*values {
		return []*values{{arrays: breaches(), strings: exactly(regular.Nothing)}}
	})
}

func (c *Compiler) objectsIn(o *object, breaches func() []*object) *formula {
	return c.restricting(typeObject, func(v *values) { v.objects = []*object{o} }, func() []*values {
		return []*values{{objects: breaches(), strings: exactly(regular.Nothing)}}
	})
}

// counts are the bounds of a length.
type counts struct{ least, most int }

var anyCount = counts{0, regular.Unbounded}

func (a counts) intersect(b counts) counts { return counts{max(a.least, b.least), min(a.most, b.most)} }

func (a counts) empty() bool { return a.least > a.most }

// outside returns the lengths below and above.
func (a counts) outside() []counts {
	var others []counts
	if a.least > 0 {
		others = append(others, counts{0, a.least - 1})
	}
	if a.most != regular.Unbounded {
		others = append(others, counts{a.most + 1, regular.Unbounded})
	}
	return others
}
