package serve

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testmodel"
)

var parameters = object{"type": "object"}

// agent is one protocol's side of a conversation in which the model calls f in each turn.
type agent struct {
	path, listKey string
	fixed         object
	// next returns the items to add, with the call's arguments in another order.
	next           func(r reply, result string) []object
	prompt, cached func(r reply) int
}

func counter(paths ...string) func(reply) int {
	return func(r reply) (sum int) {
		for _, path := range paths {
			sum += r.count(path)
		}
		return sum
	}
}

const reordered = `{"a": "ed", "z": 1}`

var (
	reorderedValue = object{"a": "ed", "z": 1}
	function       = object{"type": "function", "function": object{"name": "f", "parameters": parameters}}
	agents         = []agent{
		{chats, "messages", object{"tools": []any{function}}, func(r reply, result string) []object {
			id := r.get("choices.0.message.tool_calls.0.id")
			call := object{"id": id, "type": "function", "function": object{"name": "f", "arguments": reordered}}
			return []object{
				{"role": "assistant", "content": nil, "tool_calls": []any{call}},
				{"role": "tool", "tool_call_id": id, "content": result},
			}
		}, counter("usage.prompt_tokens"), reply.cached},
		{"/v1/responses", "input", object{
			"tools": []object{{"type": "function", "name": "f", "parameters": parameters}, {"type": "web_search"}},
		}, func(r reply, result string) []object {
			id := r.get("output.0.call_id")
			return []object{
				{"type": "function_call", "call_id": id, "name": "f", "arguments": reordered},
				{"type": "function_call_output", "call_id": id, "output": result},
			}
		}, counter("usage.input_tokens"), counter("usage.input_tokens_details.cached_tokens")},
		{"/v1/messages?beta=true", "messages", object{
			"tools": []object{{"name": "f", "input_schema": parameters}}, "thinking": object{"type": "adaptive"},
		}, func(r reply, result string) []object {
			id := r.get("content.0.id")
			return []object{
				{"role": "assistant", "content": []object{
					{"type": "tool_use", "id": id, "name": "f", "input": reorderedValue},
				}},
				{"role": "user", "content": []object{{"type": "tool_result", "tool_use_id": id, "content": result}}},
			}
		}, counter("usage.input_tokens", "usage.cache_read_input_tokens"), counter("usage.cache_read_input_tokens")},
		{"/api/chat", "messages", object{
			"tools": []any{function}, "stream": false,
		}, func(_ reply, result string) []object {
			call := object{"function": object{"name": "f", "arguments": reorderedValue}}
			return []object{{"role": "assistant", "tool_calls": []any{call}}, {"role": "tool", "content": result}}
		}, counter("prompt_eval_count"), counter("prompt_cached_count")},
	}
)

func TestEachTurnOfAnAgentPrefillsOnlyItsNewTokens(t *testing.T) {
	// The model spells "ed" with two tokens, where the prompt's own tokenization has one.
	script := []string{"assistant:", `<tool_call>{"name":"f",`, `"arguments":{"z":1,"a":"`, "e", "d", `"}}</tool_call>`}
	model := testmodel.Scripted(t, toolTemplate, script)
	for _, a := range agents {
		o := Options{DiskFolder: t.TempDir(), Reuse: "bytes", Ollama: true}
		s, items, before := start(t, o, model), turns("user", digits(1, 100)), 0
		for turn := range 10 {
			if turn == 5 {
				s.stop()
				s = start(t, o, model)
			}
			a.fixed[a.listKey] = items
			r := s.call(a.path, a.fixed).is(http.StatusOK, `"f"`)
			if turn > 0 && a.cached(r) != before+len(script)-1 {
				t.Errorf("%s, turn %d: %d of %d tokens are cached, and the last prompt had %d",
					a.path, turn, a.cached(r), a.prompt(r), before)
			}
			items, before = append(items, a.next(r, digits(turn, 30))...), a.prompt(r)
		}
	}
}

func TestChangedArgumentsAreRenderedAsTheClientHasThem(t *testing.T) {
	script := []string{"assistant:", `<tool_call>{"name":"f","arguments":{"z":1}}</tool_call>`}
	s := start(t, Options{}, testmodel.Scripted(t, toolTemplate, script))
	request := object{"messages": turns("user", "go"), "tools": []any{function}}
	id := s.call(chats, request).get("choices.0.message.tool_calls.0.id")
	length := func(arguments string) int {
		call := object{"id": id, "function": object{"name": "f", "arguments": arguments}}
		messages := []object{{"role": "assistant", "tool_calls": []any{call}}}
		return s.call("/tokenize", object{"messages": messages}).is(http.StatusOK).count("count")
	}
	if same, changed := length(`{ "z": 1 }`), length(`{"z": 2}`); changed < same+20 {
		t.Errorf("the remembered call has %d tokens, and the changed one %d", same, changed)
	}
}

func TestEachProtocolStreamsReasoningTextAndTwoCalls(t *testing.T) {
	s := start(t, Options{Ollama: true}, testmodel.Scripted(t, toolTemplate, []string{
		"@go", "<think>hm", "m</think>", "Caf", "\xc3", "\xa9", "\xff",
		`<tool_call>{"name": "f", "argum`, `ents": {"n": 1}}</tool_call>`, `<tool_call>{"name": "f"}</tool_call>`,
	}))
	for i, paths := range [][4]string{
		{
			"choices.0.delta.reasoning_content", "choices.0.delta.content", "choices.0.delta.tool_calls.0.index",
			"data: [DONE]",
		},
		{"item.content.0.text", "", "", "event: response.completed"},
		{"delta.thinking", "delta.text", "", `"stop_reason":"tool_use"`},
		{"message.thinking", "message.content", "message.tool_calls.0.function.index", `"done":true`},
	} {
		request := object{agents[i].listKey: turns("user", "@go"), "tools": agents[i].fixed["tools"], "stream": true}
		r := s.call(agents[i].path, request).is(http.StatusOK, paths[3])
		if got := r.joined(paths[0]) + r.joined(paths[1]); got != "hmmCafé\ufffd" {
			t.Errorf("%s streams %q", agents[i].path, got)
		}
		if indices := slices.Compact(r.all(paths[2])); paths[2] != "" && !slices.Equal(indices, []any{0.0, 1.0}) {
			t.Errorf("%s numbers the calls %v", agents[i].path, indices)
		}
		request["stream"] = false
		whole := s.call(agents[i].path, request).is(http.StatusOK, `"hmm"`, "Café\ufffd")
		if strings.Count(whole.text, `"name":"f"`) != 2 {
			t.Errorf("%s answers %s", agents[i].path, whole.text)
		}
	}
}
