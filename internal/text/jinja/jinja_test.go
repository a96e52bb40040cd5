package jinja

import (
	"errors"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/base/pyjson"
)

func render(source string) (string, error) {
	variables, err := pyjson.Parse([]byte(`{"d": {"z": 1.0, "a": [1, null, "é<"], "items": {"type": "x"}},
		"people": [{"name": "bo", "age": 30}, {"name": "Al", "age": 4, "pet": true}]}`))
	if err != nil {
		return "", err
	}
	program, err := Compile(source)
	if err != nil {
		return "", err
	}
	program.maxSteps = 50_000 // keeps the tests quick
	return program.Run(variables.(pyjson.Object), time.Date(2024, time.July, 6, 15, 4, 5, 0, time.UTC))
}

// pythonCases pairs templates with their renderings by Jinja 3.1 as transformers sets it up.
var pythonCases = [][2]string{
	{
		"a\n  {% if true %}\n b\n  {%+ endif %}\n{# c #}\n  {{ 1 }} {{- 2 -}} \n{% if 1 +%}\n{% endif %}\n",
		"a\n b\n    12\n",
	},
	{"{% raw %}{{ x }}{% endraw %}|{{ '}}' '%}' }}|{{ {'a': {'b': 1}} }}", "{{ x }}|}}%}|{'a': {'b': 1}}"},
	{"{{ 'a\\r\\u00e9\\x41\\'\\q' }}|{{ ['it\\'s', 'a\\n\\\"'] }}", "a\réA'\\q|[\"it's\", 'a\\n\"']"},
	{
		"{{ none }} {{ 1.0 }} {{ 1e21 }} {{ true }} {{ missing }} {{ d }} {{ d.a ~ none }}",
		"None 1.0 1e+21 True  {'z': 1.0, 'a': [1, None, 'é<'], 'items': {'type': 'x'}} [1, None, 'é<']None",
	},
	{
		"{{ d | tojson }} {{ d.a | tojson(indent=1) }} " +
			"{{ d | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
		"{\"z\": 1.0, \"a\": [1, null, \"é<\"], \"items\": {\"type\": \"x\"}} [\n 1,\n null,\n \"é<\"\n] " +
			"{\"a\":[1,null,\"\\u00e9<\"],\"items\":{\"type\":\"x\"},\"z\":1.0}",
	},
	{"{% set x = 0 %}{% for i in range(3) %}{{ x }}{% set x = i + 5 %}{{ x }}{% endfor %}{{ x }}", "0506070"},
	{
		"{% set n = namespace(t=0) %}{% for p in people if p.age > 5 %}" +
			"{% set n.t = n.t + p.age %}{{ loop.last }}{% endfor %}{{ n.t }}",
		"True30",
	},
	{
		"{% for k, v in d.items() if k != 'a' %}{{ k }}{{ loop.index }}{% else %}no{% endfor %}" +
			"{% set a, b = 'x y'.split() %}{{ b }}",
		"z1items2y",
	},
	{
		"{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 4 %}{% break %}{% endif %}" +
			"{{ i }}{% endfor %}",
		"024",
	},
	{
		"{{ 'héllo'[1:-1] }} {{ d.a[::-1] }} {{ d.a[-9:99] }} {{ 'abc'['x'] is defined }} " +
			"{{ d.a.0 }} {{ d['items'].type }}",
		"éll ['é<', None, 1] [1, None, 'é<'] False 1 x",
	},
	{
		"{{ 1 + 2 * 3 ~ '' if false else -7 // 2 }} {{ -7 % 3 }} {{ 1 < 2 < 2 }} " +
			"{{ not 'a' in 'b' }} {{ '-' * 3 }} {{ [0] * 2 + [1] }}",
		"-4 2 False True --- [0, 0, 1]",
	},
	{
		"{{ 'a' is sequence }} {{ 3 is divisibleby 3 }} {{ 1 is equalto 1 and d is not string }} " +
			"{{ 1 + 2 is number }}",
		"True True True 2",
	},
	{
		"{{ ' a b  c '.split(none, 1) }} {{ 'a,b,c'.rsplit(',', 1) }} {{ 'éa'.find('a') }} " +
			"{{ 'xax'.lstrip('x') }} {{ 'ab'.startswith(('b', 'a')) }}",
		"['a', 'b  c '] ['a,b', 'c'] 1 ax True",
	},
	{
		"{{ '{} {x} {{'.format(1, x='y') }} {{ '%s=%d' % ('a', 1) }} {{ '-'.join(['a', 'b']) }} " +
			"{{ d.get('q', 2) }} {{ 'aB c'.title() }}",
		"1 y { a=1 a-b 2 Ab C",
	},
	{
		"{{ people | map(attribute='name') | map('upper') | join(',') }} " +
			"{{ people | selectattr('pet') | list | length }} {{ [0, 1] | select | list }}",
		"BO,AL 1 [1]",
	},
	{
		"{{ people | sort(attribute='name') | join('', 'name') }} {{ d | dictsort | first | first }} " +
			"{{ d | list }} {{ missing | default('x') | trim }}",
		"Albo a ['z', 'a', 'items'] x",
	},
	{
		"{% filter upper %}a{% endfilter %}{% set b | trim %} b {% endset %}{{ b }}" +
			"{{ 'a\\n\\nb' | indent(2) }}{{ '<' | e }}{{ 'aa' | replace('a', 'b', 1) }}",
		"Aba\n\n  b&lt;ba",
	},
	{
		"{% macro f(n, s=', ') %}{% if n %}{{ n }}{{ s }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(3, s='!') }}",
		"3!2, 1, ",
	},
	{
		"{% macro m() %}[{{ caller(1) }}]{% endmacro %}{% call(x) m() %}{{ x }}{% endcall %}" +
			"{% generation %}g{% endgeneration %}",
		"[1]g",
	},
	{"{{ 'a' | safe + '<' }}{{ '<' ~ 'a' | safe }} {{ (1,) }} {{ d.items() | first }}", "a&lt;<a (1,) ('z', 1.0)"},
	{"{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else loop.depth }}{% endfor %}", "21"},
}

func TestRendersAsPythonDoes(t *testing.T) {
	for _, c := range pythonCases {
		if got, err := render(c[0]); err != nil || got != c[1] {
			t.Errorf("%s\n got %q, %v\nwant %q", c[0], got, err, c[1])
		}
	}
}

func TestChangesToValuesLastForOneRendering(t *testing.T) {
	program, err := Compile(`{% set q = namespace(ids=[]) %}{% for m in l %}{% set _ = q.ids.append(m) %}{% endfor %}` +
		`{{ q.ids.pop(0) }}{{ l.pop() }}{% set _ = d.update(b=l) %}{{ d.pop('a') }}{{ q.ids }}{{ d }}`)
	if err != nil {
		t.Fatal(err)
	}
	variables := pyjson.Object{{Key: "l", Value: []any{1, 2}}, {Key: "d", Value: pyjson.Object{{Key: "a", Value: 3}}}}
	for range 2 {
		if got, err := program.Run(variables, time.Time{}); err != nil || got != "123[2]{'b': [1]}" {
			t.Errorf("got %q, %v", got, err)
		}
	}
}

func TestTellsTheGivenTime(t *testing.T) {
	got, err := render(`{{ strftime_now("%d %b %Y, %-d %B, 1 Jan %H:%M %% %Q") }}`)
	if want := "06 Jul 2024, 6 July, 1 Jan 15:04 % %Q"; err != nil || got != want {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestErrorsSayWhy(t *testing.T) {
	for source, want := range map[string]string{
		"{{ raise_exception('Roles must alternate') }}": "Roles must alternate",
		"a\n\n{% if x %}":         "line 3: if has no endif",
		"\n{{ 1 + }}":             "line 2: the tag ends where a value",
		"{% include 'x' %}":       `"include"`,
		"{{ 'a' + none }}":        "adds none to a string",
		"{{ missing.role }}":      `"role" in an undefined value`,
		"{{ d | novel }}":         "novel",
		"{{ d.a.shuffle() }}":     `"shuffle"`,
		"{% set d.z = 2 %}":       "not a namespace",
		"{% break %}":             "out of place",
		"{{ 2 ** 64 }}":           "64 bits",
		"{{ 1 < 'a' }}":           "compares a number with a string",
		"{{ 'never closed }}\n\n": "not closed",
	} {
		if _, err := render(source); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", source, err, want)
		}
	}
}

func TestRunawayTemplatesFail(t *testing.T) {
	grow := func(first, next string) string {
		return "{% set n = namespace(x=" + first + ") %}" +
			"{% for i in range(999) %}{% set n.x = " + next + " %}{% endfor %}{{ n.x }}"
	}
	for source, want := range map[string]string{
		"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}":                                           "recurse",
		"{% macro f(x=f()) %}{% endmacro %}{{ f() }}":                                               "recurse",
		"{% macro m() %}{{ caller(caller) }}{% endmacro %}{% call(c) m() %}{{ c(c) }}{% endcall %}": "recurse",
		"{{ range(1000000000000) }}":                                                                "range of more",
		"{{ 'x' * 1000000000000 }}":                                                                 "64 MiB",
		"{% set s = 'x' * 9999999 %}{% for i in range(99) %}{{ s }}{% endfor %}":                    "prints more",
		"{% set s = 'x' * 99999 %}{{ s.replace('x', s) }}":                                          "64 MiB",
		"{% set n = namespace() %}{% set n.x = n %}{{ n }}":                                         "nests values",
		"{% set n = namespace() %}{% set n.x = [n] %}{{ n }}":                                       "nests values",
		grow("'x'", "n.x ~ n.x"):                                                                    "64 MiB",
		strings.Replace(grow("'x' * 999", "[n.x, n.x]"), "range(999)", "range(50)", 1):              "64 MiB",
		grow("1", "[n.x]"):                                                           "nests values",
		"{{ " + strings.Repeat("(", 500) + " }}":                                     "nested",
		"{{ " + strings.Repeat("-", 99999) + "1 }}":                                  "nested",
		"{{ 1" + strings.Repeat("+1", 20_000) + " }}":                                "chained",
		"{% set l = [] %}{{ l.append(l) }}{{ l | tojson }}":                          "nests values",
		"{% set l = [] %}{{ l.append(l) }}{{ l == [l] }}{{ [l] < [[l, 1]] }}{{ l }}": "nests values",
		"{% set l = [1] %}{% for i in range(99) %}{{ l.extend(l) }}{% endfor %}":     "64 MiB",
		"{% for i in [1] recursive %}{{ loop([1]) }}{% endfor %}":                    "recurse",
		strings.Repeat("{% if 1 %}", 500):                                            "nested",
	} {
		if _, err := render(source); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.90s: got %v, want %q", source, err, want)
		}
	}
	_, err := render("{% set r = range(99999) %}{% for i in r %}{% for j in r if false %}{% endfor %}{% endfor %}")
	if !errors.Is(err, ErrRunaway) {
		t.Errorf("an endless loop gives %v", err)
	}
}

func TestAStringLiteralKeepsItsText(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.SampledFrom([]rune("{}%#'\"\\\r\n -é\x00"))).Draw(t, "text")
		quoted, err := pyjson.Dump(text, pyjson.Style{})
		if err != nil {
			t.Fatal(err)
		}
		if got, err := render("{{ " + quoted + " }}"); err != nil || got != text {
			t.Fatalf("got %q, %v", got, err)
		}
	})
}

func FuzzRender(f *testing.F) {
	for _, c := range pythonCases {
		f.Add(c[0])
	}
	f.Fuzz(func(t *testing.T, source string) {
		if text, err := render(source); err == nil && len(text) > MaxOutputBytes {
			t.Fatalf("printed %d bytes", len(text))
		}
	})
}
