package grammar

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"
	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/internal/testenv"
)

func compile(schema string) (*Grammar, error) {
	document, err := pyjson.Parse([]byte(schema))
	if err != nil {
		return nil, err
	}
	b := NewBuilder()
	return b.Build(b.Value(document, true, End))
}

func accepts(g *Grammar, text string) bool {
	m := g.Start()
	m.Take(text)
	return m.Complete()
}

// wander takes random bytes, and prefers those that close something.
func wander(g *Grammar, random *rand.Rand, limit int) (text string, complete bool) {
	for m := g.Start(); len(text) < limit; {
		if m.Over() || m.Complete() && random.IntN(4) == 0 {
			return text, true
		}
		var allowed []string
		for c := range 256 {
			if piece := string([]byte{byte(c)}); m.Allows(piece) {
				for range 1 + 12*len(closers[piece]) {
					allowed = append(allowed, piece)
				}
			}
		}
		if allowed == nil {
			return text, false
		}
		piece := allowed[random.IntN(len(allowed))]
		m.Take(piece)
		text += piece
	}
	return text, false
}

var closers = map[string]string{`"`: "x", "]": "x", "}": "x"}

// samples has a text that each schema must allow.
var samples = map[string]string{
	`{}`: `{"a": [1.5e3, null, "é\n"], "": {}}`,
	`{"type": "object", "properties": {"b": {"type": "integer", "minimum": -12, "exclusiveMaximum": 305}, "a\"": {"enum": ["x", 1.0, null]}, "c": {"type": ["boolean", "null"]}}, "required": ["a\""], "additionalProperties": false}`: "{\n  \"b\": 304,\n  \"a\\\"\": \"x\"\n}",
	`{"type": "array", "items": {"type": "string", "minLength": 2, "maxLength": 3}, "minItems": 2, "maxItems": 4}`:                                                                                                                     `["éé", "abc"]`,
	`{"prefixItems": [{"const": 1}, {"type": "number", "exclusiveMinimum": -1, "maximum": 1}], "minItems": 1}`:                                                                                                                         `[1, -0.25]`,
	`{"$defs": {"tree": {"properties": {"kids": {"items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}}, "anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}`:                                                                         `{"kids": [{"kids": []}, {}]}`,
	`{"type": "string", "pattern": "^[A-Z]{2}-\\d+(\"|[^a-z])?$"}`:                                                                                                                                                                     `"AB-12\""`,
	`{"type": "string", "format": "date-time"}`:                                 `"2024-02-29T23:59:01Z"`,
	`{"additionalProperties": {"type": "integer", "minimum": 7, "maximum": 7}}`: `{"k": 7}`,
}

func TestWhatIsAllowedSatisfiesTheSchema(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for schema, sample := range samples {
		g, err := compile(schema)
		testenv.Must(t, err)
		if !accepts(g, sample) || accepts(g, sample+",") {
			t.Errorf("%s is wrong about %s", schema, sample)
		}
		var parsed jsonschema.Schema
		testenv.Must(t, json.Unmarshal([]byte(schema), &parsed))
		judge, err := parsed.Resolve(nil)
		testenv.Must(t, err)
		for range 150 {
			text, complete := wander(g, random, 1e5)
			var value any
			if err := json.Unmarshal([]byte(text), &value); err != nil || !complete || judge.Validate(value) != nil {
				t.Fatalf("%s allows %q: %v, %v", schema, text, err, judge.Validate(value))
			}
		}
	}
}

func TestARangeHasExactlyItsIntegers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		numbers := rapid.IntRange(-1200, 1200)
		a, b, probe := numbers.Draw(t, "a"), numbers.Draw(t, "b"), numbers.Draw(t, "probe")
		g, err := compile(fmt.Sprintf(`{"type": "integer", "minimum": %d, "maximum": %d}`, min(a, b), max(a, b)))
		testenv.Must(t, err)
		for _, n := range []int{probe, a - 1, a, a + 1, b - 1, b, b + 1} {
			if accepts(g, strconv.Itoa(n)) != (n >= min(a, b) && n <= max(a, b)) {
				t.Fatalf("it is wrong about %d", n)
			}
		}
	})
}

func TestRefusals(t *testing.T) {
	for schema, want := range map[string]string{
		`{"items": {"uniqueItems": true}}`: "uniqueItems", `{"$ref": "#"}`: "back to itself", `{"anyOf": [{"$ref": "#"}, {"type": "null"}]}`: "back to itself",
		`{"$ref": "http://elsewhere/s"}`: "not within", `{"type": "text"}`: "not a type", `{"maxLength": 9999999}`: "states", `{"enum": []}`: "not empty",
		`{"pattern": "(?=a)"}`: "pattern", `{"type": "integer", "minimum": 0.2, "maximum": 0.4}`: "whole number",
	} {
		_, err := compile(schema)
		testenv.WantError(t, err, want)
	}
}

func FuzzSchema(f *testing.F) {
	for schema := range samples {
		f.Add(schema)
	}
	f.Fuzz(func(t *testing.T, schema string) {
		if g, err := compile(schema); err == nil {
			text, complete := wander(g, rand.New(rand.NewPCG(1, 1)), 200)
			if _, err := pyjson.Parse([]byte(text)); complete && err != nil {
				t.Errorf("it allows %q", text)
			}
		}
	})
}
