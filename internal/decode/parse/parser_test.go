package parse

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestStopStringsEndPlainText(t *testing.T) {
	for text, want := range map[string]string{
		"an END? the END! more": "an END? the ", "pending EN": "pending EN", "xabcd": "xa",
		" <think> é ": " <think> é ",
	} {
		for _, size := range []int{1, 3, 100} {
			if got := read(t, NewParser([]string{"END!", "abcd", "bc"}), text, size).Content; got != want {
				t.Errorf("%q by %d gives %q, want %q", text, size, got, want)
			}
		}
	}
}

func hermesCall(name, arguments string) string {
	return fmt.Sprintf("<tool_call>\n{\"name\": %q, \"arguments\": %s}\n</tool_call>", name, arguments)
}

// written has what models write, which is not always what their templates print.
var written = []struct {
	style      string
	thinking   bool
	text, want string
}{
	{"envelope", false, "\n<ponder>\nhm\n</ponder>\n\nYes <ponder> ", "hm|Yes <ponder> |"},
	{"envelope", false, " <pond", "|<pond|"},
	{"envelope", true, "cut </pond", "cut </pond||"},
	{"envelope", false, "a STOP! b", "|a |"},
	{"envelope", false, `Sure. <use>{"name":"f","arguments":{"s":"</use>"}}</use> and <use>{"name":"f2"}</use> done`,
		`|Sure.anddone|f{"s":"</use>"}f2{}`},
	{"envelope", false, `<use>{"arguments": {"n": 1}, "name": "f"}`, `||f{"n": 1}`},
	{"envelope", false, `<use>{"name": "f", "arguments": "{\"n\": 1}"}</use>`, `||f{"n": 1}`},
	{"envelope", false, `<use>{"name": "f", "parameters": {'s': 'it\'s\d', b: True,}</use>`,
		`||f{"s": "it's\\d", "b": true}`},
	{"envelope", false, "<use>{\"name\": \"f\", \"arguments\": {\"s\": \"a\nb\"}}</use>", `||f{"s": "a\nb"}`},
	{"envelope", false, `<use>{"name": "g", "arguments": {}}</use>`, `|<use>{"name": "g", "arguments": {}}</use>|`},
	{"envelope", false, `the tag <use> is <use>`, `|the tag <use> is <use>|`},
	{"envelope", false, `a <use>{"name": "f", "argu`, `|a|`},
	{"envelope", false, `<use>{"name": "f", "arguments": {"s": "cu`, `||f{"s": "cu`},
	{"envelope", false, `<use>{"name": "f", "arguments": {"n": 1 + 2}}</use>so`, `|so|f{"n": 1 + 2}}`},
	{"envelope", false, hermesCall("f", "{}") + "\n" + hermesCall("f2", "{}"), "||f{}f2{}"},
	{"plain", false, "So.\n" + hermesCall("f", `{"n": 1}`), `|So.|f{"n": 1}`},

	{"envelope", true, "so " + hermesCall("f", "{}"), "so||f{}"},
	{"envelope", true, "so " + hermesCall("f", "{}") + "</ponder>", "so " + hermesCall("f", "{}") + "||f{}"},
	{"envelope", true, hermesCall("f", "{}") + "? no</ponder>" + hermesCall("f2", "{}"),
		hermesCall("f", "{}") + "? no||f2{}"},
	{"envelope", true, `so <use></ponder>{"name": "f"}</use>`, "so||f{}"},
	{"envelope", true, `so <use>{"name": "g"} is none`, `so <use>{"name": "g"} is none||`},

	{"bare", false, `{"name": "f", "parameters": {"n": 1}}; {"name": "f2"}`, `||f{"n": 1}f2{}`},
	{"bare", false, `{"type": "function", "name": "f", "parameters": {}}`, `||f{}`},
	{"bare", false, `{"answer": 1} or {"name": "f"}`, `|{"answer": 1} or {"name": "f"}|`},
	{"bare", false, `{"name": "Ann"}`, `|{"name": "Ann"}|`},
	{"bare", false, `say {"name": "f"}`, `|say {"name": "f"}|`},
	{"list", false, `[USE] [{"tool": "f", "input": {}}, {"id": "1", "tool": "f2", "input": {"b": []}}]`,
		`||f{}f2{"b": []}`},

	{"tagged", false, "<use=f><arg=s>1</arg><arg=n> 1 </arg></use>", `||f{"s": "1", "n": 1}`},
	{"tagged", false, "<use=f>\n<arg=s>\n\n  a</arg> b\n\n</arg>\n</use>", `||f{"s": "\n  a</arg> b\n"}`},
	{"tagged", false, "<use=f><arg=n>many</arg><arg=maybe>None</arg><arg=b>True</arg></use>",
		`||f{"n": "many", "maybe": null, "b": true}`},
	{"tagged", false, "<use=f><arg=maybe>12</arg><arg=new>[1]</arg><arg=other>x</arg></use>",
		`||f{"maybe": "12", "new": [1], "other": "x"}`},
	{"tagged", false, "<use=f><arg=s>cut", `||f{"s": "cut`},
	{"tagged", false, "<use=f><arg=n>1</arg>", `||f{"n": 1`},
	{"typed", false, `<use name="f"><arg name="n" type="text">1</arg><arg name="s" type="int">1</arg></use>`,
		`||f{"n": "1", "s": 1}`},
	{"python", false, `<|uses|>[f(s='a\n', list=['x'], b=False), f2()]<|used|>`,
		`||f{"s": "a\n", "list": ["x"], "b": false}f2{}`},

	{"channels", false, "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
		"hm|Yes|"},
	{"channels", false, `<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant` +
		`<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}`, `|Wait.|f{"n":1}`},
}

func TestPartsDoNotDependOnHowTheTextIsCut(t *testing.T) {
	for _, c := range written {
		wantRead(t, render(t, style(t, c.style), Request{Tools: tools, Thinking: &c.thinking}), c.text, c.want)
	}
}

func TestWhatATemplatePrintsIsReadBack(t *testing.T) {
	text := rapid.Custom(func(t *rapid.T) string {
		pieces := []string{
			"a", "é🌊", " ", "\n", `"`, "'", `\`, "<", "</b>", ",", ")", "{", "}", "1", "true", "null", "\x01",
		}
		return strings.Join(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, 12).Draw(t, "pieces"), "")
	})
	for name := range styles {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			f := style(t, name)
			arguments := object("s", text.Draw(t, "s"), "n", rapid.Int64().Draw(t, "n"), "b", rapid.Bool().Draw(t, "b"),
				"list", []any{"1", "a, b"}, "r", object("r", object("s", "2"), "s", "1"))
			count := rapid.IntRange(0, len(arguments)).Draw(t, "count")
			calls := []Call{{Name: "f", Arguments: dump(arguments[:count])}}
			if name != "channels" && rapid.Bool().Draw(t, "two") {
				calls = append(calls, Call{Name: "f2", Arguments: "{}"})
			}
			want := Message{Reasoning: rapid.SampledFrom([]string{"", "Hm, <b>."}).Draw(t, "reasoning"), Calls: calls}
			printed := spoken(t, f, want)
			size := rapid.IntRange(1, 200).Draw(t, "size")
			got := read(t, render(t, f, Request{Tools: tools}).NewParser(nil), printed, size)
			same := slices.EqualFunc(got.Calls, calls, func(a, b Call) bool { return a.Meaning() == b.Meaning() })
			if !same || got.Reasoning != want.Reasoning || got.Content != "" || !f.Summary().Learned {
				t.Fatalf("%q gives %q, want %q", printed, show(got), show(want))
			}
		}))
	}
}

func TestArgumentsComeBeforeTheirCallEnds(t *testing.T) {
	long := strings.Repeat("word ", 20)
	for name := range styles {
		if name == "sorted" { // its name comes after the arguments
			continue
		}
		f := style(t, name)
		for _, key := range []string{"s", "maybe"} {
			text := spoken(t, f, Message{Calls: []Call{{Name: "f", Arguments: dump(object(key, long+"last"))}}})
			start, _, _ := strings.Cut(text, "last")
			streamed := ""
			for _, part := range render(t, f, Request{Tools: tools}).NewParser(nil).Push(start) {
				streamed += part.Arguments
			}
			if !strings.Contains(streamed, trim(long)) {
				t.Errorf("%s: %q streams only %q", name, start, streamed)
			}
		}
	}
}

func TestOneCallEndsTheTurn(t *testing.T) {
	p := render(t, style(t, "plain"), Request{Tools: tools, OneCall: true}).NewParser(nil)
	got := show(read(t, p, hermesCall("f", "{}")+hermesCall("f2", "{}"), 5))
	if got != "||f{}" || !p.Done || p.Calls != 1 {
		t.Errorf("got %q, done %t", got, p.Done)
	}
}

func TestRawReasoningKeepsItsMarkers(t *testing.T) {
	const text = "<ponder>\nhm\n</ponder>\n\nYes"
	f := style(t, "envelope")
	wantRead(t, render(t, f, Request{RawReasoning: true}), text, "|"+text+"|")
	wantRead(t, render(t, f, Request{RawReasoning: true, Thinking: new(true)}), text[len("<ponder>"):], "|"+text+"|")
}

func TestOnlyTheEndOfATurnStopsTheModel(t *testing.T) {
	f := style(t, "channels")
	for piece, want := range map[string][2]bool{
		"<|eos|>": {true, false}, "<|wait|>": {true, false},
		"<|end|>": {false, true}, "<|channel|>": {false, true}, "<s>": {},
	} {
		ids, _ := f.template.Tokenizer().Encode(piece, true)
		if got := [2]bool{f.Ends(ids[0]), f.Sees(ids[0])}; got != want {
			t.Errorf("%s: Ends and Sees are %v, want %v", piece, got, want)
		}
	}
}

func FuzzParser(f *testing.F) {
	names := append(slices.Sorted(maps.Keys(styles)), "plain")
	var prompts []*Prompt
	for i, name := range names {
		format := style(f, name)
		for _, r := range []Request{{}, {Thinking: new(true)}, {RawReasoning: true}} {
			r.Tools = tools
			prompts = append(prompts, render(f, format, r))
		}
		call := Call{Name: "f", Arguments: `{"s": "<a>", "r": {"s": "1"}, "list": ["x"]}`}
		f.Add(spoken(f, format, Message{Reasoning: "hm", Content: "So.", Calls: []Call{call, call}}), uint8(3*i))
	}
	for _, c := range written {
		f.Add(c.text, uint8(3*slices.Index(names, c.style)))
	}
	f.Fuzz(func(t *testing.T, text string, choice uint8) {
		prompt, stop := prompts[int(choice)%len(prompts)], []string{"STOP!"}
		whole, pieces := read(t, prompt.NewParser(stop), text, len(text)+1), read(t, prompt.NewParser(stop), text, 1)
		if show(whole) != show(pieces) {
			t.Errorf("whole it gives %q, and in pieces %q", show(whole), show(pieces))
		}
	})
}

// BenchmarkParser reads a long string argument in pieces of a token's size. The time for a byte must not grow.
func BenchmarkParser(b *testing.B) {
	for _, name := range []string{"envelope", "tagged"} {
		for _, lines := range []int{1 << 8, 1 << 14} {
			b.Run(fmt.Sprint(name, lines), func(b *testing.B) {
				f := style(b, name)
				arguments := dump(object("s", strings.Repeat("if a < b {\n\treturn \"<p>\"\n}\n", lines)))
				text := spoken(b, f, Message{Calls: []Call{{Name: "f", Arguments: arguments}}})
				prompt := render(b, f, Request{Tools: tools})
				b.SetBytes(int64(len(text)))
				for b.Loop() {
					p := prompt.NewParser(nil)
					for at := 0; at < len(text); at += 4 {
						p.Push(text[at:min(at+4, len(text))])
					}
				}
			})
		}
	}
}
