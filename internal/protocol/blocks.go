package protocol

import (
	"crypto/rand"

	"github.com/zenlm/zq/internal/host"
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
	text  string // for a call, its arguments
	call  *host.Call
}

// blocks cuts an answer up, for the protocols that announce each part's start and end.
type blocks struct {
	opened, closed func(*block)
	grew           func(b *block, text string)

	all    []*block
	open   bool
	finish host.Finish
	stop   string
}

func (s *blocks) add(e host.Event) {
	kind, text := textBlock, e.Content
	switch {
	case e.Finish != "":
		s.finish, s.stop = e.Finish, e.Stop
		s.close()
		return
	case e.Call != nil:
		kind, text = callBlock, e.Call.Arguments
	case e.Reasoning != "":
		kind, text = reasoningBlock, e.Reasoning
	case text == "":
		return
	}
	if !s.open || kind == callBlock || s.all[len(s.all)-1].kind != kind {
		s.close()
		s.all, s.open = append(s.all, &block{kind: kind, index: len(s.all), id: rand.Text(), call: e.Call}), true
		s.opened(s.all[len(s.all)-1])
	}
	last := s.all[len(s.all)-1]
	last.text += text
	s.grew(last, text)
}

func (s *blocks) close() {
	if s.open {
		s.open = false
		s.closed(s.all[len(s.all)-1])
	}
}

// sender returns x.event after beginning a stream, or if there is to be none a function that does nothing.
func (x *exchange) sender(streams bool, failed func(*host.Fault)) func(kind string, value object) {
	if !streams {
		return func(string, object) {}
	}
	x.begin(eventStream, failed)
	return x.event
}
