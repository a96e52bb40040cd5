package corpus

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/text/tokenizer"
)

// blockBytes is how much plain text is tokenized at a time.
const blockBytes = 16 << 10

// joiner makes one run of tokens from texts and chats: BOS first where the vocabulary
// adds it, and texts that follow each other tokenized as one.
type joiner struct {
	tokenizer *tokenizer.Tokenizer
	encoder   *tokenizer.Encoder
	started   bool
	// newline is set while a newline is held back, because the last one is dropped.
	newline bool
}

func newJoiner(t *tokenizer.Tokenizer, parseControl bool) *joiner {
	j := &joiner{tokenizer: t, encoder: t.NewEncoder()}
	j.encoder.ParseControl = parseControl
	return j
}

func (j *joiner) text(ids []int32, text []byte) ([]int32, error) {
	if len(text) == 0 {
		return ids, nil
	}
	if bos, added := j.tokenizer.BOS(); added && !j.started {
		spelled := j.encoder.ParseControl && bytes.HasPrefix(text, j.tokenizer.Piece(bos))
		if !spelled {
			ids = append(ids, bos)
		}
	}
	j.started = true
	if j.newline {
		var err error
		ids, err = j.encoder.Push(ids, []byte("\n"))
		if err != nil {
			return ids, err
		}
	}
	text, j.newline = bytes.CutSuffix(text, []byte("\n"))
	return j.encoder.Push(ids, text)
}

// row adds the text of a row, and a newline unless it ends with one or with a control token.
func (j *joiner) row(ids []int32, text string) ([]int32, error) {
	closed := strings.HasSuffix(text, "\n")
	if j.encoder.ParseControl && !closed {
		spans := j.tokenizer.FindControl(text)
		closed = len(spans) > 0 && spans[len(spans)-1].End == len(text)
	}
	if !closed {
		text += "\n"
	}
	return j.text(ids, []byte(text))
}

// chat adds the tokens of a conversation, which bring their own BOS.
func (j *joiner) chat(ids, conversation []int32) ([]int32, error) {
	ids, err := j.flush(ids)
	j.started = true
	return append(ids, conversation...), err
}

func (j *joiner) flush(ids []int32) ([]int32, error) {
	j.newline = false
	return j.encoder.Flush(ids)
}

// tokenStream gives the tokens of a text's files, a block or a row at a time.
type tokenStream struct {
	text    Text
	options Options
	joiner  *joiner
	// paths are the files that are yet to be opened, and file the one that is open, or nil.
	paths  []string
	file   *file
	buffer []byte
	// inLine is set if the plain text so far does not end with a newline.
	inLine bool
	// noted is set once the keys that are left out have been reported.
	noted bool
	// shown is the length of the last row, if that had images.
	shown int
}

func (s *tokenStream) takeShown() int {
	shown := s.shown
	s.shown = 0
	return shown
}

func newTokenStream(text Text, paths []string, o Options) *tokenStream {
	return &tokenStream{text: text, options: o, joiner: newJoiner(o.Tokenizer, !text.literal), paths: paths}
}

// next appends some more tokens to ids. With the last of them it returns io.EOF.
func (s *tokenStream) next(ids []int32) ([]int32, error) {
	var err error
	switch {
	case s.file == nil && len(s.paths) == 0:
		ids, err = s.joiner.flush(ids)
		if err != nil {
			return ids, fmt.Errorf("%s: %w", s.text.name, err)
		}
		return ids, io.EOF
	case s.file == nil:
		s.file, err = s.text.open(s.paths[0])
		s.paths = s.paths[1:]
		return ids, err
	case s.file.rows == nil:
		ids, err = s.block(ids)
	default:
		ids, err = s.row(ids)
	}
	if errors.Is(err, io.EOF) {
		s.close()
		return ids, nil
	}
	return ids, err
}

func (s *tokenStream) close() {
	if s.file != nil {
		s.file.close()
		s.file = nil
	}
}

// block reads plain text. A file's last line is ended, so that it does not run into the next file.
func (s *tokenStream) block(ids []int32) ([]int32, error) {
	if s.buffer == nil {
		s.buffer = make([]byte, blockBytes)
	}
	n, readErr := io.ReadFull(s.file.text, s.buffer)
	if errors.Is(readErr, io.ErrUnexpectedEOF) {
		readErr = io.EOF
	}
	block := s.buffer[:n]
	if n > 0 {
		s.inLine = block[n-1] != '\n'
	}
	if s.inLine && errors.Is(readErr, io.EOF) {
		block = append(block, '\n')
		s.inLine = false
	}
	ids, err := s.joiner.text(ids, block)
	if err != nil {
		return ids, fmt.Errorf("%s: %w", s.file.name, err)
	}
	return ids, readErr
}

func (s *tokenStream) row(ids []int32) ([]int32, error) {
	value, err := s.file.rows.Next()
	if err != nil {
		return ids, err
	}
	p, err := parseShown(value, s.file.name, s.options.See)
	if err != nil {
		return ids, s.file.atRow(err)
	}
	if len(p.rest) > 0 && !s.noted {
		noteRest(s.options.Progress, s.file.name, p.rest)
		s.noted = true
	}
	ids, err = s.appendPiece(ids, p)
	if err != nil {
		return ids, s.file.atRow(err)
	}
	return ids, nil
}

func (s *tokenStream) appendPiece(ids []int32, p piece) ([]int32, error) {
	template := s.options.Template
	switch {
	case p.ids != nil:
		if last := slices.Max(p.ids); int(last) >= s.options.Tokenizer.Size() {
			return ids, fmt.Errorf("the token %d is outside the vocabulary of %d: the ids are of another model",
				last, s.options.Tokenizer.Size())
		}
		return s.joiner.chat(ids, p.ids)
	case !p.isChat(s.options.Tokenizer), template == nil && p.text != "":
		return s.joiner.row(ids, p.text)
	case template == nil:
		return ids, errors.New(`the row is a conversation, but the model has no usable chat template: ` +
			`give rows with "text"`)
	}
	if err := checkRoles(template, *p.request); err != nil {
		return ids, err
	}
	conversation, err := template.Tokens(*p.request)
	if err != nil {
		return ids, err
	}
	if p.request.Images != nil {
		s.shown = len(conversation)
	}
	return s.joiner.chat(ids, conversation)
}
