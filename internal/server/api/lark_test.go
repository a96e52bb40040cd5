package api

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

const arithmetic = `
// A sum.
?start: term (OP term)* [";"]
term: INT | "pi"i
    | "#" ("a".."f") ~ 2..3 -> colour
OP.2: /[+-]/
%import common.INT
%import common.WS_INLINE -> BLANK
%ignore BLANK
`

func TestALarkGrammarBecomesAPattern(t *testing.T) {
	pattern, err := larkPattern(arithmetic)
	testenv.Must(t, err)
	matcher := regexp.MustCompile("^(?:" + pattern + ")$")
	for text, wanted := range map[string]bool{
		"1": true, " 12 + Pi-#abc ; ": true, "#ab": true,
		"": false, "1 2": false, "1+": false, "#a": false, "1;;": false, "p i": false,
	} {
		if matcher.MatchString(text) != wanted {
			t.Errorf("%q matches: %t", text, !wanted)
		}
	}
}

func TestLarkGrammarsThatCannotBeHeld(t *testing.T) {
	doubling := "start: r0\nr40: \"a\"\n"
	for i := range 40 {
		doubling += fmt.Sprintf("r%d: r%d r%d\n", i, i+1, i+1)
	}
	for source, wanted := range map[string]string{
		`start: "(" start? ")"`: "recursion", `start: other`: "no rule other", `start: ("a"`: "not closed",
		`start: /a/i`: "flags",
		`%declare A`:  "neither", doubling: "expands", "start: " + strings.Repeat("(", 999): "deep",
	} {
		_, err := larkPattern(source)
		testenv.WantError(t, err, wanted)
	}
}

func FuzzLark(f *testing.F) {
	f.Add(arithmetic)
	f.Fuzz(func(t *testing.T, source string) {
		if pattern, err := larkPattern(source); err == nil && len(pattern) > 3*maxLarkPattern {
			t.Fatalf("the pattern has %d bytes", len(pattern))
		}
	})
}
