package parse

import (
	"context"
	"encoding/json"
	"maps"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/decode/grammar/grammartest"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// awkward has the texts that could pass for a marker, or for a value of another type.
var awkward = grammartest.NewWriter("</arg>", "\n</arg>\n", "</v>", "</use>", "<|q|>", "<![CDATA[", "]]>",
	"§</s>", "§<s>", "§</any>", "§</item>",
	"<r>", "', n=", "')]<|used|>", "')", "99", "true", "None", "null", "[1]", "{}", "</ponder>", "<|end|>", "\n")

const strictParameters = `{"type": "object", "additionalProperties": false, "required": ["s", "either"], "properties": {
	"s": {"type": "string", "minLength": 1, "maxLength": 12}, "n": {"type": "integer", "minimum": 3, "maximum": 7},
	"either": {"anyOf": [{"type": "string", "pattern": "^[0-9a-z]{1,4}$"}, {"type": "integer", "const": 5}]},
	"maybe": {"enum": ["None", "null", "x", true]}, "any": {}, "r": {"$ref": "#/$defs/r"},
	"set": {"type": "array", "uniqueItems": true, "items": {"enum": ["1", "a", 2]}},
	"list": {"type": "array", "maxItems": 2, "items": {"type": "string", "maxLength": 9}},
	"map": {"type": "object", "maxProperties": 2, "additionalProperties": {"type": ["boolean", "null"]}}},
	"$defs": {"r": {"type": "object", "additionalProperties": false, "required": ["s"],
		"properties": {"r": {"$ref": "#/$defs/r"}, "s": {"enum": ["1", "2"]}}}}}`

func constrained(t *testing.T, prompt *Prompt, pattern string) *grammar.Grammar {
	t.Helper()
	b := grammar.NewBuilder(context.Background(), awkward.Vocabulary)
	var content part
	if pattern != "" {
		content = func(next grammar.Place) grammar.Place { return b.Regexp(pattern, next) }
	}
	g, err := b.Build(prompt.Constrain(b, content))
	testenv.Must(t, err)
	return g
}

// answers draws texts from a grammar, and gives each complete one with what the parser makes of it.
func answers(t *testing.T, prompt *Prompt, g *grammar.Grammar, count int, check func(text string, m Message)) {
	t.Helper()
	random, finished := rand.New(rand.NewPCG(1, 2)), 0
	for i := range count {
		text, complete, err := awkward.Draw(g, random, 1000)
		testenv.Must(t, err)
		if complete {
			check(text, read(t, prompt.NewParser(nil), text, 1+i%7))
			finished++
		}
	}
	if finished < count/4 {
		t.Errorf("only %d of %d texts came to an end", finished, count)
	}
}

func checkForcedCalls(t *testing.T, f *Format, parameters string, count int) {
	t.Helper()
	var document jsonschema.Schema
	testenv.Must(t, json.Unmarshal([]byte(parameters), &document))
	validator, err := document.Resolve(nil)
	testenv.Must(t, err)
	tool := NewTool("f", "", parse(parameters))
	tool.Strict = true
	prompt := render(t, f, Request{Tools: []Tool{tool}, MustCall: true})
	prompt.pastReasoning = true // Random reasoning seldom ends.
	answers(t, prompt, constrained(t, prompt, ""), count, func(text string, m Message) {
		if len(m.Calls) == 0 || m.Content != "" {
			t.Fatalf("%q is read as %q", text, show(m))
		}
		for _, call := range m.Calls {
			var arguments any
			err = json.Unmarshal([]byte(call.Arguments), &arguments)
			if err == nil {
				err = validator.Validate(arguments)
			}
			if err != nil {
				t.Fatalf("%q is read as %q: %v", text, call.Arguments, err)
			}
		}
	})
}

func TestAForcedCallSatisfiesItsSchemaInEveryStyle(t *testing.T) {
	for _, name := range append(slices.Sorted(maps.Keys(styles)), "plain") {
		t.Run(name, func(t *testing.T) { checkForcedCalls(t, style(t, name), strictParameters, 12) })
	}
}

func TestArgumentsThatASyntaxCannotNameAreForcedAsJSON(t *testing.T) {
	for _, parameters := range []string{
		`{"properties": {"a>b": {"const": 1}}, "required": ["a>b"]}`,
		`{"additionalProperties": {"type": "boolean"}, "minProperties": 1}`,
	} {
		checkForcedCalls(t, style(t, "tagged"), parameters, 10)
	}
}

func TestAForcedCallIsInTheTemplatesOwnStyle(t *testing.T) {
	call := Call{ID: "call_1", Name: "f", Arguments: `{"n": 3, "s": "it's <b>\n12", "b": true, "list": ["7", "x"],
		"r": {"r": {"s": "2"}}}`}
	for name := range styles {
		f := style(t, name)
		if f.dialect.argumentsAsText {
			call.Arguments = dump(parse(call.Arguments))
		}
		m := constrained(t, render(t, f, Request{Tools: tools, MustCall: true}), "").Start()
		text := spoken(t, f, Message{Calls: []Call{call}})
		m.Take(strings.TrimRight(text, blank))
		if !m.Complete() {
			t.Errorf("the grammar of the style %q refuses %q", name, text)
		}
	}
}

func TestConstrainedContentArrivesAsItWasWritten(t *testing.T) {
	for _, pattern := range []string{`[ \n]{1,2}(a|a<\|end\|>|a</ponder>)? ?`, `x(<use>|<\|uses\|>|</ponder>) `} {
		whole := regexp.MustCompile("^(?:" + pattern + ")$")
		for _, name := range []string{"named", "channels", "plain"} {
			for _, thinking := range []bool{false, true} {
				prompt := render(t, style(t, name), Request{Tools: tools, Thinking: &thinking})
				answers(t, prompt, constrained(t, prompt, pattern), 40, func(text string, m Message) {
					if m.Calls == nil && !whole.MatchString(m.Content) {
						t.Errorf("in the style %q, %q has the content %q", name, text, m.Content)
					}
				})
			}
		}
	}
}
