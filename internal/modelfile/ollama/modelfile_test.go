package ollama

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"text/template"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// model has a vocabulary of the bytes, with a control token for each <|word|> of its template.
func model(jinja string) *gguf.Metadata {
	tags := regexp.MustCompile(`<[|｜][^<>\s]*[|｜]>`).FindAllString(jinja, -1)
	tokens := append([]string{"<unk>", "<s>", "</s>"}, slices.Compact(slices.Sorted(slices.Values(tags)))...)
	types := append([]int32{2}, slices.Repeat([]int32{3}, len(tokens)-1)...)
	for b := range 256 {
		tokens, types = append(tokens, fmt.Sprintf("<0x%02X>", b)), append(types, 6)
	}
	meta := new(gguf.Metadata)
	meta.Set("general.architecture", "llama")
	meta.Set("tokenizer.ggml.model", "llama")
	meta.Set("tokenizer.ggml.tokens", tokens)
	meta.Set("tokenizer.ggml.token_type", types)
	meta.Set("tokenizer.ggml.scores", make([]float32, len(tokens)))
	meta.Set("tokenizer.chat_template", jinja)
	return meta
}

const reasoner = `{{ bos_token }}<|system|>On {{ strftime_now("%d %b %Y") }}, with """ and {{ "{{" }}.` +
	`{% if messages[0].role == 'system' %} {{ messages[0].content }}{% endif %}` +
	`{% if tools %} Tools:{% for t in tools %} {{ t.function | tojson }};{% endfor %}{% endif %}<|end|>` +
	`{% for m in messages if m.role != 'system' %}<|{{ m.role }}|>` +
	`{% if m.reasoning_content and m.tool_calls %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}` +
	`{% for c in m.tool_calls or [] %}<use>{"name": "{{ c.function.name }}", "arguments": ` +
	`{{ c.function.arguments | tojson }}}</use>{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}` +
	`<|assistant|><think>{% if enable_thinking is false %}</think>{% endif %}{% endif %}`

func TestTheTemplateHasToolsReasoningAndTheDate(t *testing.T) {
	meta := model(reasoner)
	meta.Set("general.sampling.temp", float32(0.6))
	m := Write("m.gguf", meta)
	pieces := strings.Split(m.Text, `"""`)
	if !m.Tools || !m.Thinks || m.Losses != nil || len(pieces) != 3 {
		t.Fatalf("got %+v", m)
	}
	for _, line := range []string{`stop "<|end|>"`, "temperature 0.6", "repeat_penalty 1"} {
		if !strings.Contains(pieces[2], "PARAMETER "+line+"\n") {
			t.Errorf("%s lacks %s", pieces[2], line)
		}
	}
	compiled := template.Must(template.New("").Funcs(template.FuncMap{
		"currentDate": func() string { return "2031-03-09" },
		"json":        func(v any) string { text, _ := json.Marshal(v); return string(text) },
	}).Parse(pieces[1]))
	message := func(role, content, thought string, calls ...object) object {
		return object{"Role": role, "Content": content, "Thinking": thought, "ToolCalls": calls, "ToolName": ""}
	}
	function := object{"Function": object{
		"Name": "add", "Description": `Adds "x"`, "Parameters": object{}, "Arguments": object{"x": 1},
	}}
	var got strings.Builder
	testenv.Must(t, compiled.Execute(&got, object{
		"System": "Be brief.", "Tools": []object{function}, "IsThinkSet": true, "Think": true,
		"Messages": []object{
			message("system", "Be brief.", ""), message("user", "Hi", ""), message("assistant", "Hello", "old"),
			message("user", "Add", ""), message("assistant", "", "new", function, function),
			message("tool", "2", ""), message("tool", "3", ""),
		},
	}))
	const use = `<use>{"name": "add", "arguments": {"x":1}}</use>`
	want := `<|system|>On 09 Mar 2031, with """ and {{. Be brief. ` +
		`Tools: {"name": "add", "description": "Adds \"x\"", "parameters": {}};<|end|>` +
		`<|user|>Hi<|end|><|assistant|>Hello<|end|><|user|>Add<|end|><|assistant|><think>new</think>` + use + use +
		`<|end|><|tool|>2<|end|><|tool|>3<|end|><|assistant|><think>`
	if got.String() != want {
		t.Errorf("got  %s\nwant %s", got.String(), want)
	}
}

func TestWhatCannotBeTranslatedIsNamed(t *testing.T) {
	byField := strings.Replace(reasoner, "{{ t.function | tojson }}",
		"{{ t.function.name }}({{ t.function.parameters.properties | join(', ') }})", 1)
	m := Write("m.gguf", model(byField))
	if m.Tools || len(m.Losses) != 1 || strings.Contains(m.Text, ".Tools") || !strings.Contains(m.Text, "TEMPLATE") {
		t.Errorf("got %+v", m)
	}
}

func TestMostRealTemplatesAreTranslated(t *testing.T) {
	source := os.Getenv("ZQ_TEST_LLAMA_SOURCE")
	if source == "" {
		t.Skip("real templates are outside data: set ZQ_TEST_LLAMA_SOURCE to a checkout of llama.cpp")
	}
	paths, _ := filepath.Glob(filepath.Join(source, "models", "templates", "*.jinja"))
	var exact, tools, thinking int
	for _, path := range paths {
		m := Write("m.gguf", model(string(testenv.ReadFile(t, path))))
		t.Logf("%s: tools %t, thinking %t, %d bytes, %q", filepath.Base(path), m.Tools, m.Thinks, len(m.Text), m.Losses)
		count := func(n *int, holds bool) {
			if holds {
				*n++
			}
		}
		count(&exact, !strings.Contains(fmt.Sprint(m.Losses), "own template") && strings.Contains(m.Text, "TEMPLATE"))
		count(&tools, m.Tools)
		count(&thinking, m.Thinks)
	}
	t.Logf("of %d templates, %d give the same prompts, %d have tools and %d think", len(paths), exact, tools, thinking)
	if exact < len(paths)*9/10 || tools < len(paths)/4 {
		t.Error("those are too few")
	}
}
