package api

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
	"github.com/zenlm/zq/internal/testkit/testenv"
)

// readers has every route that takes a body, by its path.
var readers = func() map[string]route {
	all := routes()
	maps.Copy(all, ollamaRoutes)
	byPath := map[string]route{}
	for pattern, read := range all {
		if method, path, _ := strings.Cut(pattern, " "); method != http.MethodGet {
			byPath[path] = read
		}
	}
	return byPath
}()

// check reads a request as the server does before it asks a model for anything.
func check(path, body string, ignorable ...string) (ignored []string, err error) {
	f, err := parseBody([]byte(body), ignorable)
	if err != nil {
		return nil, err
	}
	readers[path](f)
	err = f.settle()
	return f.ignored, err
}

const (
	chats, responses, messages = "/v1/chat/completions", "/v1/responses", "/v1/messages"
	hello                      = `"messages": [{"role": "user", "content": "a"}]`
)

// samples are valid requests that use much of each reader.
var samples = map[string]string{
	chats: `{"messages": [{"role": "system", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant",
		"tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}, {"role": "tool", "content": "b"}],
		"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}, {"type": "custom", "custom": {
		"name": "g", "format": {"type": "grammar", "grammar": {"syntax": "lark", "definition": "start: \"a\"+"}}}}],
		"tool_choice": {"type": "allowed_tools",
			"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]}},
		"logit_bias": [[1, false], ["a", 2]], "chat_template_kwargs": {"a": 1},
			"response_format": {"type": "json_object"}}`,
	responses: `{"input": [{"role": "user", "content": "a"}, {"type": "reasoning", "summary": [{"text": "b"}]},
		{"type": "shell_call", "call_id": "1", "action": {}}, {"type": "shell_call_output", "output": []},
		{"type": "configuration_update", "tools": {"remove": [{"type": "namespace", "name": "n"}]}}],
		"tools": [{"type": "shell"}, {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
		"text": {"format": {"type": "json_schema", "schema": {}}}, "reasoning": {"effort": "low"}}`,
	messages: `{"system": "s", "messages": [{"role": "system", "content": "t", "clear_at": "next_user_message"},
		{"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
		{"role": "assistant", "content": [{"type": "thinking", "signature": "zq:YQ=="},
			{"type": "tool_use", "name": "bash"}]},
		{"role": "user", "content": [{"type": "tool_result", "content": [
			{"type": "tool_reference", "tool_name": "f"}]}]}],
		"tools": [{"type": "bash_20250124", "name": "bash"}], "thinking": {"type": "enabled", "budget_tokens": 9},
		"context_management": {"edits": [
			{"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}}]}}`,
	"/v1/completions": `{"prompt": ["a", "b"], "suffix": "c", "best_of": 2, "logprobs": 1, ` +
		`"seed": 18446744073709551615}`,
	"/completion":    `{"prompt": [[1, "a", 2], {"prompt_string": "b"}], "samplers": [], "response_fields": ["a/b"]}`,
	"/infill":        `{"input_prefix": "a", "input_suffix": "", "input_extra": [{"filename": "f", "text": "t"}]}`,
	"/api/chat":      `{` + hello + `, "options": {"num_ctx": 9, "top_k": 1}, "format": "json", "keep_alive": "5m"}`,
	"/api/generate":  `{"prompt": "a", "template": "{{ .System }}{{ .Prompt }}", "context": [1, 2], "think": "low"}`,
	"/api/embed":     `{"input": ["a"], "options": {"num_ctx": 9}}`,
	"/v1/embeddings": `{"input": [[1, 2], [3]], "encoding_format": "base64"}`,
	"/v1/rerank":     `{"query": {"text": "a"}, "documents": ["b", {"text": ["c"]}]}`,
	"/tokenize":      `{"content": "a", "with_pieces": true}`,
	"/detokenize":    `{"tokens": [1]}`,
}

func FuzzReaders(f *testing.F) {
	paths := slices.Sorted(maps.Keys(readers))
	for path, body := range samples {
		f.Add(uint8(slices.Index(paths, path)), body)
	}
	f.Fuzz(func(t *testing.T, route uint8, body string) {
		_, err := check(paths[int(route)%len(paths)], body)
		wantNoneOr400(t, err)
	})
}

func wantNoneOr400(t testenv.Failer, err error) {
	fault, _ := errors.AsType[*host.Fault](err)
	if err != nil && (fault == nil || fault.Status != http.StatusBadRequest || len(fault.Message) > 2000) {
		t.Fatal("the error is", err)
	}
}

// places returns a function for each place in a JSON value, which puts another value there.
func places(value any) (setters []func(any)) {
	switch value := value.(type) {
	case map[string]any:
		for _, key := range slices.Sorted(maps.Keys(value)) {
			setters = append(append(setters, func(other any) { value[key] = other }), places(value[key])...)
		}
	case []any:
		for i := range value {
			setters = append(append(setters, func(other any) { value[i] = other }), places(value[i])...)
		}
	}
	return setters
}

func TestValuesOfTheWrongKindAreRefusedInGoodOrder(t *testing.T) {
	wrong := []any{
		nil,
		true,
		-1,
		1.5,
		1e30,
		"",
		"x",
		[]any{},
		[]any{nil},
		[]any{[]any{}},
		[]any{1, "a"},
		object{},
		object{"type": 1},
	}
	for path, body := range samples {
		_, err := check(path, body)
		testenv.Must(t, err)
		for place := 0; ; place++ {
			var value any
			testenv.Must(t, json.Unmarshal([]byte(body), &value))
			setters := places(value)
			if place == len(setters) {
				break
			}
			for _, other := range wrong {
				setters[place](other)
				_, err := check(path, encode(value))
				wantNoneOr400(t, err)
			}
		}
	}
}

func TestStringsAreReadAsEncodingJSONReadsThem(t *testing.T) {
	escapes := rapid.SampledFrom(
		[]string{`\ud83d\ude00`, `\ud83d`, `\ude00`, `\u00e9`, `\u0000`, `\\`, `\"`, `\/`, `\n`, "é", "a", "]"},
	)
	rapid.Check(t, func(t *rapid.T) {
		quoted := `"` + strings.Join(rapid.SliceOf(escapes).Draw(t, "pieces"), "") + `"`
		var wanted string
		testenv.Must(t, json.Unmarshal([]byte(quoted), &wanted))
		f, err := parseBody([]byte(`{"a": [`+quoted+`, "end"]}`), nil)
		testenv.Must(t, err)
		if got := f.get("a").texts(); !slices.Equal(got, []string{wanted, "end"}) {
			t.Fatalf("%s is read as %q", quoted, got)
		}
	})
}

func TestAFieldThatIsNotSupportedIsRefusedByName(t *testing.T) {
	for _, c := range []struct{ path, body, param string }{
		{chats, hello + `, "sparkle": false`, "sparkle"},
		{chats, hello + `, "stream_options": {"sparkle": 1}`, "stream_options.sparkle"},
		{chats, `"messages": [{"role": "user", "content": "a", "attachments": ["b"]}]`, "messages[0].attachments"},
		{chats, `"messages": [{"role": "assistant", "audio": {"id": "a"}}]`, "messages[0].audio"},
		{chats, hello + `, "web_search_options": {}`, "web_search_options"},
		{chats, hello + `, "modalities": ["text", "audio"]`, "modalities"},
		{chats, hello + `, "tools": [{"type": "code_interpreter"}]`, "tools[0].type"},
		{chats, hello + `, "chat_template_kwargs": {"documents": ["a"]}`, "chat_template_kwargs.documents"},
		{chats, hello + `, "grammar": "a", "json_schema": {}`, "grammar"},
		{chats, hello + `, "repeat_penalty": 1.1, "repetition_penalty": 1.2`, "repetition_penalty"},
		{chats, hello + `, "continue_final_message": true`, "continue_final_message"},
		{chats, hello + `, "logprobs": false, "top_logprobs": 2`, "top_logprobs"},
		{responses, `"input": "a", "background": true`, "background"},
		{responses,
			`"input": "a", "tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}`,
			"tool_choice"},
		{responses, `"input": [{"type": "item_reference", "id": "a"}]`, "input[0].type"},
		{messages, hello + `, "n": 2`, "n"},
		{messages, hello + `, "tools": [{"type": "web_search_20250305", "name": "web_search"}]`, "tools[0].type"},
		{messages, hello + `, "extra_params": {"sparkle": 1}`, "sparkle"},
		{"/completion", `"prompt": "a", "lora": [{"id": 0, "scale": 1}]`, "lora"},
		{"/api/chat", hello + `, "options": {"tfs_z": 2}`, "options.tfs_z"},
		{"/api/chat", hello + `, "temperature": 0`, "temperature"},
		{"/api/generate", `"prompt": "a", "raw": true, "system": "b"`, "system"},
		{"/api/generate", `"prompt": "a", "template": "{{ range 9 }}{{ end }}"`, "template"},
		{"/v1/rerank", `"query": "a", "documents": [{"text": "b", "image": "c"}]`, "documents[0].image"},
	} {
		_, err := check(c.path, "{"+c.body+"}")
		fault, _ := errors.AsType[*host.Fault](err)
		if fault == nil || fault.Param != c.param || !strings.HasPrefix(fault.Message, c.param) {
			t.Errorf("%s %s: got %v, want a fault of %s", c.path, c.body, err, c.param)
		}
	}
}

func TestWhatIsPassedOverIsNamed(t *testing.T) {
	for _, c := range []struct{ body, ignorable, ignored string }{
		{hello + `, "user": "u", "speculative.n_max": 4`, "", "user speculative"},
		{hello + `, "sparkle": null, "glitter": [], "modalities": [ "text" ], "tfs_z": 1.0, "lora": []`, "", ""},
		{`"messages": [{"role": "assistant", "content": "a", "parsed": {"b": 1}}]`, "", "messages.parsed"},
		{hello + `, "sparkle": 1`, "*", "sparkle"},
		{hello + `, "temperature": "hot"`, "temperature", "temperature"},
		{hello + `, "tools": [{"type": "code_interpreter"}], "tool_choice": "none"`, "", "tools"},
	} {
		ignored, err := check(chats, "{"+c.body+"}", strings.Fields(c.ignorable)...)
		if err != nil || strings.Join(ignored, " ") != c.ignored {
			t.Errorf("%s: got %q and %v, want %s", c.body, ignored, err, c.ignored)
		}
	}
	_, err := check(chats, `{`+hello+`, "audio": {}}`, "*")
	testenv.WantError(t, err, "audio", "only text")
}

func TestTheManualListsEachHarmlessField(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/requests.md")
	testenv.Must(t, err)
	for _, name := range harmless {
		if !strings.Contains(string(manual), "`"+name+"`") {
			t.Errorf("it lacks %s", name)
		}
	}
}

func TestTheTurnsOfAResponseAreJoined(t *testing.T) {
	f, err := parseBody([]byte(`{"input": [{"role": "user", "content": "q"},
		{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
		{"role": "assistant", "content": "so"},
		{"type": "function_call", "call_id": "1", "namespace": "b", "name": "f", "arguments": "{}"},
		{"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "x\n"},
		{"type": "function_call_output", "call_id": "1", "output": "r"}, {"type": "web_search_call", "id": "3"}],
		"tools": [{"type": "function", "name": "f"},
			{"type": "namespace", "name": "b", "tools": [{"type": "function", "name": "f"}]}]}`), nil)
	testenv.Must(t, err)
	wanted := []decode.Message{
		{Role: "user", Content: "q"},
		{Role: "assistant", Reasoning: "hm", Content: "so", Calls: []decode.Call{
			{ID: "1", Name: "b__f", Arguments: "{}"}, {ID: "2", Name: "g", Arguments: `{"input": "x\n"}`},
		}},
		{Role: "tool", CallID: "1", Content: "r"},
	}
	if got := f.response().Messages; f.settle() != nil || !reflect.DeepEqual(got, wanted) {
		t.Errorf("got %+v and %v", got, f.err)
	}
}

func TestEachBuiltInToolHasASchema(t *testing.T) {
	for name, b := range builtins {
		if b.schema() == nil {
			t.Errorf("that of %s is not JSON", name)
		}
	}
}

// What is allocated bounds what is held at any one time.
func TestReadingABodyTakesAtMostTenTimesItsSize(t *testing.T) {
	const size = 3 << 20
	many := func(item string) string { return strings.Repeat(item+",", size/(len(item)+1)) + item }
	var keys strings.Builder
	for i := 0; keys.Len() < size; i++ {
		fmt.Fprintf(&keys, `"%d":0,`, i)
	}
	for _, c := range []struct{ path, body string }{
		{chats, `"messages": [` + many("0") + `]`},
		{chats, `"messages": [` + many(`{"role":"user"}`) + `]`},
		{chats, `"messages": [{"role": "user", "content": [` + many("{}") + `]}]`},
		{chats, `"messages": [{"role": "user", "content": "` + many(`\n`) + `"}]`},
		{chats, hello + `, "stop": [` + many(`""`) + `]`},
		{chats, hello + `, "json_schema": {"enum": [` + many("[]") + `]}`},
		{chats, hello + `, "logit_bias": {` + keys.String() + `"0":0}`},
		{chats, keys.String() + hello},
		{chats, hello + `, "tools": [` + many(`{"function":{"name":"f"}}`) + `]`},
		{chats, `"messages": [{"role": "assistant", "function_call": ` +
			`{"name": "f", "arguments": "[` + many("0") + `]"}}]`},
		{responses, `"input": [` + many(`{"type":"reasoning","content":"`+strings.Repeat("0123456789", 4)+`"}`) + `]`},
		{messages, `"messages": [{"role": "user", "content": [` + many(`{"type":"tool_result"}`) + `]}]`},
		{"/v1/completions", `"prompt": [` + many("0") + `]`},
		{"/v1/completions", `"prompt": [` + many("[0]") + `]`},
		{"/completion", `"prompt": [` + many(`0,""`) + `]`},
		{"/v1/rerank", `"query": "a", "documents": [` + many(`""`) + `]`},
	} {
		body := "{" + c.body + "}"
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, _ = check(c.path, body)
		runtime.ReadMemStats(&after)
		if times := float64(after.TotalAlloc-before.TotalAlloc) / size; times > 10 {
			t.Errorf("%s %.90s takes %.1f times its size", c.path, body, times)
		}
	}
}
