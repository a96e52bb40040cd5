package api

import (
	"errors"
	"slices"
	"sort"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

// measure returns how many tokens a request's prompt has, and the model's context. A prompt that is refused as
// too long before it is tokenized has unbounded tokens.
func (x *exchange) measure(r decode.Request) (tokens, context int, err error) {
	prompt, context, err := x.Host.Tokenize(x.ctx, x.withImages(r))
	if fault, ok := errors.AsType[*host.Fault](err); ok && fault.Code == "context_length_exceeded" {
		return unbounded, 0, nil
	}
	return len(prompt), context, err
}

// dropOldTurns is for a client that asks to have a conversation cut to fit a window, or the model's context.
// The system's messages and the last turn stay. Once any must go, enough go to leave the answer a quarter of the room.
func (x *exchange) dropOldTurns(r *decode.Request, window int) error {
	tokens, context, err := x.measure(*r)
	if err != nil || tokens < min(window, context) {
		return err
	}
	var starts []int
	for i, m := range r.Messages {
		if m.Role == "user" {
			starts = append(starts, i)
		}
	}
	if len(starts) < 2 {
		return nil
	}
	from := func(start int) decode.Request {
		shorter := *r
		shorter.Messages = slices.DeleteFunc(slices.Clone(r.Messages[:start]), func(m decode.Message) bool {
			return m.Role != "system" && m.Role != "developer"
		})
		shorter.Messages = append(shorter.Messages, r.Messages[start:]...)
		return shorter
	}
	first := sort.Search(len(starts)-1, func(i int) bool {
		if err == nil {
			tokens, context, err = x.measure(from(starts[i]))
		}
		room := min(window, context)
		return err != nil || tokens < room-room/4
	})
	*r = from(starts[first])
	return err
}
