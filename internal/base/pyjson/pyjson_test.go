package pyjson

import (
	"encoding/json"
	"errors"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"unicode/utf16"

	"pgregory.net/rapid"
)

type config struct {
	Name  string
	Size  int
	Rate  *float64
	Limit float64
}

func read(t *testing.T, text string) (config, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	var c config
	err := ReadFile(path, &c)
	return c, err
}

func TestReadsFilesAsSaved(t *testing.T) {
	clean := "{\n\"name\": \"NaN \\\" Infinity é\",\n\"size\": 3,\n\"unread\": NaN,\n\"limit\": -Infinity\n}\n"
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(clean)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	want := config{Name: `NaN " Infinity é`, Size: 3, Limit: -math.MaxFloat64}
	for _, text := range []string{clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), string(wide)} {
		if got, err := read(t, text); err != nil || got != want {
			t.Errorf("%q: got %+v, %v", text, got, err)
		}
	}
}

func TestTextHasPythonsLineEnds(t *testing.T) {
	path := filepath.Join(t.TempDir(), "template.jinja")
	if err := os.WriteFile(path, []byte("\ufeffa\r\nb\rc\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if got, err := ReadText(path, 100); err != nil || got != "a\nb\nc\n" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestErrorsNameFileLineAndCause(t *testing.T) {
	for text, want := range map[string]string{
		"{\n\"rate\": NaN,\n\"size\": 3,,\n}":        "line 3: not valid JSON",
		"{\n\"size\": \"big\"}":                      "line 2: \"Size\" holds a JSON string where a whole number",
		"{\n\n\"name\": \"\xff\"}":                   "line 3: byte 0xFF is not UTF-8",
		"{\n\"rate\": NaN}":                          "line 2: \"Rate\" holds a JSON string where a number",
		"{\x00}\x00":                                 "UTF-16 without a byte order mark",
		"{\"limit\": 1Infinity}":                     "not valid JSON",
		" \n":                                        "empty",
		strings.Repeat("[", 1<<20):                   "nested more than 128",
		"version https://git-lfs.github.com/spec/v1": "git lfs pull",
	} {
		_, err := read(t, text)
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "config.json") {
			t.Errorf("%.40q: got %v, want %q", text, err, want)
		}
	}
	if err := ReadFile(filepath.Join(t.TempDir(), "absent"), new(any)); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
}

// The expected texts are those of Python's json.dumps.
func TestDumpEqualsPython(t *testing.T) {
	text := `{"z":0,"a":[1.0,1e16,0.00001,-0.0,NaN,-Infinity,123456789012345678901,{}],"z":"<é😀\u0001\n>"}`
	value, err := Parse([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	indent := " "
	for _, c := range []struct {
		style Style
		want  string
	}{
		{Style{}, `{"z": "<é😀\u0001\n>", "a": [1.0, 1e+16, 1e-05, -0.0, NaN, -Infinity, 123456789012345678901, {}]}`},
		{
			Style{ASCII: true, SortKeys: true, Separators: &[2]string{",", ":"}},
			`{"a":[1.0,1e+16,1e-05,-0.0,NaN,-Infinity,123456789012345678901,{}],"z":"<\u00e9\ud83d\ude00\u0001\n>"}`,
		},
		{
			Style{Indent: &indent},
			"{\n \"z\": \"<é😀\\u0001\\n>\",\n \"a\": [\n  1.0,\n  1e+16,\n  1e-05,\n  -0.0,\n  NaN,\n" +
				"  -Infinity,\n  123456789012345678901,\n  {}\n ]\n}",
		},
	} {
		if got, err := Dump(value, c.style); err != nil || got != c.want {
			t.Errorf("got %s, %v\nwant %s", got, err, c.want)
		}
	}
}

func TestDumpIsReadByEncodingJSON(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := []any{rapid.String().Draw(t, "text"), rapid.Float64().Draw(t, "number")}
		text, err := Dump(want, Style{ASCII: rapid.Bool().Draw(t, "ascii")})
		var got []any
		err = errors.Join(err, json.Unmarshal([]byte(text), &got))
		if err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("%s read as %v, %v", text, got, err)
		}
	})
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(`{"a": [1, 2.0, NaN, -Infinity, "\ud83d\n"], "a": null}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		value, err := Parse(data)
		if err != nil {
			return
		}
		first, err := Dump(value, Style{})
		if err != nil {
			t.Fatal(err)
		}
		value, err = Parse([]byte(first))
		if err != nil {
			t.Fatalf("%s: %v", first, err)
		}
		if second, _ := Dump(value, Style{}); second != first {
			t.Fatalf("%s became %s", first, second)
		}
	})
}
