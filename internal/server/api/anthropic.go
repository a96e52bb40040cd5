package api

import (
	"crypto/rand"
	"maps"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

func countMessage(f *fields) action {
	c := f.conversation()
	return func(x *exchange) error {
		if err := c.clearing.apply(x, &c.Request); err != nil {
			return err
		}
		return x.replyCount(c.Request)
	}
}

func message(f *fields) action {
	c := f.conversation()
	return func(x *exchange) error {
		if err := c.clearing.apply(x, &c.Request); err != nil {
			return err
		}
		if err := x.generate(c.Request); err != nil {
			return err
		}
		return (&messenger{conversation: c, content: []object{}}).run(x)
	}
}

// messenger writes one message.
type messenger struct {
	*conversation
	content []object
	send    func(kind string, value object)
}

func anthropicUsage(u decode.Usage) object {
	return object{
		"input_tokens": u.Prompt - u.Cached, "output_tokens": u.Output,
		"cache_read_input_tokens": u.Cached, "cache_creation_input_tokens": 0,
	}
}

var stopReasons = map[decode.Finish]string{
	decode.Stopped: "end_turn", decode.Cut: "max_tokens", decode.Called: "tool_use",
}

func (m *messenger) run(x *exchange) error {
	m.send = x.sender(m.streams, func(f *host.Fault) { x.event("error", anthropicError(f)) })
	whole := object{
		"id": "msg_" + rand.Text(), "type": "message", "role": "assistant", "model": x.stream.Model,
		"content": []object{}, "stop_reason": nil, "stop_sequence": nil,
		"usage": anthropicUsage(decode.Usage{Prompt: x.stream.PromptTokens}),
	}
	m.send("message_start", object{"message": whole})
	parts := blocks{opened: m.opened, grew: m.grew, closed: m.closed}
	err := x.events(silence, func(e decode.Event) {
		parts.add(e)
		if e.Idle() {
			m.send("ping", object{})
		}
	})
	if err != nil {
		return err
	}
	end := object{"stop_reason": stopReasons[parts.end.Finish], "stop_sequence": nil}
	if parts.end.Stop != "" && parts.end.Finish == decode.Stopped {
		end["stop_reason"], end["stop_sequence"] = "stop_sequence", parts.end.Stop
	}
	whole["content"], whole["usage"] = m.content, anthropicUsage(x.stream.Usage())
	if m.streams {
		m.send("message_delta", object{"delta": end, "usage": whole["usage"]})
		m.send("message_stop", object{})
		return nil
	}
	maps.Copy(whole, end)
	return x.reply(whole)
}

func (m *messenger) describe(b *block) object {
	switch text := b.text.String(); {
	case b.kind == reasoningBlock && m.sealed:
		return object{"type": "thinking", "thinking": "", "signature": seal(text)}
	case b.kind == reasoningBlock:
		return object{"type": "thinking", "thinking": text, "signature": signature}
	case b.kind == callBlock:
		return object{"type": "tool_use", "id": b.call.ID, "name": b.call.Name, "input": argumentObject(text)}
	default:
		return object{"type": "text", "text": text}
	}
}

func (m *messenger) delta(b *block, kind, key string, value any) {
	m.send("content_block_delta", object{"index": b.index, "delta": object{"type": kind, key: value}})
}

func (m *messenger) opened(b *block) {
	described := m.describe(b)
	if b.kind == reasoningBlock {
		described["signature"] = ""
	}
	m.send("content_block_start", object{"index": b.index, "content_block": described})
}

func (m *messenger) grew(b *block, text string, _ []decode.Logprob) {
	switch {
	case b.kind == textBlock:
		m.delta(b, "text_delta", "text", text)
	case b.kind == callBlock:
		m.delta(b, "input_json_delta", "partial_json", text)
	case m.sealed: // Nothing is shown, but the client is to see that the stream lives.
		m.delta(b, "thinking_delta", "thinking", "")
	default:
		m.delta(b, "thinking_delta", "thinking", text)
	}
}

func (m *messenger) closed(b *block) {
	described := m.describe(b)
	if b.kind == reasoningBlock {
		m.delta(b, "signature_delta", "signature", described["signature"])
	}
	m.send("content_block_stop", object{"index": b.index})
	m.content = append(m.content, described)
}
