package parse

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

var twoCalls = []Message{
	{Role: "system", Content: "Be brief."},
	{Role: "user", Content: "Go."},
	{Role: "assistant", Content: "Wait.", Calls: []Call{
		{ID: "call_1", Name: "f", Arguments: `{"s":"x"}`}, {ID: "call_2", Name: "f2"},
	}},
	{Role: "tool", CallID: "call_2", Content: "two"},
	{Role: "tool", CallID: "call_1", Content: "one"},
}

func wantEnding(t *testing.T, prompt *Prompt, want string) {
	t.Helper()
	if !strings.HasSuffix(prompt.Text, want) {
		t.Errorf("the prompt is\n%q, and should end with\n%q", prompt.Text, want)
	}
}

func TestHistoryIsReshapedUntilTheTemplateTakesIt(t *testing.T) {
	const call = `<use>{{ n }}{{ a | tojson }}</use>`
	const refuse = `{{ raise_exception('no') }}`
	for name, c := range map[string]struct{ template, want string }{
		"one call in a message": {
			withCalls(`{% if m.tool_calls | length > 1 %}`+refuse+`{% endif %}`, call, "", ""),
			`Wait.<use>f{"s": "x"}</use><|end|><|tool|>one<|end|><|assistant|>` +
				`<use>f2{}</use><|end|><|tool|>two<|end|><|assistant|>`,
		},
		"calls only without content": {
			withCalls(`{% if not m.content %}`, call, "", `{% endif %}`),
			`Wait.<|end|><|assistant|><use>f{"s": "x"}</use><use>f2{}</use><|end|>` +
				`<|tool|>two<|end|><|tool|>one<|end|><|assistant|>`,
		},
		"ids of nine letters": {
			withCalls("", `{% if c.id | length != 9 %}`+refuse+`{% endif %}`+call, "", ""),
			`<use>f2{}</use><|end|><|tool|>two<|end|><|tool|>one<|end|><|assistant|>`,
		},
		"results with names": {
			strings.Replace(withCalls("", call, "", ""), "{{ m.content }}",
				"{{ m.name + ':' if m.role == 'tool' }}{{ m.content }}", 1),
			`<|tool|>f2:two<|end|><|tool|>f:one<|end|><|assistant|>`,
		},
		"no tools, and roles by turns": {
			plain,
			"Go.<|end|><|assistant|>Wait.\n" + hermesCall("f", `{"s": "x"}`) + "\n" + hermesCall("f2", "{}") +
				"<|end|><|user|><tool_response>\ntwo\n</tool_response>\n" +
				"<tool_response>\none\n</tool_response><|end|><|assistant|>",
		},
	} {
		t.Run(name, func(t *testing.T) {
			prompt := render(t, learn(t, c.template), Request{Messages: twoCalls, Tools: tools})
			wantEnding(t, prompt, c.want)
			if !strings.Contains(prompt.Text, "Be brief.") || !strings.Contains(prompt.Text, `"maybe"`) {
				t.Errorf("the system message or the tools are missing from %q", prompt.Text)
			}
		})
	}
}

func TestACallThatWasCutOffIsAcceptedAsHistory(t *testing.T) {
	messages := []Message{
		ask[0], {Role: "assistant", Calls: []Call{{Name: "f", Arguments: `{"s": "cu`}}}, {Role: "tool", Content: "bad"},
	}
	for name := range styles {
		text := render(t, style(t, name), Request{Messages: messages, Tools: tools}).Text
		if !strings.Contains(text, "bad") {
			t.Errorf("%s renders %q", name, text)
		}
	}
}

func TestToolsAreDescribedWhereTheTemplateDoesNotShowThem(t *testing.T) {
	hidden := strings.Replace(styles["tagged"], "{% if tools %}", "{% if false %}", 1)
	unreadable := withCalls("", `<use>{{ n }} {{ a.values() | join(' ') }} for {{ a | join(' ') }}</use>`, "", "")
	for template, example := range map[string]string{
		hidden:     "<use=its_name>\n<arg=a_parameter>\nits value\n</arg>\n</use>",
		unreadable: hermesCall("its_name", `{"a_parameter": "its value"}`),
	} {
		prompt := render(t, learn(t, template), Request{Tools: tools})
		if strings.Count(prompt.Text, `"maybe"`) != 1 || !strings.Contains(prompt.Text, example) {
			t.Errorf("the prompt is %q", prompt.Text)
		}
		wantRead(t, prompt, strings.Replace(example, "its_name", "f2", 1), `||f2{"a_parameter": "its value"}`)
	}
}

func TestAModelIsTaughtTheSyntaxThatItsVocabularyHas(t *testing.T) {
	f := learn(t, plain, "<|tool_call|>", "<|/tool_call|>")
	prompt := render(t, f, Request{Messages: []Message{{Role: "user", Content: "<|tool_call|>"}}, Tools: tools})
	const token = 4
	isToken := func(id int32) bool { return id == token }
	count := len(prompt.Tokens) - len(slices.DeleteFunc(slices.Clone(prompt.Tokens), isToken))
	if count != 1 || !f.Sees(token) {
		t.Errorf("the token is there %d times, and should be in the example but not in the user's text", count)
	}
	wantRead(t, prompt, `<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>`, "||f{}")
}

// The text is what granite-3.1-1b-a400m-instruct writes.
func TestAListOfCallsInHermesTagsIsReadFromAnyModel(t *testing.T) {
	prompt := render(t, learn(t, plain, "<|tool_call|>"), Request{Tools: tools})
	wantRead(t, prompt, `<tool_call>[{"arguments": {"s": "Paris"}, "name": "f"}]`, `||f{"s": "Paris"}`)
}

func TestToolsGoIntoTheSystemMessageOfATemplateThatReadsThemThere(t *testing.T) {
	const likePhi4Mini = `{% for m in messages %}<|{{ m.role }}|>{{ m.content }}` +
		`{% if m.role == 'system' and 'tools' in m %}` +
		`{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif %}<|end|>{% endfor %}<|assistant|>`
	f := learn(t, likePhi4Mini, "<|tool_call|>", "<|/tool_call|>")
	const offer = `<|tool|>[{"name": "f2", "description": "", "parameters": null}]<|/tool|>` +
		`<|end|><|user|>Go.<|end|><|assistant|>`
	for system, messages := range map[string][]Message{"": ask, "Hi.": {{Role: "system", Content: "Hi."}, ask[0]}} {
		prompt := render(t, f, Request{Messages: messages, Tools: tools[1:]})
		if want := "<|system|>" + system + offer; prompt.Text != want {
			t.Errorf("the prompt is %q, want %q", prompt.Text, want)
		}
		wantRead(t, prompt, `<|tool_call|>[{"name": "f2", "arguments": {}}]<|/tool_call|>`, "||f2{}")
	}
	if text := render(t, f, Request{}).Text; strings.Contains(text, "<|system|>") {
		t.Errorf("without tools the prompt is %q", text)
	}
}

func TestOnlyToolsThatMayBeCalledAreShown(t *testing.T) {
	f := style(t, "envelope")
	for _, r := range []Request{{NoCalls: true}, {Allowed: []string{"f2"}}} {
		r.Tools = tools
		if text := render(t, f, r).Text; strings.Contains(text, "maybe") {
			t.Errorf("the prompt is %q", text)
		}
	}
	_, err := f.Render(Request{Messages: ask, Tools: tools, MustCall: true, Only: "g"})
	if !errors.Is(err, ErrToolChoice) {
		t.Errorf("an unknown tool gives %v", err)
	}
}

func TestAPrefillIsContinued(t *testing.T) {
	for _, c := range []struct {
		style              string
		last               Message
		ending, text, want string
	}{
		{"envelope", Message{Content: "It is"}, "<|assistant|>It is", " noon.", "| noon.|"},
		{"envelope", Message{Content: "a <"}, "a <", " b", "| b|"},
		{"envelope", Message{Content: "It ", Reasoning: "hm"}, "<ponder>hm</ponder>It ", "is", "|is|"},
		{"envelope", Message{Reasoning: "So"}, "<|assistant|><ponder>So", " yes</ponder>Yes", " yes|Yes|"},
		{"envelope", Message{Content: "<ponder>So"}, "<|assistant|><ponder>So", " yes</ponder>Yes", " yes|Yes|"},
		{"envelope", Message{}, "Go.<|end|><|assistant|>", " Yes", "|Yes|"},
		{"envelope", Message{Content: `<use>{"name": "f", "arguments": {"n": `}, `{"n": `, "1}}</use>", `||f{"n": 1}`},
		{"bare", Message{Content: `{"name": `}, `{"name": `, `"Ann"}`, `|"Ann"}|`},
		{"channels", Message{Content: "It"}, "<|channel|>final<|message|>It", " is", "| is|"},
		{"plain", Message{Content: "It"}, "<|assistant|>It", " is", "| is|"},
	} {
		c.last.Role = "assistant"
		messages := []Message{ask[0], c.last}
		prompt := render(t, style(t, c.style), Request{Messages: messages, Tools: tools, Prefill: true})
		wantEnding(t, prompt, c.ending)
		wantRead(t, prompt, c.text, c.want)
	}
	_, err := style(t, "plain").Render(Request{Messages: ask, Prefill: true})
	testenv.WantError(t, err, "message of the assistant")
}

func TestARememberedCallIsRenderedAsItWasSampled(t *testing.T) {
	recall := func(Call) (Call, bool) {
		return Call{Arguments: `{"s":"x","n":1}`, Text: `{"name":"f","arguments":{"s":"x","n":1}}`}, true
	}
	messages := []Message{ask[0], {Role: "assistant", Calls: []Call{{Name: "f", Arguments: `{"n": 1, "s": "x"}`}}}}
	for name, want := range map[string]string{
		"envelope": `<use>{"name":"f","arguments":{"s":"x","n":1}}</use><|end|>`,
		"named":    `<|with|>{"s":"x","n":1}<|wait|><|end|>`,
		"paired":   `<k>s</k><v>x</v><k>n</k><v>1</v></use></uses><|end|>`,
	} {
		wantEnding(t, render(t, style(t, name), Request{Messages: messages, NoOpening: true, Recall: recall}), want)
	}
}

func TestThinkingUsesTheTemplatesOwnSwitch(t *testing.T) {
	f := learn(t, strings.Replace(styles["envelope"], "enable_thinking", "thinking", 1))
	wantEnding(t, render(t, f, Request{Thinking: new(true)}), "<ponder>")
	wantEnding(t, render(t, f, Request{Thinking: new(false)}), "<|assistant|>")
}

// BenchmarkMergingTurns renders turns that must all be merged. The time for a turn must not grow.
func BenchmarkMergingTurns(b *testing.B) {
	for _, count := range []int{1 << 10, 1 << 15} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			f, messages := style(b, "plain"), slices.Repeat(ask, count)
			b.SetBytes(int64(count))
			for b.Loop() {
				render(b, f, Request{Messages: messages})
			}
		})
	}
}
