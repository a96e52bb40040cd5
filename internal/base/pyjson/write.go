package pyjson

import (
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
)

// Style holds the arguments of Python's json.dumps. The zero value is
// json.dumps(v, ensure_ascii=False).
type Style struct {
	// Indent, if not nil, puts each item on its own line behind this text.
	Indent *string
	// Separators, if not nil, go between items and after keys.
	Separators *[2]string
	SortKeys   bool
	ASCII      bool
}

// Dump writes a value of the kinds that Parse returns, byte for byte as Python does.
func Dump(v any, style Style) (string, error) {
	w := writer{Style: style, comma: ", ", colon: ": "}
	if style.Separators != nil {
		w.comma, w.colon = style.Separators[0], style.Separators[1]
	} else if style.Indent != nil {
		w.comma = ","
	}
	err := w.value(v, 0)
	return string(w.out), err
}

// Float spells a finite number as Python's repr does.
func Float(f float64) string {
	if size := math.Abs(f); size != 0 && (size < 1e-4 || size >= 1e16) {
		return strconv.FormatFloat(f, 'e', -1, 64)
	}
	text := strconv.FormatFloat(f, 'f', -1, 64)
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return text
}

type writer struct {
	Style
	comma, colon string
	out          []byte
}

func (w *writer) value(v any, depth int) error {
	if depth > MaxDepth {
		return fmt.Errorf("values are nested more than %d deep", MaxDepth)
	}
	if len(w.out) > MaxBytes {
		return fmt.Errorf("the JSON is longer than %d bytes", MaxBytes)
	}
	switch v := v.(type) {
	case nil:
		w.out = append(w.out, "null"...)
	case bool:
		w.out = strconv.AppendBool(w.out, v)
	case int64:
		w.out = strconv.AppendInt(w.out, v, 10)
	case json.Number:
		w.out = append(w.out, v...)
	case float64:
		w.float(v)
	case string:
		w.text(v)
	case []any:
		return w.items("[]", len(v), depth, func(i int) error { return w.value(v[i], depth+1) })
	case Object:
		if w.SortKeys {
			v = slices.SortedFunc(slices.Values(v), func(a, b Member) int { return cmp.Compare(a.Key, b.Key) })
		}
		return w.items("{}", len(v), depth, func(i int) error {
			w.text(v[i].Key)
			w.out = append(w.out, w.colon...)
			return w.value(v[i].Value, depth+1)
		})
	default:
		return fmt.Errorf("a value of type %T has no JSON form", v)
	}
	return nil
}

func (w *writer) float(f float64) {
	switch {
	case math.IsNaN(f):
		w.out = append(w.out, "NaN"...)
	case math.IsInf(f, 1):
		w.out = append(w.out, "Infinity"...)
	case math.IsInf(f, -1):
		w.out = append(w.out, "-Infinity"...)
	default:
		w.out = append(w.out, Float(f)...)
	}
}

func (w *writer) items(brackets string, count, depth int, item func(int) error) error {
	w.out = append(w.out, brackets[0])
	for i := range count {
		if i > 0 {
			w.out = append(w.out, w.comma...)
		}
		w.newline(depth + 1)
		if err := item(i); err != nil {
			return err
		}
	}
	if count > 0 {
		w.newline(depth)
	}
	w.out = append(w.out, brackets[1])
	return nil
}

func (w *writer) newline(depth int) {
	if w.Indent == nil {
		return
	}
	w.out = append(w.out, '\n')
	for range depth {
		w.out = append(w.out, *w.Indent...)
	}
}

func (w *writer) text(s string) {
	w.out = append(w.out, '"')
	for _, r := range s {
		switch short := strings.IndexRune("\"\\\b\f\n\r\t", r); {
		case short >= 0:
			w.out = append(w.out, '\\', `"\bfnrt`[short])
		case r < ' ' || w.ASCII && r > '~':
			for _, unit := range utf16.AppendRune(nil, r) {
				w.out = fmt.Appendf(w.out, `\u%04x`, unit)
			}
		default:
			w.out = append(w.out, string(r)...)
		}
	}
	w.out = append(w.out, '"')
}
