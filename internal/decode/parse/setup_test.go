package parse

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// withCalls makes a template from the way that it prints a call c, with the name n and the arguments a.
func withCalls(start, call, between, end string) string {
	return `{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}<|{{ m.role }}|>` +
		`{% if m.reasoning_content %}<ponder>{{ m.reasoning_content }}</ponder>{% endif %}{{ m.content }}` +
		`{% if m.tool_calls %}` + start +
		`{% for c in m.tool_calls %}{% set n, a = c.function.name, c.function.arguments %}` +
		call + `{% if not loop.last %}` + between + `{% endif %}{% endfor %}` + end + `{% endif %}<|end|>{% endfor %}` +
		`{% if add_generation_prompt %}<|assistant|>{% if enable_thinking %}<ponder>{% endif %}{% endif %}`
}

func eachArgument(argument, between string) string {
	return `{% for k, v in a.items() %}` + argument + `{% if not loop.last %}` + between + `{% endif %}{% endfor %}`
}

const (
	textOrJSON = `{{ v if v is string else v | tojson }}`
	newline    = `{{ '\n' }}`
	// plain knows no tools, and wants the roles by turns.
	plain = `{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}` +
		`{{ raise_exception('by turns') }}{% endif %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>`
)

// styles has a template for each way to write calls. Their markers are made up, so only learning can find them.
var styles = map[string]string{
	"envelope": withCalls("", `<use>{"name": "{{ n }}", "arguments": {{ a | tojson }}}</use>`, newline, ""),
	"bare":     withCalls("", `{"name": "{{ n }}", "parameters": {{ a | tojson }}}`, "; ", ""),
	"list":     withCalls("[USE][", `{{ {'tool': n, 'input': a, 'id': c.id} | tojson }}`, ", ", "]"),
	"sorted":   withCalls("<use>", `{{ {'name': n, 'args': a} | tojson(sort_keys=true) }}`, newline, "</use>"),
	"named":    withCalls("<|uses|>", `<|use|>f.{{ n }}:{{ loop.index0 }}<|with|>{{ a | tojson }}`, "", "<|wait|>"),
	"by id":    withCalls("", `<|use|>{{ c.id }}<|with|>{{ a | tojson }}`, "", ""),
	"as text":  withCalls("", `{{ '<use ' + n + '>' + a }}</use>`, "", ""),
	"tagged": withCalls("", `<use={{ n }}>`+newline+
		eachArgument(`<arg={{ k }}>{{ '\n' ~ v }}`+newline+`</arg>`+newline, "")+`</use>`, newline, ""),
	"paired": withCalls("<uses>", `<use>{{ n }}`+eachArgument(`<k>{{ k }}</k><v>`+textOrJSON+`</v>`, "")+`</use>`,
		"", "</uses>"),
	"typed": withCalls("", `<use name="{{ n }}">`+eachArgument(
		`<arg name="{{ k }}" type="{{ 'text' if v is string else 'map' if v is mapping else 'other' }}">`+
			textOrJSON+`</arg>`, "")+`</use>`, "", ""),
	"wrapped": withCalls("", `<use name="{{ n }}">`+eachArgument(`<arg name="{{ k }}">`+
		`{% if v is string and '<' in v %}<![CDATA[{{ v }}]]>{% else %}{{ v }}{% endif %}</arg>`, "")+`</use>`, "", ""),
	"python": withCalls("<|uses|>[", `{{ n }}(`+eachArgument(`{{ k }}={{ v | tojson }}`, ", ")+`)`,
		", ", "]<|used|>"),
	"unquoted": withCalls("<|uses|>[",
		`{{ n }}(`+eachArgument(`{{ k }}={{ "'" ~ v ~ "'" if v is string else v }}`, ", ")+`)`,
		", ", "]<|used|>"),
	"quoted": `{% macro x(v) %}{% if v is string %}<|q|>{{ v }}<|q|>` +
		`{% elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ x(v[k]) }}` +
		`{{ '' if loop.last else ',' }}{% endfor %}}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}` +
		withCalls("", `<|use|>{{ n }}{{ x(a) }}<|used|>`, "", ""),
	"elements": `{% macro x(v) %}{% if v is mapping %}{% for k in v %}§<{{ k }}>{{ x(v[k]) }}§</{{ k }}>{% endfor %}` +
		`{% elif v is sequence and v is not string %}{% for i in v %}§<item>{{ x(i) }}§</item>{% endfor %}` +
		`{% else %}` + textOrJSON +
		`{% endif %}{% endmacro %}` + withCalls("", `§<use name="{{ n }}">{{ x(a) }}§</use>`, "", ""),
	// Here the end of reasoning, and a call after content, begin with the same text.
	"recipients": `{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}` +
		`{% if m.reasoning_content %} to=self<|message|>{{ m.reasoning_content }}` +
		`<|next|><|start|>assistant{% endif %}` +
		`{% if m.content %} to=user<|message|>{{ m.content }}{% endif %}{% for c in m.tool_calls or [] %}` +
		`{% if m.content or not loop.first %}<|next|><|start|>assistant{% endif %}` +
		` to={{ c.function.name }}<|message|>` +
		`<use>{{ c.function.arguments | tojson }}</use>{% endfor %}<|end|>{% endfor %}` +
		`{% if add_generation_prompt %}<|start|>assistant{% endif %}`,
	"channels": `{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}` +
		`{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}` +
		`<|start|>{{ m.role }}` +
		`{% if m.tool_calls %} to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>` +
		`{{ m.tool_calls[0].function.arguments | tojson }}<|wait|>` +
		`{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}{{ eos_token }}` +
		`{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}` +
		`{% if add_generation_prompt %}<|start|>assistant{% endif %}`,
}

// learn makes a vocabulary of the bytes, with a control token for each <|word|> of the template and any others.
func learn(t testenv.Failer, template string, controls ...string) *Format {
	t.Helper()
	tokens := append([]string{"<unk>", "<s>", "<|eos|>", "<|end|>"}, controls...)
	for _, tag := range anyTag.FindAllString(template, -1) {
		if strings.HasPrefix(tag, "<|") && !slices.Contains(tokens, tag) {
			tokens = append(tokens, tag)
		}
	}
	types := append([]int32{2}, slices.Repeat([]int32{3}, len(tokens)-1)...)
	tokens, types = append(tokens, "▁"), append(types, 1)
	for b := range 256 {
		tokens, types = append(tokens, fmt.Sprintf("<0x%02X>", b)), append(types, 6)
	}
	meta := new(gguf.Metadata)
	meta.Set("tokenizer.ggml.model", "llama")
	meta.Set("tokenizer.ggml.tokens", tokens)
	meta.Set("tokenizer.ggml.token_type", types)
	meta.Set("tokenizer.ggml.scores", make([]float32, len(tokens)))
	meta.Set("tokenizer.ggml.add_space_prefix", false)
	meta.Set("tokenizer.chat_template", template)
	vocabulary, err := tokenizer.Load(meta)
	testenv.Must(t, err)
	loaded, err := chat.Load(meta, vocabulary)
	testenv.Must(t, err)
	return Learn(loaded)
}

var learned sync.Map

// style returns the format of one of the styles, or of the plain template.
func style(t testenv.Failer, name string) *Format {
	if f, ok := learned.Load(name); ok {
		return f.(*Format)
	}
	f := learn(t, cmp.Or(styles[name], plain))
	learned.Store(name, f)
	return f
}

func parse(text string) any {
	value, err := pyjson.Parse([]byte(text))
	if err != nil {
		panic(err)
	}
	return value
}

var tools = []Tool{
	NewTool("f", "", parse(`{"type": "object", "properties": {"s": {"type": "string"}, "n": {"type": "integer"},
		"b": {"type": "boolean"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
		"r": {"$ref": "#/$defs/r"},
		"list": {"type": "array", "items": {"type": "string"}}},
		"$defs": {"r": {"type": "object", "properties": {"r": {"$ref": "#/$defs/r"}, "s": {"enum": ["1", "2"]}}}}}`)),
	NewTool("f2", "", nil),
}

var ask = []Message{{Role: "user", Content: "Go."}}

func render(t testenv.Failer, f *Format, r Request) *Prompt {
	t.Helper()
	if r.Messages == nil {
		r.Messages = ask
	}
	prompt, err := f.Render(r)
	testenv.Must(t, err)
	return prompt
}

// spoken returns what the template prints for a turn of the assistant, up to the token that ends it.
func spoken(t testenv.Failer, f *Format, m Message) string {
	t.Helper()
	m.Role = "assistant"
	before := render(t, f, Request{Tools: tools}).Text
	after := render(t, f, Request{Messages: append(ask[:1:1], m), Tools: tools, NoOpening: true}).Text
	text := strings.TrimPrefix(after, before)
	for id := range int32(f.template.Tokenizer().Size()) {
		if f.Ends(id) {
			text, _, _ = strings.Cut(text, string(f.template.Tokenizer().Piece(id)))
		}
	}
	return text
}

// read gives a text to a parser so many bytes at a time, and checks the order of the parts.
func read(t testenv.Failer, p *Parser, text string, size int) (m Message) {
	t.Helper()
	var parts []Part
	for piece := range slices.Chunk([]byte(text), size) {
		parts = append(parts, p.Push(string(piece))...)
	}
	var open *Call
	for _, part := range append(parts, p.End()...) {
		switch {
		case (open != nil) != (part.Arguments != "" || part.Call != nil):
			t.Fatal("the part is out of place:", part, "in", text)
		case part.Begin != nil:
			open = part.Begin
		case part.Call != nil:
			if open.ID != part.Call.ID || open.Name != part.Call.Name || open.Arguments != part.Call.Arguments {
				t.Fatal("the pieces make", *open, "and the call is", *part.Call)
			}
			m.Calls, open = append(m.Calls, *part.Call), nil
		case open != nil:
			open.Arguments += part.Arguments
		}
		m.Reasoning, m.Content = m.Reasoning+part.Reasoning, m.Content+part.Content
	}
	if open != nil {
		t.Fatal("a call has no end in", text)
	}
	return m
}

// show spells a message as reasoning|content|calls.
func show(m Message) string {
	text := m.Reasoning + "|" + m.Content + "|"
	for _, call := range m.Calls {
		text += call.Name + call.Arguments
	}
	return text
}

// wantRead checks the answer to a prompt, however its text is cut.
func wantRead(t *testing.T, prompt *Prompt, text, want string) {
	t.Helper()
	for _, size := range []int{1, 2, 3, 7, 1 << 20} {
		if got := show(read(t, prompt.NewParser([]string{"STOP!"}), text, size)); got != want {
			t.Errorf("%q by %d gives\n%q, want\n%q", text, size, got, want)
			return
		}
	}
}
