package corpus

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"github.com/zenlm/zq/internal/tokenizer"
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

func newJoiner(t *tokenizer.Tokenizer) *joiner {
	return &joiner{tokenizer: t, encoder: t.NewEncoder()}
}

func (j *joiner) text(ids []int32, text []byte) (_ []int32, err error) {
	if len(text) == 0 {
		return ids, nil
	}
	if bos, added := j.tokenizer.BOS(); added && !j.started {
		ids = append(ids, bos)
	}
	j.started = true
	if j.newline {
		if ids, err = j.encoder.Push(ids, []byte("\n")); err != nil {
			return ids, err
		}
	}
	text, j.newline = bytes.CutSuffix(text, []byte("\n"))
	return j.encoder.Push(ids, text)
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

// tokenStream gives the tokens of a file, a block or a row at a time.
type tokenStream struct {
	name    string
	options Options
	in      *bufio.Reader
	joiner  *joiner
	// step reads on, in the way that suits the file's format.
	step   func(ids []int32) ([]int32, error)
	buffer []byte
	line   int // of the last row
}

func fileTokens(r io.Reader, name string, o Options) *tokenStream {
	return &tokenStream{name: name, options: o, in: bufio.NewReaderSize(Clean(r, name), sniffBytes), joiner: newJoiner(o.Tokenizer)}
}

// next appends some more tokens to ids. With the last of them it returns io.EOF.
func (s *tokenStream) next(ids []int32) ([]int32, error) {
	if s.step == nil {
		rows, err := holdsRows(s.name, s.in)
		if err != nil {
			return ids, err
		}
		if s.step = s.block; rows {
			s.step = s.row
		}
	}
	ids, err := s.step(ids)
	if errors.Is(err, io.EOF) {
		if ids, err = s.joiner.flush(ids); err != nil {
			return ids, fmt.Errorf("%s: %w", s.name, err)
		}
		return ids, io.EOF
	}
	return ids, err
}

// block reads plain text. Blocks are whole, so that a second reading takes the same
// steps as the first and needs no byte that the first did not read.
func (s *tokenStream) block(ids []int32) ([]int32, error) {
	if s.buffer == nil {
		s.buffer = make([]byte, blockBytes)
	}
	n, readErr := io.ReadFull(s.in, s.buffer)
	ids, err := s.joiner.text(ids, s.buffer[:n])
	switch {
	case err != nil:
		return ids, fmt.Errorf("%s: %w", s.name, err)
	case errors.Is(readErr, io.ErrUnexpectedEOF):
		return ids, io.EOF
	}
	return ids, readErr
}
