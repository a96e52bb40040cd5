package jinja

import (
	"encoding/json"
	"math"
	"slices"
	"unicode"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// A value is nil for None, a bool, an int64, a float64, a string, a json.Number for an integer beyond 64 bits, or one
// of these types.
type (
	undefined struct{}
	// markup is a string that has been marked safe. Any other is escaped as HTML when it is added to one.
	markup string
	list   struct {
		kind  listKind
		items []any
	}
	namespace struct{ fields dict }
	function  struct {
		call func(*run, arguments) any
	}
	// object has attributes and nothing else, as a loop does.
	object interface{ attribute(name string) any }
)

type listKind uint8

const (
	plainList listKind = iota
	tuple
	// generator is the result of a filter such as select, which is true even if it has no items.
	generator
)

func (n *namespace) attribute(name string) any {
	if value, ok := n.fields.get(name); ok {
		return value
	}
	return undefined{}
}

// dict keeps its keys in the order in which they came.
type dict struct {
	keys, values []any
	// index is made once there are too many keys to look through.
	index map[any]int
}

// hashable returns the same Go value for keys that Python holds equal.
func hashable(key any) any {
	switch k := key.(type) {
	case markup:
		return string(k)
	case bool:
		return whole(k)
	case float64:
		if k == math.Trunc(k) && math.Abs(k) < 1<<62 {
			return int64(k)
		}
	}
	return key
}

func (d *dict) find(key any) int {
	key = hashable(key)
	if d.index == nil {
		return slices.IndexFunc(d.keys, func(own any) bool { return hashable(own) == key })
	}
	if i, ok := d.index[key]; ok {
		return i
	}
	return -1
}

func (d *dict) get(key any) (any, bool) {
	if i := d.find(key); i >= 0 {
		return d.values[i], true
	}
	return nil, false
}

func (d *dict) set(key, value any) {
	const mostWithoutIndex = 8
	if i := d.find(key); i >= 0 {
		d.values[i] = value
		return
	}
	if d.index == nil && len(d.keys) >= mostWithoutIndex {
		d.index = map[any]int{}
		for i, own := range d.keys {
			d.index[hashable(own)] = i
		}
	}
	if d.index != nil {
		d.index[hashable(key)] = len(d.keys)
	}
	d.keys, d.values = append(d.keys, key), append(d.values, value)
}

// take removes a key, and returns its value. The arrays stay as they are, since a loop may be going through them.
func (d *dict) take(key any) (value any, ok bool) {
	i := d.find(key)
	if i < 0 {
		return nil, false
	}
	value = d.values[i]
	*d = dict{keys: slices.Concat(d.keys[:i], d.keys[i+1:]), values: slices.Concat(d.values[:i], d.values[i+1:])}
	return value, true
}

// store is set for a key that the template has chosen.
func (r *run) store(d *dict, key, value any) {
	switch key.(type) {
	case *list, *dict:
		panic(fault("it uses %s as a key", kind(key)))
	}
	r.tick()
	if d.find(key) < 0 {
		r.reserve(1, entryBytes)
	}
	if len(d.keys) > maxValueBytes/entryBytes {
		panic(tooLarge)
	}
	d.set(key, value)
}

func (r *run) pairs(d *dict) []any {
	r.reserve(len(d.keys), 3*itemBytes)
	items := make([]any, len(d.keys))
	for i, key := range d.keys {
		items[i] = &list{tuple, []any{key, d.values[i]}}
	}
	return items
}

// arguments are those of one call.
type arguments struct {
	list  []any
	named *dict // or nil
}

// get returns an argument given by position or by name, or an undefined value.
func (a arguments) get(position int, name string) any {
	if position < len(a.list) {
		return a.list[position]
	}
	return a.byName(name)
}

func (a arguments) byName(name string) any {
	if a.named != nil {
		if value, ok := a.named.get(name); ok {
			return value
		}
	}
	return undefined{}
}

// from returns the arguments without the first few.
func (a arguments) from(position int) arguments {
	return arguments{a.list[min(position, len(a.list)):], a.named}
}

func fromJSON(v any, depth int) any {
	if depth > maxDepth {
		panic(fault("values are nested more than %d deep", maxDepth))
	}
	switch v := v.(type) {
	case nil, bool, int64, float64, string, json.Number:
		return v
	case int:
		return int64(v)
	case []any:
		items := make([]any, len(v))
		for i, item := range v {
			items[i] = fromJSON(item, depth+1)
		}
		return &list{items: items}
	case pyjson.Object:
		d := &dict{}
		for _, member := range v {
			d.set(member.Key, fromJSON(member.Value, depth+1))
		}
		return d
	}
	panic(fault("a value of type %T cannot be given to a template", v))
}

// kind names a value's type for errors.
func kind(v any) string {
	switch v.(type) {
	case undefined:
		return "an undefined value"
	case nil:
		return "none"
	case bool:
		return "a boolean"
	case int64, float64:
		return "a number"
	case json.Number:
		return "a number beyond 64 bits"
	case string, markup:
		return "a string"
	case *list:
		return "a list"
	case *dict:
		return "a mapping"
	case *function:
		return "a function"
	}
	return "an object"
}

func is[T any](v any) bool {
	_, ok := v.(T)
	return ok
}

func absent(v any) bool { return v == nil || is[undefined](v) }

// otherwise returns a value, or another if it is undefined.
func otherwise(v, other any) any {
	if is[undefined](v) {
		return other
	}
	return v
}

func truth(v any) bool {
	switch v := v.(type) {
	case nil, undefined:
		return false
	case bool, int64, float64:
		return float(v) != 0
	case string:
		return v != ""
	case markup:
		return v != ""
	case *list:
		return len(v.items) > 0 || v.kind == generator
	case *dict:
		return len(v.keys) > 0
	}
	return true
}

func asString(v any) (string, bool) {
	if safe, ok := v.(markup); ok {
		return string(safe), true
	}
	s, ok := v.(string)
	return s, ok
}

func isWhole(v any) bool   { return is[int64](v) || is[bool](v) }
func isNumeric(v any) bool { return isWhole(v) || is[float64](v) }

// whole returns the value of an integer or a boolean.
func whole(v any) int64 {
	if v == true {
		return 1
	}
	n, _ := v.(int64)
	return n
}

// float returns the value of any number.
func float(v any) float64 {
	switch v := v.(type) {
	case float64:
		return v
	case json.Number:
		f, _ := v.Float64() // One that is too large is infinite.
		return f
	}
	return float64(whole(v))
}

// integer returns a whole number, clamped so that sums of two cannot overflow, or another if v is not one.
func integer(v any, other int) int {
	if !isWhole(v) {
		return other
	}
	return int(max(1-1<<30, min(whole(v), 1<<30-1)))
}

// isSpace is Python's str.isspace.
func isSpace(r rune) bool { return unicode.IsSpace(r) || 0x1c <= r && r <= 0x1f }
