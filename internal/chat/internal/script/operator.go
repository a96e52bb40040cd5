package script

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"
)

// items returns what a loop over v visits. The caller must not change them.
func (r *run) items(v jinja.Value) ([]jinja.Value, error) {
	switch {
	case v.IsList():
		return v.AsList().Items, nil
	case v.IsDict():
		return stringList(v.AsDict().Keys).AsList().Items, nil
	case v.IsString():
		if err := r.reserve(len(v.AsString()), itemBytes); err != nil {
			return nil, err
		}
		return stringList(strings.Split(v.AsString(), "")).AsList().Items, nil
	case absent(v):
		return nil, nil
	}
	return nil, fmt.Errorf("it loops over %s", kind(v))
}

func (r *run) iterate(a arguments) (jinja.Value, error) {
	items, err := r.items(a.list[0])
	return jinja.NewList(items), err
}

func iterable(_ *run, a arguments) (jinja.Value, error) {
	v := a.list[0]
	return jinja.NewBool(v.IsList() || v.IsDict() || v.IsString() || v.IsUndefined()), nil
}

func (r *run) unpack(a arguments) (jinja.Value, error) {
	items, err := r.items(a.list[0])
	if want := integer(a.list[1], 0); err == nil && len(items) != want {
		err = fmt.Errorf("it unpacks %d values into %d names", len(items), want)
	}
	return jinja.NewList(items), err
}

// get is container[key].
func get(_ *run, a arguments) (jinja.Value, error) {
	container, key := a.list[0], a.list[1]
	index := func(length int) (int, bool) {
		i := integer(key, length)
		if i < 0 {
			i += length
		}
		return i, 0 <= i && i < length
	}
	switch {
	case container.IsUndefined():
		return undefined, fmt.Errorf("it looks up %.40q in an undefined value", str(key))
	case container.IsDict():
		if value, ok := container.AsDict().Get(str(key)); ok {
			return value, nil
		}
	case container.IsList():
		if i, ok := index(container.AsList().Len()); ok {
			return container.AsList().Get(i), nil
		}
	case container.IsString() && key.IsInt():
		runes := []rune(container.AsString())
		if i, ok := index(len(runes)); ok {
			return jinja.NewString(string(runes[i])), nil
		}
	}
	return undefined, nil
}

// attribute is container.key, where a mapping's methods come before its keys.
func attribute(r *run, a arguments) (jinja.Value, error) {
	if container := a.list[0]; container.IsDict() && !r.isNamespace(container) {
		if method := dictMethods[str(a.list[1])]; method != nil {
			return r.bind("method", func(_ *run, a arguments) (jinja.Value, error) { return method(container.AsDict(), a), nil }), nil
		}
	}
	return get(r, a)
}

func (r *run) slice(a arguments) (jinja.Value, error) {
	step := integer(a.get(3, ""), 1)
	switch v := a.list[0]; {
	case step == 0:
		return undefined, errors.New("it slices with a step of 0")
	case v.IsList():
		items := cut(v.AsList().Items, a.list[1], a.list[2], step)
		return jinja.NewList(items), r.reserve(len(items), itemBytes)
	case v.IsString():
		return r.text(string(cut([]rune(v.AsString()), a.list[1], a.list[2], step)))
	default:
		return undefined, fmt.Errorf("it slices %s", kind(v))
	}
}

// cut is Python's items[from:to:step].
func cut[T any](items []T, from, to jinja.Value, step int) []T {
	low, high := 0, len(items)
	first, last := low, high
	if step < 0 {
		low, high = -1, len(items)-1
		first, last = high, low
	}
	bound := func(v jinja.Value, otherwise int) int {
		if absent(v) {
			return otherwise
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

func isNumeric(v jinja.Value) bool { return v.IsNumber() || v.IsBool() }

func whole(v jinja.Value) int64 {
	if v.IsInt() {
		return v.AsInt()
	}
	return int64(integer(v, 0))
}

func (r *run) add(a arguments) (jinja.Value, error) {
	switch x, y := a.list[0], a.list[1]; {
	case x.IsString() && y.IsString():
		return r.concat(a)
	case x.IsList() && y.IsList():
		return r.made(jinja.NewList(slices.Concat(x.AsList().Items, y.AsList().Items)))
	case !isNumeric(x) || !isNumeric(y):
		return undefined, fmt.Errorf("it adds %s to %s", kind(y), kind(x))
	case x.IsFloat() || y.IsFloat():
		return jinja.NewFloat(number(x) + number(y)), nil
	default:
		return jinja.NewInt(whole(x) + whole(y)), nil
	}
}

func (r *run) concat(a arguments) (jinja.Value, error) {
	return r.text(str(a.list[0]) + str(a.list[1]))
}

func (r *run) multiply(a arguments) (jinja.Value, error) {
	x, y := a.list[0], a.list[1]
	if y.IsString() || y.IsList() {
		x, y = y, x
	}
	count := max(0, integer(y, 0))
	switch {
	case x.IsString() && y.IsInt():
		if err := r.reserve(count, len(x.AsString())); err != nil {
			return undefined, err
		}
		return jinja.NewString(strings.Repeat(x.AsString(), count)), nil
	case x.IsList() && y.IsInt():
		if err := r.reserve(count, (1+x.AsList().Len())*itemBytes); err != nil {
			return undefined, err
		}
		return r.made(jinja.NewList(slices.Repeat(x.AsList().Items, count)))
	case !isNumeric(x) || !isNumeric(y):
		return undefined, fmt.Errorf("it multiplies %s by %s", kind(x), kind(y))
	case x.IsFloat() || y.IsFloat():
		return jinja.NewFloat(number(x) * number(y)), nil
	}
	return jinja.NewInt(whole(x) * whole(y)), nil
}

// divide is Python's divmod on whole numbers.
func divide(x, y jinja.Value) (quotient, remainder jinja.Value, err error) {
	if !x.IsInt() || !y.IsInt() || y.AsInt() == 0 {
		return undefined, undefined, fmt.Errorf("it divides %.40q by %.40q, where whole numbers and a divisor other than 0 are needed", str(x), str(y))
	}
	q, m := x.AsInt()/y.AsInt(), x.AsInt()%y.AsInt()
	if m != 0 && (m < 0) != (y.AsInt() < 0) {
		q, m = q-1, m+y.AsInt()
	}
	return jinja.NewInt(q), jinja.NewInt(m), nil
}

func quotient(_ *run, a arguments) (jinja.Value, error) {
	q, _, err := divide(a.list[0], a.list[1])
	return q, err
}

func (r *run) remainder(a arguments) (jinja.Value, error) {
	x, y := a.list[0], a.get(1, "")
	if x.IsString() {
		values := []jinja.Value{y}
		if y.IsList() {
			values = y.AsList().Items
		}
		return r.percentFormat(arguments{list: append([]jinja.Value{x}, values...)})
	}
	_, m, err := divide(x, y)
	return m, err
}
