// Package corpus reads calibration and evaluation text as chunks of tokens, cut as
// llama-perplexity cuts them, in memory that does not grow with the text. It imports
// tokenizer, chat, pyjson and job.
package corpus

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/zenlm/zq/internal/chat"
	"github.com/zenlm/zq/internal/tokenizer"
	"github.com/zenlm/zq/job"
)

// Text names a text: a file, or one of the built-in ones.
type Text struct {
	name string
	// folder, if not empty, holds a built-in text; otherwise name is a path.
	folder string
}

// File is the text in a file or pipe: plain text, or JSON Lines whose rows have
// "text" or "messages".
func File(path string) Text { return Text{name: path} }

// Name returns the file's path, or the name of a built-in text.
func (t Text) Name() string { return t.name }

// Options configures Open.
type Options struct {
	// Context is the number of tokens in a chunk.
	Context int
	// MaxChunks limits the chunks that are read; 0 means all.
	MaxChunks int
	Tokenizer *tokenizer.Tokenizer
	// Template renders chat rows. It may be nil.
	Template *chat.Template
	// Frame, if not nil, turns the text of each chunk into another of the same length.
	Frame    func(index int, text []int32) []int32
	Progress job.Progress
}

// Reader gives the chunks of a text in order.
type Reader struct {
	name          string
	options       Options
	file          *input // nil for a built-in text
	tokens        *tokenStream
	pending       []int32
	chunks, given int
}

// Open reads the text once, as far as MaxChunks reaches, to check it and count its
// chunks. What it reads from a pipe it keeps in a temporary file until Close.
func Open(text Text, o Options) (*Reader, error) {
	switch {
	case o.Tokenizer == nil:
		return nil, errors.New("reading a text needs a tokenizer")
	case o.Context < 1:
		return nil, fmt.Errorf("the context is %d tokens, and must be at least 1", o.Context)
	case o.MaxChunks < 0:
		return nil, fmt.Errorf("the number of chunks is %d, and must be 0 (all) or more", o.MaxChunks)
	}
	r := &Reader{name: text.name, options: o}
	var err error
	if text.folder != "" {
		if r.pending, err = builtinTokens(text.folder, o); err == nil {
			err = r.setChunks(len(r.pending))
		}
	} else {
		err = r.openFile()
	}
	if err != nil {
		_ = r.Close() // the first error is the one to report
		return nil, err
	}
	return r, nil
}

func (r *Reader) openFile() (err error) {
	if r.file, err = openInput(r.name); err != nil {
		return err
	}
	o := r.options
	counted := 0
	var ids []int32
	for tokens := fileTokens(r.file.first(), r.name, o); o.MaxChunks == 0 || counted/o.Context < o.MaxChunks; {
		ids, err = tokens.next(ids[:0])
		counted += len(ids)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
	}
	if err := r.setChunks(counted); err != nil {
		return err
	}
	again, err := r.file.again()
	if err != nil {
		return err
	}
	r.tokens = fileTokens(again, r.name, o)
	return nil
}

func (r *Reader) setChunks(tokens int) error {
	o := r.options
	switch r.chunks = tokens / o.Context; {
	case r.chunks == 0:
		return fmt.Errorf("%s has %d tokens, and one chunk needs %d: give a longer text or a smaller --ctx", r.name, tokens, o.Context)
	case r.chunks < o.MaxChunks:
		o.Progress.Notef("%s has %d tokens, enough for %d of the %d chunks of %d tokens asked for", r.name, tokens, r.chunks, o.MaxChunks, o.Context)
	case o.MaxChunks > 0:
		r.chunks = o.MaxChunks
	}
	return nil
}

// Chunks returns the number of chunks that Next gives in all.
func (r *Reader) Chunks() int { return r.chunks }

// Next returns up to n chunks, which are the caller's to keep, and none at the end.
// Where the vocabulary adds BOS, it stands in place of each chunk's first token.
func (r *Reader) Next(n int) ([][]int32, error) {
	var chunks [][]int32
	for size := r.options.Context; len(chunks) < n && r.given < r.chunks; r.given++ {
		for len(r.pending) < size {
			var err error
			if r.pending, err = r.tokens.next(r.pending); err != nil && !errors.Is(err, io.EOF) {
				return nil, err
			} else if err != nil && len(r.pending) < size {
				return nil, fmt.Errorf("%s became shorter while it was being read", r.name)
			}
		}
		chunk := slices.Clone(r.pending[:size])
		if bos, added := r.options.Tokenizer.BOS(); r.options.Frame != nil {
			chunk = r.options.Frame(r.given, chunk)
		} else if added {
			chunk[0] = bos
		}
		chunks, r.pending = append(chunks, chunk), r.pending[size:]
	}
	return chunks, nil
}

// Close releases the file. A second call does nothing.
func (r *Reader) Close() error {
	file := r.file
	if r.file = nil; file == nil {
		return nil
	}
	return file.close()
}
