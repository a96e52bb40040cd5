// Package pyjson reads JSON as Python and text editors write it, and writes JSON
// as Python does.
package pyjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Limits on one document. The largest tokenizer.json files are near 40 MB.
const (
	MaxBytes = 256 << 20
	MaxDepth = 128
)

// Error is a fault at one place in a document.
type Error struct {
	Line  int // from 1
	Cause string
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %s", e.Line, e.Cause) }

func errorAt(data []byte, offset int, format string, args ...any) *Error {
	line := 1 + bytes.Count(data[:max(0, min(offset, len(data)))], []byte("\n"))
	return &Error{Line: line, Cause: fmt.Sprintf(format, args...)}
}

// ReadFile decodes the file into v as Unmarshal does. The error for a missing
// file wraps fs.ErrNotExist.
func ReadFile(path string, v any) error {
	data, err := ReadBytes(path, MaxBytes)
	if err != nil {
		return err
	}
	if err := Unmarshal(data, v); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// ReadBytes returns a regular file of at most limit bytes, and refuses a Git LFS
// pointer that stands in its place.
func ReadBytes(path string, limit int64) ([]byte, error) {
	// Opening a named pipe would block, so the kind is checked first.
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	case info.Size() > limit:
		return nil, fmt.Errorf("%s has %d bytes, more than the limit of %d", path, info.Size(), limit)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data := make([]byte, info.Size())
	if _, err := io.ReadFull(file, data); err != nil {
		return nil, fmt.Errorf("reading %s: %w", path, err)
	}
	if bytes.HasPrefix(data, []byte("version https://git-lfs")) {
		return nil, fmt.Errorf("%s is a Git LFS pointer (%d bytes), not the file itself: run \"git lfs pull\"",
			path, len(data))
	}
	return data, nil
}

// ReadText returns a text file of at most limit bytes, with LF for CRLF and CR, as Python reads one.
func ReadText(path string, limit int64) (string, error) {
	data, err := ReadBytes(path, limit)
	if err != nil {
		return "", err
	}
	data, err = Text(data)
	if err != nil {
		return "", fmt.Errorf("%s: %w", path, err)
	}
	return lineEnds.Replace(string(data)), nil
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Unmarshal is json.Unmarshal that also takes a byte order mark (UTF-8 or UTF-16)
// and Python's non-finite numbers: ±Infinity reads as ±math.MaxFloat64, and NaN as the string "NaN",
// since a null would pass for a setting that was left out. A fault in the document is an *Error.
func Unmarshal(data []byte, v any) error {
	data, err := Text(data)
	if err != nil {
		return err
	}
	data, err = standardize(data, `"NaN"`)
	if err != nil {
		return err
	}
	return explain(data, json.Unmarshal(data, v))
}

// Text returns a file's bytes, which are UTF-8 or else UTF-16 with a byte order mark, as valid UTF-8
// without a mark.
func Text(data []byte) ([]byte, error) {
	if len(data) > MaxBytes {
		return nil, &Error{1, fmt.Sprintf("the text has %d bytes, more than the limit of %d", len(data), MaxBytes)}
	}
	// A large request or tokenizer is not copied for nothing.
	if faultIn(data) < 0 && !bytes.HasPrefix(data, []byte("\ufeff")) {
		return data, nil
	}
	data, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, err
	}
	at := faultIn(data)
	switch {
	case at < 0:
		return data, nil
	case data[at] == 0:
		return nil, errorAt(data, at, "a NUL character is no part of a text: "+
			"the file is binary, or UTF-16 without a byte order mark; save it as UTF-8")
	}
	return nil, errorAt(data, at, "byte 0x%02X is not UTF-8: save the file as UTF-8", data[at])
}

// faultIn returns the offset of the first NUL or byte that is not UTF-8, or -1.
func faultIn(data []byte) int {
	if utf8.Valid(data) {
		return bytes.IndexByte(data, 0)
	}
	for at := 0; ; {
		r, size := utf8.DecodeRune(data[at:])
		if r == 0 || r == utf8.RuneError && size == 1 {
			return at
		}
		at += size
	}
}

// standardize checks the depth and replaces non-finite numbers, NaN by nan. It keeps line
// numbers, and returns data itself when nothing needs replacing.
func standardize(data []byte, nan string) ([]byte, error) {
	var out []byte
	copied, depth := 0, 0
	for at := 0; at < len(data); at++ {
		switch data[at] {
		case '"':
			at = stringEnd(data, at) - 1
		case '{', '[':
			depth++
			if depth > MaxDepth {
				return nil, errorAt(data, at, "values are nested more than %d deep", MaxDepth)
			}
		case '}', ']':
			depth--
		case 'N', 'I':
			word, standard := "NaN", nan
			if data[at] == 'I' {
				word, standard = "Infinity", "1.7976931348623157e308"
			}
			follows := at > 0 && (data[at-1] == '.' || '0' <= data[at-1] && data[at-1] <= '9')
			if !follows && bytes.HasPrefix(data[at:], []byte(word)) {
				// The space keeps what follows from joining the number.
				out = append(append(append(out, data[copied:at]...), standard...), ' ')
				copied = at + len(word)
				at = copied - 1 // the last letter of NaN could begin another
			}
		}
	}
	if out == nil {
		return data, nil
	}
	return append(out, data[copied:]...), nil
}

// stringEnd returns the offset after the string that opens at start, or len(data)
// if it is not closed.
func stringEnd(data []byte, start int) int {
	for at := start + 1; at < len(data); at++ {
		switch data[at] {
		case '\\':
			at++
		case '"':
			return at + 1
		}
	}
	return len(data)
}

// explain puts encoding/json's errors in the document's terms.
func explain(data []byte, err error) error {
	var syntax *json.SyntaxError
	var mismatch *json.UnmarshalTypeError
	switch {
	case errors.As(err, &syntax):
		if len(bytes.TrimSpace(data)) == 0 {
			return &Error{1, "empty, where JSON is expected"}
		}
		return errorAt(data, int(syntax.Offset)-1, "not valid JSON: %v", syntax)
	case errors.As(err, &mismatch):
		name := "the document"
		if mismatch.Field != "" {
			name = fmt.Sprintf("%q", mismatch.Field)
		}
		return errorAt(data, int(mismatch.Offset)-1, "%s holds a JSON %s where %s is expected",
			name, mismatch.Value, describe(mismatch.Type))
	}
	return err
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Pointer:
		return describe(t.Elem())
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Float32, reflect.Float64:
		return "a number"
	case reflect.Slice, reflect.Array:
		return "a list"
	case reflect.Map, reflect.Struct:
		return "an object"
	}
	return "a whole number in range"
}
