package serve

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestAHybridsCachedAnswerEqualsAColdOne(t *testing.T) {
	for _, architecture := range testmodel.Hybrids {
		if architecture == "deepseek_v4" && testenv.Engine() == "llama" { // which does not show its state apart
			continue
		}
		model := testmodel.Write(t, testmodel.ForLlama(architecture))
		o, request := Options{DiskFolder: t.TempDir()}, greedy(digits(1, 300), 40)
		s := start(t, o, model)
		cold := s.call(completions, request)
		check := func(name string, cached int) {
			if got := s.call(completions, request); got.bits() != cold.bits() || got.cached() != cached {
				t.Errorf("%s, %s: %d tokens are cached, or the answer differs", architecture, name, got.cached())
			}
		}
		check("from memory", 256)
		s.stop()
		s = start(t, o, model)
		check("from disk", 256)
		// The first prompt that parts from the others leaves a snapshot there for the next.
		for i, want := range []int{0, 128} {
			if got := s.call(completions, greedy(digits(1, 150)+digits(2+i, 150), 1)).cached(); got != want {
				t.Errorf("%s: branch %d has %d tokens cached", architecture, i, got)
			}
		}
		s.stop()
		for _, path := range blockFiles(o.DiskFolder) {
			if data := testenv.ReadFile(t, path); data[4] == 2 { // the version of a snapshot
				data[len(data)-1] ^= 1
				testenv.Must(t, os.WriteFile(path, data, 0o600))
			}
		}
		s = start(t, o, model)
		check("after damage", 0)
		s.stop()
	}
}

// Each turn has the last one's call and a tool's result. The template leaves out what the model said, as those do
// that drop reasoning, and ends in an opening that the next turn lacks.
func TestAnAgentsTurnsPrefillOnlyWhatIsNew(t *testing.T) {
	shape := testmodel.ForLlama("qwen3_5_text")
	shape.Context, shape.Template = 4096, toolTemplate+"<think>\n"
	model := testmodel.Write(t, shape)
	o := Options{DiskFolder: t.TempDir()}
	s, messages, before := start(t, o, model), turns("system", digits(1, 300), "user", digits(2, 40)), 0
	tools := []object{{"type": "function", "function": object{"name": "look", "parameters": object{"type": "object"}}}}
	for turn := range 10 {
		if turn == 5 {
			s.stop()
			s = start(t, o, model)
		}
		request := object{
			"messages": messages, "tools": tools, "max_tokens": 150, "temperature": 0, "ignore_eos": true,
			"logprobs": true,
		}
		got := s.call(chats, request).is(http.StatusOK)
		const opening = len("<think>\n")
		if again := before - opening - got.cached(); again >= 64 {
			t.Errorf("turn %d prefills %d tokens of its history again", turn, again)
		}
		before = got.count("usage.prompt_tokens")
		if turn%4 == 1 {
			cold := start(t, Options{}, model)
			path := map[string]string{"zq": "choices.0.logprobs", "llama": "choices.0.message"}[testenv.Engine()]
			want := cold.call(chats, request).get(path)
			if want == nil || fmt.Sprint(got.get(path)) != fmt.Sprint(want) {
				t.Errorf("turn %d differs from a cold one", turn)
			}
			cold.stop()
		}
		call := object{"id": "c", "type": "function", "function": object{"name": "look", "arguments": "{}"}}
		messages = append(messages, object{"role": "assistant", "content": "", "tool_calls": []object{call}},
			object{"role": "tool", "tool_call_id": "c", "content": digits(3+turn, 50+13*turn)})
	}
}

// Here each prompt has all of the last answer, and every turn follows a restart.
func TestAHybridDoesNotPrefillItsOwnAnswerAgain(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{Architecture: "granitemoehybrid", Context: 4096})
	o, prompt := Options{DiskFolder: t.TempDir()}, slices.Repeat([]any{7.0}, 100)
	for turn := range 4 {
		s, history := start(t, o, model), len(prompt)
		prompt = append(prompt, slices.Repeat([]any{float64(turn)}, 30)...)
		request := object{"prompt": prompt, "n_predict": 200, "ignore_eos": true, "return_tokens": true, "seed": 1}
		answer, _ := s.call("/completion", request).is(http.StatusOK).get("tokens").([]any)
		if again := history - s.metric(`zq_cached_tokens_total{tier="disk"}`); turn > 0 && again > 64 {
			t.Errorf("turn %d prefills %d tokens of its history again", turn, again)
		}
		if len(answer) != 200 {
			t.Fatalf("the answer has %d tokens", len(answer))
		}
		prompt = append(prompt, answer...)
		s.stop()
	}
}

func TestDraftsChangeNoAnswerOfAHybrid(t *testing.T) {
	testenv.NeedOwnEngine(t, "drafts for a hybrid")
	model, other := testmodel.Write(t, testmodel.Echoing()), testmodel.Write(t, testmodel.Echoing())
	var requests []object
	for i := range 4 {
		requests = append(requests, greedy(digits(i%2, 100+40*i), 150))
	}
	alone := together(start(t, Options{Concurrent: 1}, model), requests)
	for name, o := range map[string]Options{
		"lookup": {Lookup: true}, "a draft model": {Draft: other}, "the MTP head": {Draft: "mtp"},
	} {
		s := start(t, o, model)
		for range 2 { // the second time from the cache
			for i, got := range together(s, requests) {
				if got != alone[i] {
					t.Errorf("%s: answer %d differs", name, i)
				}
			}
		}
		if s.metric(`zq_tokens_total{kind="accepted"}`) == 0 {
			t.Errorf("%s: no guess was taken", name)
		}
	}
}
