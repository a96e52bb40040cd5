package jinja

import (
	"strconv"
	"strings"
)

// globals are the functions that templates call by name.
var globals = map[string]*function{
	"range": {(*run).numbers}, "dict": {(*run).dict}, "namespace": {(*run).namespace}, "joiner": {(*run).joiner},
	"cycler": {(*run).cycler}, "strftime_now": {(*run).strftime},
	"raise_exception": {func(r *run, a arguments) any { panic(fault("%.500q", r.str(a.get(0, "message")))) }},
}

func (r *run) numbers(a arguments) any {
	for _, bound := range a.list {
		if !isWhole(bound) {
			panic(fault("it asks for a range of %s, where an integer is needed", kind(bound)))
		}
	}
	start, stop, step := 0, integer(a.get(0, ""), 0), integer(a.get(2, ""), 1)
	if len(a.list) > 1 {
		start, stop = stop, integer(a.list[1], 0)
	}
	if step == 0 {
		panic(fault("it asks for a range with a step of 0"))
	}
	var items []any
	for i := start; step > 0 && i < stop || step < 0 && i > stop; i += step {
		if len(items) == maxRange {
			panic(fault("it asks for a range of more than %d numbers", maxRange))
		}
		items = append(items, int64(i))
	}
	return r.sequence(plainList, items)
}

func (r *run) namespace(a arguments) any {
	n := &namespace{*r.newDict()}
	r.update(&n.fields, a)
	return n
}

// joiner returns a function that gives a separator at each call but the first.
func (r *run) joiner(a arguments) any {
	r.reserve(1, entryBytes)
	var next any = ""
	return &function{func(*run, arguments) any {
		own := next
		next = otherwise(a.get(0, "sep"), ", ")
		return own
	}}
}

// cycler goes round its items.
type cycler struct {
	items []any
	index int
}

func (r *run) cycler(a arguments) any {
	if len(a.list) == 0 {
		panic(fault("a cycler needs at least one item"))
	}
	return &cycler{items: r.sequence(tuple, a.list).items}
}

func (c *cycler) attribute(name string) any {
	switch name {
	case "current":
		return c.items[c.index]
	case "next":
		return &function{func(*run, arguments) any {
			item := c.items[c.index]
			c.index = (c.index + 1) % len(c.items)
			return item
		}}
	case "reset":
		return &function{func(*run, arguments) any {
			c.index = 0
			return nil
		}}
	}
	return undefined{}
}

// layouts gives strftime's directives in package time's terms.
var layouts = map[byte]string{
	'Y': "2006", 'y': "06", 'm': "01", 'd': "02", 'e': "_2", 'j': "002", 'H': "15", 'I': "03", 'M': "04", 'S': "05",
	'p': "PM", 'B': "January", 'b': "Jan", 'A': "Monday", 'a': "Mon", 'F': "2006-01-02", 'T': "15:04:05", 'R': "15:04",
	'D': "01/02/06", 'x': "01/02/06", 'X': "15:04:05", 'c': "Mon Jan _2 15:04:05 2006", '%': "%",
	// Python's datetime.now() has no zone.
	'Z': "", 'z': "",
}

func (r *run) strftime(a arguments) any {
	var text strings.Builder
	for format := r.str(a.get(0, "format")); text.Len() <= maxValueBytes; {
		before, after, found := strings.Cut(format, "%")
		text.WriteString(before)
		if !found {
			break
		}
		directive, unpadded := strings.CutPrefix(after, "-")
		layout, known := "", false
		if directive != "" {
			layout, known = layouts[directive[0]]
		}
		if !known {
			text.WriteByte('%')
			format = after
			continue
		}
		value := r.now.Format(layout)
		if n, err := strconv.Atoi(strings.TrimSpace(value)); unpadded && err == nil {
			value = strconv.Itoa(n)
		}
		text.WriteString(value)
		format = directive[1:]
	}
	return r.text(text.String())
}
