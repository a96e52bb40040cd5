package jinja

import (
	"slices"
	"strings"
	"unicode/utf8"
)

// items returns what a loop over v visits. The caller must not change them. Unlike Python it takes none for an empty
// list, since clients send null for a list that they do not have.
func (r *run) items(v any) []any {
	if s, ok := asString(v); ok {
		r.reserve(len(s), itemBytes)
		return anyOf(strings.Split(s, ""))
	}
	switch v := v.(type) {
	case *list:
		return slices.Clip(v.items)
	case *dict:
		return slices.Clip(v.keys)
	case nil, undefined:
		return nil
	}
	panic(fault("it loops over %s", kind(v)))
}

func anyOf(texts []string) []any {
	items := make([]any, len(texts))
	for i, text := range texts {
		items[i] = text
	}
	return items
}

func (r *run) unpack(v any, count int) []any {
	items := r.items(v)
	if len(items) != count {
		panic(fault("it unpacks %d values into %d names", len(items), count))
	}
	return items
}

func (r *run) length(v any) int64 {
	if s, ok := asString(v); ok {
		return int64(utf8.RuneCountInString(s))
	}
	if isNumeric(v) {
		panic(fault("it takes the length of %s", kind(v)))
	}
	return int64(len(r.items(v)))
}

// attribute is owner.name, where methods come before keys.
func (r *run) attribute(owner any, name string) any {
	if m := method(owner, name); m != nil {
		return m
	}
	return r.item(owner, name)
}

// item is owner[key], where keys come before methods.
func (r *run) item(owner, key any) any {
	name, isName := asString(key)
	switch owner := owner.(type) {
	case undefined:
		panic(fault("it looks up %.40q in an undefined value", r.str(key)))
	case object:
		return owner.attribute(name)
	case *dict:
		if value, ok := owner.get(key); ok {
			return value
		}
	case *list:
		if i, ok := indexIn(len(owner.items), key); ok {
			return owner.items[i]
		}
	}
	if s, ok := asString(owner); ok && isWhole(key) {
		return character(s, integer(key, 0))
	}
	if m := method(owner, name); isName && m != nil {
		return m
	}
	return undefined{}
}

func indexIn(length int, key any) (int, bool) {
	i := integer(key, length)
	if i < 0 {
		i += length
	}
	return i, 0 <= i && i < length
}

func character(s string, index int) any {
	if index < 0 {
		index += utf8.RuneCountInString(s)
	}
	for _, c := range s {
		if index == 0 {
			return string(c)
		}
		index--
	}
	return undefined{}
}

// field follows a path such as "function.name" into v. An absent path gives v.
func (r *run) field(v, path any) any {
	text, isText := asString(path)
	switch {
	case absent(path):
		return v
	case !isText:
		return r.item(v, path)
	}
	for step := range strings.SplitSeq(text, ".") {
		r.tick()
		if is[undefined](v) {
			break
		}
		if step != "" && strings.Trim(step, "0123456789") == "" {
			v = r.item(v, numberOf(step))
		} else {
			v = r.item(v, step)
		}
	}
	return v
}

func (r *run) slice(v, from, to, stride any) any {
	step := integer(stride, 1)
	if step == 0 {
		panic(fault("it slices with a step of 0"))
	}
	if l, ok := v.(*list); ok {
		return r.sequence(l.kind, cut(l.items, from, to, step))
	}
	s, ok := asString(v)
	if !ok {
		panic(fault("it slices %s", kind(v)))
	}
	return r.text(string(cut([]rune(s), from, to, step)))
}

// cut is Python's items[from:to:step].
func cut[T any](items []T, from, to any, step int) []T {
	low, high := 0, len(items)
	first, last := low, high
	if step < 0 {
		low, high = -1, len(items)-1
		first, last = high, low
	}
	bound := func(v any, other int) int {
		if absent(v) {
			return other
		}
		i := integer(v, 0)
		if i < 0 {
			i += len(items)
		}
		return max(low, min(i, high))
	}
	var part []T
	for i, end := bound(from, first), bound(to, last); step > 0 && i < end || step < 0 && i > end; i += step {
		part = append(part, items[i])
	}
	return part
}
