package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	library "github.com/zenlm/zq"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/tasks"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// These tests give one request to each entry point of the decoder.

// ownSyntax has markers that only learning can find. Its prompt ends in the last message, which cues a script.
const ownSyntax = `{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}` +
	`{% if m.role != 'assistant' %}<|im_start|>{% endif %}` +
	`{% if m.reasoning_content %}<ponder>{{ m.reasoning_content }}</ponder>{% endif %}{{ m.content }}` +
	`{% for c in m.tool_calls or [] %}<use={{ c.function.name }}>` +
	`{{ c.function.arguments | tojson }}</use>{% endfor %}` +
	`{% if m.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}`

type said struct{ text, reasoning string }

type fields = map[string]any

// served is the first choice of a chat or a completion.
type served struct {
	Text    string
	Message struct {
		Content   string
		Reasoning string `json:"reasoning_content"`
		Calls     []struct {
			Function struct{ Name, Arguments string }
		} `json:"tool_calls"`
	}
}

func askServer(t *testing.T, url string, request fields) served {
	t.Helper()
	body, err := json.Marshal(request)
	testenv.Must(t, err)
	response, err := http.Post(url, "application/json", bytes.NewReader(body))
	testenv.Must(t, err)
	defer func() { _ = response.Body.Close() }()
	var got struct {
		Choices []served
		Error   any
	}
	testenv.Must(t, json.NewDecoder(response.Body).Decode(&got))
	if len(got.Choices) != 1 {
		t.Fatalf("the server answers %v", got.Error)
	}
	return got.Choices[0]
}

// entryPoints has one model behind run, the library and serve.
type entryPoints struct {
	t         *testing.T
	path, url string
	model     *library.Model
}

func openEntryPoints(t *testing.T, path string) entryPoints {
	url, kill := startServer(t, path)
	t.Cleanup(kill)
	model, err := library.Open(t.Context(), path, library.Options{})
	testenv.Must(t, err)
	t.Cleanup(func() { _ = model.Close() })
	return entryPoints{t, path, url, model}
}

// ask says the same in each one's terms, and returns the answer that all must give.
func (e entryPoints) ask(prompt, flags string, o library.GenerateOptions, request fields) said {
	e.t.Helper()
	r := result[reply.Reply](zq(e.t, "run --json "+flags, e.path, "-p", prompt))
	ran := said{r.Text, r.Reasoning}

	var called said
	o.OnReasoning = func(piece string) { called.reasoning += piece }
	for piece, err := range e.model.Generate(e.t.Context(), prompt, o) {
		testenv.Must(e.t, err)
		called.text += piece
	}

	route, request := "/v1/completions", maps.Clone(request)
	if o.Raw {
		request["prompt"] = prompt
	} else {
		route, request["messages"] = "/v1/chat/completions", []fields{{"role": "user", "content": prompt}}
	}
	choice := askServer(e.t, e.url+route, request)
	if got := (said{choice.Text + choice.Message.Content, choice.Message.Reasoning}); got != ran || called != ran {
		e.t.Errorf("for %q with %s, run gives %q, the library %q and serve %q", prompt, flags, ran, called, got)
	}
	return ran
}

func TestAllEntryPointsGiveTheSameTextAndReasoning(t *testing.T) {
	e := openEntryPoints(t, testmodel.Scripted(t, ownSyntax,
		[]string{"@think", "<ponder>", " Hm.", "</ponder>", "\n", " Yes."},
		[]string{"@space", "  No."}))
	for _, c := range []struct {
		prompt, flags string
		options       library.GenerateOptions
		request       fields
		want          said
	}{
		{"@think", "", library.GenerateOptions{}, fields{}, said{"Yes.", "Hm."}},
		{"@think", "-n 2", library.GenerateOptions{MaxTokens: 2}, fields{"max_tokens": 2}, said{"", "Hm."}},
		{"@think", "--raw-reasoning", library.GenerateOptions{RawReasoning: true}, fields{"reasoning_format": "none"},
			said{"<ponder> Hm.</ponder>\n Yes.", ""}},
		{"@space", "", library.GenerateOptions{}, fields{}, said{"No.", ""}},
		{"@space", "--raw", library.GenerateOptions{Raw: true}, fields{}, said{"  No.", ""}},
	} {
		c.request["temperature"] = 0
		if got := e.ask(c.prompt, "--temperature 0 "+c.flags, c.options, c.request); got != c.want {
			t.Errorf("for %q with %q, all give %q, want %q", c.prompt, c.flags, got, c.want)
		}
	}
	if got := zq(t, "run --temperature 0 -p @think", e.path).exits(0); got.stdout != "Yes.\n" || got.stderr != "Hm.\n" {
		t.Errorf("run prints %q, and %q on standard error", got.stdout, got.stderr)
	}
}

// A random model writes control tokens, white space and broken characters wherever they fall.
func TestAllEntryPointsSampleByTheModelsOwnSettings(t *testing.T) {
	path := testmodel.Write(t, testmodel.Options{})
	writeFile(t, filepath.Join(path, "generation_config.json"),
		`{"do_sample": true, "temperature": 1.7, "top_k": 200, "top_p": 0.99,
		"min_p": 0.001, "repetition_penalty": 1.2}`)
	e := openEntryPoints(t, path)
	for seed := range uint64(6) {
		flags := fmt.Sprintf("-n 60 --seed %d --raw=%t", seed, seed%2 == 1)
		options := library.GenerateOptions{MaxTokens: 60, Seed: &seed, Raw: seed%2 == 1, ModelSampling: true}
		request := fields{"max_tokens": 60, "seed": seed}
		own := e.ask("a <|im_end|> b", flags, options, request)

		options.TopK, request["top_k"] = 2, 2
		if e.ask("a <|im_end|> b", flags+" --top-k 2", options, request) == own {
			t.Errorf("with seed %d, the request's top_k does not go before the model's", seed)
		}
	}
}

func TestEvalSeesTheCallsThatServeGives(t *testing.T) {
	path := testmodel.Scripted(t, ownSyntax,
		[]string{"@call", "<ponder>", "Hm.", "</ponder>", "<use=tide>", `{"port": `, `"Brest"}`, "</use>"})
	function := fields{"name": "tide", "parameters": fields{"type": "object"}}
	request := fields{
		"messages": []fields{{"role": "user", "content": "@call"}},
		"tools":    []fields{{"type": "function", "function": function}},
	}
	row, err := json.Marshal(request)
	testenv.Must(t, err)
	rows := filepath.Join(t.TempDir(), "rows.jsonl")
	writeFile(t, rows, string(row)+"\n")
	want := parse.Call{Name: "tide", Arguments: `{"port": "Brest"}`}

	url, kill := startServer(t, path)
	defer kill()
	request["temperature"] = 0
	got := askServer(t, url+"/v1/chat/completions", request).Message
	if len(got.Calls) != 1 || got.Calls[0].Function.Name != want.Name ||
		got.Calls[0].Function.Arguments != want.Arguments {
		t.Errorf("serve gives %+v", got)
	}

	m, err := engine.Open(t.Context(), path, job.Settings{})
	testenv.Must(t, err)
	defer m.Close()
	runner, err := tasks.NewRunner(t.Context(), m, nil)
	testenv.Must(t, err)
	defer runner.Close()
	conversations, err := corpus.Conversations(corpus.File(rows), corpus.ChatOptions{})
	testenv.Must(t, err)
	made, err := runner.Calls(t.Context(), conversations)
	if err != nil || strings.Join(made, " ") != want.Meaning() {
		t.Errorf("eval sees %q, %v", made, err)
	}
}

func TestInfoSaysWhatWasLearnedFromTheTemplate(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{Template: ownSyntax}))
	const call, reasoning = `<use=NAME>{"KEY": "VALUE"}</use>`, "<ponder>REASONING</ponder>"
	zq(t, "info model").prints(call+" (learned from the template)", reasoning, "shown by the template")
	if got := result[inspect.Model](zq(t, "info model --json")).Chat; got == nil || got.Call != call || !got.Learned {
		t.Errorf("the JSON has %+v", got)
	}
	writeFile(t, "model/chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}")
	zq(t, "info model").prints("<tool_call>", "zq spells them out", "described by zq")
}
