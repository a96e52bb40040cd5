package report

import (
	"encoding/json"
	"flag"
	"strings"
	"testing"
	"unicode"

	"pgregory.net/rapid"
)

func TestSizes(t *testing.T) {
	for bytes, want := range map[int64]string{
		500: "0.5 kB (500 bytes)", 99_584: "99.58 kB (99,584 bytes)", 999_999_999: "1 GB (999,999,999 bytes)",
		1_055_609_536: "1.056 GB (1,055,609,536 bytes)", 2e15: "2000 TB (2,000,000,000,000,000 bytes)",
	} {
		if got := size(bytes); got != want {
			t.Errorf("%d bytes are %q, want %q", bytes, got, want)
		}
	}
}

func TestTableAlignsAndEscapes(t *testing.T) {
	var p page
	p.table("lr", []string{"name", "bytes"}, [][]string{{"a\nb_c.weight", "7"}, {"日本", "1,000"}})
	if want := "name           bytes\na\\nb_c.weight      7\n日本           1,000\n\n"; p.String() != want {
		t.Errorf("the table is\n%swant\n%s", p.String(), want)
	}
}

func TestNoControlCharacterSurvivesAndJSONKeepsItsValue(t *testing.T) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		t.Fatal(err)
	}
	steering := func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Bidi_Control) }
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOf(rapid.RuneFrom([]rune(`\"u<é🙂`), unicode.Cc, unicode.Bidi_Control)).Draw(t, "text")
		if got := Printable(text + "\x9b"); strings.ContainsFunc(got, steering) || strings.HasSuffix(got, "\x9b") {
			t.Errorf("the text is %q", got)
		}
		var back string
		line, err := JSON(text)
		if err != nil || json.Unmarshal([]byte(line), &back) != nil || back != text ||
			strings.IndexFunc(line, steering) != len(line)-1 {
			t.Errorf("the JSON is %q: %v", line, err)
		}
	})
}
