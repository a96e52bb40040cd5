package regular

import (
	"cmp"
	"slices"
	"sort"
	"unicode"
)

// Range is the code points from Low to High.
type Range struct{ Low, High rune }

// Class is a set of code points, as ranges that are in order and do not touch.
type Class []Range

// Scalars are all the code points that UTF-8 can spell.
var Scalars = Class{{0, 0xd7ff}, {0xe000, unicode.MaxRune}}

// NewClass returns the union of some ranges, which may overlap or be empty.
func NewClass(ranges ...Range) Class {
	ranges = slices.Clone(ranges)
	slices.SortFunc(ranges, func(a, b Range) int { return cmp.Compare(a.Low, b.Low) })
	var c Class
	for _, r := range ranges {
		switch last := len(c) - 1; {
		case r.Low > r.High:
		case last >= 0 && r.Low-1 <= c[last].High:
			c[last].High = max(c[last].High, r.High)
		default:
			c = append(c, r)
		}
	}
	return c
}

// Complement returns the scalars that are not in the class.
func (c Class) Complement() Class { return c.Outside(Scalars) }

// Outside returns the part of a whole that is not in the class.
func (c Class) Outside(whole Class) Class {
	var gaps Class
	next := rune(0)
	for _, r := range c {
		if r.Low > next {
			gaps = append(gaps, Range{next, r.Low - 1})
		}
		next = r.High + 1
	}
	if next <= unicode.MaxRune {
		gaps = append(gaps, Range{next, unicode.MaxRune})
	}
	return gaps.Intersect(whole)
}

// Intersect returns the code points that are in both classes.
func (c Class) Intersect(other Class) Class {
	var both Class
	for len(c) > 0 && len(other) > 0 {
		r := Range{max(c[0].Low, other[0].Low), min(c[0].High, other[0].High)}
		if r.Low <= r.High {
			both = append(both, r)
		}
		if c[0].High < other[0].High {
			c = c[1:]
		} else {
			other = other[1:]
		}
	}
	return both
}

// Covers reports whether some, and whether all, of the code points from low to high are in the class.
func (c Class) Covers(low, high rune) (some, all bool) {
	i := sort.Search(len(c), func(i int) bool { return c[i].High >= low })
	if i == len(c) || c[i].Low > high {
		return false, false
	}
	return true, c[i].Low <= low && high <= c[i].High
}

// Has reports whether a code point is in the class.
func (c Class) Has(r rune) bool {
	some, _ := c.Covers(r, r)
	return some
}

func classOf(tables ...*unicode.RangeTable) Class {
	var ranges []Range
	add := func(low, high, stride rune) {
		if stride == 1 {
			ranges = append(ranges, Range{low, high})
			return
		}
		for r := low; r <= high; r += stride {
			ranges = append(ranges, Range{r, r})
		}
	}
	for _, table := range tables {
		for _, r := range table.R16 {
			add(rune(r.Lo), rune(r.Hi), rune(r.Stride))
		}
		for _, r := range table.R32 {
			add(rune(r.Lo), rune(r.Hi), rune(r.Stride))
		}
	}
	return NewClass(ranges...)
}
