package api

import (
	"crypto/rand"
	"strings"

	"github.com/zenlm/zq/internal/decode"
)

type blockKind int

const (
	reasoningBlock blockKind = iota
	textBlock
	callBlock
)

// block is a run of one kind of an answer.
type block struct {
	kind  blockKind
	index int
	id    string
	text  strings.Builder // for a call, its arguments
	call  *decode.Call
	// logprobs are those of a block of text.
	logprobs []decode.Logprob
}

// blocks cuts an answer up, for the protocols that announce each part's start and end.
type blocks struct {
	opened, closed func(*block)
	grew           func(b *block, text string, logprobs []decode.Logprob)

	open  *block // or nil
	count int
	// pending are the log probabilities of tokens whose text has not come yet.
	pending []decode.Logprob
	// end is the event that finished the answer.
	end decode.Event
}

func (s *blocks) add(e decode.Event) {
	s.pending = append(s.pending, e.Logprobs...)
	switch {
	case e.Finish != "":
		s.end = e
		s.close()
	case e.Opened != nil:
		s.begin(callBlock, e.Opened)
	case e.Arguments != "":
		s.grow(callBlock, e.Arguments)
	case e.Call != nil:
		s.close()
	case e.Reasoning != "":
		s.grow(reasoningBlock, e.Reasoning)
	case e.Content != "":
		s.grow(textBlock, e.Content)
	}
}

func (s *blocks) begin(kind blockKind, call *decode.Call) {
	s.close()
	s.open = &block{kind: kind, index: s.count, id: rand.Text(), call: call}
	s.count++
	s.opened(s.open)
}

func (s *blocks) grow(kind blockKind, text string) {
	if s.open == nil || s.open.kind != kind {
		s.begin(kind, nil)
	}
	s.open.text.WriteString(text)
	if kind == textBlock {
		s.open.logprobs = append(s.open.logprobs, s.pending...)
	}
	s.grew(s.open, text, s.pending)
	s.pending = nil
}

func (s *blocks) close() {
	if s.open != nil {
		s.closed(s.open)
		s.open = nil
	}
}
