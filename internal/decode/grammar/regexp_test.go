package grammar_test

import (
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"github.com/dlclark/regexp2/v2"
	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

var patternExamples = []example{
	{`[A-Z]{2}-\d+`, texts{"AB-12"}, texts{"AB-12 ", "xAB-1", "AB-٣"}},
	{`(?i)straße|(?-i:x)`, texts{"STRAßE", "x"}, texts{"X"}},
	{`(?!^[-+.]*$)[+-]?0*\d*\.?\d*`, texts{"-1.", ".5"}, texts{"", "-."}},
	{`(?=.*\d)(?=.*[a-z]).{3,}`, texts{"1-a"}, texts{"abc", "1a"}},
	{`((?!ab).)*`, texts{"ba", ""}, texts{"cab"}},
	{`\p{Lu}\P{L}\p{Script=Greek}\p{Extended_Pictographic}`, texts{"É1λ😀"}, texts{"é1λ😀", "É1λa"}},
	{`(?<n>\x41)(?P<m>\u{1F600})\ud83d\ude00\cJ[\b\-]`, texts{"A😀😀\n-"}, nil},
	{`[]a][^]x{,2}y{a}`, texts{"]\nxxy{a}"}, nil},
	// Python takes é for a word character and JavaScript does not, so it is safe in neither class.
	{`\w|\W`, texts{"a", "-"}, texts{"é"}},
}

func TestPatternSyntax(t *testing.T) {
	for _, e := range patternExamples {
		g := mustBuild(t, pattern(e.source))
		e.check(t, g)
		draw(t, g, 5, 100)
	}
}

func TestPatternsThatCannotBeHeldAreRefused(t *testing.T) {
	for source, want := range map[string]string{
		`(a`: "not closed", `a)`: "closes no group", `*a`: "nothing to repeat",
		`a{3,2}`: "out of order", `[a`: "too early",
		`(?<=a)b`: "lookbehind", `(?>a)`: "not supported", `\p{Nope}`: "no Unicode property", `[[:alpha:]]`: "POSIX",
		`a(?=b)c`: "matches no text", strings.Repeat("(", 300): "nest",
	} {
		_, err := build(pattern(source))
		testenv.WantError(t, err, want)
	}
}

func randomPattern(t *rapid.T, groups texts, depth int) string {
	var source string
	for range rapid.IntRange(0, 3).Draw(t, "parts") {
		atoms := texts{"a", "b", ".", "[^a]", `\w`, `\s`, "(", "(", "^", "$", `\b`, `\B`}
		atom := rapid.SampledFrom(atoms).Draw(t, "atom")
		switch {
		case strings.Contains(`^ $ \b \B`, atom) && atom != "b":
			source += atom
			continue
		case atom == "(" && depth == 0:
			continue
		case atom == "(":
			atom = rapid.SampledFrom(groups).Draw(t, "group") + randomPattern(t, groups, depth-1) + ")"
		}
		source += atom + rapid.SampledFrom(texts{"", "", "*", "+", "?", "{2}", "{1,3}", "{2,}?"}).Draw(t, "count")
	}
	if depth > 0 && rapid.Bool().Draw(t, "or") {
		source += "|" + randomPattern(t, groups, depth-1)
	}
	return source
}

// checkPattern compares a pattern with another engine, as a whole text's and as a schema's.
func checkPattern(t *rapid.T, source string, compile func(string) func(string) bool) {
	whole, anywhere := compile(`\A(?:`+source+`)\z`), compile(source)
	g, err := build(pattern(source))
	quote := func(text string) string {
		quoted, _ := pyjson.Dump(text, pyjson.Style{})
		return quoted
	}
	inSchema, schemaErr := build(schema(`{"type": "string", "maxLength": 4, "pattern": ` + quote(source) + `}`))
	for range 20 {
		text := rapid.StringMatching(`[ab ]{0,5}`).Draw(t, "text")
		if got := err == nil && accepts(g, text); got != whole(text) {
			t.Fatalf("%s says %v of all of %q: %v", source, got, text, err)
		}
		if got := schemaErr == nil && accepts(inSchema, quote(text)); got != (anywhere(text) && len(text) <= 4) {
			t.Fatalf("%s says %v of a part of %q: %v", source, got, text, schemaErr)
		}
	}
	if err == nil {
		text, complete, err := writer.Draw(g, rand.New(rand.NewPCG(1, 1)), 20)
		if err != nil || complete && !whole(text) &&
			!strings.ContainsFunc(text, func(r rune) bool { return r > '~' || r < ' ' }) {
			t.Fatalf("%s allows %q: %v", source, text, err)
		}
	}
}

func TestPatternsMatchAsGosRegexpDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		checkPattern(t, randomPattern(t, texts{"(", "(?:", "(?m:", "(?i:"}, 2), func(source string) func(string) bool {
			return regexp.MustCompile(source).MatchString
		})
	})
}

func TestLookaheadMatchesAsABacktrackingEngineDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		checkPattern(t, randomPattern(t, texts{"(?:", "(?=", "(?!"}, 2), func(source string) func(string) bool {
			compiled := regexp2.MustCompile(source)
			return func(text string) bool {
				matched, err := compiled.MatchString(text)
				testenv.Must(t, err)
				return matched
			}
		})
	})
}

func FuzzRegexp(f *testing.F) {
	for _, e := range patternExamples {
		f.Add(e.source)
	}
	f.Fuzz(func(t *testing.T, source string) { checkFuzzed(t, pattern(source)) })
}
