package schema

import (
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// array is a shape of arrays.
type array struct {
	length counts
	// prefix has the first items, and rest is all later ones, or nil for any.
	prefix []*formula
	rest   *formula
	quotas []quota
	unique bool
	// repeats says that some items are equal, which is what the negation of uniqueItems asks.
	repeats bool
}

// quota says how many of the items from an index on match a formula.
type quota struct {
	from    int
	item    *formula
	matches counts
}

var anyArray = &array{length: anyCount}

func (c *Compiler) item(a *array, index int) *formula {
	switch {
	case index < len(a.prefix):
		return a.prefix[index]
	case a.rest == nil:
		return c.anything
	}
	return a.rest
}

func (c *Compiler) intersectArrays(a, b *array) *array {
	c.meter.Spend(1)
	if a == anyArray {
		return b
	}
	if b == anyArray {
		return a
	}
	c.meter.Spend(work.Node + len(a.quotas) + len(b.quotas))
	both := &array{
		length: a.length.intersect(b.length), quotas: once(slices.Concat(a.quotas, b.quotas)),
		unique: a.unique || b.unique, repeats: a.repeats || b.repeats,
	}
	if both.length.empty() || both.unique && both.repeats {
		return nil
	}
	first := max(len(a.prefix), len(b.prefix))
	for i := range first + 1 {
		c.meter.Spend(2)
		item := c.and(c.item(a, i), c.item(b, i))
		if i < both.length.least && c.plainlyEmpty(item) {
			return nil
		}
		both.prefix = append(both.prefix, item)
	}
	both.prefix, both.rest = both.prefix[:first], both.prefix[first]
	return both
}

// itemCount is minItems and maxItems.
func (c *Compiler) itemCount(length counts) *formula {
	return c.arraysIn(&array{length: length}, func() (breaches []*array) {
		for _, other := range length.outside() {
			breaches = append(breaches, &array{length: other})
		}
		return breaches
	})
}

// anyItems returns a prefix that restricts nothing.
func (c *Compiler) anyItems(count int) []*formula {
	c.meter.Spend(count)
	return slices.Repeat([]*formula{c.anything}, count)
}

// tuple is prefixItems.
func (c *Compiler) tuple(items []*formula) *formula {
	return c.arraysIn(&array{length: anyCount, prefix: items}, func() (breaches []*array) {
		for i, item := range items {
			prefix := append(c.anyItems(i), c.not(item))
			breaches = append(breaches, &array{length: counts{i + 1, regular.Unbounded}, prefix: prefix})
		}
		return breaches
	})
}

// itemsFrom is items, after a prefix.
func (c *Compiler) itemsFrom(first int, item *formula) *formula {
	return c.arraysIn(&array{length: anyCount, prefix: c.anyItems(first), rest: item}, func() []*array {
		return []*array{{length: anyCount, quotas: []quota{{first, c.not(item), counts{1, regular.Unbounded}}}}}
	})
}

// containing is contains, with minContains and maxContains.
func (c *Compiler) containing(item *formula, matches counts) *formula {
	shape := func(matches counts) *array { return &array{length: anyCount, quotas: []quota{{0, item, matches}}} }
	return c.arraysIn(shape(matches), func() (breaches []*array) {
		for _, other := range matches.outside() {
			breaches = append(breaches, shape(other))
		}
		return breaches
	})
}

func (c *Compiler) uniqueItems() *formula {
	return c.arraysIn(&array{length: anyCount, unique: true}, func() []*array {
		return []*array{{length: counts{2, regular.Unbounded}, repeats: true}}
	})
}
