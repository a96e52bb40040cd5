package api

import (
	"cmp"

	"github.com/zenlm/zq/internal/decode"
)

// role reads a message's role. What the model or a tool said is marked as past.
func (f *fields) role() string {
	v := f.get("role")
	v.needed()
	role := v.oneOf("system", "developer", "user", "assistant", "tool", "function")
	if role == "function" {
		role = "tool"
	}
	f.past = role == "assistant" || role == "tool"
	return role
}

// chatMessages reads messages in the form that OpenAI's and Ollama's chats share. It reports whether the last is
// marked to be continued, in the way of DeepSeek and Mistral, or of Moonshot.
func (v field) chatMessages() (messages []decode.Message, unfinished bool) {
	for m := range v.objects() {
		own := decode.Message{Role: m.role()}
		m.get("type").oneOf("message", "text")
		own.Content = m.get("images").imageList() + m.get("content").turnContent("")
		own.Content += m.get("refusal").text()
		own.CallID = m.get("tool_call_id").text()
		own.Name = cmp.Or(m.get("name").text(), m.get("tool_name").text())
		for _, key := range []string{"reasoning_content", "reasoning", "thinking"} {
			if m.has(key) && own.Reasoning == "" {
				own.Reasoning = m.get(key).content("\n")
			}
		}
		for call := range m.get("tool_calls").objects() {
			own.Calls = append(own.Calls, call.chatCall())
		}
		if call := m.get("function_call"); !call.empty() && own.Calls == nil {
			own.Calls = []decode.Call{call.object().functionCall("")}
		}
		unfinished = m.get("prefix", "partial").is(false)
		messages = append(messages, own)
	}
	return messages, unfinished
}

func (f *fields) chatCall() decode.Call {
	id := f.get("id").text()
	if f.get("type").text() != "custom" {
		return f.get("function").object().functionCall(id)
	}
	custom := f.get("custom").object()
	name := custom.get("name").needed()
	return decode.Call{ID: id, Name: name, Arguments: customArguments(custom.get("input").text())}
}

func (f *fields) functionCall(id string) decode.Call {
	return decode.Call{ID: id, Name: f.get("name").needed(), Arguments: f.get("arguments").json()}
}

// chatRequest is a request of OpenAI's chat completions.
type chatRequest struct {
	decode.Request
	tools toolset
	// legacy is set if the tools came as "functions", whose one call is returned as "function_call".
	legacy bool
}

func (f *fields) chat() *chatRequest {
	c := &chatRequest{Request: f.generation()}
	messages := f.get("messages")
	c.Messages, c.Prefill = messages.chatMessages()
	if c.Messages == nil {
		messages.fail("must be a list of at least one message")
	}
	f.continuation(&c.Request)
	f.templateSettings(&c.Request)
	f.get("thinking").object().thinking(&c.Request)
	f.get("reasoning").object().reasoningOptions(&c.Request)

	for definition := range f.get("tools").objects() {
		c.tools.addChat(definition)
	}
	for definition := range f.get("functions").objects() {
		c.tools.addFunction(definition, "parameters", "", "")
		c.legacy = !f.has("tools")
	}
	c.tools.choose(f.get("tool_choice", "function_call"), &c.Request)
	c.OneCall = !f.get("parallel_tool_calls").is(true) || c.legacy
	c.tools.offer(&c.Request)
	return c
}

// continuation reads whether the model goes on from the last message. As at OpenAI, it otherwise begins a new one.
func (f *fields) continuation(r *decode.Request) {
	v := f.get("continue_final_message")
	if v.isText() { // llama-server also lets a client name the part that goes on, which the message itself shows.
		r.Prefill = v.oneOf("auto", "content", "reasoning_content", "none") != "none"
	} else {
		r.Prefill = v.is(r.Prefill)
	}
	if r.Prefill && !endsWithAnswer(r.Messages) {
		v.fail("needs a last message that is the assistant's, and has no calls")
	}
	opens := f.get("add_generation_prompt")
	if r.Prefill && opens.is(false) {
		opens.fail("begins a new message, so the last one cannot be continued as well: set it to false")
	}
	r.NoGenerationPrompt = !r.Prefill && !opens.is(true)
}
