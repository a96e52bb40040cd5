package api

import (
	"cmp"
	"strings"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

// response is a request of OpenAI's Responses API.
type response struct {
	decode.Request
	tools              toolset
	streams, truncates bool
}

func (f *fields) response() *response {
	r := &response{Request: f.generation()}
	r.streams = f.get("stream").is(false)
	f.get("stream_options").object().get("include_usage").flag() // Every stream ends with it.
	r.truncates = f.get("truncation").oneOf("auto", "disabled") == "auto"
	if v := f.get("prompt"); v.given() {
		v.refuse("this server stores no prompts: send the text as instructions")
	}
	if instructions := f.get("instructions").text(); instructions != "" {
		r.Messages = []decode.Message{{Role: "system", Content: instructions}}
	}
	f.templateSettings(&r.Request)
	r.readText(f.get("text").object())
	r.addTools(f.get("tools"))

	// The input may change the effort, so that is read first. What is said of past reasoning needs the input.
	reasoning := f.get("reasoning").object()
	reasoning.get("effort").effort(&r.Request)
	input := f.get("input")
	if input.isText() {
		r.Messages = append(r.Messages, decode.Message{Role: "user", Content: input.text()})
	} else {
		r.addItems(input)
	}
	if r.Messages == nil {
		input.fail("is missing")
	}
	if reasoning.get("context").oneOf("auto", "all_turns", "current_turn") == "current_turn" {
		forgetReasoning(r.Messages, 0)
	}
	f.continuation(&r.Request)

	r.tools.choose(f.get("tool_choice"), &r.Request)
	r.OneCall = !f.get("parallel_tool_calls").is(true)
	r.tools.offer(&r.Request)
	if top := f.get("top_logprobs").integer(0, host.MaxLogprobs); orZero(top) > 0 {
		r.Logprobs = top
	}
	for _, wanted := range f.get("include").texts() { // The others are of items that no response here has.
		if wanted == "message.output_text.logprobs" {
			r.Logprobs = new(orZero(r.Logprobs))
		}
	}
	cache := f.get("prompt_cache_options").object()
	r.PromptOnly = cache.get("prewarm").is(false) || r.PromptOnly
	cache.dismiss()
	return r
}

func (r *response) readText(text *fields) {
	text.get("format").format(&r.Request)
	text.get("verbosity").variable(&r.Request, "verbosity")
}

func (r *response) addTools(v field) {
	for definition := range v.objects() {
		r.tools.addOpenAI(definition, "", "")
	}
}

// addItems joins the items of each turn of the assistant, which are its reasoning, its text and its calls.
func (r *response) addItems(input field) {
	var thoughts []string
	think := func() {
		if thoughts != nil {
			r.Messages = append(r.Messages, decode.Message{Role: "assistant", Reasoning: strings.Join(thoughts, "")})
			thoughts = nil
		}
	}
	for item := range input.objects() {
		if item.get("type").text() != "reasoning" {
			think()
			r.addItem(item)
			continue
		}
		item.past = true
		thoughts = append(thoughts, cmp.Or(item.get("content").content(""), item.get("summary").content("\n")))
	}
	think()
}

// turn returns the assistant's message that is to take its next text or call.
func (r *response) turn(forCall bool) *decode.Message {
	if last := len(r.Messages) - 1; last >= 0 && r.Messages[last].Role == "assistant" {
		if m := &r.Messages[last]; forCall || m.Content == "" && m.Calls == nil {
			return m
		}
	}
	r.Messages = append(r.Messages, decode.Message{Role: "assistant"})
	return &r.Messages[len(r.Messages)-1]
}

// argumentKeys say where a call of each built-in kind of tool has what the model sees as its arguments.
var argumentKeys = map[string]string{
	"shell": "action", "local_shell": "action", "apply_patch": "operation", "tool_search": "arguments",
}

func (r *response) addItem(f *fields) {
	v := f.get("type")
	switch kind := v.text(); kind {
	case "", "message":
		role := f.role()
		if role == "assistant" {
			r.turn(false).Content = f.get("content").content("")
		} else {
			r.Messages = append(r.Messages, decode.Message{Role: role, Content: f.get("content").turnContent("\n")})
		}
	case "function_call":
		r.addCall(f, r.calledName(f), f.get("arguments").json())
	case "custom_tool_call":
		r.addCall(f, r.calledName(f), customArguments(f.get("input").text()))
	case "shell_call", "local_shell_call", "apply_patch_call", "tool_search_call":
		name := strings.TrimSuffix(kind, "_call")
		r.addCall(f, name, f.get(argumentKeys[name]).json())
	case "function_call_output", "custom_tool_call_output", "local_shell_call_output":
		f.past = true
		r.addResult(f, f.get("output").turnContent("\n"))
	case "shell_call_output":
		r.addResult(f, f.get("output").json())
	case "apply_patch_call_output":
		r.addResult(f, strings.TrimSpace(f.get("status").text()+"\n"+f.get("output").text()))
	case "tool_search_output":
		r.addResult(f, r.addFound(f.get("tools")))
	case "mcp_call":
		r.addCall(f, f.get("name").needed(), f.get("arguments").json())
		r.addResult(f, cmp.Or(f.get("output").text(), f.get("error").json()))
	case "additional_tools":
		f.get("role").oneOf("developer", "system")
		r.addTools(f.get("tools"))
	case "configuration_update":
		r.update(f)
	case "current_time_reminder":
		now := "The time is now " + f.get("current_time").text() + "."
		r.Messages = append(r.Messages, decode.Message{Role: "system", Content: now})
	case "web_search_call", "file_search_call", "code_interpreter_call", "clock_call", "clock_call_output",
		"mcp_list_tools", "mcp_approval_request", "mcp_approval_response":
		// The work of a hosted tool, in a conversation that began elsewhere. The message after it has what came of it.
		v.ignore()
		f.members = nil
	case "item_reference", "compaction":
		v.fail("is %s, which stands for items that this server does not have: send those, with store false", kind)
	default:
		v.fail("is %.60q, a kind of item that this server cannot show the model", kind)
	}
}

func (r *response) calledName(f *fields) string {
	return r.tools.shownName(toolName{f.get("namespace").text(), f.get("name").needed()})
}

func (f *fields) callID() string { return cmp.Or(f.get("call_id").text(), f.get("id").text()) }

func (r *response) addCall(f *fields, name, arguments string) {
	f.past = true
	m := r.turn(true)
	m.Calls = append(m.Calls, decode.Call{ID: f.callID(), Name: name, Arguments: arguments})
}

func (r *response) addResult(f *fields, content string) {
	f.past = true
	r.Messages = append(r.Messages, decode.Message{Role: "tool", CallID: f.callID(), Content: content})
}

// addFound offers the tools that a search found, and returns its result for the model.
func (r *response) addFound(v field) string {
	known := map[*tool]bool{}
	for _, t := range r.tools.tools {
		known[t] = true
	}
	r.addTools(v)
	names := []string{}
	for _, t := range r.tools.tools {
		if !known[t] {
			t.hidden = false
			names = append(names, t.Name)
		}
	}
	return "These tools were found: " + encode(names)
}

// update reads an item that changes the settings from there on.
func (r *response) update(f *fields) {
	f.get("reasoning").object().get("effort").effort(&r.Request)
	text := f.get("text").object()
	if text.has("format") {
		r.Schema, r.ConstraintField = nil, ""
	}
	r.readText(text)
	changes := f.get("tools").object()
	if changes.has("replace") {
		for _, t := range r.tools.tools {
			t.hidden = true
		}
	}
	for reference := range changes.get("remove").objects() {
		r.tools.show(reference, false)
	}
	for _, key := range []string{"replace", "add"} {
		for entry := range changes.get(key).objects() {
			if entry.has("definition") {
				r.tools.addOpenAI(entry.get("definition").object(), "", "")
			} else {
				r.tools.show(entry.get("reference").object(), true)
			}
		}
	}
}

// show reveals or hides the tool, or the namespace of tools, that a reference names.
func (s *toolset) show(reference *fields, shown bool) {
	kind := reference.get("type").oneOf("function", "custom", "namespace", "tool_reference")
	name := toolName{reference.get("namespace").text(), reference.get("name").needed()}
	for _, t := range s.tools {
		if kind == "namespace" && t.namespace == name.name || kind != "namespace" && t.toolName == name {
			t.hidden = !shown
		}
	}
}
