package corpus

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
)

const (
	// maxRowBytes limits one row or line.
	maxRowBytes = 64 << 20
	// magicBytes and sniffBytes are how much of a file, and of its text, is looked at to tell its format.
	magicBytes = 512
	sniffBytes = 64 << 10
)

// rowReader gives the rows of one file.
type rowReader interface {
	// Next returns a value of the kinds that pyjson.Parse does, and at the end io.EOF.
	// An error names the file.
	Next() (any, error)
	// Place says where the last row is, as in "line 3".
	Place() string
}

// file is an open file of plain text, or else of rows.
type file struct {
	name    string
	text    *bufio.Reader
	rows    rowReader
	closers []io.Closer
}

// open opens one of the text's files.
func (t Text) open(path string) (*file, error) {
	f := &file{name: path}
	c := t.kept
	if c == nil {
		var err error
		c, err = openContent(path)
		if err != nil {
			return nil, err
		}
		f.closers = append(f.closers, c)
	}
	if err := f.unpack(c, t.anyRows); err != nil {
		f.close()
		return nil, err
	}
	return f, nil
}

func (f *file) close() {
	for _, closer := range slices.Backward(f.closers) {
		_ = closer.Close() // it was only read
	}
	f.closers = nil
}

// atRow puts the file and the place of the last row before an error.
func (f *file) atRow(err error) error { return fmt.Errorf("%s: %s: %w", f.name, f.rows.Place(), err) }

// unpack tells binary formats by their first bytes, since a pipe has no extension.
func (f *file) unpack(c content, anyRows bool) error {
	in := bufio.NewReader(fromStart(c))
	head, err := peek(in, magicBytes)
	if err != nil {
		return fmt.Errorf("cannot read %s: %w", f.name, err)
	}
	format := compressionOf(head)
	if format != nil {
		expanded, err := format.expand(in, f.name)
		if err != nil {
			return err
		}
		f.closers = append(f.closers, expanded)
		in = bufio.NewReader(expanded)
		head, err = peek(in, magicBytes)
		if err != nil {
			return err
		}
	}
	if cause := refusal(head); cause != "" {
		return fmt.Errorf("%s is %s", f.name, cause)
	}
	_, extension := splitName(f.name)
	if !startsParquet(head) && extension != ".parquet" {
		return f.readAsText(in, extension, anyRows)
	}
	if format != nil {
		// Parquet is read from its end.
		c, err = newSpool(io.NopCloser(in))
		if err != nil {
			return fmt.Errorf("%s: %w", f.name, err)
		}
		f.closers = append(f.closers, c)
	}
	return f.readAsParquet(c)
}

// peek returns the first bytes, or all if there are fewer.
func peek(in *bufio.Reader, count int) ([]byte, error) {
	head, err := in.Peek(count)
	if errors.Is(err, io.EOF) {
		return head, nil
	}
	return head, err
}

// startsParquet wants a control character after the magic word, since a text may start with that word too.
var startsParquet = regexp.MustCompile(`^PAR[1E][\x00-\x08\x0e-\x1f]`).Match

// refusal names a format that zq does not read, and the way out. It returns "" for any other.
func refusal(head []byte) string {
	const tarMagicAt = 257
	starts := func(magic string) bool { return bytes.HasPrefix(head, []byte(magic)) }
	switch {
	case compressionOf(head) != nil:
		return "compressed twice: decompress it first"
	case starts("version https://git-lfs"):
		return `a Git LFS pointer, not the text: run "git lfs pull"`
	case starts("\xfd7zXZ\x00"), starts("\x04\x22\x4d\x18"):
		return "compressed with xz or lz4: decompress it first, or use gzip, zstd or bzip2"
	case starts("PK\x03\x04"):
		return "a zip archive or a spreadsheet: unpack it and name the folder, or save it as CSV"
	case len(head) > tarMagicAt && bytes.HasPrefix(head[tarMagicAt:], []byte("ustar")) && head[tarMagicAt-1] == 0:
		return "a tar archive: unpack it, and name the folder"
	case starts("ARROW1\x00"), starts("\xff\xff\xff\xff"):
		return "an Arrow file: save the data set with to_parquet or to_json"
	case starts("GGUF") && bytes.IndexByte(head, 0) >= 0:
		return "a GGUF file, not a text: check the order of the arguments"
	}
	return ""
}

func (f *file) readAsText(in io.Reader, extension string, anyRows bool) error {
	text := bufio.NewReaderSize(Clean(in, f.name), sniffBytes)
	head, _ := text.Peek(sniffBytes) // the cleaner repeats its error when it is read again
	switch extension {
	case ".json", ".jsonl", ".ndjson":
		f.rows = newJSONRows(text, f.name)
	case ".csv":
		f.rows = newTableRows(text, f.name, head, ',')
	case ".tsv":
		f.rows = newTableRows(text, f.name, head, '\t')
	default:
		namedText := slices.Contains([]string{".txt", ".text", ".raw", ".md"}, extension)
		if holdsJSON(head, anyRows || !namedText) {
			f.rows = newJSONRows(text, f.name)
		} else {
			f.text = text
		}
	}
	return nil
}

var (
	// Python's quotes count too, so that such rows are refused and not read as prose.
	startsJSON = regexp.MustCompile(`^\s*((\[\s*)*\{\s*["']|\[\s*")`).Match
	hasFormKey = regexp.MustCompile(`"(text|messages|conversations|instruction|prompt)"\s*:`).Match
)

// holdsJSON tells rows of JSON from plain text. Unless any rows will do, the first must have a key of a known form.
func holdsJSON(head []byte, anyRows bool) bool {
	if !anyRows {
		if !startsJSON(head) {
			return false
		}
		first := newJSONRows(bufio.NewReader(bytes.NewReader(head)), "")
		_, _ = first.Next() // a row that is faulty, or longer than head, has keys all the same
		return hasFormKey(first.row)
	}
	// Rows under a title or a comment are rows too, and the title is their first fault.
	objects, others := 0, 0
	for line := range bytes.Lines(head) {
		line = bytes.TrimSpace(line)
		if bytes.HasPrefix(line, []byte(`{"`)) {
			objects++
		} else if len(line) > 0 {
			others++
		}
	}
	return startsJSON(head) || objects > 2*others
}
