package api

import (
	"cmp"
	"crypto/rand"
	"maps"
	"slices"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

// completer writes the replies of OpenAI's chats and completions, which differ only in their choices.
type completer struct {
	delivery
	prefix, kind, chunkKind string
	// whole and delta make a choice without its index. delta is told of the first event of a choice,
	// and may return nil.
	whole func(a decode.Answer) object
	delta func(e decode.Event, first bool) object
	// best, if not 0, is how many of each prompt's answers are returned.
	best int
	// mirrored adds llama-server's own fields for the text and its end.
	mirrored bool
}

func openAIUsage(u decode.Usage) object {
	return object{
		"prompt_tokens": u.Prompt, "completion_tokens": u.Output, "total_tokens": u.Prompt + u.Output,
		"prompt_tokens_details":     object{"cached_tokens": u.Cached},
		"completion_tokens_details": object{"reasoning_tokens": u.Reasoning},
	}
}

func (c completer) action(r decode.Request) action {
	return func(x *exchange) error {
		if err := x.generate(r); err != nil {
			return err
		}
		head := object{
			"id":      c.prefix + rand.Text(),
			"object":  c.kind,
			"created": time.Now().Unix(),
			"model":   x.stream.Model,
		}
		if c.streams {
			head["object"] = c.chunkKind
			return c.stream(x, head)
		}
		answers, err := x.stream.Answers()
		if err != nil {
			return err
		}
		if c.best > 0 {
			answers = likeliest(answers, r.Choices, c.best)
		}
		var choices []object
		for i, a := range answers {
			choices = append(choices, numbered(c.whole(a), i, a.Tokens))
		}
		reply := c.body(head, choices)
		reply["usage"], reply["timings"] = openAIUsage(x.stream.Usage()), timings(x.stream.Usage())
		return x.reply(c.pick(reply))
	}
}

func numbered(choice object, index int, tokens []int32) object {
	choice["index"] = index
	if tokens != nil {
		choice["tokens"] = tokens
	}
	return choice
}

func (c completer) body(head object, choices []object) object {
	body := maps.Clone(head)
	body["choices"] = orEmpty(choices)
	if c.mirrored && len(choices) == 1 {
		body["content"], body["stop"] = choices[0]["text"], choices[0]["finish_reason"] != nil
	}
	return body
}

func (c completer) stream(x *exchange, head object) error {
	x.begin(eventStream, func(f *host.Fault) { x.data(openAIError(f)) })
	begun := make([]bool, x.stream.Choices)
	err := x.events(c.pause, func(e decode.Event) {
		if e.Idle() {
			x.write(heartbeat)
			return
		}
		choice := c.delta(e, !begun[e.Choice])
		if choice == nil {
			return
		}
		begun[e.Choice] = true
		chunk := c.body(head, []object{numbered(choice, e.Choice, e.Tokens)})
		c.annotate(chunk, e, x.stream)
		x.data(c.pick(chunk))
	})
	if err != nil {
		return err
	}
	if c.counts {
		chunk := c.body(head, nil)
		chunk["usage"], chunk["timings"] = openAIUsage(x.stream.Usage()), timings(x.stream.Usage())
		x.data(c.pick(chunk))
	}
	x.write("data: [DONE]\n\n")
	return nil
}

// likeliest keeps, of each prompt's answers, those with the highest log probability for a token.
func likeliest(answers []decode.Answer, each, keep int) (kept []decode.Answer) {
	mean := func(a decode.Answer) (sum float64) {
		for _, l := range a.Logprobs {
			sum += l.Value
		}
		return sum / float64(max(len(a.Logprobs), 1))
	}
	for group := range slices.Chunk(answers, each) {
		slices.SortStableFunc(group, func(a, b decode.Answer) int { return cmp.Compare(mean(b), mean(a)) })
		kept = append(kept, group[:keep]...)
	}
	return kept
}
