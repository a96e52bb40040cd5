package jinja

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// str is Python's str, by which Jinja prints.
func (r *run) str(v any) string {
	if s, ok := asString(v); ok || is[undefined](v) {
		return s
	}
	return r.repr(v)
}

// repr is Python's function of that name.
func (r *run) repr(v any) string { return r.text(string(r.appendRepr(nil, v, 0))) }

func (r *run) appendRepr(out []byte, v any, depth int) []byte {
	r.descend(depth)
	if len(out) > maxValueBytes {
		panic(tooLarge)
	}
	switch v := v.(type) {
	case nil:
		return append(out, "None"...)
	case undefined:
		return append(out, "Undefined"...)
	case bool:
		return append(out, capitalize(strconv.FormatBool(v))...)
	case int64:
		return strconv.AppendInt(out, v, 10)
	case json.Number:
		return append(out, v...)
	case float64:
		if math.IsNaN(v) || math.IsInf(v, 0) {
			return append(out, strings.ToLower(strings.TrimPrefix(fmt.Sprint(v), "+"))...)
		}
		return append(out, pyjson.Float(v)...)
	case string:
		return appendQuoted(out, v)
	case markup:
		return append(appendQuoted(append(out, "Markup("...), string(v)), ')')
	case *list:
		return r.appendList(out, v, depth)
	case *dict:
		out = append(out, '{')
		for i, key := range v.keys {
			if i > 0 {
				out = append(out, ", "...)
			}
			out = append(r.appendRepr(out, key, depth+1), ": "...)
			out = r.appendRepr(out, v.values[i], depth+1)
		}
		return append(out, '}')
	case *namespace:
		return append(r.appendRepr(append(out, "<Namespace "...), &v.fields, depth+1), '>')
	}
	return append(out, "<"+kind(v)+">"...)
}

func (r *run) appendList(out []byte, l *list, depth int) []byte {
	opener, closer := "[", "]"
	if l.kind == tuple {
		opener, closer = "(", ")"
	}
	if l.kind == tuple && len(l.items) == 1 {
		closer = ",)"
	}
	out = append(out, opener...)
	for i, item := range l.items {
		if i > 0 {
			out = append(out, ", "...)
		}
		out = r.appendRepr(out, item, depth+1)
	}
	return append(out, closer...)
}

func appendQuoted(out []byte, s string) []byte {
	quote := '\''
	if strings.Contains(s, "'") && !strings.Contains(s, `"`) {
		quote = '"'
	}
	out = append(out, byte(quote))
	for _, r := range s {
		switch short := strings.IndexRune("\n\r\t", r); {
		case r == quote || r == '\\':
			out = append(out, '\\', byte(r))
		case short >= 0:
			out = append(out, '\\', "nrt"[short])
		case unicode.IsPrint(r):
			out = append(out, string(r)...)
		case r <= 0xff:
			out = fmt.Appendf(out, `\x%02x`, r)
		case r <= 0xffff:
			out = fmt.Appendf(out, `\u%04x`, r)
		default:
			out = fmt.Appendf(out, `\U%08x`, r)
		}
	}
	return append(out, byte(quote))
}

// dumping is a value on its way to JSON.
type dumping struct {
	*run
	// indent is the bytes of one level, and separators those that go with each item.
	indent, separators int
	size               int
}

// toJSON is the filter that transformers puts in place of Jinja's.
func toJSON(r *run, v any, a arguments) any {
	d := dumping{run: r}
	style := pyjson.Style{ASCII: truth(a.get(0, "ensure_ascii")), SortKeys: truth(a.get(3, "sort_keys"))}
	if indent := a.get(1, "indent"); !absent(indent) {
		style.Indent = new(padding(indent, 0))
		d.indent = len(*style.Indent)
	}
	if separators := a.get(2, "separators"); !absent(separators) {
		pair := r.unpack(separators, 2)
		style.Separators = &[2]string{r.str(pair[0]), r.str(pair[1])}
		d.separators = len(style.Separators[0]) + len(style.Separators[1])
	}
	text, err := pyjson.Dump(d.convert(v, 0), style)
	if err != nil {
		panic(failure{err})
	}
	return r.text(text)
}

func (d *dumping) convert(v any, depth int) any {
	d.descend(depth)
	s, isString := asString(v)
	d.size += itemBytes + len(s) + d.separators + 2*depth*d.indent
	if d.size > maxValueBytes {
		panic(tooLarge)
	}
	if isString {
		return s
	}
	switch v := v.(type) {
	case nil, bool, int64, float64:
		return v
	case json.Number:
		d.size += len(v)
		return v
	case *list:
		items := make([]any, len(v.items))
		for i, item := range v.items {
			items[i] = d.convert(item, depth+1)
		}
		return items
	case *dict:
		members := make(pyjson.Object, len(v.keys))
		for i, key := range v.keys {
			converted := d.convert(key, depth+1)
			name, ok := converted.(string)
			if !ok {
				name, _ = pyjson.Dump(converted, pyjson.Style{}) // It is a number, a boolean or null.
			}
			members[i] = pyjson.Member{Key: name, Value: d.convert(v.values[i], depth+1)}
		}
		return members
	}
	panic(fault("it writes %s as JSON", kind(v)))
}
