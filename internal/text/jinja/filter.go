package jinja

import (
	"encoding/json"
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

type filter func(r *run, input any, a arguments) any

var filters map[string]filter

// The filter map looks into the table, so it cannot be in its initializer.
func init() {
	filters = map[string]filter{
		"default": withDefault, "d": withDefault, "tojson": toJSON, "escape": escape, "e": escape, "indent": indent,
		"upper": asText(strings.ToUpper), "lower": asText(strings.ToLower), "capitalize": asText(capitalize),
		"title": asText(titleFilter), "string": asText(func(s string) string { return s }),
		"int": toInt, "float": toFloat, "round": round, "abs": abs,
		"length": length, "count": length, "list": toList, "items": pairs, "first": first, "last": last,
		"reverse": reverse, "join": join, "map": mapItems, "unique": unique, "batch": batch, "sum": sum,
		"sort": sort, "dictsort": dictSort, "min": extreme(-1), "max": extreme(1),
		"select": selection(true, false), "selectattr": selection(true, true),
		"reject": selection(false, false), "rejectattr": selection(false, true),
		"safe":    func(r *run, v any, _ arguments) any { return markup(r.str(v)) },
		"replace": func(r *run, v any, a arguments) any { return r.replace(r.str(v), a) },
		"format":  func(r *run, v any, a arguments) any { return r.percentFormat(r.str(v), a) },
		"trim": func(r *run, v any, a arguments) any {
			return like(v, strip(r.str(v), a.get(0, "chars"), true, true))
		},
		"wordcount": func(r *run, v any, _ arguments) any {
			return int64(len(word.FindAllString(r.str(v), maxValueBytes/itemBytes)))
		},
	}
}

var word = regexp.MustCompile(`[\pL\pN_]+`)

func (r *run) filter(name string, input any, a arguments) any {
	f := filters[name]
	if f == nil {
		panic(fault("the filter %.40q is not supported", name))
	}
	return f(r, input, a)
}

func withDefault(_ *run, v any, a arguments) any {
	if is[undefined](v) || truth(a.get(1, "boolean")) && !truth(v) {
		return otherwise(a.get(0, "default_value"), "")
	}
	return v
}

// like returns a string that is marked safe if the one that it was made from is.
func like(source any, s string) any {
	if is[markup](source) {
		return markup(s)
	}
	return s
}

func asText(change func(string) string) filter {
	return func(r *run, v any, _ arguments) any { return like(v, r.text(change(r.str(v)))) }
}

var entities = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", `"`, "&#34;", "'", "&#39;")

func escape(r *run, v any, _ arguments) any { return r.escape(v) }

func (r *run) escape(v any) markup {
	if safe, ok := v.(markup); ok {
		return safe
	}
	return markup(r.text(entities.Replace(r.str(v))))
}

func capitalize(s string) string {
	_, size := utf8.DecodeRuneInString(s)
	return strings.ToTitle(s[:size]) + strings.ToLower(s[size:])
}

func title(s string, inWord func(rune) bool) string {
	within := false
	return strings.Map(func(r rune) rune {
		continues := within
		within = inWord(r)
		if continues {
			return unicode.ToLower(r)
		}
		return unicode.ToTitle(r)
	}, s)
}

// titleFilter has other words than Python's method.
func titleFilter(s string) string {
	return title(s, func(r rune) bool { return !isSpace(r) && !strings.ContainsRune("-({[<", r) })
}

// padding reads an indent, which is a string or a number of spaces.
func padding(v any, usual int) string {
	const limit = 1024
	text, ok := asString(v)
	if !ok {
		text = strings.Repeat(" ", max(0, min(integer(v, usual), limit+1)))
	}
	if len(text) > limit {
		panic(fault("it indents by more than %d bytes", limit))
	}
	return text
}

func indent(r *run, v any, a arguments) any {
	pad, lines := padding(a.get(0, "width"), 4), r.lines(r.str(v)+"\n", false)
	r.reserve(len(lines), len(pad))
	for i, line := range lines {
		if i == 0 && truth(a.get(1, "first")) || i > 0 && (line != "" || truth(a.get(2, "blank"))) {
			lines[i] = pad + line
		}
	}
	return like(v, r.text(strings.Join(lines, "\n")))
}

// parseFloat is Python's float.
func parseFloat(v any) (float64, bool) {
	if is[undefined](v) {
		panic(fault("it takes an undefined value for a number"))
	}
	s, ok := asString(v)
	if !ok {
		return float(v), isNumber(v)
	}
	f, err := strconv.ParseFloat(strings.TrimFunc(s, isSpace), 64)
	return f, err == nil
}

func toFloat(_ *run, v any, a arguments) any {
	if f, ok := parseFloat(v); ok {
		return f
	}
	return otherwise(a.get(0, "default"), 0.0)
}

var basePrefixes = map[int]string{2: "0b", 8: "0o", 16: "0x"}

func toInt(_ *run, v any, a arguments) any {
	if s, ok := asString(v); ok {
		base := integer(a.get(1, "base"), 10)
		digits := strings.TrimPrefix(strings.ToLower(strings.TrimFunc(s, isSpace)), basePrefixes[base])
		if n, err := strconv.ParseInt(digits, base, 64); err == nil {
			return n
		}
	}
	switch f, ok := parseFloat(v); {
	case isWhole(v):
		return whole(v)
	case is[json.Number](v):
		return v
	case !ok || math.IsNaN(f) || math.IsInf(f, 0):
		return otherwise(a.get(0, "default"), int64(0))
	case math.Abs(f) >= 1<<63:
		return json.Number(strconv.FormatFloat(f, 'f', 0, 64))
	default:
		return int64(f)
	}
}

func abs(r *run, v any, _ arguments) any {
	switch {
	case is[float64](v):
		return math.Abs(float(v))
	case r.holds("<", v, int64(0)):
		return arithmetic("-", int64(0), v)
	case is[bool](v):
		return whole(v)
	}
	return v
}

func round(r *run, v any, a arguments) any {
	const mostDigits = 300
	if !isNumeric(v) {
		panic(fault("it rounds %s", kind(v)))
	}
	digits := max(-mostDigits, min(integer(a.get(0, "precision"), 0), mostDigits))
	f, scale := float(v), math.Pow10(digits)
	switch way := r.str(a.get(1, "method")); {
	case way == "ceil":
		return math.Ceil(f*scale) / scale
	case way == "floor":
		return math.Floor(f*scale) / scale
	case isWhole(v) && digits >= 0:
		return whole(v)
	case digits >= 0:
		// Going through the decimal rounds the exact value, as Python does.
		f, _ = strconv.ParseFloat(strconv.FormatFloat(f, 'f', digits, 64), 64)
		return f
	}
	f = math.RoundToEven(f/math.Pow10(-digits)) * math.Pow10(-digits)
	if isWhole(v) {
		return toInt(r, f, arguments{})
	}
	return f
}
