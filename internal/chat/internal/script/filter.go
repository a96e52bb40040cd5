package script

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"

	"github.com/zenlm/zq/internal/pyjson"
)

// engineFilters are left to the engine. Each names what its input passes through first.
var engineFilters = map[string]string{
	"default": "", "d": "", "length": "", "count": "", "items": "", "reverse": "",
	"int": "", "float": "", "round": "", "abs": "", "wordcount": "",
	"list": "zq_iterate", "first": "zq_iterate", "last": "zq_iterate", "unique": "zq_iterate",
	"select": "zq_iterate", "reject": "zq_iterate", "selectattr": "zq_iterate", "rejectattr": "zq_iterate",
	"min": "zq_iterate", "max": "zq_iterate", "sum": "zq_iterate", "batch": "zq_iterate",
}

// filters replace the engine's, or add to them. The input is the first argument.
var filters = map[string]function{
	"tojson": (*run).toJSON, "join": (*run).join, "replace": (*run).replace, "indent": (*run).indent,
	"format": (*run).percentFormat, "sort": (*run).sort, "dictsort": (*run).dictSort,
	"string": asText(strings.Clone), "safe": asText(strings.Clone), "escape": asText(escape), "e": asText(escape),
	"upper": asText(strings.ToUpper), "lower": asText(strings.ToLower), "capitalize": asText(capitalize),
	"title": asText(func(s string) string {
		return title(s, func(r rune) bool { return !isSpace(r) && !strings.ContainsRune("-({[<", r) })
	}),
	"trim": func(_ *run, a arguments) (jinja.Value, error) {
		return jinja.NewString(strip(str(a.list[0]), a.get(1, "chars"), true, true)), nil
	},
}

// map looks into the table, so it cannot be in its initializer.
func init() { filters["map"] = (*run).mapItems }

var caseChanges = map[string]func(string) string{
	"upper": strings.ToUpper, "lower": strings.ToLower, "capitalize": capitalize,
	"title": func(s string) string { return title(s, unicode.IsLetter) },
}

var escape = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", `"`, "&#34;", "'", "&#39;").Replace

func asText(change func(string) string) function {
	return func(r *run, a arguments) (jinja.Value, error) { return r.text(change(str(a.list[0]))) }
}

func capitalize(s string) string {
	_, size := utf8.DecodeRuneInString(s)
	return strings.ToTitle(s[:size]) + strings.ToLower(s[size:])
}

func title(s string, inWord func(rune) bool) string {
	within := false
	return strings.Map(func(r rune) rune {
		continues := within
		if within = inWord(r); continues {
			return unicode.ToLower(r)
		}
		return unicode.ToTitle(r)
	}, s)
}

// padding reads an indent, which is a string or a number of spaces.
func padding(v jinja.Value, otherwise int) (string, error) {
	const limit = 1024
	text := strings.Repeat(" ", max(0, min(integer(v, otherwise), limit+1)))
	if v.IsString() {
		text = v.AsString()
	}
	if len(text) > limit {
		return "", fmt.Errorf("it indents by more than %d bytes", limit)
	}
	return text, nil
}

// toJSON is the filter that transformers puts in place of Jinja's.
func (r *run) toJSON(a arguments) (jinja.Value, error) {
	style := pyjson.Style{ASCII: a.get(1, "ensure_ascii").IsTruthy(), SortKeys: a.get(4, "sort_keys").IsTruthy()}
	if indent := a.get(2, "indent"); !absent(indent) {
		text, err := padding(indent, 0)
		if err != nil {
			return undefined, err
		}
		style.Indent = &text
	}
	if separators := a.get(3, "separators"); !absent(separators) {
		if !separators.IsList() || separators.AsList().Len() != 2 {
			return undefined, errors.New("tojson needs two separators")
		}
		style.Separators = &[2]string{str(separators.AsList().Get(0)), str(separators.AsList().Get(1))}
	}
	value, err := toJSON(a.list[0])
	if err != nil {
		return undefined, err
	}
	text, err := pyjson.Dump(value, style)
	if err != nil {
		return undefined, err
	}
	return r.text(text)
}

// field follows a path such as "function.name" into v. An absent path gives v.
func field(v, path jinja.Value) jinja.Value {
	if absent(path) {
		return v
	}
	keys := []jinja.Value{path}
	if path.IsString() {
		keys = stringList(strings.SplitN(path.AsString(), ".", maxDepth)).AsList().Items
	}
	for _, key := range keys {
		v, _ = get(nil, arguments{list: []jinja.Value{v, key}}) // past a missing key it stays undefined
	}
	return v
}

func (r *run) join(a arguments) (jinja.Value, error) {
	items, err := r.items(a.list[0])
	if err != nil {
		return undefined, err
	}
	separator := str(a.get(1, "d"))
	if err := r.reserve(len(items), len(separator)); err != nil {
		return undefined, err
	}
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = str(field(item, a.get(2, "attribute")))
	}
	return r.text(strings.Join(texts, separator))
}

func (r *run) replace(a arguments) (jinja.Value, error) {
	s, old, replacement := str(a.list[0]), str(a.get(1, "old")), str(a.get(2, "new"))
	if err := r.reserve(strings.Count(s, old), len(replacement)); err != nil {
		return undefined, err
	}
	return r.text(strings.Replace(s, old, replacement, integer(a.get(3, "count"), -1)))
}

func (r *run) indent(a arguments) (jinja.Value, error) {
	pad, err := padding(a.get(1, "width"), 4)
	if err != nil {
		return undefined, err
	}
	s := strings.ReplaceAll(str(a.list[0]), "\r\n", "\n")
	if err := r.reserve(strings.Count(s, "\n"), len(pad)+itemBytes); err != nil {
		return undefined, err
	}
	lines := strings.Split(s, "\n")
	for i, line := range lines {
		if i == 0 && a.get(2, "first").IsTruthy() || i > 0 && (line != "" || a.get(3, "blank").IsTruthy()) {
			lines[i] = pad + line
		}
	}
	return r.text(strings.Join(lines, "\n"))
}

func (r *run) mapItems(a arguments) (jinja.Value, error) {
	items, err := r.items(a.list[0])
	if err != nil {
		return undefined, err
	}
	name := a.get(1, "")
	filter := filters[str(name)]
	if !name.IsUndefined() && (filter == nil || str(name) == "map") {
		return undefined, fmt.Errorf("map with the filter %.40q is not supported", str(name))
	}
	results := make([]jinja.Value, len(items))
	for i, item := range items {
		if filter != nil {
			if results[i], err = r.bind("map", filter).AsCallable().Fn(append([]jinja.Value{item}, a.list[2:]...), a.named); err != nil {
				return undefined, err
			}
		} else if results[i] = field(item, a.get(1, "attribute")); results[i].IsUndefined() {
			results[i] = a.get(1, "default")
		}
	}
	return r.made(jinja.NewList(results))
}

func (r *run) sort(a arguments) (jinja.Value, error) {
	items, err := r.items(a.list[0])
	if err != nil {
		return undefined, err
	}
	return r.sorted(items, a.get(3, "attribute"), a.get(2, "case_sensitive").IsTruthy(), a.get(1, "reverse").IsTruthy())
}

func (r *run) dictSort(a arguments) (jinja.Value, error) {
	if !a.list[0].IsDict() {
		return undefined, fmt.Errorf("it applies dictsort to %s", kind(a.list[0]))
	}
	by := jinja.NewInt(0)
	if str(a.get(2, "by")) == "value" {
		by = jinja.NewInt(1)
	}
	return r.sorted(pairs(a.list[0].AsDict()), by, a.get(1, "case_sensitive").IsTruthy(), a.get(3, "reverse").IsTruthy())
}

func (r *run) sorted(items []jinja.Value, path jinja.Value, caseSensitive, reverse bool) (jinja.Value, error) {
	type keyed struct {
		item   jinja.Value
		number float64
		text   string
	}
	rows := make([]keyed, len(items))
	for i, item := range items {
		key := field(item, path)
		if rows[i] = (keyed{item, number(key), str(key)}); !caseSensitive {
			rows[i].text = strings.ToLower(rows[i].text)
		}
	}
	slices.SortStableFunc(rows, func(a, b keyed) int {
		if reverse {
			a, b = b, a
		}
		return cmp.Or(cmp.Compare(a.number, b.number), cmp.Compare(a.text, b.text))
	})
	results := make([]jinja.Value, len(rows))
	for i, row := range rows {
		results[i] = row.item
	}
	return r.made(jinja.NewList(results))
}
