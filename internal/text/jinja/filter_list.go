package jinja

import (
	"slices"
	"strings"
)

func length(r *run, v any, _ arguments) any { return r.length(v) }

func toList(r *run, v any, _ arguments) any { return r.sequence(plainList, slices.Clone(r.items(v))) }

func pairs(r *run, v any, _ arguments) any {
	if d, ok := v.(*dict); ok {
		return &list{generator, r.pairs(d)}
	}
	if !absent(v) {
		panic(fault("it takes the items of %s", kind(v)))
	}
	return &list{kind: generator}
}

func first(r *run, v any, _ arguments) any { return arguments{list: r.items(v)}.get(0, "") }

func last(r *run, v any, _ arguments) any {
	items := r.items(v)
	return arguments{list: items}.get(max(0, len(items)-1), "")
}

func reverse(r *run, v any, _ arguments) any {
	if isString(v) {
		return r.slice(v, nil, nil, int64(-1))
	}
	return r.sequence(generator, cut(r.items(v), nil, nil, -1))
}

func join(r *run, v any, a arguments) any {
	var text strings.Builder
	separator := r.str(a.get(0, "d"))
	for i, item := range r.items(v) {
		if i > 0 {
			text.WriteString(separator)
		}
		text.WriteString(r.str(r.field(item, a.get(1, "attribute"))))
		if text.Len() > maxValueBytes {
			panic(tooLarge)
		}
	}
	return r.text(text.String())
}

// itemsIfAny takes any false value for an empty list, as some of Jinja's filters do.
func (r *run) itemsIfAny(v any) []any {
	if !truth(v) {
		return nil
	}
	return r.items(v)
}

func mapItems(r *run, v any, a arguments) any {
	// Each map could name another as its filter.
	r.descend(len(a.list))
	items := slices.Clone(r.itemsIfAny(v))
	for i, item := range items {
		r.tick()
		if len(a.list) > 0 {
			items[i] = r.filter(r.str(a.list[0]), item, a.from(1))
		} else {
			items[i] = otherwise(r.field(item, a.byName("attribute")), a.byName("default"))
		}
	}
	return r.sequence(generator, items)
}

// selection returns a filter that keeps or drops the items that pass a test, or whose attribute does.
func selection(keeps, byAttribute bool) filter {
	return func(r *run, v any, a arguments) any {
		var path any
		if byAttribute {
			path, a = a.get(0, ""), a.from(1)
		}
		var kept []any
		for _, item := range r.itemsIfAny(v) {
			r.tick()
			subject := r.field(item, path)
			passes := truth(subject)
			if len(a.list) > 0 {
				passes = r.test(r.str(a.list[0]), subject, a.from(1))
			}
			if passes == keeps {
				kept = append(kept, item)
			}
		}
		return r.sequence(generator, kept)
	}
}

// key returns what an item is ordered or told apart by.
func (r *run) key(item, path, caseSensitive any) any {
	r.tick()
	key := r.field(item, path)
	if s, ok := asString(key); ok && !truth(caseSensitive) {
		return r.text(strings.ToLower(s))
	}
	return key
}

func unique(r *run, v any, a arguments) any {
	var kept []any
	seen := &dict{}
	for _, item := range r.items(v) {
		key := r.key(item, a.get(1, "attribute"), a.get(0, "case_sensitive"))
		if is[*list](key) {
			key = r.repr(key)
		}
		r.store(seen, key, nil)
		if len(seen.keys) > len(kept) {
			kept = append(kept, item)
		}
	}
	return r.sequence(generator, kept)
}

func batch(r *run, v any, a arguments) any {
	size, filler := max(1, integer(a.get(0, "linecount"), 1)), a.get(1, "fill_with")
	var batches []any
	for items := range slices.Chunk(r.items(v), size) {
		own := r.sequence(plainList, slices.Clone(items))
		if !absent(filler) {
			r.reserve(size, itemBytes)
			own.items = append(own.items, slices.Repeat([]any{filler}, size-len(items))...)
		}
		batches = append(batches, own)
	}
	return r.sequence(generator, batches)
}

func sum(r *run, v any, a arguments) any {
	total := otherwise(a.get(1, "start"), int64(0))
	for _, item := range r.items(v) {
		r.tick()
		total = r.operate("+", total, r.field(item, a.get(0, "attribute")))
	}
	return total
}

// extreme returns the filter for the least item if sign is -1, and for the greatest if it is 1.
func extreme(sign int) filter {
	return func(r *run, v any, a arguments) any {
		var best, bestKey any = undefined{}, nil
		for i, item := range r.items(v) {
			key := r.key(item, a.get(1, "attribute"), a.get(0, "case_sensitive"))
			if i == 0 || r.compare(key, bestKey, 0)*sign > 0 {
				best, bestKey = item, key
			}
		}
		return best
	}
}

func sort(r *run, v any, a arguments) any {
	paths := []any{a.get(2, "attribute")}
	if text, ok := asString(paths[0]); ok {
		paths = anyOf(strings.SplitN(text, ",", maxDepth))
	}
	return r.sorted(r.items(v), paths, a.get(1, "case_sensitive"), a.get(0, "reverse"))
}

func dictSort(r *run, v any, a arguments) any {
	d, ok := v.(*dict)
	if !ok {
		panic(fault("it applies dictsort to %s", kind(v)))
	}
	by := int64(0)
	if a.get(1, "by") == "value" {
		by = 1
	}
	return r.sorted(r.pairs(d), []any{by}, a.get(0, "case_sensitive"), a.get(2, "reverse"))
}

func (r *run) sorted(items, paths []any, caseSensitive, reversed any) any {
	type row struct {
		item any
		keys *list
	}
	r.reserve(len(items), len(paths)*itemBytes)
	rows := make([]row, len(items))
	for i, item := range items {
		rows[i] = row{item, &list{}}
		for _, path := range paths {
			rows[i].keys.items = append(rows[i].keys.items, r.key(item, path, caseSensitive))
		}
	}
	slices.SortStableFunc(rows, func(a, b row) int {
		if truth(reversed) {
			a, b = b, a
		}
		return r.compare(a.keys, b.keys, 0)
	})
	results := make([]any, len(rows))
	for i, row := range rows {
		results[i] = row.item
	}
	return r.sequence(plainList, results)
}
