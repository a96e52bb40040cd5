package api

import "github.com/zenlm/zq/internal/decode"

func chatCompletion(f *fields) action {
	c := f.chat()
	d := f.delivery(&c.Request)
	f.logprobs(&c.Request)
	w := chatWriter{chatRequest: c, streaming: map[int]bool{}}
	return completer{
		delivery: d, prefix: "chatcmpl-", kind: "chat.completion", chunkKind: "chat.completion.chunk",
		whole: w.whole, delta: w.delta,
	}.action(c.Request)
}

// promptOfChat reads a whole request for a chat, of which only the prompt is wanted.
func (f *fields) promptOfChat() decode.Request {
	c := f.chat()
	f.delivery(&c.Request)
	f.logprobs(&c.Request)
	return c.Request
}

func countChat(f *fields) action {
	r := f.promptOfChat()
	return func(x *exchange) error { return x.replyCount(r) }
}

func (x *exchange) replyCount(r decode.Request) error {
	tokens, _, err := x.Host.Tokenize(x.ctx, x.withImages(r))
	if err != nil {
		return err
	}
	return x.reply(object{"object": "response.input_tokens", "input_tokens": len(tokens)})
}

// chatWriter makes the choices of a chat.
type chatWriter struct {
	*chatRequest
	// streaming is set for each choice that is in a call whose arguments are sent as they come.
	streaming map[int]bool
}

func (w chatWriter) choice(key string, message object, logprobs []decode.Logprob, finish decode.Finish) object {
	choice := object{key: message, "logprobs": nil, "finish_reason": orNull(finish)}
	if logprobs != nil {
		choice["logprobs"] = object{"content": entryForm{}.entries(logprobs), "refusal": nil}
	}
	if w.legacy && finish == decode.Called {
		choice["finish_reason"] = "function_call"
	}
	return choice
}

func (w chatWriter) call(c decode.Call) object {
	if w.tools.called(c.Name).kind == "custom" {
		return object{"id": c.ID, "type": "custom", "custom": object{"name": c.Name, "input": customInput(c.Arguments)}}
	}
	return object{"id": c.ID, "type": "function", "function": object{"name": c.Name, "arguments": c.Arguments}}
}

func (w chatWriter) setCalls(message object, calls ...object) {
	if w.legacy {
		message["function_call"] = calls[0]["function"]
	} else {
		message["tool_calls"] = calls
	}
}

func (w chatWriter) whole(a decode.Answer) object {
	message := object{"role": "assistant", "content": a.Content, "refusal": nil}
	if a.Reasoning != "" {
		message["reasoning_content"] = a.Reasoning
	}
	var calls []object
	for _, call := range a.Calls {
		calls = append(calls, w.call(call))
	}
	if calls != nil {
		message["content"] = orNull(a.Content)
		w.setCalls(message, calls...)
	}
	return w.choice("message", message, a.Logprobs, a.Finish)
}

func (w chatWriter) delta(e decode.Event, first bool) object {
	delta := object{}
	if call := w.callDelta(e); call != nil {
		call["index"] = e.CallIndex
		w.setCalls(delta, call)
	} else if e.Reasoning != "" {
		delta["reasoning_content"] = e.Reasoning
	} else if e.Content != "" || first {
		delta["content"] = e.Content
	}
	if first {
		delta["role"] = "assistant"
	}
	if len(delta) == 0 && e.Logprobs == nil && e.Tokens == nil && e.Progress == nil && e.Finish == "" {
		return nil
	}
	return w.choice("delta", delta, e.Logprobs, e.Finish)
}

// callDelta returns what an event adds to a call, or nil. A custom tool's input is sent whole, since it is
// known only once the arguments have parsed.
func (w chatWriter) callDelta(e decode.Event) object {
	streaming := w.streaming[e.Choice]
	switch {
	case e.Opened != nil && w.tools.called(e.Opened.Name).kind == "function":
		w.streaming[e.Choice] = true
		return w.call(decode.Call{ID: e.Opened.ID, Name: e.Opened.Name})
	case e.Arguments != "" && streaming:
		return object{"function": object{"arguments": e.Arguments}}
	case e.Call != nil && streaming:
		w.streaming[e.Choice] = false
	case e.Call != nil:
		return w.call(*e.Call)
	}
	return nil
}
