package jinja

import "slices"

// methods is a table of the methods of one type.
type methods[T any] map[string]func(r *run, owner T, a arguments) any

// bind returns a method of one value, or nil.
func (m methods[T]) bind(owner T, name string) *function {
	own := m[name]
	if own == nil {
		return nil
	}
	return &function{func(r *run, a arguments) any { return own(r, owner, a) }}
}

var (
	stringMethods             methods[string]
	listMethods, listMutators methods[*list]
	dictMethods, dictMutators methods[*dict]
)

// method returns one that leaves its owner as it is, or nil.
func method(owner any, name string) *function {
	switch owner := owner.(type) {
	case string:
		return stringMethods.bind(owner, name)
	case markup:
		return stringMethods.bind(string(owner), name)
	case *list:
		return listMethods.bind(owner, name)
	case *dict:
		return dictMethods.bind(owner, name)
	}
	return nil
}

// mutator returns a method that changes its owner, or nil. The sandbox of transformers has none of these, but some
// templates were written for other engines. They can only be called, so they hide no key of the same name.
func mutator(owner any, name string) *function {
	switch owner := owner.(type) {
	case *list:
		if owner.kind == plainList {
			return listMutators.bind(owner, name)
		}
	case *dict:
		return dictMutators.bind(owner, name)
	}
	return nil
}

// Methods lead back to these tables through lookups, so they cannot be in their initializers.
func init() {
	listMethods = methods[*list]{
		"copy": func(r *run, l *list, _ arguments) any { return r.sequence(l.kind, slices.Clone(l.items)) },
		"count": func(r *run, l *list, a arguments) any {
			return r.length(selection(true, false)(r, l, arguments{list: []any{"==", a.get(0, "")}}))
		},
		"index": func(r *run, l *list, a arguments) any {
			i := slices.IndexFunc(l.items, func(item any) bool { return r.equal(item, a.get(0, ""), 0) })
			if i < 0 {
				panic(fault("it asks for the index of a value that is not in the list"))
			}
			return int64(i)
		},
	}
	listMutators = methods[*list]{
		"append": func(r *run, l *list, a arguments) any { return r.extend(l, []any{a.get(0, "")}) },
		"extend": func(r *run, l *list, a arguments) any { return r.extend(l, r.items(a.get(0, ""))) },
		"pop":    (*run).pop,
	}
	dictMethods = methods[*dict]{
		"keys":   func(r *run, d *dict, _ arguments) any { return r.sequence(plainList, slices.Clone(d.keys)) },
		"values": func(r *run, d *dict, _ arguments) any { return r.sequence(plainList, slices.Clone(d.values)) },
		"items":  func(r *run, d *dict, _ arguments) any { return &list{items: r.pairs(d)} },
		"copy":   func(r *run, d *dict, _ arguments) any { return r.dict(arguments{list: []any{d}}) },
		"get": func(_ *run, d *dict, a arguments) any {
			if value, ok := d.get(a.get(0, "")); ok {
				return value
			}
			if len(a.list) > 1 {
				return a.list[1]
			}
			return nil
		},
	}
	dictMutators = methods[*dict]{
		"update": func(r *run, d *dict, a arguments) any {
			r.update(d, a)
			return nil
		},
		"pop": func(r *run, d *dict, a arguments) any {
			r.reserve(len(d.keys), itemBytes)
			value, ok := d.take(a.get(0, ""))
			if ok {
				return value
			}
			if len(a.list) < 2 {
				panic(fault("it pops the key %.40q, which is not there", r.str(a.get(0, ""))))
			}
			return a.list[1]
		},
	}
	stringMethods = newStringMethods()
}

func (r *run) extend(l *list, items []any) any {
	if len(l.items)+len(items) > maxValueBytes/itemBytes {
		panic(tooLarge)
	}
	r.reserve(len(items), itemBytes)
	l.items = append(l.items, items...)
	return nil
}

// pop leaves the list's array as it is, since a loop may be going through it.
func (r *run) pop(l *list, a arguments) any {
	i, ok := indexIn(len(l.items), otherwise(a.get(0, ""), int64(-1)))
	if !ok {
		panic(fault("it pops an item that the list does not have"))
	}
	item := l.items[i]
	if i == 0 {
		l.items = l.items[1:]
	} else {
		l.items = r.sequence(plainList, slices.Concat(l.items[:i], l.items[i+1:])).items
	}
	return item
}

func (r *run) newDict() *dict {
	r.reserve(1, entryBytes)
	return &dict{}
}

// dict is Python's function of that name.
func (r *run) dict(a arguments) any {
	d := r.newDict()
	r.update(d, a)
	return d
}

// update adds the entries of a mapping or a list of pairs, and then the named arguments.
func (r *run) update(d *dict, a arguments) {
	pairs := r.items(a.get(0, ""))
	if source, ok := a.get(0, "").(*dict); ok {
		pairs = r.pairs(source)
	}
	if a.named != nil {
		pairs = append(pairs, r.pairs(a.named)...)
	}
	for _, pair := range pairs {
		entry := r.unpack(pair, 2)
		r.store(d, entry[0], entry[1])
	}
}
