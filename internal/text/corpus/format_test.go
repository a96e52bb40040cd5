package corpus

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/klauspost/compress/zstd"
	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

func gzipped(content string) string {
	var out bytes.Buffer
	w := gzip.NewWriter(&out)
	_, _ = io.WriteString(w, content) // a buffer cannot fail
	_ = w.Close()
	return out.String()
}

func zstded(content string) string {
	w, _ := zstd.NewWriter(nil) // it has no options to fail on
	return string(w.EncodeAll([]byte(content), nil))
}

func TestEveryContainerGivesTheSameTokensFromAFileOrAPipe(t *testing.T) {
	const parquetFiles = "parquetrows/testdata/"
	lines := string(testenv.ReadFile(t, parquetFiles+"chats.jsonl"))
	parquet := string(testenv.ReadFile(t, parquetFiles+"chats.parquet"))
	rows := strings.Split(strings.TrimSpace(lines), "\n")
	array := "[" + strings.Join(rows, ",") + "]"
	var indented bytes.Buffer
	testenv.Must(t, json.Indent(&indented, []byte(array), "", "  "))
	rest := strings.Join(rows[1:], "\n")

	o := options(t, 1, false, showsAll)
	want := spell(t, write(t, "clean.jsonl", lines), o)
	for name, content := range map[string]string{
		"a.jsonl": lines, "a.json": array, "indented.json": indented.String(), "rows.txt": lines,
		"joined.jsonl": "\ufeff" + rows[0] + "\n\ufeff" + rest,
		"a.jsonl.gz":   gzipped(lines), "two.gz": gzipped(rows[0]+"\n") + gzipped(rest), "a.json.zst": zstded(array),
		"a.parquet": parquet, "a.parquet.gz": gzipped(parquet),
		"a.jsonl.bz2": string(testenv.ReadFile(t, "testdata/chats.jsonl.bz2")),
	} {
		if got := spell(t, write(t, name, content), o); got != want {
			t.Errorf("%s gives %s\nwant %s", name, got, want)
		}
		if got := spell(t, pipe(t, content), o); got != want {
			t.Errorf("%s through a pipe gives %s\nwant %s", name, got, want)
		}
	}
}

func TestTablesAreRows(t *testing.T) {
	for name, content := range map[string]string{
		"a.csv": "\ufeff,text\r\n0,\"one, \"\"1\"\"\r\ntwo\"\r\n,\r\n1,three\r\n",
		"b.csv": "id; text\n0; \"one, \"\"1\"\"\ntwo\"\n \nid; text\n1; three",
		"a.tsv": "text\tid\n\"one, \"\"1\"\"\ntwo\"\t0\nthree\t1",
	} {
		if got := spell(t, write(t, name, content), options(t, 1, false, "")); got != "one, \"1\"\ntwo\nthree" {
			t.Errorf("%s gives %q", name, got)
		}
	}
}

func TestFolderIsItsDataFilesInOrder(t *testing.T) {
	folder := t.TempDir()
	for name, content := range map[string]string{
		"a.txt": "one", "b/1.jsonl.gz": gzipped(`{"text": "two"}`), "b/2": "three\n", "c.md": "four",
		"README.md": "no", "dataset_info.json": "{}", ".cache/a.txt": "no", "b/_SUCCESS": "", "load.py": "no",
	} {
		path := filepath.Join(folder, name)
		testenv.Must(t, os.MkdirAll(filepath.Dir(path), 0o700))
		testenv.Must(t, os.WriteFile(path, []byte(content), 0o600))
	}
	var warnings []string
	o := options(t, 1, false, "")
	o.Progress = func(e job.Event) { warnings = append(warnings, e.Message) }
	if got := spell(t, File(folder), o); got != "one\ntwo\nthree\nfour" {
		t.Errorf("got %q", got)
	}
	if len(warnings) != 1 || !strings.Contains(warnings[0], "load.py") {
		t.Errorf("the warnings are %q", warnings)
	}
	files, err := Files(folder)
	if err != nil || len(files) != 4 || !slices.IsSorted(files) {
		t.Errorf("the files are %q, %v", files, err)
	}
	testenv.WantError(t, Check(t.TempDir()), "no data file")
	if err := os.Symlink(folder, filepath.Join(folder, "loop")); err != nil {
		t.Skipf("this system makes no links: %v", err)
	}
	testenv.WantError(t, Check(folder), "loop of links")
}

func TestUnreadableContainersAreNamed(t *testing.T) {
	text := longText()
	parquet := string(testenv.ReadFile(t, "parquetrows/testdata/chats.parquet"))
	half := func(content string) string { return content[:len(content)/2] }
	for want, content := range map[string]string{
		"gzip data that is damaged or cut short": half(gzipped(text)),
		"zstd data that is damaged or cut short": half(zstded(text)),
		"is damaged or cut short":                half(parquet),
		"compressed twice":                       gzipped(gzipped(text)),
		"more than 500 times":                    zstded("{\"text\": \"a\"}" + strings.Repeat("\n", 2*freeBytes)),
		"git lfs pull":                           "version https://git-lfs.github.com/spec/v1\n",
		"xz":                                     "\xfd7zXZ\x00\x00",
		"zip archive":                            "PK\x03\x04",
		"tar archive":                            gzipped(strings.Repeat("\x00", 257) + "ustar"),
		"to_parquet":                             "\xff\xff\xff\xff\x78\x00",
	} {
		_, err := read(write(t, "data", content), options(t, 1, false, ""))
		testenv.WantError(t, err, "data", want)
	}
}

func TestRowsAreFoundInAnyLayoutOfJSON(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		texts := rapid.SliceOf(rapid.StringOf(rapid.SampledFrom([]rune("a\"\\{}[],\n é")))).Draw(t, "texts")
		indent := rapid.SampledFrom([]string{"", "\t"}).Draw(t, "indent")
		var out bytes.Buffer
		encoder := json.NewEncoder(&out)
		encoder.SetIndent("", indent)
		rows := []any{}
		for _, text := range texts {
			rows = append(rows, map[string]any{"text": text, "more": []any{map[string]any{text: 1}}})
		}
		if rapid.Bool().Draw(t, "array") {
			rows = []any{rows}
		}
		for _, row := range rows {
			testenv.Must(t, encoder.Encode(row))
		}
		reader := newJSONRows(bufio.NewReader(&out), "rows")
		for _, want := range texts {
			value, err := reader.Next()
			testenv.Must(t, err)
			if p, err := parseRow(value); err != nil || p.text != want {
				t.Fatalf("got %q, %v; want %q", p.text, err, want)
			}
		}
		if value, err := reader.Next(); !errors.Is(err, io.EOF) {
			t.Fatalf("after the last row come %v, %v", value, err)
		}
	})
}

func FuzzText(f *testing.F) {
	o := options(f, 2, true, turns)
	names := []string{"data", "data.txt", "data.jsonl", "data.csv"}
	f.Add([]byte("\xff\xfea\x00\r\x00"), byte(1))
	f.Add([]byte(`[{"text": "a"}, {"messages": [{"role": "u", "content": [{"text": "b"}]}], "tools": "[]"}]`), byte(0))
	f.Add([]byte(`{"conversations": [{"from": "function_call", "value": "{\"name\": \"f\"}"}]}`), byte(2))
	f.Add([]byte("instruction,output,history\na,b,[]\n"), byte(3))
	f.Add([]byte(gzipped("a b c")), byte(0))
	f.Fuzz(func(t *testing.T, data []byte, kind byte) {
		if text, _ := io.ReadAll(Clean(bytes.NewReader(data), "text")); !utf8.Valid(text) {
			t.Fatalf("cleaned to %q", text)
		}
		inMemory := regular{io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data))), io.NopCloser(nil)}
		text := Text{name: names[int(kind)%len(names)], kept: inMemory}
		if _, err := read(text, o); err != nil && !strings.HasPrefix(err.Error(), text.name) {
			t.Fatalf("the error does not name the file: %v", err)
		}
	})
}
