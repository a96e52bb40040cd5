package script

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"
)

// method is receiver.name(arguments). Methods that change a list or a mapping are
// absent, as in transformers' sandbox.
func (r *run) method(a arguments) (jinja.Value, error) {
	receiver, name := a.list[0], a.list[1].AsString()
	a.list = a.list[2:]
	switch {
	case receiver.IsString():
		if result, err := r.stringMethod(receiver.AsString(), name, a); err != nil || !result.IsUndefined() {
			return result, err
		}
	case receiver.IsDict():
		if method := dictMethods[name]; method != nil {
			return method(receiver.AsDict(), a), nil
		}
		// Such as loop.cycle.
		if f, ok := receiver.AsDict().Get(name); ok && f.IsCallable() {
			return f.AsCallable().Fn(a.list, a.named)
		}
	}
	return undefined, fmt.Errorf("it calls %q on %s, which has no such method", name, kind(receiver))
}

var dictMethods = map[string]func(*jinja.Dict, arguments) jinja.Value{
	"keys":  func(d *jinja.Dict, _ arguments) jinja.Value { return stringList(d.Keys) },
	"items": func(d *jinja.Dict, _ arguments) jinja.Value { return jinja.NewList(pairs(d)) },
	"values": func(d *jinja.Dict, _ arguments) jinja.Value {
		values := make([]jinja.Value, len(d.Keys))
		for i, key := range d.Keys {
			values[i] = d.Data[key]
		}
		return jinja.NewList(values)
	},
	"get": func(d *jinja.Dict, a arguments) jinja.Value {
		if value, ok := d.Get(str(a.get(0, ""))); ok {
			return value
		} else if len(a.list) > 1 {
			return a.list[1]
		}
		return jinja.None()
	},
}

func pairs(d *jinja.Dict) []jinja.Value {
	items := make([]jinja.Value, len(d.Keys))
	for i, key := range d.Keys {
		items[i] = jinja.NewList([]jinja.Value{jinja.NewString(key), d.Data[key]})
	}
	return items
}

// stringMethod returns Undefined for a method that it does not know.
func (r *run) stringMethod(s, name string, a arguments) (jinja.Value, error) {
	first := a.get(0, "sep")
	switch name {
	case "strip", "lstrip", "rstrip":
		return jinja.NewString(strip(s, first, name != "rstrip", name != "lstrip")), nil
	case "startswith", "endswith":
		has, options := strings.HasPrefix, []jinja.Value{first}
		if name == "endswith" {
			has = strings.HasSuffix
		}
		if first.IsList() {
			options = first.AsList().Items
		}
		return jinja.NewBool(slices.ContainsFunc(options, func(v jinja.Value) bool { return has(s, str(v)) })), nil
	case "removeprefix":
		return jinja.NewString(strings.TrimPrefix(s, str(first))), nil
	case "removesuffix":
		return jinja.NewString(strings.TrimSuffix(s, str(first))), nil
	case "split", "rsplit":
		return r.split(s, first, integer(a.get(1, "maxsplit"), -1), name == "rsplit")
	case "splitlines":
		return r.split(strings.TrimSuffix(strings.ReplaceAll(s, "\r\n", "\n"), "\n"), jinja.NewString("\n"), -1, false)
	case "find", "rfind":
		at := strings.Index(s, str(first))
		if name == "rfind" {
			at = strings.LastIndex(s, str(first))
		}
		if at > 0 {
			at = utf8.RuneCountInString(s[:at])
		}
		return jinja.NewInt(int64(at)), nil
	case "count":
		return jinja.NewInt(int64(strings.Count(s, str(first)))), nil
	case "join":
		return r.join(arguments{list: []jinja.Value{first, jinja.NewString(s)}})
	case "format":
		return r.braceFormat(s, a)
	case "replace":
		return r.replace(arguments{list: append([]jinja.Value{jinja.NewString(s)}, a.list...)})
	}
	if change := caseChanges[name]; change != nil {
		return r.text(change(s))
	}
	return undefined, nil
}

func strip(s string, characters jinja.Value, left, right bool) string {
	drops := isSpace
	if characters.IsString() {
		set := map[rune]bool{}
		for _, r := range characters.AsString() {
			set[r] = true
		}
		drops = func(r rune) bool { return set[r] }
	}
	if left {
		s = strings.TrimLeftFunc(s, drops)
	}
	if right {
		s = strings.TrimRightFunc(s, drops)
	}
	return s
}

// split makes at most limit cuts, if that is not negative.
func (r *run) split(s string, separator jinja.Value, limit int, fromRight bool) (jinja.Value, error) {
	var parts []string
	for sep := str(separator); ; limit-- {
		if len(parts) > maxValueBytes/itemBytes {
			return undefined, errTooLarge
		}
		var at int
		width := len(sep)
		switch {
		case absent(separator):
			if s = strip(s, undefined, !fromRight, fromRight); fromRight {
				at = strings.LastIndexFunc(s, isSpace)
			} else {
				at = strings.IndexFunc(s, isSpace)
			}
			_, width = utf8.DecodeRuneInString(s[max(at, 0):])
		case sep == "":
			return undefined, errors.New("it splits at an empty separator")
		case fromRight:
			at = strings.LastIndex(s, sep)
		default:
			at = strings.Index(s, sep)
		}
		if at < 0 || limit == 0 {
			break
		}
		if fromRight {
			parts, s = append(parts, s[at+width:]), s[:at]
		} else {
			parts, s = append(parts, s[:at]), s[at+width:]
		}
	}
	if s != "" || !absent(separator) {
		parts = append(parts, s)
	}
	if fromRight {
		slices.Reverse(parts)
	}
	return r.made(stringList(parts))
}

var (
	braceField   = regexp.MustCompile(`\{\{|\}\}|\{[^{}]*\}`)
	percentField = regexp.MustCompile(`%.`)
)

// braceFormat is str.format, without format specifications.
func (r *run) braceFormat(format string, a arguments) (jinja.Value, error) {
	next := 0
	return r.fill(format, braceField, func(field string) jinja.Value {
		name := field[1 : len(field)-1]
		if field == "{{" || field == "}}" {
			return jinja.NewString(field[1:])
		} else if name == "" {
			next++
			return a.get(next-1, "")
		} else if position, err := strconv.ParseUint(name, 10, 16); err == nil {
			return a.get(int(position), "")
		}
		return a.get(len(a.list), name)
	})
}

// percentFormat fills the %s and %d of its first argument with the others.
func (r *run) percentFormat(a arguments) (jinja.Value, error) {
	next := 0
	return r.fill(str(a.list[0]), percentField, func(field string) jinja.Value {
		switch field {
		case "%%":
			return jinja.NewString("%")
		case "%s", "%d":
			next++
			return a.get(next, "")
		}
		return undefined
	})
}

func (r *run) fill(format string, fields *regexp.Regexp, value func(field string) jinja.Value) (jinja.Value, error) {
	var err error
	size := 0
	text := fields.ReplaceAllStringFunc(format, func(field string) string {
		if err != nil {
			return ""
		}
		v := value(field)
		text := str(v)
		if size += len(text); size > maxValueBytes {
			err = errTooLarge
		} else if v.IsUndefined() {
			err = fmt.Errorf("the format field %.40q has no value or is not supported", field)
		}
		return text
	})
	if err != nil {
		return undefined, err
	}
	return r.text(text)
}
