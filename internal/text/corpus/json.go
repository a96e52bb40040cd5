package corpus

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// jsonRows reads JSON Lines, values that span several lines, and the items of arrays, one at a time.
// It only finds where a row ends. encoding/json's Decoder could too, but it refuses Python's NaN.
type jsonRows struct {
	in   *bufio.Reader
	name string
	// line is that of the next byte, and start that of the last row.
	line, start int
	inArray     bool
	// items counts the rows of the present array, which may all be on one line.
	items int
	row   []byte
}

func newJSONRows(in *bufio.Reader, name string) *jsonRows {
	return &jsonRows{in: in, name: name, line: 1}
}

func (j *jsonRows) Place() string {
	if j.inArray {
		return fmt.Sprintf("row %d, at line %d", j.items, j.start)
	}
	return fmt.Sprintf("line %d", j.start)
}

func (j *jsonRows) Next() (any, error) {
	if err := j.skipToRow(); err != nil {
		return nil, err
	}
	j.start = j.line
	j.items++
	if err := j.takeRow(); err != nil {
		return nil, err
	}
	value, err := pyjson.Parse(j.row)
	fault, isFault := errors.AsType[*pyjson.Error](err)
	if !isFault {
		return value, err
	}
	cause := fault.Cause
	if fault.Line > 1 {
		cause += fmt.Sprintf(", at line %d", j.start+fault.Line-1)
	}
	return nil, fmt.Errorf("%s: %s: %s: correct the row, or name the file .txt if it is plain text",
		j.name, j.Place(), cause)
}

// startsMessages matches a list that is one conversation, and so one row.
var startsMessages = regexp.MustCompile(`^\[\s*\{\s*"(role|from)"`).Match

// skipToRow passes over what stands between rows. Files that were joined have byte order marks there.
func (j *jsonRows) skipToRow() error {
	for {
		r, _, err := j.in.ReadRune()
		switch {
		case errors.Is(err, io.EOF) && j.inArray:
			return fmt.Errorf("%s: line %d: the file ends inside its JSON array, so it was cut short: fetch it again",
				j.name, j.line)
		case err != nil:
			return err
		case r == '\n':
			j.line++
		case r == ',' || r == '\ufeff' || unicode.IsSpace(r):
		case r == ']' && j.inArray:
			j.inArray = false
		default:
			_ = j.in.UnreadRune() // it cannot fail after ReadRune
			if r != '[' || j.inArray {
				return nil
			}
			head, _ := j.in.Peek(64) // the cleaner repeats its error when it is read again
			if startsMessages(head) {
				return nil
			}
			_, _ = j.in.Discard(1) // the bracket is buffered
			j.inArray = true
			j.items = 0
		}
	}
}

// takeRow reads one value into row. If the value is faulty, row holds enough of it to show the fault.
func (j *jsonRows) takeRow() error {
	j.row = j.row[:0]
	var depth int
	var quoted, escaped bool
	for len(j.row) <= maxRowBytes {
		c, err := j.in.ReadByte()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if depth == 0 && !quoted && len(j.row) > 0 && strings.IndexByte(",]\n", c) >= 0 {
			return j.in.UnreadByte() // the end of a number or a word
		}
		j.row = append(j.row, c)
		var over bool
		switch {
		case c == '\n':
			j.line++
			over = quoted
		case escaped:
			escaped = false
		case c == '"':
			over = quoted && depth == 0
			quoted = !quoted
		case quoted:
			escaped = c == '\\'
		case c == '{' || c == '[':
			depth++
			over = depth > pyjson.MaxDepth
		case c == '}' || c == ']':
			depth--
			over = depth <= 0
		}
		if over {
			return nil
		}
	}
	return fmt.Errorf("%s: %s: the row is not closed within %d MiB: close it, or split it",
		j.name, j.Place(), maxRowBytes>>20)
}
