package api

import (
	"cmp"
	"regexp"
	"slices"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode"
)

// templateSettings reads what llama-server and vLLM let a chat tell the template, and the parser of reasoning.
func (f *fields) templateSettings(r *decode.Request) {
	f.get("reasoning_effort").effort(r)
	f.get("verbosity").variable(r, "verbosity")
	r.Thinking = cmp.Or(f.get("enable_thinking").flag(), r.Thinking)
	variables := f.get("chat_template_kwargs").object()
	r.Thinking = cmp.Or(variables.get("enable_thinking").flag(), r.Thinking)
	for _, m := range variables.members {
		if !m.read {
			variables.get(m.key).variable(r, m.key)
		}
	}
	r.RawReasoning = f.get("reasoning_format").oneOf("auto", "deepseek", "none") == "none"
	f.get("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget").budget(r)
	r.ReasoningBudgetMessage = f.get("reasoning_budget_message").text()
}

var plainWord = regexp.MustCompile(`^[\w -]{0,64}$`)

// variable sets a variable of the chat template. Anything but a number or a few words could put control tokens, or
// other messages, in the prompt.
func (v field) variable(r *decode.Request, name string) {
	if !v.given() {
		return
	}
	if v.isList() || v.isObject() || v.isText() && !plainWord.MatchString(v.text()) {
		v.fail("must be true, false, a number, or up to 64 letters, digits, spaces and hyphens")
		return
	}
	r.Variables = slices.DeleteFunc(r.Variables, func(m pyjson.Member) bool { return m.Key == name })
	r.Variables = append(r.Variables, pyjson.Member{Key: name, Value: v.parsed()})
}

// effort turns reasoning on or off, and gives the level to the templates that have levels.
func (v field) effort(r *decode.Request) {
	if level := v.text(); level == "none" || level == "minimal" {
		r.Thinking, r.Effort = new(false), ""
	} else if level != "" {
		r.Thinking = new(true)
		v.level(r)
	}
}

// level is for Anthropic's effort, which does not turn reasoning on.
func (v field) level(r *decode.Request) {
	if level := v.text(); level != "" && v.must(plainWord.MatchString(level), "a word such as low or high") {
		r.Effort = level
	}
}

// budget limits the tokens of reasoning. -1 is no limit.
func (v field) budget(r *decode.Request) {
	if tokens := v.integer(-1, unbounded); tokens != nil && *tokens >= 0 {
		r.ReasoningBudget = tokens
	}
}

// thinking reads Anthropic's object of that name, which DeepSeek's clients send with a chat too.
func (f *fields) thinking(r *decode.Request) {
	if kind := f.get("type").oneOf("enabled", "adaptive", "between_tools", "disabled"); kind != "" {
		r.Thinking = new(kind != "disabled")
	}
	f.get("budget_tokens").budget(r)
}

// reasoningOptions reads the Responses API's object "reasoning", with what OpenRouter's clients add to it in a chat.
func (f *fields) reasoningOptions(r *decode.Request) {
	f.get("effort").effort(r)
	r.Thinking = cmp.Or(f.get("enabled").flag(), r.Thinking)
	f.get("max_tokens").budget(r)
	if f.get("context").oneOf("auto", "all_turns", "current_turn") == "current_turn" {
		forgetReasoning(r.Messages, 0)
	}
}

// forgetReasoning keeps only the reasoning since the user's last message, and that of so many turns before it.
func forgetReasoning(messages []decode.Message, turns int) {
	for i := len(messages) - 1; i >= 0; i-- {
		if messages[i].Role == "user" {
			turns--
		}
		if turns < 0 {
			messages[i].Reasoning = ""
		}
	}
}

// endsWithAnswer reports whether the last message is the assistant's, and could go on.
func endsWithAnswer(messages []decode.Message) bool {
	last := len(messages) - 1
	return last >= 0 && messages[last].Role == "assistant" && messages[last].Calls == nil
}
