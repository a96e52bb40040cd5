package protocol

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"strconv"

	"github.com/zenlm/zq/internal/host"
	"github.com/zenlm/zq/internal/pyjson"
)

func openAIError(f *host.Fault) object {
	kind := "invalid_request_error"
	if f.Status == http.StatusTooManyRequests {
		kind = "rate_limit_error"
	} else if f.Status >= http.StatusInternalServerError {
		kind = "server_error"
	}
	return object{"error": object{"message": f.Message, "type": kind, "param": orNull(f.Param), "code": orNull(f.Code)}}
}

// generation reads what chats and completions have in common.
func (f fields) generation() host.Request {
	r := host.Request{
		Model: f.text("model"), Sampling: f.sampling(), Stop: f.texts("stop"), Choices: orZero(f.integer("n", 1, host.MaxChoices)),
		MaxTokens:        orZero(cmp.Or(f.integer("max_completion_tokens", 1, unbounded), f.integer("max_tokens", 1, unbounded))),
		IgnoreStopTokens: f.is("ignore_eos", false),
	}
	biases := f.object("logit_bias")
	r.Bias = make(map[int32]float32, len(biases.values))
	for _, member := range biases.values {
		token, err := strconv.ParseInt(member.Key, 10, 32)
		if err != nil {
			f.fail("logit_bias", "must have token ids for its keys")
		}
		r.Bias[int32(token)] = float32(orZero(fields{pyjson.Object{member}, biases.path, f.err}.number(member.Key, -100, 100)))
	}
	format := f.object("response_format")
	r.Schema = format.schema(format.object("json_schema"))
	return r
}

// schema reads a format of some type, whose schema is in details.
func (f fields) schema(details fields) any {
	switch kind := f.text("type"); kind {
	case "", "text":
		return nil
	case "json_object":
		return anyObject
	case "json_schema":
		if details.get("schema") == nil {
			details.fail("schema", "is missing")
		}
		return details.get("schema")
	default:
		f.fail("type", "must be text, json_object or json_schema")
		return nil
	}
}

func (f fields) role() string {
	role := f.needed("role")
	if !slices.Contains([]string{"system", "developer", "user", "assistant", "tool"}, role) {
		f.fail("role", "must be system, developer, user, assistant or tool")
	}
	return role
}

// chat reads messages and tools in the form that OpenAI's and Ollama's chats share.
func (f fields) chat(r *host.Request) {
	for _, m := range f.objects("messages") {
		own := host.Message{
			Role: m.role(), Content: m.content("content", ""), CallID: m.text("tool_call_id"), Name: cmp.Or(m.text("name"), m.text("tool_name")),
			Reasoning: cmp.Or(m.text("reasoning_content"), m.text("reasoning"), m.text("thinking")),
		}
		for _, call := range m.objects("tool_calls") {
			function := call.object("function")
			own.Calls = append(own.Calls, host.Call{ID: call.text("id"), Name: function.needed("name"), Arguments: function.json("arguments")})
		}
		if images, _ := m.get("images").([]any); len(images) > 0 {
			m.fail("images", "cannot be used: this server reads only text")
		}
		r.Messages = append(r.Messages, own)
	}
	for _, definition := range f.objects("tools") {
		if kind := definition.text("type"); kind == "function" || kind == "" {
			tool := definition.object("function").tool("parameters")
			tool.Definition = definition.values
			r.Tools = append(r.Tools, tool)
		}
	}
}

func (f fields) toolChoice(r *host.Request) {
	r.OneCall = !f.is("parallel_tool_calls", true)
	switch choice, isWord := f.get("tool_choice").(string); {
	case !isWord:
		named := f.object("tool_choice")
		r.Only = cmp.Or(named.object("function").text("name"), named.text("name"))
		r.MustCall = r.Only != "" || named.text("type") == "function"
	case choice == "none" || choice == "required":
		r.NoCalls, r.MustCall = choice == "none", choice == "required"
	case choice != "auto":
		f.fail("tool_choice", "must be none, auto, required or a function")
	}
}

// thinking reads a reasoning effort, of which a template knows only on and off.
func thinking(effort string) *bool {
	if effort == "" {
		return nil
	}
	return new(effort != "none" && effort != "minimal")
}

func (f fields) chatRequest() host.Request {
	r := f.generation()
	if f.chat(&r); r.Messages == nil {
		f.fail("messages", "must be a list of at least one message")
	}
	f.toolChoice(&r)
	variables := f.object("chat_template_kwargs")
	r.Thinking = cmp.Or(variables.flag("enable_thinking"), f.flag("enable_thinking"), thinking(f.text("reasoning_effort")))
	for _, member := range variables.values {
		// Anything else could put control tokens, or other messages, in the prompt.
		switch value := member.Value.(type) {
		case bool, int64, float64:
			r.Variables = append(r.Variables, member)
		case string:
			if !plainWord.MatchString(value) {
				variables.fail(member.Key, "may have only letters, digits, spaces and hyphens")
			}
			r.Variables = append(r.Variables, member)
		}
	}
	if top := orZero(f.integer("top_logprobs", 0, host.MaxLogprobs)); f.is("logprobs", false) {
		r.Logprobs = &top
	}
	return r
}

var plainWord = regexp.MustCompile(`^[\w -]{0,64}$`)
