// Package corpus reads texts and data sets as people store them. It gives calibration and evaluation
// text as chunks of tokens, cut as llama-perplexity cuts them, in memory that does not grow with the text.
package corpus

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sort"

	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/tokenizer"
	"github.com/zenlm/zq/job"
)

// Options configures Open.
type Options struct {
	// Context is the number of tokens in a chunk.
	Context int
	// Longest, if above Context, lets the chunks be as long as the longest conversation with images, up to that.
	Longest int
	// See, if not nil, reads the images that rows name.
	See See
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
	name    string
	options Options
	// tokens is nil for a built-in text, and after Close. release frees what is kept of a pipe.
	tokens        *tokenStream
	release       func()
	pending       []int32
	chunks, given int
	// shown are the conversations with images, and start is where the next chunk begins, among all tokens.
	shown []stretch
	start int
}

type stretch struct{ first, end int }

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
	open := r.openFiles
	if text.folder != "" {
		open = r.openBuiltin
	}
	if err := open(text); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *Reader) openBuiltin(text Text) error {
	tokens, err := builtinTokens(text.folder, r.options)
	if err != nil {
		return err
	}
	r.pending = tokens
	return r.setChunks(len(tokens))
}

func (r *Reader) openFiles(text Text) error {
	paths, err := text.paths(r.options.Progress)
	if err != nil {
		return err
	}
	text, r.release, err = text.Keep()
	if err != nil {
		return err
	}
	if err := r.count(newTokenStream(text, paths, r.options)); err != nil {
		r.release()
		return err
	}
	quiet := r.options
	quiet.Progress = nil // the first reading has made its notes
	r.tokens = newTokenStream(text, paths, quiet)
	return nil
}

func (r *Reader) count(tokens *tokenStream) error {
	defer tokens.close()
	o := &r.options
	counted := 0
	var ids []int32
	for o.MaxChunks == 0 || counted/o.Context < o.MaxChunks {
		var err error
		ids, err = tokens.next(ids[:0])
		counted += len(ids)
		if length := tokens.takeShown(); length > max(o.Context, o.Longest) {
			return tokens.file.atRow(fmt.Errorf("the conversation has %d tokens with its images, and a chunk may have "+
				"only %d: lower --image-max-tokens, or shorten it", length, max(o.Context, o.Longest)))
		} else if length > 0 {
			r.shown, o.Context = append(r.shown, stretch{counted - length, counted}), max(o.Context, length)
		}
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
	}
	return r.setChunks(counted)
}

func (r *Reader) setChunks(tokens int) error {
	o := r.options
	for start := 0; start+o.Context <= tokens; start = r.after(start) {
		r.chunks++
	}
	switch {
	case r.chunks == 0:
		return fmt.Errorf("%s has %d tokens, and one chunk needs %d: give a longer text or a smaller --ctx",
			r.name, tokens, o.Context)
	case r.chunks < o.MaxChunks:
		o.Progress.Notef("%s has %d tokens, enough for %d of the %d chunks of %d tokens asked for",
			r.name, tokens, r.chunks, o.MaxChunks, o.Context)
	case o.MaxChunks > 0:
		r.chunks = o.MaxChunks
	}
	return nil
}

// after returns where the chunk begins that follows one. An answer means nothing without its images, so a
// conversation with some that a chunk cuts short begins again in the next.
func (r *Reader) after(start int) int {
	end := start + r.options.Context
	i := sort.Search(len(r.shown), func(i int) bool { return r.shown[i].end > end })
	if i < len(r.shown) && r.shown[i].first < end {
		return r.shown[i].first
	}
	return end
}

// Length returns the number of tokens in a chunk.
func (r *Reader) Length() int { return r.options.Context }

// HasImages reports whether some chunk may have soft tokens.
func (r *Reader) HasImages() bool { return len(r.shown) > 0 }

// Chunks returns the number of chunks that Next gives in all.
func (r *Reader) Chunks() int { return r.chunks }

// Next returns up to n chunks, which are the caller's to keep, and none at the end.
// Where the vocabulary adds BOS, it stands in place of each chunk's first token.
func (r *Reader) Next(n int) ([][]int32, error) {
	var chunks [][]int32
	size := r.options.Context
	for ; len(chunks) < n && r.given < r.chunks; r.given++ {
		if err := r.fill(size); err != nil {
			return nil, err
		}
		chunk := slices.Clone(r.pending[:size])
		next := r.after(r.start)
		r.pending, r.start = r.pending[next-r.start:], next
		bos, addsBOS := r.options.Tokenizer.BOS()
		if r.options.Frame != nil {
			chunk = r.options.Frame(r.given, chunk)
		} else if addsBOS {
			chunk[0] = bos
		}
		chunks = append(chunks, chunk)
	}
	return chunks, nil
}

// fill reads on until size tokens are pending.
func (r *Reader) fill(size int) error {
	for len(r.pending) < size {
		var err error
		r.pending, err = r.tokens.next(r.pending)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if err != nil && len(r.pending) < size {
			return fmt.Errorf("%s became shorter while it was being read", r.name)
		}
	}
	return nil
}

// Close releases the files. A second call does nothing.
func (r *Reader) Close() error {
	if r.tokens != nil {
		r.tokens.close()
		r.release()
		r.tokens = nil
	}
	return nil
}
