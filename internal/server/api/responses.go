package api

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"maps"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

func respond(f *fields) action {
	r := f.response()
	return func(x *exchange) error {
		if err := r.fit(x); err != nil {
			return err
		}
		if err := x.generate(r.Request); err != nil {
			return err
		}
		return (&responder{response: r, output: []object{}}).run(x)
	}
}

func countResponse(f *fields) action {
	r := f.response()
	return func(x *exchange) error {
		if err := r.fit(x); err != nil {
			return err
		}
		return x.replyCount(r.Request)
	}
}

func (r *response) fit(x *exchange) error {
	if !r.truncates {
		return nil
	}
	return x.dropOldTurns(&r.Request, unbounded)
}

// responder writes one response.
type responder struct {
	*response
	output []object
	send   func(kind string, value object)
	sent   int
}

func (r *responder) run(x *exchange) error {
	whole := object{
		"id": "resp_" + rand.Text(), "object": "response", "created_at": time.Now().Unix(), "model": x.stream.Model,
		"status": "in_progress", "output": []object{}, "error": nil, "incomplete_details": nil, "store": false,
		"parallel_tool_calls": !r.OneCall, "tool_choice": "auto", "tools": []any{},
	}
	r.send = x.sender(r.streams, func(f *host.Fault) {
		whole["status"], whole["output"] = "failed", r.output
		whole["error"] = object{"code": cmp.Or(f.Code, "server_error"), "message": f.Message}
		r.event("failed", object{"response": whole})
	})
	start := maps.Clone(whole)
	r.event("created", object{"response": start})
	r.event("in_progress", object{"response": start})
	parts := blocks{opened: r.opened, grew: r.grew, closed: r.closed}
	err := x.events(silence, func(e decode.Event) {
		parts.add(e)
		if e.Idle() { // Codex does not count a comment as a sign of life.
			r.event("in_progress", object{"response": start})
		}
	})
	if err != nil {
		return err
	}
	u, status := x.stream.Usage(), "completed"
	if parts.end.Finish == decode.Cut && !r.PromptOnly {
		status, whole["incomplete_details"] = "incomplete", object{"reason": "max_output_tokens"}
	}
	whole["status"], whole["output"] = status, r.output
	whole["usage"] = object{
		"input_tokens": u.Prompt, "output_tokens": u.Output, "total_tokens": u.Prompt + u.Output,
		"input_tokens_details":  object{"cached_tokens": u.Cached, "cache_write_tokens": 0},
		"output_tokens_details": object{"reasoning_tokens": u.Reasoning},
	}
	if r.streams {
		r.event(status, object{"response": whole})
		return nil
	}
	return x.reply(whole)
}

func (b *block) itemID() string { return [...]string{"rs_", "msg_", "fc_"}[b.kind] + b.id }

func (b *block) itemPart() object {
	if b.kind == reasoningBlock {
		return object{"type": "reasoning_text", "text": b.text.String()}
	}
	logprobs := entryForm{}.entries(b.logprobs)
	return object{"type": "output_text", "text": b.text.String(), "annotations": []any{}, "logprobs": logprobs}
}

func (r *responder) item(b *block, done bool) object {
	item, content := object{"id": b.itemID(), "status": "in_progress"}, []object{}
	if done {
		item["status"] = "completed"
	}
	if b.kind == callBlock {
		r.describeCall(item, b, done)
		return item
	}
	if done {
		content = append(content, b.itemPart())
	}
	item["content"] = content
	if b.kind == reasoningBlock {
		item["type"], item["summary"] = "reasoning", []any{}
	} else {
		item["type"], item["role"] = "message", "assistant"
	}
	return item
}

// describeCall gives the call the form of its tool's kind.
func (r *responder) describeCall(item object, b *block, done bool) {
	t, arguments := r.tools.called(b.call.Name), b.text.String()
	item["call_id"] = b.call.ID
	if done && !json.Valid([]byte(arguments)) {
		item["status"] = "incomplete"
	}
	if t.namespace != "" {
		item["namespace"] = t.namespace
	}
	switch t.kind {
	case "function":
		item["type"], item["name"], item["arguments"] = "function_call", t.name, arguments
	case "custom":
		item["type"], item["name"], item["input"] = "custom_tool_call", t.name, customInput(arguments)
	case "local_shell":
		action := object{"type": "exec", "command": []string{}, "env": object{}}
		_ = json.Unmarshal([]byte(arguments), &action) // Arguments that were cut short add nothing.
		item["type"], item["action"] = "local_shell_call", action
	default:
		item["type"], item[argumentKeys[t.kind]] = t.kind+"_call", argumentObject(arguments)
		if t.kind == "tool_search" {
			item["execution"] = "client"
		}
	}
}

func (r *responder) event(kind string, value object) {
	value["sequence_number"] = r.sent
	r.sent++
	r.send("response."+kind, value)
}

// about sends an event of one item.
func (r *responder) about(b *block, kind string, value object) {
	value["item_id"], value["output_index"] = b.itemID(), b.index
	if b.kind != callBlock {
		value["content_index"] = 0
	}
	r.event(kind, value)
}

// callKind is "" for a block that is no call.
func (r *responder) callKind(b *block) string {
	if b.kind != callBlock {
		return ""
	}
	return r.tools.called(b.call.Name).kind
}

// announced reports whether a block's item can be sent before it is whole. That of a built-in tool cannot,
// since its arguments are an object.
func (r *responder) announced(b *block) bool { return argumentKeys[r.callKind(b)] == "" }

func (r *responder) opened(b *block) {
	if r.announced(b) {
		r.event("output_item.added", object{"output_index": b.index, "item": r.item(b, false)})
	}
	if b.kind != callBlock {
		r.about(b, "content_part.added", object{"part": b.itemPart()})
	}
}

func (r *responder) grew(b *block, text string, logprobs []decode.Logprob) {
	switch {
	case b.kind == reasoningBlock:
		r.about(b, "reasoning_text.delta", object{"delta": text})
	case b.kind == textBlock:
		r.about(b, "output_text.delta", object{"delta": text, "logprobs": entryForm{}.entries(logprobs)})
	case r.callKind(b) == "function":
		r.about(b, "function_call_arguments.delta", object{"delta": text})
	}
}

func (r *responder) closed(b *block) {
	item, text := r.item(b, true), b.text.String()
	switch {
	case b.kind == reasoningBlock:
		r.about(b, "reasoning_text.done", object{"text": text})
	case b.kind == textBlock:
		r.about(b, "output_text.done", object{"text": text, "logprobs": entryForm{}.entries(b.logprobs)})
	case !r.announced(b):
		r.event("output_item.added", object{"output_index": b.index, "item": r.item(b, false)})
	case r.callKind(b) == "custom":
		r.about(b, "custom_tool_call_input.delta", object{"delta": item["input"]})
		r.about(b, "custom_tool_call_input.done", object{"input": item["input"]})
	default:
		r.about(b, "function_call_arguments.done", object{"arguments": text, "name": item["name"]})
	}
	if b.kind != callBlock {
		r.about(b, "content_part.done", object{"part": b.itemPart()})
	}
	r.event("output_item.done", object{"output_index": b.index, "item": item})
	r.output = append(r.output, item)
}
