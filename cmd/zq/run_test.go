package main

import (
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/decode/reply"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// scripted returns a model that follows each key of next with its value.
func scripted(t *testing.T, next map[int]int) string {
	const width = 64
	return testmodel.Write(t, testmodel.Options{Layers: 1, Edit: func(tensors map[string]*testmodel.Tensor) {
		for name, tensor := range tensors {
			if !strings.Contains(name, "norm") {
				clear(tensor.Values)
			}
		}
		column := 0
		for token, follower := range next {
			tensors["model.embed_tokens.weight"].Values[token*width+column] = 1
			tensors["lm_head.weight"].Values[follower*width+column] = 100
			column++
		}
	}})
}

func replies(e outcome) (all []reply.Reply) {
	e.t.Helper()
	for line := range strings.Lines(e.exits(0).stdout) {
		var r reply.Reply
		testenv.Must(e.t, json.Unmarshal([]byte(line), &r))
		all = append(all, r)
	}
	return all
}

func TestGenerationStopsOnBothEndTokens(t *testing.T) {
	inFolder(t, scripted(t, map[int]int{
		'1': 'A', 'A': testmodel.TurnEnd, '2': 'B', 'B': testmodel.TurnStart, testmodel.TurnStart: 'C', 'C': 'C',
	}))
	const run = " --raw -n 5 --json -p "
	if r := result[reply.Reply](zq(t, "run model"+run+"2")); r.FinishReason != "length" || len(r.Tokens) != 5 {
		t.Fatalf("with one end token the reply is %+v", r)
	}
	writeFile(t, "model/generation_config.json", `{"eos_token_id": [319, 318]}`)
	zq(t, "convert model -o model.gguf").exits(0)
	for _, model := range []string{"model", "model.gguf"} {
		for prompt, want := range map[string]string{"1": "A", "2": "B"} {
			if r := result[reply.Reply](zq(t, "run "+model+run+prompt)); r.Text != want || r.FinishReason != "stop" {
				t.Errorf("%s continues %s with %+v", model, prompt, r)
			}
		}
	}
}

func TestAPromptHasOneBOS(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	var tokenizer map[string]any
	path := filepath.Join("model", "tokenizer.json")
	data, err := os.ReadFile(path)
	testenv.Must(t, err)
	testenv.Must(t, json.Unmarshal(data, &tokenizer))
	tokenizer["post_processor"] = json.RawMessage(`{"type": "TemplateProcessing",
		"single": [{"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
		"special_tokens": {"<|endoftext|>": {"id": "<|endoftext|>", "ids": [317], "tokens": ["<|endoftext|>"]}}}`)
	data, err = json.Marshal(tokenizer)
	testenv.Must(t, err)
	writeFile(t, path, string(data))

	const run = "run model --json -n 6 --temperature 0 "
	want := result[reply.Reply](zq(t, run+"--raw -p 12"))
	same := func(e outcome) {
		t.Helper()
		if got := result[reply.Reply](e); got.PromptTokens != 3 || !slices.Equal(got.Tokens, want.Tokens) {
			t.Errorf("zq %q gives %+v, want %+v", e.command, got, want)
		}
	}
	same(zq(t, run+"--raw -p <|endoftext|>12"))
	for _, template := range []string{"{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"} {
		writeFile(t, "model/chat_template.jinja", template)
		same(zq(t, run+"-p 12"))
	}
	shell{stdin: "12"}.run(t, "tokenize model").prints("317 49 50")
	if got := (shell{stdin: "12"}).run(t, "tokenize model --no-bos").stdout; got != "49 50\n" {
		t.Errorf("--no-bos gives %q", got)
	}
}

func TestChatKeepsItsHistoryUntilReset(t *testing.T) {
	inFolder(t, scripted(t, map[int]int{'\n': 0xc3, 0xc3: 0xa9, 0xa9: testmodel.TurnEnd})) // é, a byte at a time
	sh := shell{stdin: "\ufeff1\r\n\r\n2\r\n/RESET\r\n3\r\n/exit\r\n4\r\n"}
	if got := sh.run(t, "run model").exits(0); got.stdout != "é\né\né\n" || got.stderr != "" {
		t.Errorf("the chat prints %q and says %q", got.stdout, got.stderr)
	}
	turns := replies(sh.run(t, "run model --json"))
	// The second prompt is two questions, and between them two bytes, an end of turn and a newline.
	first := turns[0].PromptTokens
	if len(turns) != 3 || turns[1].PromptTokens != 2*first+4 || turns[2].PromptTokens != first {
		t.Errorf("the turns are %+v", turns)
	}
	with := replies(sh.run(t, "run model --json --system 5"))
	if with[0].PromptTokens <= first || with[2].PromptTokens != with[0].PromptTokens {
		t.Errorf("with a system prompt the turns are %+v", with)
	}
	sh.run(t, "run model --ctx 20").exits(exitError, "no room", "--ctx")
}

func TestCachedHistoryGivesTheAnswerOfAColdStart(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	const run = "run model --json -n 8 --temperature 0"
	turns := replies(shell{stdin: "one\ntwo\n"}.run(t, run))
	const question = "<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\n"
	whole := strings.Replace(question, "%s", "one", 1) + turns[0].Text + "<|im_end|>\n" +
		strings.Replace(question, "%s", "two", 1)
	cold := result[reply.Reply](zq(t, run+" --raw -p", whole))
	if !slices.Equal(cold.Tokens, turns[1].Tokens) || cold.PromptTokens != turns[1].PromptTokens {
		t.Errorf("the second turn is %+v, and from cold %+v", turns[1], cold)
	}
}

func TestSeedsAndPrompts(t *testing.T) {
	inFolder(t, testmodel.Write(t, testmodel.Options{}))
	writeFile(t, "model/chat_template.jinja", "{{ messages[0].content }}")
	const run = "run model --json -n 24 "
	say := func(words string, more ...string) string { return zq(t, run+words, more...).exits(0).stdout }
	want := say("-p 12 --seed 0 -t 1")
	if say("-p 12 --seed 0 -t 3") != want || (shell{stdin: "12\r\n"}).run(t, run+"-p - --seed 0").stdout != want {
		t.Error("one seed gives two replies")
	}
	unseeded := slices.Compact([]string{say("-p 12"), say("-p 12"), say("-p 12"), say("-p 12")})
	if say("-p 12 --seed 1") == want || len(unseeded) == 1 {
		t.Error("other seeds give the same reply")
	}
	if say("-p 12 --top-k 1") != say("-p 12 --temperature 0 --repeat-last-n -1") {
		t.Error("two greedy replies differ")
	}
	say("-p", "- a list")
	say("--prompt=--json")
}

func TestFullContextIsReported(t *testing.T) {
	inFolder(t, scripted(t, map[int]int{'7': '7'}))
	zq(t, "run model --raw -p 777 --ctx 8").exits(0, "context of 8 tokens is full").prints("77777\n")
}

// keyboard gives the end of input once, as a terminal does for Ctrl-D, and then more.
type keyboard struct{ reads int }

func (k *keyboard) Read(p []byte) (int, error) {
	k.reads++
	if k.reads == 2 {
		return copy(p, "late\n"), nil
	}
	return 0, io.EOF
}

func TestOneEndOfInputEndsTheChat(t *testing.T) {
	var out strings.Builder
	arguments := []string{"run", "-n", "1", testmodel.Write(t, testmodel.Options{})}
	code := process{&keyboard{}, &out, &out, shell{}.getenv, ""}.main(t.Context(), arguments)
	if code != 0 || out.Len() > 0 {
		t.Errorf("the chat exits with %d after %q", code, out.String())
	}
}
