package answer

import (
	"fmt"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/grammar"
	"github.com/zenlm/zq/internal/testenv"
)

// read returns "reasoning|content|calls" for a text that comes so many characters at a time.
func read(o Options, text string, size int) string {
	o.Tools = []string{"f", "g"}
	p := NewParser(o)
	var parts []Part
	for runes := []rune(text); len(runes) > 0 && p.Stopped == ""; runes = runes[min(size, len(runes)):] {
		parts = append(parts, p.Push(string(runes[:min(size, len(runes))]))...)
	}
	var reasoning, content, calls string
	for _, part := range append(parts, p.End()...) {
		if reasoning, content = reasoning+part.Reasoning, content+part.Content; part.Call != nil {
			calls += part.Call.Name + part.Call.Arguments
		}
	}
	return strings.Join([]string{reasoning, content, calls}, "|")
}

func hermes(name, arguments string) string {
	return fmt.Sprintf("<tool_call>\n{\"name\": %q, \"arguments\": %s}\n</tool_call>", name, arguments)
}

var cases = []struct {
	Options
	text, want string
}{
	// S7
	{Options{Stop: []string{"END!", "never"}}, "an END? the END! more", "|an END? the |"},
	{Options{Stop: []string{"END!"}}, "pending EN", "|pending EN|"},
	{Options{Stop: []string{"abcd", "bc"}}, "xabcd", "|xa|"},
	{Options{Reasons: true}, "\n<think>\nhm\n</think>\n\nYes <think> ", "hm|Yes <think> |"},
	{Options{Reasons: true}, " <thin", "| <thin|"},
	{Options{Thinking: true}, "cut </thi", "cut </thi||"},
	// S8
	{Options{}, "Sure.\n" + hermes("f", `{"a":"</tool_call>"}`) + "\n" + hermes("g", "{}"), `|Sure.|f{"a":"</tool_call>"}g{}`},
	{Options{Thinking: true}, "so " + hermes("f", "{}"), "so||f{}"},
	{Options{Thinking: true}, "so " + hermes("f", "{}") + "</think>" + hermes("f", "{}"), "so||f{}"},
	{Options{Thinking: true}, `so <tool_call></think>{"name": "f"}</tool_call>`, "so||f{}"},
	{Options{}, hermes("unknown", "{}"), "|" + hermes("unknown", "{}") + "|"},
	{Options{}, `a <tool_call>{"name": "f", "argu`, `|a <tool_call>{"name": "f", "argu|`},
	{Options{}, hermes("f", `"{\"a\": 1}"`), `||f{"a": 1}`},
	{Options{Syntax: Llama}, `{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}`, `||f{"a": 1}g{}`},
	{Options{Syntax: Llama}, `<|python_tag|>{"name": "f", "parameters": {}}`, "||f{}"},
	{Options{Syntax: Llama}, `{"answer": 1} or {"name": "f"}`, `|{"answer": 1} or {"name": "f"}|`},
	{Options{Syntax: Llama}, `say {"name": "f"}`, `|say {"name": "f"}|`},
	{Options{Syntax: Mistral}, `[TOOL_CALLS] [{"name": "f", "arguments": {}}, {"name": "g", "arguments": {"b": []}}]`, `||f{}g{"b": []}`},
	{Options{Syntax: MistralNamed}, `[TOOL_CALLS]f[CALL_ID]abc[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}`, `||f{"a": 1}g{}`},
}

func TestS7S8PartsDoNotDependOnHowTheTextComes(t *testing.T) {
	for _, c := range cases {
		for _, size := range []int{1, 2, 3, 7, 1000} {
			if got := read(c.Options, c.text, size); got != c.want {
				t.Errorf("%q by %d gives %q, want %q", c.text, size, got, c.want)
			}
		}
	}
}

func TestAForcedCallIsReadBack(t *testing.T) {
	for syntax := range MistralNamed + 1 {
		b, o := grammar.NewBuilder(), Options{Syntax: syntax, Thinking: true}
		g, err := b.Build(o.AfterReasoning(b, syntax.Calls(b, []Tool{{Name: "g"}}, false)))
		testenv.Must(t, err)
		m, text := g.Start(), "a <</think>"
		for m.Take(text); !m.Over(); {
			c := '~'
			for !m.Allows(string(c)) {
				c--
			}
			m.Take(string(c))
			text += string(c)
		}
		if got := read(o, text, 1); got != "a <||g{}" {
			t.Errorf("%q gives %q", text, got)
		}
	}
}

func FuzzParser(f *testing.F) {
	for _, c := range cases {
		f.Add(c.text, uint8(c.Syntax), c.Thinking)
	}
	f.Fuzz(func(t *testing.T, text string, syntax uint8, thinking bool) {
		o := Options{Syntax: Syntax(syntax % 4), Reasons: true, Thinking: thinking, Stop: []string{"END!"}}
		if whole, pieces := read(o, text, len(text)+1), read(o, text, 1); whole != pieces {
			t.Errorf("whole it gives %q, and in pieces %q", whole, pieces)
		}
	})
}
