package grammar_test

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/decode/grammar/grammartest"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

var writer = grammartest.NewWriter()

// part builds a grammar's start.
type part = func(b *grammar.Builder) grammar.Place

func buildFor(v *grammar.Vocabulary, start part) (*grammar.Grammar, error) {
	b := grammar.NewBuilder(context.Background(), v)
	return b.Build(start(b))
}

func build(start part) (*grammar.Grammar, error) { return buildFor(writer.Vocabulary, start) }

func mustBuild(t testenv.Failer, start part) *grammar.Grammar {
	t.Helper()
	g, err := build(start)
	testenv.Must(t, err)
	return g
}

// llamaSource returns a path in llama.cpp's source tree.
func llamaSource(t testing.TB, path string) string {
	t.Helper()
	folder := os.Getenv("ZQ_TEST_LLAMA_SOURCE")
	if folder == "" {
		t.Skipf("%s is outside data: set ZQ_TEST_LLAMA_SOURCE to a checkout of llama.cpp", path)
	}
	return filepath.Join(folder, path)
}

func parsed(document string) any {
	value, err := pyjson.Parse([]byte(document))
	if err != nil {
		panic(document + ": " + err.Error())
	}
	return value
}

func schema(document string) part {
	return func(b *grammar.Builder) grammar.Place { return b.JSON(parsed(document), grammar.End) }
}

func pattern(source string) part {
	return func(b *grammar.Builder) grammar.Place { return b.Regexp(source, grammar.End) }
}

func gbnf(source string) part {
	return func(b *grammar.Builder) grammar.Place { return b.GBNF(source, grammar.End) }
}

func accepts(g *grammar.Grammar, text string) bool {
	m := g.Start()
	m.Take(text)
	return m.Complete()
}

type texts = []string

// example is a constraint with texts that it must take and texts that it must not.
type example struct {
	source    string
	good, bad texts
}

func (e example) check(t *testing.T, g *grammar.Grammar) {
	t.Helper()
	for _, text := range e.good {
		if !accepts(g, text) {
			t.Errorf("%s refuses %q", e.source, text)
		}
	}
	for _, text := range e.bad {
		if accepts(g, text) {
			t.Errorf("%s takes %q", e.source, text)
		}
	}
}

// draw returns the complete ones of some random texts.
func draw(t testenv.Failer, g *grammar.Grammar, count, limit int) (drawn texts) {
	t.Helper()
	random := rand.New(rand.NewPCG(1, 1))
	for range count {
		text, complete, err := writer.Draw(g, random, limit)
		testenv.Must(t, err)
		if complete {
			drawn = append(drawn, text)
		}
	}
	return drawn
}

func TestUntilEndsAtTheFirstMarker(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		marker := rapid.StringMatching(`[abé]{1,4}`).Draw(t, "marker")
		text := rapid.StringMatching(`[abé]{0,8}`).Draw(t, "text")
		until := mustBuild(t, func(b *grammar.Builder) grammar.Place { return b.Until(marker, grammar.End) })
		if accepts(until, text+marker) != (strings.Index(text+marker, marker) == len(text)) {
			t.Fatal("Until is wrong")
		}
	})
}

func TestAChoiceIsOverOnlyWhenNothingLongerIsLeft(t *testing.T) {
	g := mustBuild(t, func(b *grammar.Builder) grammar.Place {
		return b.Choice(texts{"no", "none", "a.b"}, grammar.End)
	})
	example{"the choice", texts{"no", "none", "a.b"}, texts{"", "non", "axb"}}.check(t, g)
	m := g.Start()
	m.Take("no")
	if m.Over() || !m.Allows("ne") || m.Allows("t") {
		t.Error("the longer text is lost")
	}
	m.Take("ne")
	if !m.Over() {
		t.Error("it is not over")
	}
}

func TestArgumentsInASyntaxOfTheirOwn(t *testing.T) {
	const parameters = `{"properties": {"city": {"type": "string", "maxLength": 5}, "days": {"$ref": "#/$defs/n"},
		"unit": {"enum": ["c", null]}}, "required": ["city"], "$defs": {"n": {"type": "integer", "maximum": 7}}}`
	g := mustBuild(t, func(b *grammar.Builder) grammar.Place {
		member := func(name string, value grammar.Schema) grammar.Place {
			end := b.Text("</>", grammar.End)
			number, null := b.ValueOfType(value, "number", end), b.ValueOfType(value, "null", end)
			return b.Text("<"+name+">", b.Either(b.Raw(value, `.*</>.*`, end), number, null))
		}
		return b.Members(b.Arguments(parsed(parameters), true, grammar.Notation{}), "\n", member, grammar.End)
	})
	example{
		parameters,
		texts{`<city>a"b</>`, "<days>7</>\n<city></>\n<unit>null</>", "<unit>c</>\n<city>x</>"},
		texts{"", "<days>1</>", "<city>sixsix</>", "<city>a</>\n<city>b</>", "<city>a</>\n<days>8</>", "<city></></>"},
	}.check(t, g)
	draw(t, g, 20, 200)
}

func TestArgumentsAsJSON(t *testing.T) {
	for _, e := range []example{
		{`null`, texts{`{}`}, texts{`{"a": 1}`, `1`}},
		{`{"properties": {"a": {}, "b": {}}, "required": ["a"]}`, texts{`{"b": 1, "a": 2}`}, texts{`{"b": 1}`}},
		// What cannot be held is passed over.
		{`{"properties": {"a": {"type": "string", "pattern": "(a)\\1"}}}`, texts{`{"a": "x"}`}, texts{`{"a": 1}`}},
		{`{"properties": {"a": {"enum": []}}, "required": ["a"]}`, texts{`{"a": 1}`}, texts{`[]`}},
	} {
		e.check(t, mustBuild(t, func(b *grammar.Builder) grammar.Place {
			return b.Value(b.Arguments(parsed(e.source), false, grammar.Notation{}), grammar.End)
		}))
	}
}
