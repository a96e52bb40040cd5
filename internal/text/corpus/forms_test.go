package corpus

import (
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

// showsAll prints whole messages, so that a test sees every key that a template would.
const showsAll = "{{ messages | tojson }}{% if tools %}{{ tools | tojson }}{% endif %}{{ mood or '' }}"

func TestEveryFormGivesTheCleanConversation(t *testing.T) {
	const (
		q, a   = `{"role": "user", "content": "q"}`, `{"role": "assistant", "content": "a"}`
		system = `{"role": "system", "content": "s"}`
		call   = `{"role": "assistant", "content": "", "tool_calls": [{"type": "function", ` +
			`"function": {"name": "f", "arguments": {"x": 1}}}]}`
	)
	for want, rows := range map[string][]string{
		"[" + q + ", " + a + "]": {
			`{"messages": [` + q + `, ` + a + `], "id": 7, "tools": "", "system": null}`,
			`[` + q + `, ` + a + `]`,
			`{"Messages": "[{\"Role\": \" User:\", \"Content\": \"q\"}, {\"role\": \"ａｉ\", \"content\": \"a\"}]"}`,
			`{"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a", "weight": null}]}`,
			`{"conversation": [{"role": "user", "text": "q"}, {"role": "model", "parts": [{"text": "a"}]}]}`,
			`{"messages": [{"role": "user", "content": [{"type": "text", "text": ""}, "q"], "tool_calls": null},
				{"role": "assistant", "content": "", "value": "a", "tool_calls": []}]}`,
			`{"instruction": "q", "input": "", "output": "a"}`,
			`{"prompt": "q", "completion": "a"}`,
			`{"prompt": [` + q + `], "completion": [` + a + `]}`,
			`{"prompt": "q", "chosen": [` + q + `, ` + a + `], "rejected": []}`,
			`{"chosen": [` + q + `, ` + a + `]}`,
			`{"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}}`,
			`{"question": "q", "answer": "a"}`,
			`{"input": "q", "output": "a"}`,
		},
		"[" + system + ", " + q + ", " + a + ", " + q + ", " + a + "]": {
			`{"system": "s", "history": [["q", "a"]], "instruction": "q", "output": "a"}`,
			`{"system_prompt": "s", "messages": [` + q + `, ` + a + `, ` + q + `, ` + a + `]}`,
		},
		`[{"role": "user", "content": "one\n\ntwo"}, {"role": "assistant", "content": "3"}]`: {
			`{"instruction": "one", "Input": "two", "output": 3}`,
			`{"instruction": "one", "context": "two", "response": "3"}`,
			`{"question": "two", "context": "one", "answer": "3"}`,
		},
		"[" + q + ", " + call + `, {"role": "tool", "content": "{\"y\": 2}"}]` +
			`[{"type": "function", "function": {"name": "f"}}]calm`: {
			`{"conversations": [{"from": "human", "value": "q"},
				{"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"},
				{"from": "observation", "value": "{\"y\": 2}"}],
				"tools": "[{\"name\": \"f\"}]", "chat_template_kwargs": {"mood": "calm"}}`,
			`{"messages": [` + q + `, {"role": "assistant", "content": "", "tool_calls": [{"type": "function",
				"function": {"name": "f", "arguments": "{\"x\": 1}"}}]}, {"role": "tool", "content": {"y": 2}}],
				"tools": [{"type": "function", "function": {"name": "f"}}], "chat_template_kwargs": {"mood": "calm"}}`,
		},
		`[{"role": "Observation", "content": "o"}]`: {`{"messages": [{"role": "Observation", "content": "o"}]}`},
		"qa": {`{"text": "qa", "instruction": "q", "output": "a"}`, `"qa"`, `{"content": "qa"}`, `{"chosen": "qa"}`},
	} {
		for _, row := range rows {
			if got := spell(t, write(t, "a.jsonl", row), options(t, 1, false, showsAll)); got != want {
				t.Errorf("%s\ngives %s\n want %s", row, got, want)
			}
		}
	}
}

func TestPromptAndCompletionAreJoinedForAModelWithoutATemplate(t *testing.T) {
	text := write(t, "a.jsonl", `{"prompt": "The sky is", "completion": " blue."}`)
	if got := spell(t, text, options(t, 1, false, "")); got != "The sky is blue." {
		t.Errorf("got %q", got)
	}
}

func TestKeysThatAreNotReadAreNamedOnce(t *testing.T) {
	var notes []string
	o := options(t, 1, false, turns)
	o.Progress = func(e job.Event) { notes = append(notes, e.Message) }
	spell(t, write(t, "a.jsonl", strings.Repeat(`{"prompt": "q", "chosen": "a", "rejected": "b"}`+"\n", 3)), o)
	if len(notes) != 1 || !strings.HasSuffix(notes[0], `not read: "rejected"`) {
		t.Errorf("the notes are %q", notes)
	}
}

func TestFaultsNameThePlaceAndTheCause(t *testing.T) {
	const (
		good      = "{\"text\": \"a\"}\n\n"
		chat      = `{"messages": [{"role": "user", "content": "a"}]}`
		onlyUsers = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
	)
	message := func(m string) string { return good + `{"messages": [` + m + `]}` }
	for _, c := range []struct{ name, content, template, want string }{
		{"a.txt", "a\r\nb\n\xe9t\n", "", "a.txt: line 3: byte 0xE9"},
		{"a.txt", "abc\n\x00", "", "line 2: a NUL"},
		{"a.txt", wide("text", binary.LittleEndian), "", "UTF-16 without a byte order mark"},
		{"a.jsonl", wide(good, binary.BigEndian), "", "UTF-16 without a byte order mark"},
		{"a.txt", wide("中文。", binary.LittleEndian) + "\xe9", "", "UTF-16 with a byte order mark"},
		{"a.json", "[\n{\"text\": \"a\"},", "", "ends inside its JSON array"},
		{"a.json", `[{"text": "a"}, {"body": "b"}]`, "", `row 2, at line 1: a row must have`},
		{"a.jsonl", good + `{"text": "b"`, "", "line 3: not valid JSON"},
		{"a.jsonl", good + "{\"text\": \"b\"\n" + good, "", "line 3: not valid JSON"},
		{"a.jsonl", good + `{"prompt": "b", "reply": "c"}`, "", `this one has "prompt", "reply"`},
		{"a.jsonl", good + `{"prompt": "b", "question": "c", "answer": "d"}`, turns, `both "prompt" and "question"`},
		{"a.jsonl", good + `{"text": ["b"]}`, "", `"text" must be a string`},
		{"a.jsonl", good + `{"role": "user", "content": "b"}`, turns, "the row is one message"},
		{"a.jsonl", good + "null", "", "line 3: a row must be an object"},
		{"a.jsonl", good + strings.Repeat(`{"a":`, 1<<20), "", "nested more than 128"},
		{"a.jsonl", message("3"), turns, "line 3: message 1"},
		{"a.jsonl", message(`{"role": "user", "body": "b"}`), turns, `no "content" or "value", only "role", "body"`},
		{"a.jsonl", message(`{"role": "user", "content": null}`), turns, `"content" (null)`},
		{"a.jsonl", message(`{"who": "user", "content": "b"}`), turns, `only "who", "content"`},
		{"a.jsonl", message(`{"role": "user", "content": "b", "value": "c"}`), turns, "another under"},
		{"a.jsonl", message(`{"role": "user", "content": [{"type": "image"}]}`), turns, `type "image"`},
		{"a.jsonl", message(`{"role": "user", "content": [{"body": "b"}]}`), turns, `part 1 has no "text"`},
		{"a.jsonl", message(`{"from": "function_call", "value": "f()"}`), turns, "call 1 must be"},
		{"a.jsonl", message(`{"from": "Alice", "value": "b"}`), onlyUsers, `"Alice" of message 1`},
		{"a.jsonl", good + chat, "", "line 3: the row is a conversation, but the model has no"},
		{"a.jsonl", good + chat, "{{ raise_exception('no') }}", "line 3: the chat template failed"},
		{"rows", `{"body": "b"}`, "", `this one has "body"`},
		{"rows", `{'text': 'b'}`, "", "line 1: not valid JSON"},
		{"rows", "My data\n" + good + good + good, "", "line 1: not valid JSON"},
		{"a.csv", "id|text\n1|a\n", "", `this one has "id|text"`},
		{"a.csv", "text\na\nb, c\n", "", "line 3 has 2 cells"},
	} {
		_, err := read(write(t, c.name, c.content), options(t, 1, false, c.template))
		if err == nil || !strings.Contains(err.Error(), c.want) || !strings.Contains(err.Error(), c.name) {
			t.Errorf("%.200q: got %v, want %q", c.content, err, c.want)
		}
	}
}

func TestTextThatOnlyLooksLikeRowsStaysText(t *testing.T) {
	for name, content := range map[string]string{
		"a.txt": `{"name": "zq"}`, "b.txt": `["a", "b"]`, "notes": "[1] A footnote",
		"c": "{{ a template }}", "d": "PAR1 is",
	} {
		if got := spell(t, write(t, name, content), options(t, 1, false, "")); got != content {
			t.Errorf("%s gives %q", name, got)
		}
	}
}

func TestConversationsAreAllOrNothing(t *testing.T) {
	const row = `{"instruction": "q", "output": "a"}` + "\n"
	text, release, err := pipe(t, row+row+row).Keep()
	testenv.Must(t, err)
	defer release()
	for limit, want := range map[int]int{0: 3, 2: 2} {
		all, err := Conversations(text, ChatOptions{Limit: limit})
		if err != nil || len(all) != want || all[0].Messages[1].Content != "a" {
			t.Errorf("a limit of %d gives %v, %v", limit, all, err)
		}
	}
	for _, content := range []string{row + `{"text": "a"}`, "plain", ""} {
		if _, err := Conversations(write(t, "a", content), ChatOptions{Limit: 1}); !errors.Is(err, ErrNotChats) {
			t.Errorf("%q gives %v", content, err)
		}
	}
	_, err = Conversations(write(t, "a", row+`{"instruction": "q"}`), ChatOptions{})
	if err == nil || errors.Is(err, ErrNotChats) {
		t.Errorf("a faulty row gives %v", err)
	}
}

func TestPromptsAreLinesOrRows(t *testing.T) {
	for name, content := range map[string]string{
		"a.txt": " one\r\n\r\n\ufefftwo", "a.json": `["one", "two"]`, "a.csv": "id,Prompt\n1,one\n2,two\n",
		"a.jsonl": `{"prompt": "one"}` + "\n" + `{"text": "two", "id": 2}`,
	} {
		var got []string
		err := Lines(write(t, name, content).Name(), func(line string) error {
			got = append(got, line)
			return nil
		})
		if err != nil || strings.Join(got, "|") != "one|two" {
			t.Errorf("%s gives %q, %v", name, got, err)
		}
	}
}
