package protocol

import (
	"cmp"
	"crypto/rand"
	"maps"
	"time"

	"github.com/zenlm/zq/internal/host"
)

func (f fields) responsesRequest() host.Request {
	format := f.object("text").object("format")
	r := host.Request{
		Model: f.text("model"), Sampling: f.sampling(), MaxTokens: orZero(f.integer("max_output_tokens", 1, unbounded)),
		Schema: format.schema(format), Thinking: thinking(f.object("reasoning").text("effort")),
	}
	for _, key := range []string{"previous_response_id", "conversation"} {
		if f.get(key) != nil {
			f.fail(key, "cannot be used, since this server stores no responses: send the whole conversation")
		}
	}
	if instructions := f.text("instructions"); instructions != "" {
		r.Messages = []host.Message{{Role: "system", Content: instructions}}
	}
	if text, ok := f.get("input").(string); ok {
		r.Messages = append(r.Messages, host.Message{Role: "user", Content: text})
	} else {
		for _, item := range f.objects("input") {
			r.Messages = item.addItem(r.Messages)
		}
	}
	if r.Messages == nil {
		f.fail("input", "is missing")
	}
	for _, tool := range f.objects("tools") {
		if tool.text("type") == "function" {
			r.Tools = append(r.Tools, tool.tool("parameters"))
		}
	}
	f.toolChoice(&r)
	return r
}

// addItem joins the items of one turn of the assistant, which are its reasoning, its text and its calls.
func (f fields) addItem(messages []host.Message) []host.Message {
	turn := func(goesOn func(last host.Message) bool) *host.Message {
		if last := len(messages) - 1; last < 0 || messages[last].Role != "assistant" || !goesOn(messages[last]) {
			messages = append(messages, host.Message{Role: "assistant"})
		}
		return &messages[len(messages)-1]
	}
	unspoken := func(last host.Message) bool { return last.Content == "" && last.Calls == nil }
	switch kind := f.text("type"); {
	case kind == "reasoning":
		turn(unspoken).Reasoning += cmp.Or(f.content("content", ""), f.content("summary", "\n"))
	case kind == "function_call":
		own := turn(func(host.Message) bool { return true })
		own.Calls = append(own.Calls, host.Call{ID: f.text("call_id"), Name: f.needed("name"), Arguments: f.json("arguments")})
	case kind == "function_call_output":
		messages = append(messages, host.Message{Role: "tool", CallID: f.text("call_id"), Content: f.content("output", "\n")})
	case kind != "" && kind != "message": // of a tool that was not offered
	case f.role() == "assistant":
		turn(unspoken).Content = f.content("content", "")
	default:
		messages = append(messages, host.Message{Role: f.role(), Content: f.content("content", "\n")})
	}
	return messages
}

func (b *block) itemID() string { return [...]string{"rs_", "msg_", "fc_"}[b.kind] + b.id }

func (b *block) itemPart() object {
	if b.kind == reasoningBlock {
		return object{"type": "reasoning_text", "text": b.text}
	}
	return object{"type": "output_text", "text": b.text, "annotations": []any{}, "logprobs": []any{}}
}

func (b *block) item(done bool) object {
	item := object{"id": b.itemID(), "status": "in_progress", "content": []object{}}
	if done {
		item["status"], item["content"] = "completed", []object{b.itemPart()}
	}
	switch b.kind {
	case reasoningBlock:
		item["type"], item["summary"] = "reasoning", []any{}
	case textBlock:
		item["type"], item["role"] = "message", "assistant"
	default:
		delete(item, "content")
		item["type"], item["call_id"], item["name"], item["arguments"] = "function_call", b.call.ID, b.call.Name, b.text
	}
	return item
}

// responder writes one response.
type responder struct {
	whole object
	send  func(kind string, value object)
	sent  int
}

func (r *responder) event(kind string, value object) {
	value["sequence_number"], r.sent = r.sent, r.sent+1
	r.send("response."+kind, value)
}

// about sends an event of one item.
func (r *responder) about(b *block, kind string, value object) {
	if value["item_id"], value["output_index"] = b.itemID(), b.index; b.kind != callBlock {
		value["content_index"] = 0
	}
	if b.kind == textBlock && value["part"] == nil {
		value["logprobs"] = []any{}
	}
	r.event(kind, value)
}

var textEvents = [...]string{"reasoning_text", "output_text", "function_call_arguments"}

func (r *responder) opened(b *block) {
	if r.event("output_item.added", object{"output_index": b.index, "item": b.item(false)}); b.kind != callBlock {
		r.about(b, "content_part.added", object{"part": b.itemPart()})
	}
}

func (r *responder) grew(b *block, text string) {
	r.about(b, textEvents[b.kind]+".delta", object{"delta": text})
}

func (r *responder) closed(b *block) {
	if b.kind == callBlock {
		r.about(b, textEvents[b.kind]+".done", object{"arguments": b.text, "name": b.call.Name})
	} else {
		r.about(b, textEvents[b.kind]+".done", object{"text": b.text})
		r.about(b, "content_part.done", object{"part": b.itemPart()})
	}
	r.event("output_item.done", object{"output_index": b.index, "item": b.item(true)})
	r.whole["output"] = append(r.whole["output"].([]object), b.item(true))
}

func respond(x *exchange) error {
	request, streams := x.body.responsesRequest(), x.body.is("stream", false)
	if err := x.generate(request); err != nil {
		return err
	}
	r := &responder{whole: object{
		"id": "resp_" + rand.Text(), "object": "response", "created_at": time.Now().Unix(), "model": x.stream.Model, "status": "in_progress",
		"output": []object{}, "error": nil, "incomplete_details": nil, "parallel_tool_calls": !request.OneCall, "tool_choice": "auto", "tools": []any{},
	}}
	r.send = x.sender(streams, func(f *host.Fault) {
		r.whole["status"], r.whole["error"] = "failed", object{"code": cmp.Or(f.Code, "server_error"), "message": f.Message}
		r.event("failed", object{"response": r.whole})
	})
	start := maps.Clone(r.whole)
	r.event("created", object{"response": start})
	r.event("in_progress", object{"response": start})
	parts := blocks{opened: r.opened, grew: r.grew, closed: r.closed}
	if err := x.events(func(e host.Event) {
		if parts.add(e); e.Idle() { // Codex does not count a comment as a sign of life
			r.event("in_progress", object{"response": start})
		}
	}); err != nil {
		return err
	}
	u, status := x.stream.Usage(), "completed"
	if parts.finish == host.Cut {
		status, r.whole["incomplete_details"] = "incomplete", object{"reason": "max_output_tokens"}
	}
	r.whole["status"], r.whole["usage"] = status, object{
		"input_tokens": u.Prompt, "output_tokens": u.Output, "total_tokens": u.Prompt + u.Output,
		"input_tokens_details": object{"cached_tokens": u.Cached, "cache_write_tokens": 0}, "output_tokens_details": object{"reasoning_tokens": u.Reasoning},
	}
	if r.event(status, object{"response": r.whole}); streams {
		return nil
	}
	return x.reply(r.whole)
}
