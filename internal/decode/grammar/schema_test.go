package grammar_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

var schemaExamples = []example{
	{`{}`, texts{`{"a": [1.5e3, null, "é\n\u00e9\ud83d\ude00"], "": {}}`}, texts{`{"a": 1, "a": 2}`, `"\ud83d"`, `01`}},
	{
		`{"properties": {"b": {"type": "integer", "minimum": -12, "exclusiveMaximum": 305},
			"a\"": {"enum": ["x", 1.0]}},
			"required": ["a\""]}`,
		texts{"{\n  \"b\": 304,\n  \"a\\\"\": \"x\"\n}", `{"a\"":1.0}`},
		texts{`{"b": 305, "a\"": 1}`, `{"a\"": 1, "b": 1}`, `{"a\"": 1, "c": 1}`, `"text"`},
	},
	{
		`{"properties": {"id": {"type": "integer"}}, "required": ["id"], "$ref": "#/$defs/e",
			"$defs": {"e": {"properties": {"email": {"type": "string"}}, "required": ["email"]}}}`,
		texts{`{"id": 1, "email": "a"}`, `{"email": "a", "id": 1}`}, texts{`{"email": "a"}`, `{"id": 1}`},
	},
	{
		`{"type": "string", "enum": ["a", "bb", 1, "ccc"], "minLength": 2, "not": {"const": "ccc"}}`,
		texts{`"bb"`}, texts{`"a"`, `1`, `"ccc"`},
	},
	{`{"oneOf": [{"type": "integer"}, {"minimum": 2}], "type": "number"}`, texts{`1`, `2.5`}, texts{`3`, `3.0`, `1.5`}},
	{
		`{"oneOf": [{"properties": {"cat": {"type": "string"}}, "required": ["cat"]},
			{"properties": {"dog": {"type": "string"}}, "required": ["dog"]}], "type": "object"}`,
		texts{`{"cat": ""}`, `{"dog": ""}`}, texts{`{"cat": "", "dog": ""}`, `{}`},
	},
	{`{"pattern": "^https?://"}`, texts{`"https://a/b"`}, texts{`" http://"`}},
	{`{"pattern": "b\\d", "maxLength": 3}`, texts{`"ab1"`, `"b1\n"`}, texts{`"aab1"`, `"b"`}},
	{`{"pattern": "^(ab)+$", "minLength": 3, "maxLength": 5}`, texts{`"abab"`}, texts{`"ab"`, `"ababab"`}},
	{`{"format": "date", "pattern": "-02-29"}`, texts{`"2024-02-29"`, `"2000-02-29"`}, texts{`"1900-02-29"`}},
	{`{"format": "email"}`, texts{`"port.of.call@sea-side.example"`}, texts{`"a..b@c.de"`, `"a@b"`}},
	{
		`{"format": "ipv6"}`,
		texts{`"::"`, `"1:2:3::4:5:6:7"`, `"::ffff:1.2.3.4"`}, texts{`"1:2:3:4::5:6:7:8"`, `"1::2::3"`},
	},
	{`{"maxLength": 100000, "minLength": 2}`, texts{`"é😀"`}, texts{`"😀"`, `"\n"`}},
	{
		`{"multipleOf": 0.25, "exclusiveMinimum": -1, "maximum": 1}`,
		texts{`-0.75`, `1`, `0.50`}, texts{`-1`, `0.3`, `-0`},
	},
	{`{"exclusiveMinimum": 0, "maximum": 1}`, texts{`1e-05`, `0.1234567890123456`}, texts{`0`, `1e1`, `1.1`}},
	{`{"minimum": 0.2, "maximum": 0.4}`, texts{`0.2`, `0.39`}, texts{`0.41`, `0`}},
	{
		`{"items": {"type": "string", "maxLength": 1}, "uniqueItems": true}`,
		texts{`["a", "b", ""]`}, texts{`["a", "b", "a"]`, `["é", "\u00e9"]`},
	},
	{`{"items": {"enum": [1, 12, true]}, "uniqueItems": true}`, texts{`[12,1,true]`}, texts{`[1,12,1]`, `[12,12]`}},
	{
		`{"items": {"type": "number"}, "uniqueItems": true}`,
		texts{`[1, 1.5]`}, texts{`[1, 1.0]`, `[0, -0]`, `[10, 1e1]`},
	},
	{
		`{"items": {"items": {"type": "boolean"}, "uniqueItems": true}, "uniqueItems": true, "minItems": 5}`,
		texts{`[[], [true], [false], [true, false], [false, true]]`}, texts{`[[], [true], [false], [true, false], []]`},
	},
	{
		`{"contains": {"const": 1}, "minContains": 2, "maxContains": 2, "items": {"type": "integer"}, "maxItems": 3}`,
		texts{`[1, 5, 1]`, `[1, 1]`}, texts{`[1, 1, 1]`, `[5, 5, 1]`},
	},
	{
		`{"prefixItems": [{"const": 1}, {"type": "null"}], "items": false}`,
		texts{`[]`, `[1, null]`}, texts{`[1, null, 1]`},
	},
	{
		`{"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "null"}, "minProperties": 2}`,
		texts{`{"b": null, "a": null}`}, texts{`{"a": null}`, `{"a": null, "a": null}`, `{"a": null, "c": null}`},
	},
	{
		`{"properties": {"xa": {"minimum": 5}}, "patternProperties": {"^x": {"type": "integer"}},
			"additionalProperties": {"type": "null"}, "maxProperties": 3}`,
		texts{`{"xa": 5, "xb": 1, "y": null}`}, texts{`{"xa": 5.5}`, `{"xb": null}`, `{"y": null, "xa": 1}`},
	},
	{
		`{"properties": {"kind": {"enum": ["a", "b"]}, "n": {"type": "integer"}}, "required": ["kind"],
			"if": {"properties": {"kind": {"const": "a"}}}, "then": {"required": ["n"]}}`,
		texts{`{"kind": "a", "n": 1}`, `{"kind": "b"}`}, texts{`{"kind": "a"}`},
	},
	{
		`{"properties": {"a": {"const": 1}, "b": {"const": 2}}, "dependentRequired": {"a": ["b"]}}`,
		texts{`{}`, `{"b": 2}`, `{"a": 1, "b": 2}`}, texts{`{"a": 1}`},
	},
	{
		`{"$defs": {"tree": {"properties": {"kids": {"items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}},
			"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}`,
		texts{`{"kids": [{"kids": []}, {}]}`, `null`}, texts{`{"kids": [{}, {}, {}]}`},
	},
	// Only a value of another type ends this recursion.
	{`{"properties": {"a": {"$ref": "#"}}, "required": ["a"]}`, texts{`{"a": 1}`}, texts{`{"a": {}}`}},
}

// judge returns another library's validator.
func judge(t testenv.Failer, document string) func(text string) error {
	var s jsonschema.Schema
	testenv.Must(t, json.Unmarshal([]byte(document), &s))
	resolved, err := s.Resolve(nil)
	testenv.Must(t, err)
	return func(text string) error {
		var value any
		if err := json.Unmarshal([]byte(text), &value); err != nil {
			return err
		}
		return resolved.Validate(value)
	}
}

func TestKeywordsHoldTogetherWithTheirSiblings(t *testing.T) {
	for _, e := range schemaExamples {
		g, err := build(schema(e.source))
		if err != nil {
			t.Errorf("%s: %v", e.source, err)
			continue
		}
		e.check(t, g)
		validate := judge(t, e.source)
		for _, text := range append(draw(t, g, 30, 2000), e.good...) {
			if err := validate(text); err != nil {
				t.Errorf("%s allows %s: %v", e.source, text, err)
			}
		}
	}
}

func TestNoPrefixIsAllowedThatCannotBeFinished(t *testing.T) {
	for document, prefix := range map[string]string{
		`{"pattern": "^a*b$", "maxLength": 3}`:                                            `"aaa`,
		`{"type": "integer", "minimum": 20, "maximum": 40, "multipleOf": 15}`:             `2`,
		`{"items": {"type": "boolean"}, "uniqueItems": true}`:                             `[true, false,`,
		`{"items": {"enum": ["ab", "c"]}, "uniqueItems": true}`:                           `["ab", "a`,
		`{"properties": {"a": {"minimum": 2, "maximum": 1, "type": "number"}}}`:           `{"`,
		`{"properties": {"a": {}, "b": {}}, "required": ["b"], "maxProperties": 1}`:       `{"a`,
		`{"properties": {"a": {}, "b": {}}, "minProperties": 2}`:                          `{"b`,
		`{"contains": {"const": 1}, "maxItems": 2}`:                                       `[2, 2`,
		`{"anyOf": [{"type": "null"}, {"type": "array", "items": false, "minItems": 1}]}`: `[`,
	} {
		m := mustBuild(t, schema(document)).Start()
		if m.Allows(prefix) || !m.Allows(prefix[:len(prefix)-1]) {
			t.Errorf("%s does not stop at the end of %s", document, prefix)
		}
	}
}

func TestARangeHasExactlyItsMultiples(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		hundredths := rapid.Int64Range(-120000, 120000)
		a, b, probe := hundredths.Draw(t, "a"), hundredths.Draw(t, "b"), hundredths.Draw(t, "probe")
		low, high, step := min(a, b), max(a, b), rapid.Int64Range(1, 700).Draw(t, "step")
		text := func(n int64) string { return big.NewRat(n, 100).FloatString(2) }
		valid := func(n int64) bool { return low < n && n <= high && n%step == 0 }
		g, err := build(schema(fmt.Sprintf(
			`{"type": "number", "exclusiveMinimum": %s, "maximum": %s, "multipleOf": %s}`,
			text(low), text(high), text(step))))
		if (err == nil) != (valid(high/step*step) || valid(high/step*step-step)) {
			t.Fatalf("the error is %v", err)
		}
		if err != nil {
			return
		}
		for _, n := range []int64{low, high, probe} {
			for _, n := range []int64{n, n + 1, n / step * step, n/step*step + step, n/step*step - step} {
				if accepts(g, text(n)) != valid(n) {
					t.Fatalf("it is wrong about %s", text(n))
				}
			}
		}
		draw(t, g, 2, 100)
	})
}

func TestWhatCannotBeHeldIsRefusedByName(t *testing.T) {
	for document, want := range map[string]string{
		`{"$ref": "#"}`: "back to itself",
		`{"anyOf": [{"$ref": "#"}, {"type": "null"}]}`: "back to itself",
		`{"$ref": "other.json"}`:                       "not within",
		`{"$dynamicRef": "#a"}`:                        "$dynamicRef",
		`{"type": "text"}`:                             "not a type",
		`{"enum": []}`:                                 "enum",
		`{"minLength": -1}`:                            "minLength must be",
		`{"pattern": "(a)\\1"}`:                        "back references",
		`{"not": {"uniqueItems": true}}`:               "uniqueItems",
		`{"type": "array", "items": {"type": "boolean"}, "uniqueItems": true, "minItems": 3}`: "uniqueItems",
		`{"anyOf": [{"properties": {"a": {}}}], "unevaluatedProperties": false}`:              "unevaluatedProperties",
		`{"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}`:           "no value",
		`{"type": "object", "properties": {"n": {"type": "integer", "minimum": 0.2, "maximum": 0.4}},
			"required": ["n"]}`: "type, minimum, maximum together, at #/properties/n",
	} {
		_, err := build(schema(document))
		testenv.WantError(t, err, want)
	}
}

// randomSchema mixes all keywords over a few names and values, so that they meet.
func randomSchema(r *rand.Rand, depth int) string {
	pick := func(options ...string) string { return options[r.IntN(len(options))] }
	sub := func() string {
		if depth == 0 {
			return pick(`true`, `false`, `{"type": "integer"}`, `{"type": "string"}`,
				`{"const": 1}`, `{"enum": ["a", null]}`)
		}
		return randomSchema(r, depth-1)
	}
	child := func() string { return pick(sub(), sub(), sub(), `{"$ref": "#"}`) }
	count := func() string { return pick("0", "1", "2", "3") }
	name := func() string { return pick(`"a"`, `"b"`, `"ab"`) }
	list := func() string { return "[" + sub() + ", " + sub() + "]" }
	kind := func() string {
		return pick(`"integer"`, `"number"`, `"string"`, `"array"`, `"object"`, `["null", "object"]`)
	}
	bound := func() string { return pick("-1", "0", "1.5", "2", "10") }
	keywords := []struct {
		names string
		value func() string
	}{
		{"type", kind}, {"type", kind}, {"allOf anyOf oneOf", list}, {"prefixItems", list},
		{"not", sub}, {"if then else", sub},
		{"const", func() string { return randomValue(r, 1) }},
		{"enum", func() string { return "[" + randomValue(r, 1) + ", " + randomValue(r, 2) + "]" }},
		{"minimum maximum exclusiveMinimum exclusiveMaximum", bound},
		{"multipleOf", func() string { return pick("2", "0.5", "3") }},
		{"minLength maxLength", count}, {"minItems maxItems minContains maxContains", count},
		{"minProperties maxProperties", count},
		{"pattern", func() string { return pick(`"a"`, `"^a*$"`, `"b$"`, `"^[ab]{2}"`) }},
		{"items contains", child}, {"additionalProperties propertyNames", child},
		{"uniqueItems", func() string { return "true" }},
		{"properties", func() string { return `{"a": ` + child() + `, "b": ` + child() + "}" }},
		{"patternProperties dependentSchemas", func() string { return "{" + name() + ": " + sub() + "}" }},
		{"required", func() string { return "[" + name() + "]" }},
		{"dependentRequired", func() string { return "{" + name() + ": [" + name() + "]}" }},
	}
	var members []string
	for _, i := range r.Perm(len(keywords))[:1+r.IntN(4)] {
		for keyword := range strings.FieldsSeq(keywords[i].names) {
			if r.IntN(3) > 0 && !strings.Contains(strings.Join(members, ""), `"`+keyword+`"`) {
				members = append(members, `"`+keyword+`": `+keywords[i].value())
			}
		}
	}
	return "{" + strings.Join(members, ", ") + "}"
}

func randomValue(r *rand.Rand, depth int) string {
	scalars := strings.Fields(`null true 0 1 2 1.5 -1 12 "" "a" "ab" "bb" [] {}`)
	switch kind := r.IntN(6); {
	case depth == 0 || kind < 2:
		return scalars[r.IntN(len(scalars))]
	case kind == 2:
		return "[" + randomValue(r, depth-1) + "]"
	case kind == 3:
		return "[" + randomValue(r, depth-1) + ", " + randomValue(r, depth-1) + "]"
	case kind == 4:
		return `{"ab": ` + randomValue(r, depth-1) + "}"
	}
	return `{"a": ` + randomValue(r, depth-1) + `, "b": ` + randomValue(r, depth-1) + "}"
}

// checkRandomSchema reports whether the schema of a seed was accepted.
func checkRandomSchema(t *testing.T, seed uint64, draws int) bool {
	r := rand.New(rand.NewPCG(seed, 1))
	document := randomSchema(r, r.IntN(3))
	validate := judge(t, document)
	g, err := build(schema(document))
	for range 30 {
		text := randomValue(r, 2)
		switch {
		case err == nil && accepts(g, text) && validate(text) != nil:
			t.Fatalf("%s takes %s: %v", document, text, validate(text))
		case err != nil && strings.Contains(err.Error(), "no value") && validate(text) == nil:
			t.Fatalf("%s is said to have no value, and has %s", document, text)
		}
	}
	if err != nil {
		return false
	}
	for range draws {
		text, complete, err := writer.Draw(g, r, 300)
		if err != nil && !errors.Is(err, grammar.ErrTooComplex) {
			t.Fatalf("%s: %v", document, err)
		}
		// The judge reads numbers as floats, which have 15 digits.
		if complete && !manyDigits.MatchString(text) && validate(text) != nil {
			t.Fatalf("%s allows %s: %v", document, text, validate(text))
		}
	}
	return true
}

var manyDigits = regexp.MustCompile(`[\d.]{16}|\d[eE]\+?\d`)

func TestRandomSchemasAllowOnlyValidTexts(t *testing.T) {
	const count = 400
	accepted := 0
	for seed := range uint64(count) {
		if checkRandomSchema(t, seed, 5) {
			accepted++
		}
	}
	if accepted < count*3/4 {
		t.Errorf("only %d of %d schemas were accepted", accepted, count)
	}
}

func FuzzRandomSchema(f *testing.F) {
	f.Add(uint64(0))
	f.Fuzz(func(t *testing.T, seed uint64) { checkRandomSchema(t, seed, 1) })
}

// checkFuzzed sees that a grammar, if there is one, has no dead end on one random way, and returns a complete text.
func checkFuzzed(t *testing.T, start part) (text string, complete bool) {
	g, err := build(start)
	if err != nil {
		return "", false
	}
	text, complete, err = writer.Draw(g, rand.New(rand.NewPCG(1, 1)), 40)
	if err != nil && !errors.Is(err, grammar.ErrTooComplex) {
		t.Fatal(err)
	}
	return text, complete
}

func FuzzSchema(f *testing.F) {
	for _, e := range schemaExamples {
		f.Add(e.source)
	}
	f.Fuzz(func(t *testing.T, document string) {
		if _, err := pyjson.Parse([]byte(document)); err != nil {
			return
		}
		text, complete := checkFuzzed(t, schema(document))
		if complete && !json.Valid([]byte(text)) {
			t.Errorf("it allows %q", text)
		}
	})
}
