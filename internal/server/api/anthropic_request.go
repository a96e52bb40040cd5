package api

import (
	"cmp"
	"encoding/base64"
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/text/chat"
)

// conversation is a request of Anthropic's Messages API.
type conversation struct {
	decode.Request
	tools   toolset
	streams bool
	// sealed hides the reasoning in the signature of its block.
	sealed bool
	// clearing, if not nil, drops the results of old calls.
	clearing *clearing
	// passing has the places of the system's messages that hold only until the user's next.
	passing []int
}

func (f *fields) conversation() *conversation {
	c := &conversation{Request: f.generation()}
	c.streams = f.get("stream").is(false)
	if system := f.get("system").content("\n"); system != "" {
		c.Messages = []decode.Message{{Role: "system", Content: system}}
	}
	for definition := range f.get("tools").objects() {
		c.addTool(definition)
	}
	output := f.get("output_config").object()
	output.get("effort").level(&c.Request)
	output.get("format").format(&c.Request)
	f.get("output_format").format(&c.Request)

	messages := f.get("messages")
	if messages.empty() {
		messages.fail("must be a list of at least one message")
	}
	for m := range messages.objects() {
		c.addMessage(m)
	}
	c.Prefill = endsWithAnswer(c.Messages)
	for edit := range f.get("context_management").object().get("edits").objects() {
		c.addEdit(edit)
	}

	f.templateSettings(&c.Request)
	thinking := f.get("thinking").object()
	thinking.thinking(&c.Request)
	c.Thinking = cmp.Or(c.Thinking, new(false))
	c.sealed = thinking.get("display").oneOf("summarized", "omitted", "updates", "titles") == "omitted"
	c.choose(f.get("tool_choice").object())
	return c
}

func (c *conversation) choose(choice *fields) {
	kind := choice.get("type").oneOf("auto", "any", "tool", "none")
	c.MustCall, c.NoCalls = kind == "any" || kind == "tool", kind == "none"
	c.OneCall = choice.get("disable_parallel_tool_use").is(false)
	if kind == "tool" {
		c.Only = choice.get("name").needed()
		t := c.tools.called(c.Only)
		if t.Name == "" {
			choice.get("name").fail("is %.60q, which is not among the tools that this server can offer", c.Only)
		}
		t.hidden = false
	}
	c.tools.offer(&c.Request)
}

var dated = regexp.MustCompile(`_\d{8}$`)

func (c *conversation) addTool(f *fields) {
	kind := dated.ReplaceAllString(f.get("type").text(), "")
	switch kind {
	case "", "custom":
		c.tools.addFunction(f, "input_schema", "", "")
	case "bash", "text_editor", "memory", "wait":
		description := builtins[kind].description
		if limit := f.get("max_characters"); limit.integer(0, unbounded) != nil {
			description += " A view is cut at " + limit.raw + " characters."
		}
		if limit := f.get("max_wait_seconds"); limit.integer(0, unbounded) != nil {
			description += " It waits " + limit.raw + " seconds at most."
		}
		c.tools.add(f, "function", toolName{name: f.get("name").toolName()}, description, builtins[kind].schema())
	case "tool_search_tool_bm25", "tool_search_tool_regex":
		c.tools.searched = true
		f.dismiss()
	default:
		c.tools.addHosted(f)
	}
}

// addMessage makes a message of each tool's result, and one of the rest.
func (c *conversation) addMessage(f *fields) {
	own := decode.Message{Role: f.role()}
	f.get("output_config").object().get("effort").level(&c.Request)
	if own.Role == "user" {
		for _, place := range slices.Backward(c.passing) {
			c.Messages = slices.Delete(c.Messages, place, place+1)
		}
		c.passing = nil
	}
	var texts, thoughts []string
	content := f.get("content")
	if !content.isList() {
		texts = []string{content.text()}
		content.raw = ""
	}
	for block := range content.objects() {
		switch kind := block.get("type"); kind.text() {
		case "thinking", "redacted_thinking":
			thoughts = append(thoughts, block.thought())
		case "tool_use":
			block.past = true
			call := decode.Call{
				ID:        block.get("id").text(),
				Name:      block.get("name").needed(),
				Arguments: block.get("input").json(),
			}
			own.Calls = append(own.Calls, call)
		case "tool_result":
			c.Messages = append(c.Messages, c.result(block))
		case "tool_addition", "tool_removal":
			c.changeTool(block.get("tool").object(), kind.text() == "tool_addition")
		case "compaction":
			block.past = true
			texts = append(texts, block.get("content").needed())
		default:
			if hostedBlock.MatchString(kind.text()) {
				kind.ignore()
				block.members = nil
			} else {
				texts = append(texts, block.partOrImage())
			}
		}
	}
	own.Content, own.Reasoning = chat.JoinParts(texts, "\n"), strings.Join(thoughts, "")
	passes := f.get("clear_at").oneOf("next_user_message", "never") == "next_user_message"
	if texts == nil && thoughts == nil && own.Calls == nil && !content.empty() {
		return
	}
	if passes {
		c.passing = append(c.passing, len(c.Messages))
	}
	c.Messages = append(c.Messages, own)
}

// hostedBlock matches the work of a hosted tool, in a conversation that began elsewhere. The text after it has
// what came of it.
var hostedBlock = regexp.MustCompile(`^(\w+_tool_(use|result|listing)|fallback)$`)

// signature stands where Anthropic signs a block of thinking. Clients only send it back, so reasoning that is
// not to be displayed can follow it, in base64.
const signature = "zq"

func seal(reasoning string) string {
	return signature + ":" + base64.StdEncoding.EncodeToString([]byte(reasoning))
}

func (f *fields) thought() string {
	f.past = true
	shown := f.get("thinking").text()
	encoded, sealed := strings.CutPrefix(f.get("signature").text(), signature+":")
	hidden, err := base64.StdEncoding.DecodeString(encoded)
	if shown != "" || !sealed || err != nil {
		return shown
	}
	return strings.ToValidUTF8(string(hidden), "")
}

// result reads a tool's result. A template has no mark for a call that failed or goes on, so the text says that.
func (c *conversation) result(f *fields) decode.Message {
	f.past = true
	var texts []string
	if content := f.get("content"); !content.isList() {
		texts = []string{content.text()}
	} else {
		for block := range content.objects() {
			texts = append(texts, c.resultPart(block))
		}
	}
	text := chat.JoinParts(texts, "\n")
	if status := f.get("status").text(); f.get("is_error").is(false) || status == "failed" {
		text = "The call failed: " + text
	} else if status == "running" {
		text = "The call is still running: " + text
	}
	return decode.Message{Role: "tool", CallID: f.get("tool_use_id").text(), Content: text}
}

func (c *conversation) resultPart(f *fields) string {
	if f.get("type").text() != "tool_reference" {
		return f.partOrImage()
	}
	name := f.get("tool_name").needed()
	c.tools.called(name).hidden = false
	return "The tool " + name + " can now be called."
}

func (c *conversation) changeTool(f *fields, added bool) {
	if added && f.get("type").text() == "tool_definition" {
		c.addTool(f.get("definition").object())
	} else {
		c.tools.show(f, added)
	}
}
