package parquetrows

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

var limits = Limits{RowBytes: 1 << 20, FreeBytes: 1 << 20, Expansion: 500}

// asLines returns a file's first rows as JSON Lines.
func asLines(data []byte, limits Limits) (string, error) {
	r, err := Open(bytes.NewReader(data), int64(len(data)), "the file", limits)
	if err != nil {
		return "", err
	}
	defer func() { _ = r.Close() }() // it was only read
	var lines strings.Builder
	for range 1000 {
		row, err := r.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return "", err
		}
		line, _ := pyjson.Dump(row, pyjson.Style{}) // a row that has no JSON form fails the comparison
		lines.WriteString(line + "\n")
	}
	return lines.String(), nil
}

func TestRowsAreThoseThatPyarrowWasGiven(t *testing.T) {
	want := strings.ReplaceAll(string(testenv.ReadFile(t, "testdata/values.jsonl")), "\r\n", "\n")
	for _, codec := range []string{"none", "snappy", "gzip", "zstd", "brotli", "lz4"} {
		got, err := asLines(testenv.ReadFile(t, "testdata/values-"+codec+".parquet"), limits)
		if err != nil || got != want {
			t.Errorf("%s gives %v and\n%swant\n%s", codec, err, got, want)
		}
	}
}

func TestEmptyPagesArePassedOver(t *testing.T) {
	got, err := asLines(testenv.ReadFile(t, "testdata/empty-pages.parquet"), limits)
	if want := strings.Repeat(`{"a": ["x", "y"]}`+"\n", 5); err != nil || got != want {
		t.Errorf("got %v and\n%s", err, got)
	}
}

func TestLimitsAreHeld(t *testing.T) {
	_, err := asLines(testenv.ReadFile(t, "testdata/bomb.parquet"), limits)
	testenv.WantError(t, err, "the file", "more than 500 times")

	small := limits
	small.RowBytes = 100
	_, err = asLines(testenv.ReadFile(t, "testdata/values-none.parquet"), small)
	testenv.WantError(t, err, "row 1 is larger")

	deep := parquet.Node(parquet.String())
	for range maxDepth + 1 {
		deep = parquet.Group{"a": deep}
	}
	var file bytes.Buffer
	testenv.Must(t, parquet.NewGenericWriter[any](&file, parquet.NewSchema("deep", deep)).Close())
	_, err = asLines(file.Bytes(), limits)
	testenv.WantError(t, err, "nested more than 64")
}

func TestPageMayBeShorterThanItsHeaderSaysButNotLonger(t *testing.T) {
	for _, codec := range codecs {
		page, err := codec.Encode(nil, make([]byte, 1<<20))
		testenv.Must(t, err)
		if decoded, err := codec.Decode(make([]byte, 1<<20+9), page); err != nil || len(decoded) != 1<<20 {
			t.Errorf("%v decodes %d bytes, %v", codec, len(decoded), err)
		}
		if decoded, err := codec.Decode(make([]byte, 100), page); err == nil {
			t.Errorf("%v decodes %d bytes", codec, len(decoded))
		}
	}
}

func FuzzRows(f *testing.F) {
	for _, codec := range []string{"none", "snappy"} {
		f.Add(testenv.ReadFile(f, "testdata/values-"+codec+".parquet"))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := asLines(data, limits); err != nil && !strings.HasPrefix(err.Error(), "the file") {
			t.Fatalf("the error does not name the file: %v", err)
		}
	})
}
