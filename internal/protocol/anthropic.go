package protocol

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"maps"
	"net/http"
	"strings"

	"github.com/zenlm/zq/internal/host"
)

func anthropicError(f *host.Fault) object {
	kind, ok := map[int]string{
		http.StatusUnauthorized: "authentication_error", http.StatusForbidden: "permission_error", http.StatusNotFound: "not_found_error",
		http.StatusRequestEntityTooLarge: "request_too_large", http.StatusTooManyRequests: "rate_limit_error",
		http.StatusInternalServerError: "api_error", http.StatusServiceUnavailable: "overloaded_error",
	}[f.Status]
	if !ok {
		kind = "invalid_request_error"
	}
	return object{"type": "error", "error": object{"type": kind, "message": f.Message}}
}

func (f fields) anthropicRequest() host.Request {
	r := host.Request{Model: f.text("model"), Sampling: f.sampling(), Stop: f.texts("stop_sequences"), MaxTokens: orZero(f.integer("max_tokens", 1, unbounded))}
	if system := f.content("system", "\n"); system != "" {
		r.Messages = []host.Message{{Role: "system", Content: system}}
	}
	turns := f.objects("messages")
	for _, m := range turns {
		r.Messages = append(r.Messages, m.anthropicMessages()...)
	}
	if turns == nil {
		f.fail("messages", "must be a list of at least one message")
	}
	for _, tool := range f.objects("tools") {
		if tool.get("input_schema") != nil { // the others would run on Anthropic's servers
			r.Tools = append(r.Tools, tool.tool("input_schema"))
		}
	}
	choice := f.object("tool_choice")
	kind := choice.text("type")
	r.MustCall, r.NoCalls, r.Only, r.OneCall = kind == "any" || kind == "tool", kind == "none", choice.text("name"), choice.is("disable_parallel_tool_use", false)
	kind = f.object("thinking").text("type")
	r.Thinking = new(kind != "" && kind != "disabled")
	for _, format := range []fields{f.object("output_format"), f.object("output_config").object("format")} {
		if format.values != nil {
			r.Schema = format.schema(format)
		}
	}
	return r
}

// anthropicMessages makes a message of each tool's result, and one of the rest.
func (f fields) anthropicMessages() (messages []host.Message) {
	own := host.Message{Role: f.role()}
	if text, ok := f.get("content").(string); ok {
		own.Content = text
		return []host.Message{own}
	}
	var texts []string
	for _, part := range f.objects("content") {
		switch part.text("type") {
		case "thinking", "redacted_thinking":
			own.Reasoning += part.text("thinking")
		case "tool_use":
			own.Calls = append(own.Calls, host.Call{ID: part.text("id"), Name: part.needed("name"), Arguments: part.json("input")})
		case "tool_result":
			messages = append(messages, host.Message{Role: "tool", CallID: part.text("tool_use_id"), Content: part.content("content", "\n")})
		default:
			texts = append(texts, part.part())
		}
	}
	if own.Content = strings.Join(texts, "\n"); texts != nil || own.Calls != nil || messages == nil {
		messages = append(messages, own)
	}
	return messages
}

func countTokens(x *exchange) error {
	r := x.body.anthropicRequest()
	if *x.body.err != nil {
		return *x.body.err
	}
	tokens, _, err := x.Host.Tokenize(x.ctx, r, true)
	if err != nil {
		return err
	}
	return x.reply(object{"input_tokens": len(tokens)})
}

// signature stands where Anthropic signs a block of thinking. Clients only send it back.
const signature = "zq"

func (b *block) anthropic() object {
	switch b.kind {
	case reasoningBlock:
		return object{"type": "thinking", "thinking": b.text, "signature": signature}
	case callBlock:
		return object{"type": "tool_use", "id": b.call.ID, "name": b.call.Name, "input": json.RawMessage(cmp.Or(b.text, "{}"))}
	}
	return object{"type": "text", "text": b.text}
}

func anthropicUsage(u host.Usage) object {
	return object{"input_tokens": u.Prompt - u.Cached, "cache_read_input_tokens": u.Cached, "cache_creation_input_tokens": 0, "output_tokens": u.Output}
}

func message(x *exchange) error {
	streams := x.body.is("stream", false)
	if err := x.generate(x.body.anthropicRequest()); err != nil {
		return err
	}
	send := x.sender(streams, func(f *host.Fault) { x.event("error", anthropicError(f)) })
	whole := object{
		"id": "msg_" + rand.Text(), "type": "message", "role": "assistant", "model": x.stream.Model, "content": []object{},
		"stop_reason": nil, "stop_sequence": nil, "usage": anthropicUsage(host.Usage{Prompt: x.stream.PromptTokens}),
	}
	send("message_start", object{"message": whole})
	delta := func(b *block, kind, key, text string) {
		send("content_block_delta", object{"index": b.index, "delta": object{"type": kind, key: text}})
	}
	parts := blocks{
		opened: func(b *block) { send("content_block_start", object{"index": b.index, "content_block": b.anthropic()}) },
		grew: func(b *block, text string) {
			names := [...][2]string{{"thinking_delta", "thinking"}, {"text_delta", "text"}, {"input_json_delta", "partial_json"}}[b.kind]
			delta(b, names[0], names[1], text)
		},
		closed: func(b *block) {
			if b.kind == reasoningBlock {
				delta(b, "signature_delta", "signature", signature)
			}
			send("content_block_stop", object{"index": b.index})
			whole["content"] = append(whole["content"].([]object), b.anthropic())
		},
	}
	if err := x.events(func(e host.Event) {
		if parts.add(e); e.Idle() {
			send("ping", object{})
		}
	}); err != nil {
		return err
	}
	end := object{"stop_reason": map[host.Finish]string{host.Stopped: "end_turn", host.Cut: "max_tokens", host.Called: "tool_use"}[parts.finish], "stop_sequence": nil}
	if parts.stop != "" && parts.finish == host.Stopped {
		end["stop_reason"], end["stop_sequence"] = "stop_sequence", parts.stop
	}
	whole["usage"] = anthropicUsage(x.stream.Usage())
	send("message_delta", object{"delta": end, "usage": whole["usage"]})
	if send("message_stop", object{}); streams {
		return nil
	}
	maps.Copy(whole, end)
	return x.reply(whole)
}
