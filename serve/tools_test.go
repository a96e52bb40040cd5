package serve

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// caller starts a server whose model answers the cue @NAME with a call of that tool, in three tokens.
func caller(t *testing.T, o Options, arguments map[string]string) running {
	var scripts [][]string
	for name, text := range arguments {
		half := len(text) / 2
		scripts = append(scripts, []string{
			"@" + name,
			fmt.Sprintf(`<tool_call>{"name": %q, "arguments": `, name),
			text[:half],
			text[half:] + "}</tool_call>",
		})
	}
	o.Sampling.Temperature = new(0.0)
	return start(t, o, testmodel.Scripted(t, toolTemplate, scripts...))
}

func TestArgumentsStream(t *testing.T) {
	const arguments = `{"text": "first, and second"}`
	s := caller(t, Options{}, map[string]string{"f": arguments})
	for i, path := range []string{"choices.0.delta.tool_calls.0.function.arguments", "delta", "delta.partial_json"} {
		request := object{agents[i].listKey: turns("user", "@f"), "tools": agents[i].fixed["tools"], "stream": true}
		r := s.call(agents[i].path, request).is(http.StatusOK)
		pieces := slices.DeleteFunc(r.all(path), func(piece any) bool { return piece == "" })
		if len(pieces) < 2 || r.joined(path) != arguments {
			t.Errorf("%s streams %q", agents[i].path, pieces)
		}
	}
}

func TestACallThatIsCutShortLeavesValidJSON(t *testing.T) {
	s := caller(t, Options{Ollama: true}, map[string]string{"f": `{"text": "first, and second"}`})
	request := object{"messages": turns("user", "@f"), "stream": false}
	cut := s.call(messages, with(request, object{"tools": agents[2].fixed["tools"], "max_tokens": 2})).
		is(http.StatusOK, `"max_tokens"`)
	history := append(
		turns("user", "a"),
		object{"role": "assistant", "content": cut.get("content")},
		object{"role": "user", "content": "b"},
	)
	s.call(messages, object{"messages": history, "max_tokens": 1}).is(http.StatusOK)
	s.call("/api/chat", with(request, object{"tools": []any{function}, "options": object{"num_predict": 2}})).
		is(http.StatusOK, `"length"`)

	said := s.call(chats, with(request, object{"tools": []any{function}, "max_tokens": 2})).
		is(http.StatusOK, `"length"`)
	history = append(turns("user", "a"), said.get("choices.0.message").(object), object{"role": "user", "content": "b"})
	s.call(chats, object{"messages": history, "max_tokens": 1}).is(http.StatusOK)
}

func TestEachKindOfToolIsCalledInItsOwnFormAndComesBack(t *testing.T) {
	s := caller(t, Options{}, map[string]string{
		"note":        `{"input": "plain\ntext"}`,
		"tide":        `{"port": "Brest"}`,
		"shell":       `{"commands": ["ls"]}`,
		"local_shell": `{"command": ["pwd"]}`,
		"apply_patch": `{"type": "delete_file", "path": "x"}`,
		"tool_search": `{"query": "q"}`,
	})
	tools := []object{
		{"type": "custom", "name": "note"}, {"type": "shell"}, {"type": "local_shell"}, {"type": "apply_patch"},
		{"type": "namespace", "name": "sea", "tools": []object{{"type": "function", "name": "tide"}}},
		{"type": "tool_search", "execution": "client", "parameters": parameters},
	}
	for name, parts := range map[string][]string{
		"note":        {`"type":"custom_tool_call"`, `"input":"plain\ntext"`},
		"tide":        {`"type":"function_call"`, `"namespace":"sea"`, `"name":"tide"`},
		"shell":       {`"type":"shell_call"`, `"action":{"commands":["ls"]}`},
		"local_shell": {`"type":"local_shell_call"`, `"action":{"command":["pwd"],"env":{},"type":"exec"}`},
		"apply_patch": {`"type":"apply_patch_call"`, `"operation":{"type":"delete_file"`},
		"tool_search": {`"type":"tool_search_call"`, `"arguments":{"query":"q"}`},
	} {
		request := object{"input": turns("user", "@"+name), "tools": tools}
		s.call(responses, with(request, object{"stream": true})).
			is(http.StatusOK, append(parts, "output_item.added")...)
		call := s.call(responses, request).is(http.StatusOK, parts...).get("output.0").(object)
		result := object{"type": call["type"].(string) + "_output", "call_id": call["call_id"], "output": "done"}
		if name == "tool_search" {
			result = object{"type": "tool_search_output", "call_id": call["call_id"], "tools": []any{}}
		}
		input := append(turns("user", "a"), call, result)
		s.call(responses, object{"input": input, "tools": tools, "max_output_tokens": 1}).
			is(http.StatusOK)
	}

	chat := object{
		"messages": turns("user", "@note"),
		"tools":    []object{{"type": "custom", "custom": object{"name": "note"}}},
	}
	s.call(chats, chat).is(http.StatusOK, `"custom":{"input":"plain\ntext","name":"note"}`)
	chat = object{"messages": turns("user", "@tide"), "functions": []object{{"name": "tide"}}}
	said := s.call(chats, chat).is(http.StatusOK, `"finish_reason":"function_call"`).get("choices.0.message").(object)
	history := append(turns("user", "a"), said, object{"role": "function", "name": "tide", "content": "noon"})
	s.call("/apply-template", with(chat, object{"messages": history})).is(http.StatusOK, "Brest", "noon")
}

func TestAnthropicsClientRunToolsAreDescribedToTheModel(t *testing.T) {
	s := caller(t, Options{}, map[string]string{"bash": `{"command": "ls"}`})
	request := object{"messages": turns("user", "@bash"), "tools": []object{{"type": "bash_20250124", "name": "bash"}}}
	s.call(messages, request).is(http.StatusOK, `"input":{"command":"ls"}`, `"tool_use"`)
}

func TestAllowedToolsAndGrammarsOfCustomToolsHoldARandomModel(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{Template: toolTemplate}))
	format := object{
		"type":       "grammar",
		"syntax":     "lark",
		"definition": "start: \"add \" DIGIT LF\n%import common (DIGIT, LF)",
	}
	request := object{
		"input":                   "a",
		"parallel_tool_calls":     false,
		"reasoning_budget_tokens": 3,
		"tools": []object{
			{"type": "function", "name": "f"},
			{"type": "custom", "name": "g", "format": format},
		},
		"tool_choice": object{
			"type":  "allowed_tools",
			"mode":  "required",
			"tools": []object{{"type": "custom", "name": "g"}},
		},
	}
	for request["seed"] = range 4 {
		r := s.call(responses, request).is(http.StatusOK, `"name":"g"`)
		input, _ := cmp.Or(r.get("output.0.input"), r.get("output.1.input")).(string)
		if !regexp.MustCompile(`^add \d\n$`).MatchString(input) {
			t.Errorf("got %s", r.text)
		}
	}
}

func TestHiddenReasoningComesBackThroughItsSignature(t *testing.T) {
	template := strings.Replace(
		toolTemplate,
		"{{ m.role }}:",
		"{{ m.role }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
		1,
	)
	s := start(t, Options{}, testmodel.Scripted(t, template, []string{"@go", "<think>private", "</think>", "Yes."}))
	request := object{
		"messages":    turns("user", "@go"),
		"temperature": 0,
		"thinking":    object{"type": "adaptive", "display": "omitted"},
	}
	hidden := s.call(messages, request).is(http.StatusOK, `"thinking":""`, "Yes.")
	shown := s.call(messages, with(request, object{"thinking": object{"type": "adaptive"}})).
		is(http.StatusOK, `"private"`)
	count := func(content any) int {
		history := append(
			turns("user", "a"),
			object{"role": "assistant", "content": content},
			object{"role": "user", "content": "b"},
		)
		return s.call(messages+"/count_tokens", object{"messages": history}).is(http.StatusOK).count("input_tokens")
	}
	if sealed := count(hidden.get("content")); sealed != count(shown.get("content")) || sealed <= count("Yes.") {
		t.Errorf("the history has %d tokens, and without reasoning %d", sealed, count("Yes."))
	}
}

func TestAnMCPServerThatIsTurnedOffIsNotStarted(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	config := testenv.WriteFile(
		t,
		"mcp.json",
		`{"mcpServers": {"a": {"command": "no-such-program", "disabled": true}, `+
			`"b": {"command": "nor-this", "enabled": false}}}`,
	)
	start(
		t,
		Options{MCPConfig: config},
		model,
	).call(chats, object{"messages": turns("user", "a"), "max_tokens": 1}).
		is(http.StatusOK)

	config = testenv.WriteFile(
		t,
		"mcp.json",
		`{"mcpServers": {"a": {"command": "no-such-program", "blocked": ["delete"]}}}`,
	)
	_, err := Run(t.Context(), Options{MCPConfig: config, Models: []string{model}})
	testenv.WantError(t, err, `"blocked"`)
}

// The template is as strict as those of Llama 3 and Gemma 3 together.
func TestTwoCallsComeBackOnEachRouteUnderATemplateThatTakesOne(t *testing.T) {
	const template = `{% for m in messages %}` +
		`{% if (m.role == 'assistant') != (loop.index0 % 2 == 1) %}{{ raise_exception('take turns') }}{% endif %}` +
		`{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}` +
		`<|im_start|>{{ m.role }}:{{ m.content }}` +
		`{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}` +
		`<|im_end|>{% endfor %}<|im_start|>assistant:`
	s := start(t, Options{Ollama: true}, testmodel.Write(t, testmodel.Options{Template: template}))
	call := func(id string) object {
		return object{"id": id, "function": object{"name": "f", "arguments": object{}}}
	}
	use := func(id string) object { return object{"type": "tool_use", "id": id, "name": "f", "input": object{}} }
	for _, a := range agents {
		length := func(result string) int {
			history := []object{
				{"role": "assistant", "tool_calls": []object{call("1"), call("2")}},
				{"role": "tool", "content": result}, {"role": "tool", "content": result},
			}
			limit := object{"max_tokens": 1}
			switch a.path {
			case responses:
				history = []object{
					{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
					{"type": "function_call", "call_id": "2", "name": "f", "arguments": "{}"},
					{"type": "function_call_output", "call_id": "1", "output": result},
					{"type": "function_call_output", "call_id": "2", "output": result},
				}
			case messages + "?beta=true":
				history = []object{{"role": "assistant", "content": []object{use("1"), use("2")}}, {
					"role": "user", "content": []object{
						{"type": "tool_result", "tool_use_id": "1", "content": result},
						{"type": "tool_result", "tool_use_id": "2", "content": result},
					},
				}}
			case "/api/chat":
				limit = object{"options": object{"num_predict": 1}}
			}
			request := with(a.fixed, limit, object{a.listKey: append(turns("user", "a"), history...)})
			return a.prompt(s.call(a.path, request).is(http.StatusOK))
		}
		if more := length(digits(1, 11)) - length("1"); more != 20 {
			t.Errorf("on %s, ten more tokens in each result add %d to the prompt", a.path, more)
		}
	}
}
