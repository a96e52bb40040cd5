package corpus

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/chat"
	"github.com/zenlm/zq/internal/pyjson"
)

const (
	// MaxRowBytes limits one line of a JSON Lines file.
	MaxRowBytes = 64 << 20
	// sniffBytes is how much of a file is looked at to tell its format.
	sniffBytes = 64 << 10
)

// PromptDate is what templates take for today, so that a text gives the same tokens every day.
var PromptDate = time.Date(2025, time.January, 1, 12, 0, 0, 0, time.UTC)

// holdsRows tells JSON Lines from plain text, by the file's extension or else its first line.
func holdsRows(name string, in *bufio.Reader) (bool, error) {
	extension := strings.ToLower(filepath.Ext(name))
	if extension == ".jsonl" || extension == ".ndjson" {
		return true, nil
	}
	head, _ := in.Peek(sniffBytes) // the cleaner repeats its error when it is read again
	if bytes.HasPrefix(head, []byte("version https://git-lfs")) {
		return false, fmt.Errorf("%s is a Git LFS pointer, not the text: run \"git lfs pull\"", name)
	}
	line, _, whole := bytes.Cut(bytes.TrimSpace(head), []byte("\n"))
	if whole || len(head) < sniffBytes {
		if _, err := parseRow(line); err == nil {
			return true, nil
		}
	} else if bytes.HasPrefix(line, []byte("{")) && (bytes.Contains(line, []byte(`"text"`)) || bytes.Contains(line, []byte(`"messages"`))) {
		return true, nil
	}
	if extension == ".json" {
		return false, fmt.Errorf(`%s: line 1 is not an object with "text" or "messages": write one such object a line, or name the file .txt to read it as plain text`, name)
	}
	return false, nil
}

// piece is a text, or else a conversation.
type piece struct {
	text    string
	request *chat.Request
}

// parseRow reads one line of JSON Lines.
func parseRow(line []byte) (piece, error) {
	value, err := pyjson.Parse(line)
	if bytes.HasPrefix(line, []byte("[")) {
		return piece{}, errors.New(`it starts a JSON array: write one object a line, as "jq -c .[]" does`)
	} else if err != nil && bytes.Contains(line, []byte("\r")) {
		return piece{}, errors.New("its lines end in CR alone: save the file with LF or CRLF")
	} else if fault := new(pyjson.Error); errors.As(err, &fault) {
		return piece{}, errors.New(fault.Cause)
	} else if err != nil {
		return piece{}, err
	}
	row, _ := value.(pyjson.Object)
	if row.Get("messages") == nil {
		text, ok := row.Get("text").(string)
		if !ok {
			return piece{}, errors.New(`a row must be an object with "text" (a string) or "messages" (a list)`)
		}
		return piece{text: strings.ReplaceAll(text, "\r\n", "\n")}, nil
	}
	request := &chat.Request{Now: PromptDate}
	if request.Messages, err = chat.ParseMessages(row.Get("messages")); err != nil {
		return piece{}, err
	}
	tools := row.Get("tools")
	if text, ok := tools.(string); ok {
		// Data sets often store the schemas as a string of JSON.
		if tools, err = pyjson.Parse([]byte(text)); err != nil && strings.TrimSpace(text) != "" {
			return piece{}, fmt.Errorf(`"tools" is a string that holds no JSON: %w`, err)
		}
	}
	if list, ok := tools.([]any); len(list) > 0 {
		request.Tools = list
	} else if !ok && tools != nil {
		return piece{}, errors.New(`"tools" must be a list`)
	}
	return piece{request: request}, nil
}

// row reads one line of JSON Lines. A text row counts as its text and a newline.
func (s *tokenStream) row(ids []int32) ([]int32, error) {
	s.line++
	s.buffer = s.buffer[:0]
	readErr := bufio.ErrBufferFull
	for errors.Is(readErr, bufio.ErrBufferFull) {
		var part []byte
		part, readErr = s.in.ReadSlice('\n')
		if s.buffer = append(s.buffer, part...); len(s.buffer) > MaxRowBytes {
			return ids, fmt.Errorf("%s: line %d is longer than %d MiB", s.name, s.line, MaxRowBytes>>20)
		}
	}
	line := bytes.TrimSpace(s.buffer)
	if len(line) == 0 || readErr != nil && !errors.Is(readErr, io.EOF) {
		return ids, readErr
	}
	ids, err := s.appendRow(ids, line)
	if err != nil {
		return ids, fmt.Errorf("%s: line %d: %w", s.name, s.line, err)
	}
	return ids, readErr
}

func (s *tokenStream) appendRow(ids []int32, line []byte) ([]int32, error) {
	p, err := parseRow(line)
	switch {
	case err != nil:
		return ids, err
	case p.request == nil:
		return s.joiner.text(ids, []byte(strings.TrimSuffix(p.text, "\n")+"\n"))
	case s.options.Template == nil:
		return ids, errors.New(`the row has "messages", but the model has no usable chat template: give rows with "text"`)
	}
	conversation, err := s.options.Template.Tokens(*p.request)
	if err != nil {
		return ids, err
	}
	return s.joiner.chat(ids, conversation)
}
