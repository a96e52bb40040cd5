package script

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
	"unicode"

	"github.com/ardanlabs/jinja"

	"github.com/zenlm/zq/internal/pyjson"
)

func fromJSON(v any, depth int) (jinja.Value, error) {
	if depth > maxDepth {
		return undefined, fmt.Errorf("values are nested more than %d deep", maxDepth)
	}
	switch v := v.(type) {
	case nil, bool, int, int64, float64, string:
		return jinja.FromGoValue(v), nil
	case json.Number:
		return undefined, fmt.Errorf("the number %.40s does not fit 64 bits", v)
	case []any:
		items := make([]jinja.Value, len(v))
		for i, item := range v {
			var err error
			if items[i], err = fromJSON(item, depth+1); err != nil {
				return undefined, err
			}
		}
		return jinja.NewList(items), nil
	case pyjson.Object:
		dict := jinja.NewDict()
		for _, member := range v {
			item, err := fromJSON(member.Value, depth+1)
			if err != nil {
				return undefined, err
			}
			dict.AsDict().Set(member.Key, item)
		}
		return dict, nil
	}
	return undefined, fmt.Errorf("a value of type %T cannot be given to a template", v)
}

func toJSON(v jinja.Value) (any, error) {
	switch {
	case v.IsNone():
		return nil, nil
	case v.IsBool():
		return v.AsBool(), nil
	case v.IsInt():
		return v.AsInt(), nil
	case v.IsFloat():
		return v.AsFloat(), nil
	case v.IsString():
		return v.AsString(), nil
	case v.IsList():
		items := make([]any, v.AsList().Len())
		for i, item := range v.AsList().Items {
			var err error
			if items[i], err = toJSON(item); err != nil {
				return nil, err
			}
		}
		return items, nil
	case v.IsDict():
		object := pyjson.Object{}
		for _, key := range v.AsDict().Keys {
			item, err := toJSON(v.AsDict().Data[key])
			if err != nil {
				return nil, err
			}
			object = append(object, pyjson.Member{Key: key, Value: item})
		}
		return object, nil
	}
	return nil, fmt.Errorf("it writes %s as JSON", kind(v))
}

// kind names a value's type for errors.
func kind(v jinja.Value) string {
	switch {
	case v.IsUndefined():
		return "an undefined value"
	case v.IsNone():
		return "none"
	case v.IsBool():
		return "a boolean"
	case v.IsNumber():
		return "a number"
	case v.IsString():
		return "a string"
	case v.IsList():
		return "a list"
	case v.IsDict():
		return "a mapping"
	}
	return "a function"
}

// str is Python's str, by which Jinja prints.
func str(v jinja.Value) string {
	switch {
	case v.IsString():
		return v.AsString()
	case v.IsUndefined():
		return ""
	}
	return string(appendRepr(nil, v))
}

// appendRepr is Python's repr.
func appendRepr(out []byte, v jinja.Value) []byte {
	switch {
	case v.IsString():
		return appendQuoted(out, v.AsString())
	case v.IsFloat():
		if f := v.AsFloat(); math.IsNaN(f) || math.IsInf(f, 0) {
			return append(out, strings.ToLower(strings.TrimPrefix(strconv.FormatFloat(f, 'g', -1, 64), "+"))...)
		}
		return append(out, pyjson.Float(v.AsFloat())...)
	case v.IsList():
		out = append(out, '[')
		for i, item := range v.AsList().Items {
			if i > 0 {
				out = append(out, ", "...)
			}
			out = appendRepr(out, item)
		}
		return append(out, ']')
	case v.IsDict():
		out = append(out, '{')
		for i, key := range v.AsDict().Keys {
			if i > 0 {
				out = append(out, ", "...)
			}
			out = appendRepr(append(appendQuoted(out, key), ": "...), v.AsDict().Data[key])
		}
		return append(out, '}')
	}
	return append(out, v.String()...)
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

// isSpace is Python's str.isspace.
func isSpace(r rune) bool { return unicode.IsSpace(r) || 0x1c <= r && r <= 0x1f }

// integer returns a whole number, clamped so that sums of two cannot overflow, or
// otherwise if v is not one.
func integer(v jinja.Value, otherwise int) int {
	switch {
	case v.IsInt():
		return int(max(-1<<30, min(v.AsInt(), 1<<30)))
	case v.IsBool() && v.AsBool():
		return 1
	case v.IsBool():
		return 0
	}
	return otherwise
}

func number(v jinja.Value) float64 {
	switch {
	case v.IsFloat():
		return v.AsFloat()
	case v.IsInt():
		return float64(v.AsInt())
	}
	return float64(integer(v, 0))
}

func stringList(texts []string) jinja.Value {
	items := make([]jinja.Value, len(texts))
	for i, text := range texts {
		items[i] = jinja.NewString(text)
	}
	return jinja.NewList(items)
}
