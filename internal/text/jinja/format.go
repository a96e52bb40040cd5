package jinja

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

var (
	braceField   = regexp.MustCompile(`\{\{|\}\}|\{[^{}]*\}`)
	percentField = regexp.MustCompile(`%(?:\(\w+\))?[-+0-9.]*.`)
	// numberFormat has the formats that Python and Go read alike.
	numberFormat = regexp.MustCompile(`^\+?\d{0,3}(?:[dxX]|(?:\.\d{1,2})?f)$`)
)

// braceFormat is str.format.
func (r *run) braceFormat(format string, a arguments) any {
	next := 0
	return r.fill(format, braceField, func(field string) string {
		if field == "{{" || field == "}}" {
			return field[1:]
		}
		name, specification, _ := strings.Cut(field[1:len(field)-1], ":")
		if name == "" {
			name = strconv.Itoa(next)
			next++
		}
		position, err := strconv.Atoi(name)
		if err != nil || position < 0 {
			position = len(a.list)
		}
		return r.formatField(field, specification, a, position, name)
	})
}

// percentFormat is the operator % of a string.
func (r *run) percentFormat(format string, a arguments) any {
	next := 0
	return r.fill(format, percentField, func(field string) string {
		if field == "%%" {
			return "%"
		}
		if name, specification, ok := strings.Cut(field, ")"); ok {
			return r.formatField(field, specification, a, len(a.list), strings.TrimPrefix(name, "%("))
		}
		next++
		return r.formatField(field, field[1:], a, next-1, "")
	})
}

func (r *run) formatField(field, specification string, a arguments, position int, name string) string {
	v := a.get(position, name)
	switch {
	case position >= len(a.list) && is[undefined](v):
	case specification == "" || specification == "s":
		return r.str(v)
	case specification == "r":
		return r.repr(v)
	case !numberFormat.MatchString(specification) || !isNumeric(v):
	case strings.HasSuffix(specification, "f"):
		return fmt.Sprintf("%"+specification, float(v))
	default:
		return fmt.Sprintf("%"+specification, whole(toInt(r, v, arguments{})))
	}
	panic(fault("the format field %.40q has no value or is not supported", field))
}

func (r *run) fill(format string, fields *regexp.Regexp, spell func(field string) string) string {
	size := 0
	return r.text(fields.ReplaceAllStringFunc(format, func(field string) string {
		r.tick()
		text := spell(field)
		size += len(text)
		if size > maxValueBytes {
			panic(tooLarge)
		}
		return text
	}))
}
