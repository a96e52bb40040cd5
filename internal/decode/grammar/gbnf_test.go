package grammar_test

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/decode/grammar"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

var gbnfExamples = []example{
	{`root ::= "yes" | "no"`, texts{"yes", "no"}, texts{"", "yesno"}},
	{
		"# sums\r\nroot ::=\n  sum # the whole\nsum ::= a-term (\n \"+\" a-term\n)*\n" +
			"a-term ::= [0-9]+ |\n \"(\" sum \")\"\n",
		texts{"1+(23+(4))"}, texts{"1+", "(1"},
	},
	{`root ::= [^a-c\]] . "\x41\u00e9\U0001F600\n\"" [+-] []?`, texts{"é\nAé😀\n\"-"}, texts{"]\nAé😀\n\"-"}},
	{`root ::= "ab"{2} "c"{ 1, 2 } "d"{2,} "e"?+`, texts{"ababcddd", "ababccddee"}, texts{"abbcdd", "ababcccdd"}},
	{"root ::= x\nx ::= \"a\" x |", texts{"", "aa"}, texts{"b"}},
	{"root ::= \"a\" | \"b\" endless\nendless ::= \"c\" endless", texts{"a"}, texts{"b", "bc"}},
	{`root ::= "(" root ")" root | "(" root "]" | ""`, texts{strings.Repeat("(", 99) + strings.Repeat(")", 99)}, nil},
}

func TestGBNF(t *testing.T) {
	for _, e := range gbnfExamples {
		g := mustBuild(t, gbnf(e.source))
		e.check(t, g)
		draw(t, g, 10, 60)
	}
}

func TestWrongGBNFIsRefused(t *testing.T) {
	for source, want := range map[string]string{
		`a ::= "a"`:                            "no rule root",
		`root ::= other`:                       "rule other",
		`root ::= "a"? root "b" | "c"`:         "root is left recursive",
		`root ::= "a" root`:                    "never ends",
		"\nroot ::= \"a":                       "line 2",
		`root ::= "\q"`:                        "no escape",
		"root ::= \"a\"\n| \"b\"":              "name is expected",
		`root ::= "a"{3,2}`:                    "out of order",
		`root ::= <nope>`:                      "not one token",
		`root ::= <[99999]>`:                   "no range",
		"root ::= " + strings.Repeat("(", 300): "nest",
	} {
		_, err := build(gbnf(source))
		testenv.WantError(t, err, want)
	}
}

func TestGBNFNamesTokens(t *testing.T) {
	pieces := texts{"<think>", "", "a", "<", "think>", "b", ""}
	v := grammar.NewVocabulary(pieces, func(text string) (int32, bool) { return 1, text == "<|end|>" })
	g, err := buildFor(v, gbnf(`root ::= <think> !<[2,4-5]>* <|end|> "a"`))
	testenv.Must(t, err)
	m := g.Start()
	for _, step := range []struct {
		allowed []int32
		token   int32
	}{{[]int32{0}, 0}, {[]int32{0, 1, 3}, 3}, {[]int32{0, 1, 3}, 1}, {[]int32{2}, 2}} {
		mask, err := m.Mask(t.Context())
		testenv.Must(t, err)
		for id := range int32(len(pieces)) {
			if mask.Allows(id) != slices.Contains(step.allowed, id) {
				t.Fatalf("the mask is %b, want %v", mask, step.allowed)
			}
		}
		if ok, err := m.Accept(t.Context(), step.token); !ok || err != nil {
			t.Fatalf("token %d is not taken: %v", step.token, err)
		}
	}
	if !m.Over() {
		t.Error("it is not over")
	}
}

func TestLlamaCppsGrammarsLoad(t *testing.T) {
	files, err := filepath.Glob(filepath.Join(llamaSource(t, "grammars"), "*.gbnf"))
	if err != nil || files == nil {
		t.Fatal("grammars/ has none of llama.cpp's .gbnf files", err)
	}
	for _, file := range files {
		for _, text := range draw(t, mustBuild(t, gbnf(string(testenv.ReadFile(t, file)))), 20, 500) {
			if strings.HasPrefix(filepath.Base(file), "json") && !json.Valid([]byte(text)) {
				t.Errorf("%s allows %q", file, text)
			}
		}
	}
}

func FuzzGBNF(f *testing.F) {
	for _, e := range gbnfExamples {
		f.Add(e.source)
	}
	f.Fuzz(func(t *testing.T, source string) { checkFuzzed(t, gbnf(source)) })
}
