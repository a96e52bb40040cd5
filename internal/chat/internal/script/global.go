package script

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"
)

// globals are the functions that templates call by name, where the engine's do not serve.
var globals = map[string]function{
	"range": (*run).numbers, "namespace": (*run).namespace, "dict": dict, "strftime_now": (*run).strftime,
	// The engine's cycler changes as it is used, so it could come to hold itself.
	"cycler": func(*run, arguments) (jinja.Value, error) { return undefined, errors.New("cycler is not supported") },
	"raise_exception": func(_ *run, a arguments) (jinja.Value, error) {
		return undefined, fmt.Errorf("%.500q", str(a.get(0, "message")))
	},
}

func (r *run) numbers(a arguments) (jinja.Value, error) {
	start, stop, step := 0, integer(a.get(0, ""), 0), integer(a.get(2, ""), 1)
	if len(a.list) > 1 {
		start, stop = stop, integer(a.list[1], 0)
	}
	if step == 0 {
		return undefined, errors.New("it asks for a range with a step of 0")
	}
	var items []jinja.Value
	for i := start; step > 0 && i < stop || step < 0 && i > stop; i += step {
		if len(items) == maxRange {
			return undefined, fmt.Errorf("it asks for a range of more than %d numbers", maxRange)
		}
		items = append(items, jinja.NewInt(int64(i)))
	}
	return jinja.NewList(items), nil
}

// dict puts named arguments in sorted order, because the engine loses theirs.
func dict(_ *run, a arguments) (jinja.Value, error) {
	result := jinja.NewDict()
	if source := a.get(0, ""); source.IsDict() {
		for _, key := range source.AsDict().Keys {
			result.AsDict().Set(key, source.AsDict().Data[key])
		}
	}
	for _, key := range slices.Sorted(maps.Keys(a.named)) {
		result.AsDict().Set(key, a.named[key])
	}
	return result, nil
}

func (r *run) namespace(a arguments) (jinja.Value, error) {
	result, err := dict(r, a)
	if err != nil {
		return undefined, err
	}
	r.namespaces[result.AsDict()] = true
	// The table above keeps it alive to the end.
	return result, r.reserve(1, 1024)
}

// layouts gives strftime's directives in package time's terms.
var layouts = map[byte]string{
	'Y': "2006", 'y': "06", 'm': "01", 'd': "02", 'e': "_2", 'j': "002", 'H': "15", 'I': "03", 'M': "04", 'S': "05", 'p': "PM",
	'B': "January", 'b': "Jan", 'A': "Monday", 'a': "Mon", 'F': "2006-01-02", 'T': "15:04:05", 'R': "15:04",
	'D': "01/02/06", 'x': "01/02/06", 'X': "15:04:05", 'c': "Mon Jan _2 15:04:05 2006", '%': "%",
	// Python's datetime.now() has no zone.
	'Z': "", 'z': "",
}

func (r *run) strftime(a arguments) (jinja.Value, error) {
	var text strings.Builder
	for format := str(a.get(0, "format")); text.Len() <= maxValueBytes; {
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
