package corpus

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/tokenizer"
	"github.com/zenlm/zq/job"
)

// Visitor takes the contents of files. An error that it returns ends the reading, and is given the place.
type Visitor struct {
	// Row takes a value of the kinds that pyjson.Parse returns, and its file and place for a later message.
	Row func(row any, place string) error
	// Line takes a line of plain text that is not blank, without the space around it.
	// If it is nil, plain text is an error.
	Line func(line string) error

	opened func(path string) // or nil
}

// Visit reads all that a path stands for. JSON is read as rows, whatever the file's name.
func Visit(path string, progress job.Progress, v Visitor) error {
	return Text{name: path, anyRows: true}.visit(progress, v)
}

func (t Text) visit(progress job.Progress, v Visitor) error {
	paths, err := t.paths(progress)
	if err != nil {
		return err
	}
	for _, path := range paths {
		f, err := t.open(path)
		if err != nil {
			return err
		}
		if v.opened != nil {
			v.opened(path)
		}
		switch {
		case f.rows != nil:
			err = f.visitRows(v)
		case v.Line != nil:
			err = f.visitLines(v)
		default:
			err = f.refuseText()
		}
		f.close()
		if err != nil {
			return err
		}
	}
	return nil
}

// refuseText passes only a file that is blank.
func (f *file) refuseText() error {
	head, err := peek(f.text, sniffBytes)
	if err == nil && len(bytes.TrimSpace(head)) == 0 {
		return nil
	}
	return errors.Join(fmt.Errorf("%s is plain text: %w", f.name, ErrNotChats), err)
}

func (f *file) visitRows(v Visitor) error {
	for {
		row, err := f.rows.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := v.Row(row, f.name+": "+f.rows.Place()); err != nil {
			return f.atRow(err)
		}
	}
}

func (f *file) visitLines(v Visitor) error {
	scanner := bufio.NewScanner(f.text)
	scanner.Buffer(nil, maxRowBytes)
	number := 1
	// After a fault the scanner still gives the part of the line before it, which must not hide the fault.
	for ; scanner.Scan() && scanner.Err() == nil; number++ {
		// Files that were joined have a byte order mark at the start of a line.
		line := strings.TrimSpace(strings.TrimPrefix(scanner.Text(), "\ufeff"))
		if line == "" {
			continue
		}
		if err := v.Line(line); err != nil {
			return fmt.Errorf("%s: line %d: %w", f.name, number, err)
		}
	}
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("%s: line %d is longer than %d MiB", f.name, number, maxRowBytes>>20)
	}
	return scanner.Err()
}

// Lines calls visit with each prompt of a file: a line that is not blank, or the one text of a row.
func Lines(path string, visit func(line string) error) error {
	row := func(value any, _ string) error {
		if object, ok := value.(pyjson.Object); ok {
			fields := NewFields(object)
			keys := fields.Present(append([]string{"text", "input", "context"}, promptKeys...)...)
			if len(keys) == 1 {
				value = fields.Take(keys[0])
			}
		}
		text, _ := value.(string)
		text = strings.TrimSpace(text)
		if text == "" {
			return errors.New(`a row must have one prompt, a string under "prompt" or "text"`)
		}
		return visit(text)
	}
	return File(path).visit(nil, Visitor{Row: row, Line: visit})
}

// ErrNotChats is wrapped by the error for a text with a line or a row that is no conversation.
var ErrNotChats = errors.New(`it is not a conversation, such as a row of JSON with "messages"`)

// judgedRows is how many rows, at least, must be conversations for a text to count as a set of them.
// So a small limit does not change how a mixed text is scored.
const judgedRows = 4096

// ChatOptions configures Conversations.
type ChatOptions struct {
	// Limit is the most conversations to return; 0 means all.
	Limit int
	// Tokenizer and Template, if not nil, are those of the model that the conversations are for.
	Tokenizer *tokenizer.Tokenizer
	Template  *chat.Template
	// See, if not nil, reads the images that rows name.
	See      See
	Progress job.Progress
}

// Conversations returns the rows of a text that has only conversations.
func Conversations(text Text, o ChatOptions) ([]chat.Request, error) {
	if text.folder != "" {
		return nil, fmt.Errorf("%s: %w", text.name, ErrNotChats)
	}
	errEnough := errors.New("enough rows were read")
	var all []chat.Request
	var rest pyjson.Object
	count, path := 0, ""
	row := func(value any, _ string) error {
		count++
		wanted := o.Limit == 0 || count <= o.Limit
		if !wanted {
			o.See = nil
		}
		p, err := parseShown(value, path, o.See)
		switch {
		case !wanted && (err != nil || count > judgedRows):
			return errEnough
		case err != nil:
			return err
		case !p.isChat(o.Tokenizer):
			return ErrNotChats
		case !wanted:
			return nil
		}
		all = append(all, *p.request)
		if rest == nil {
			rest = p.rest
		}
		if o.Template == nil {
			return nil
		}
		return checkRoles(o.Template, *p.request)
	}
	// The warnings wait, since a text that is no set of conversations is read again, and would repeat them.
	var warnings []job.Event
	err := text.visit(func(e job.Event) { warnings = append(warnings, e) }, Visitor{
		Row: row, opened: func(opened string) { path = opened },
	})
	if err != nil && !errors.Is(err, errEnough) {
		return nil, err
	}
	if all == nil {
		return nil, fmt.Errorf("%s is empty: %w", text.name, ErrNotChats)
	}
	for _, warning := range warnings {
		o.Progress.Warnf("%s", warning.Message)
	}
	if len(rest) > 0 {
		noteRest(o.Progress, text.name, rest)
	}
	return all, nil
}
