package protocol

import (
	"crypto/rand"
	"maps"
	"time"

	"github.com/zenlm/zq/internal/host"
)

// completer writes the replies of chats and completions, which differ only in their choices.
type completer struct {
	*exchange
	prefix, kind, chunkKind string
	// whole and delta make a choice without its index and its reason to finish. delta is
	// told of the first event of a choice.
	whole func(index int, a host.Answer) object
	delta func(e host.Event, first bool) object
}

func (c completer) run(r host.Request) error {
	streams, counts := c.body.is("stream", false), c.body.object("stream_options").is("include_usage", false)
	if err := c.generate(r); err != nil {
		return err
	}
	head := object{"id": c.prefix + rand.Text(), "object": c.kind, "created": time.Now().Unix(), "model": c.stream.Model}
	with := func(choices []object, counted bool) object {
		body := maps.Clone(head)
		if body["choices"] = choices; counted {
			u := c.stream.Usage()
			body["usage"] = object{
				"prompt_tokens": u.Prompt, "completion_tokens": u.Output, "total_tokens": u.Prompt + u.Output, "prompt_tokens_details": object{"cached_tokens": u.Cached},
			}
		}
		return body
	}
	numbered := func(choice object, index int, finish host.Finish) object {
		choice["index"], choice["finish_reason"] = index, orNull(finish)
		return choice
	}
	if !streams {
		answers, err := c.stream.Answers()
		if err != nil {
			return err
		}
		var choices []object
		for i, a := range answers {
			choices = append(choices, numbered(c.whole(i, a), i, a.Finish))
		}
		return c.reply(with(choices, true))
	}
	head["object"] = c.chunkKind
	c.begin(eventStream, func(f *host.Fault) { c.data(openAIError(f)) })
	begun := make([]bool, c.stream.Choices)
	err := c.events(func(e host.Event) {
		if e.Idle() {
			c.write(": working\n\n")
			return
		}
		c.data(with([]object{numbered(c.delta(e, !begun[e.Choice]), e.Choice, e.Finish)}, false))
		begun[e.Choice] = true
	})
	if err != nil {
		return err
	}
	if counts {
		c.data(with([]object{}, true))
	}
	c.write("data: [DONE]\n\n")
	return nil
}

func chatCompletion(x *exchange) error {
	return completer{x, "chatcmpl-", "chat.completion", "chat.completion.chunk", wholeChat, chatDelta}.run(x.body.chatRequest())
}

func toolCall(c host.Call) object {
	return object{"id": c.ID, "type": "function", "function": object{"name": c.Name, "arguments": c.Arguments}}
}

func wholeChat(_ int, a host.Answer) object {
	message := object{"role": "assistant", "content": a.Content, "refusal": nil}
	if a.Reasoning != "" {
		message["reasoning_content"] = a.Reasoning
	}
	var calls []object
	for _, call := range a.Calls {
		calls = append(calls, toolCall(call))
	}
	if calls != nil {
		message["tool_calls"], message["content"] = calls, orNull(a.Content)
	}
	return object{"message": message, "logprobs": chatLogprobs(a.Logprobs)}
}

func chatDelta(e host.Event, first bool) object {
	delta := object{}
	if first {
		delta["role"] = "assistant"
	}
	switch {
	case e.Reasoning != "":
		delta["reasoning_content"] = e.Reasoning
	case e.Call != nil:
		call := toolCall(*e.Call)
		call["index"], delta["tool_calls"] = e.CallIndex, []object{call}
	case e.Content != "" || first:
		delta["content"] = e.Content
	}
	return object{"delta": delta, "logprobs": chatLogprobs(e.Logprobs)}
}

func chatLogprobs(logprobs []host.Logprob) any {
	if logprobs == nil {
		return nil
	}
	describe := func(l host.Logprob) object {
		bytes := make([]int, len(l.Bytes))
		for i := range bytes {
			bytes[i] = int(l.Bytes[i])
		}
		return object{"token": l.Bytes, "logprob": l.Value, "bytes": bytes}
	}
	var content []object
	for _, l := range logprobs {
		own, likeliest := describe(l), []object{}
		for _, other := range l.Likeliest {
			likeliest = append(likeliest, describe(other))
		}
		own["top_logprobs"], content = likeliest, append(content, own)
	}
	return object{"content": content, "refusal": nil}
}

func completion(x *exchange) error {
	f := x.body
	r := f.generation()
	r.Prompts, r.Logprobs = f.prompts("prompt"), f.integer("logprobs", 0, host.MaxLogprobs)
	echo := f.is("echo", false)
	switch {
	case f.text("suffix") != "":
		f.fail("suffix", "is not supported")
	case orZero(f.integer("best_of", 0, unbounded)) > max(r.Choices, 1):
		f.fail("best_of", "is not supported: use n")
	case echo && (r.Logprobs != nil || len(r.Prompts) > 0 && r.Prompts[0].Tokens != nil):
		f.fail("echo", "is supported only for text, and without logprobs")
	}
	offsets := map[int]int{}
	choice := func(index int, text string, logprobs []host.Logprob, first bool) object {
		if echo && first {
			text = r.Prompts[index/max(r.Choices, 1)].Text + text
		}
		if logprobs == nil {
			return object{"text": text, "logprobs": nil}
		}
		var tokens, values, likeliest, places []any
		for _, l := range logprobs {
			top := object{}
			for _, other := range l.Likeliest {
				top[string([]rune(other.Bytes))] = other.Value
			}
			tokens, values, likeliest, places = append(tokens, l.Bytes), append(values, l.Value), append(likeliest, top), append(places, offsets[index])
			offsets[index] += len([]rune(l.Bytes))
		}
		return object{"text": text, "logprobs": object{"tokens": tokens, "token_logprobs": values, "top_logprobs": likeliest, "text_offset": places}}
	}
	return completer{
		x, "cmpl-", "text_completion", "text_completion",
		func(index int, a host.Answer) object { return choice(index, a.Content, a.Logprobs, true) },
		func(e host.Event, first bool) object { return choice(e.Choice, e.Content, e.Logprobs, first) },
	}.run(r)
}
