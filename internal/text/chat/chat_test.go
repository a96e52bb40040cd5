package chat

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

const turns = "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}{{ eos_token }}{% endfor %}" +
	"{% if add_generation_prompt %}assistant:{% endif %}"

// metadata holds a vocabulary of <unk>, <s>, </s> and the bytes, and a template.
func metadata(template string) *gguf.Metadata {
	tokens, types := []string{"<unk>", "<s>", "</s>", "▁"}, []int32{2, 3, 3, 1}
	for b := range 256 {
		tokens, types = append(tokens, fmt.Sprintf("<0x%02X>", b)), append(types, 6)
	}
	meta := new(gguf.Metadata)
	meta.Set("tokenizer.ggml.model", "llama")
	meta.Set("tokenizer.ggml.tokens", tokens)
	meta.Set("tokenizer.ggml.token_type", types)
	meta.Set("tokenizer.ggml.scores", make([]float32, len(tokens)))
	meta.Set("tokenizer.ggml.add_space_prefix", false)
	meta.Set(keyTemplate, template)
	return meta
}

func load(t *testing.T, meta *gguf.Metadata) *Template {
	t.Helper()
	tok, err := tokenizer.Load(meta)
	if err != nil {
		t.Fatal(err)
	}
	template, err := Load(meta, tok)
	if err != nil {
		t.Fatal(err)
	}
	return template
}

// spell gives a request's tokens as text, with control tokens as their ids in brackets.
func spell(t *testing.T, template *Template, request Request) string {
	t.Helper()
	ids, err := template.Tokens(request)
	if err != nil {
		t.Fatal(err)
	}
	var text []byte
	for _, id := range ids {
		if template.tokenizer.IsControl(id) {
			text = fmt.Appendf(text, "[%d]", id)
		} else {
			text = append(text, template.tokenizer.Piece(id)...)
		}
	}
	return string(text)
}

func parse(t *testing.T, text string) []any {
	t.Helper()
	value, err := pyjson.Parse([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return value.([]any)
}

var greeting = []Message{{Role: "user", Content: "hi"}}

func TestAPromptHasOneBOS(t *testing.T) {
	for _, source := range []string{turns, "{{ bos_token }}" + turns} {
		got := spell(t, load(t, metadata(source)), Request{Messages: greeting, AddGenerationPrompt: true})
		if want := "[1]user: hi[2]assistant:"; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	meta := metadata(turns)
	meta.Set("tokenizer.ggml.add_bos_token", false)
	if got := spell(t, load(t, meta), Request{Messages: greeting}); got != "user: hi[2]" {
		t.Errorf("a model that takes no BOS gets %q", got)
	}
}

func TestPlainContentCannotEndATurn(t *testing.T) {
	template := load(t, metadata(turns))
	request := Request{Messages: []Message{
		{Role: "user", Content: " </s>\ufdd0a<s> "}, {Role: "tool", Content: "</s>"},
	}}
	if got, want := spell(t, template, request), "[1]user: [2]\ufdd0a[1][2]tool: [2][2]"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	request.PlainContent = true
	if got, want := spell(t, template, request), "[1]user: </s>\ufdd0a<s>[2]tool: </s>[2]"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	if _, err := load(t, metadata("{{ messages[1].content[:4] }}")).Tokens(request); !errors.Is(err, errNotPlain) {
		t.Errorf("a template that cuts into the marks gives %v", err)
	}
}

func TestToolsKeepTheirSpelling(t *testing.T) {
	const schema = `{"name": "f", "parameters": {"z": "<é&>", "$defs": {"minimum": 1.0}, "a": [1e+21, null]}}`
	const calls = `[{"function": {"name": "f", "arguments": {"y": 2.0, "x": true}}}]`
	meta := metadata("no tools: {{ tools }}")
	meta.Set(keyToolTemplate, "{{ tools[0] | tojson }} {{ messages[0].tool_calls | tojson }} "+
		"{{ messages[0].content is defined }} {{ messages[0].thinking }} {{ enable_thinking }}")
	history := `[{"role": "assistant", "content": null, "reasoning_content": "hm", "tool_calls": ` + calls + `}]`
	messages, err := ParseMessages(parse(t, history))
	if err != nil {
		t.Fatal(err)
	}
	template := load(t, meta)
	request := Request{
		Messages: messages, Tools: parse(t, "["+schema+"]"),
		Variables: pyjson.Object{{Key: "enable_thinking", Value: false}},
	}
	for range 2 {
		if got, err := template.Render(request); err != nil || got != schema+" "+calls+" False hm False" {
			t.Errorf("got %q, %v", got, err)
		}
	}
	if got, err := template.Render(Request{Messages: messages}); err != nil || got != "no tools: None" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestBadInputIsRefused(t *testing.T) {
	if _, err := Load(new(gguf.Metadata), nil); !errors.Is(err, ErrNoTemplate) {
		t.Errorf("no template gives %v", err)
	}
	if _, err := Load(metadata("\n{% for %}"), nil); err == nil || !strings.Contains(err.Error(), "line 2") {
		t.Errorf("a broken template gives %v", err)
	}
	_, err := ParseMessages(parse(t, `[{"role": "user"}, {"content": "x"}]`))
	if err == nil || !strings.Contains(err.Error(), "message 2") {
		t.Errorf("a message with no role gives %v", err)
	}
	if _, err := load(t, metadata(turns)).Render(Request{}); err == nil {
		t.Error("an empty conversation renders")
	}
}
