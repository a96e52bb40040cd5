package serve

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// reasoningTemplate prints reasoning, and the effort that it is given.
var reasoningTemplate = "{{ reasoning_effort }}" + strings.Replace(toolTemplate, "{{ m.role }}:",
	"{{ m.role }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}", 1)

func greedyServer(t *testing.T, template string, scripts ...[]string) running {
	return start(t, Options{Sampling: Sampling{Temperature: new(0.0)}}, testmodel.Scripted(t, template, scripts...))
}

func TestEachWayToEndAnAnswer(t *testing.T) {
	s := greedyServer(t, toolTemplate, []string{"@go", "one", "\n  two", "\n three", " four"})
	request := object{"prompt": "@go", "return_tokens": true}
	tokens := s.call("/completion", request).is(http.StatusOK).get("tokens").([]any)
	for _, c := range []struct {
		fields     object
		text, kind string
	}{
		{object{}, "one\n  two\n three four", "eos"},
		{object{"stop": "tw"}, "one\n  ", "word"},
		{object{"stop": "tw", "include_stop_str_in_output": true}, "one\n  tw", "word"},
		{object{"stop_token_ids": tokens[1:2]}, "one", "eos"},
		{object{"stop_token_ids": tokens[1:2], "include_stop_str_in_output": true}, "one\n  two", "eos"},
		{object{"n_indent": 2}, "one\n  two\n ", "limit"},
		{object{"n_predict": 0}, "", "limit"},
	} {
		r := s.call("/completion", with(request, c.fields)).is(http.StatusOK, `"truncated":false`)
		if r.get("content") != c.text || r.get("stop_type") != c.kind {
			t.Errorf("with %v, got %q and %v", c.fields, r.get("content"), r.get("stop_type"))
		}
	}
	r := s.call("/completion", with(request, object{"min_tokens": 7, "n_predict": 7}))
	if r.count("tokens_predicted") != 7 {
		t.Errorf("got %s", r.text)
	}
	s.call("/completion", with(request, object{"min_tokens": 8, "n_predict": 7})).
		is(http.StatusBadRequest, "min_tokens")
}

func TestAnAnswerThatFillsTheContextSaysSo(t *testing.T) {
	s := start(t, Options{Context: 64}, testmodel.Write(t, testmodel.Options{}))
	s.call("/completion", object{"prompt": digits(1, 60), "ignore_eos": true}).
		is(http.StatusOK, `"truncated":true`, `"tokens_predicted":4`)
	s.call(completions, object{"prompt": digits(1, 64), "echo": true, "logprobs": 0, "max_tokens": 0}).is(http.StatusOK)
}

func TestControlTokensAreSpelledOnlyOnRequest(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{}))
	const marker = "<|im_start|>"
	token := s.call("/tokenize", object{"content": marker}).count("tokens.0")
	request := object{"prompt": "a", "n_predict": 1, "logit_bias": object{fmt.Sprint(token): 100}}
	for wanted, fields := range map[string][]object{
		"":     {{}, {"preserved_tokens": []string{"<other>"}}},
		marker: {{"skip_special_tokens": false}, {"preserved_tokens": []string{marker}}},
	} {
		for _, more := range fields {
			if got := s.call("/completion", with(request, more)).get("content"); got != wanted {
				t.Errorf("with %v, got %q", more, got)
			}
		}
	}
}

func TestReasoningEndsAtItsBudget(t *testing.T) {
	s := greedyServer(t, reasoningTemplate, []string{"@go", "<think>a", " bb", " cc", " dd", "</think>", "Yes."})
	request := object{"messages": turns("user", "@go")}
	s.call(chats, request).is(http.StatusOK, `"a bb cc dd"`, `"Yes."`)
	s.call(chats, with(request, object{"reasoning_budget_tokens": 2, "reasoning_budget_message": "!"})).
		is(http.StatusOK, `"a bb!"`, `"Yes."`)
	s.call(messages, with(request, object{"thinking": object{"type": "enabled", "budget_tokens": 3}})).
		is(http.StatusOK, `"a bb cc"`, `"Yes."`)
	s.call("/apply-template", with(request, object{"reasoning_effort": "low"})).is(http.StatusOK, `"prompt":"low`)
}

func TestAConstraintHoldsAPrefillTogetherWithItsContinuation(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{}))
	request := object{"messages": turns("user", "a", "assistant", "No. 1"), "regex": `No\. \d{3}`}
	rest, _ := s.call(messages, request).is(http.StatusOK).get("content.0.text").(string)
	if !regexp.MustCompile(`^\d\d$`).MatchString(rest) {
		t.Errorf("it goes on with %q", rest)
	}
	s.call(messages, with(request, object{"regex": "Yes"})).is(http.StatusBadRequest, "regex", "last message")
}

func TestProbabilitiesAfterSamplingAreThoseOfTheDraw(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{}))
	request := object{"prompt": "a", "n_predict": 1, "n_probs": 5, "post_sampling_probs": true, "top_k": 2, "top_p": 1}
	top, sum := s.call("/completion", request).get("completion_probabilities.0.top_probs").([]any), 0.0
	for _, entry := range top {
		sum += at(entry, "prob").(float64)
	}
	if len(top) != 2 || sum < 0.9999 || sum > 1.0001 {
		t.Errorf("they are %v", top)
	}
}

func TestWorkFarBeyondTheLimitsIsRefusedBeforeItIsDone(t *testing.T) {
	s := start(t, Options{Ollama: true}, testmodel.Write(t, testmodel.Options{}))
	long := strings.Repeat("7", 2<<20)
	for path, request := range map[string]object{
		chats: {"messages": turns("user", "a", "assistant", long, "user", "b")}, completions: {"prompt": long},
		"/completion": {"prompt": []any{1, long}}, messages + "/count_tokens": {"messages": turns("user", long)},
		"/api/generate": {"prompt": long},
	} {
		s.call(path, request).is(http.StatusBadRequest, "too long: over")
	}
	s.call("/tokenize", object{"content": long}).is(http.StatusBadRequest, "in parts")
	s.call(completions, object{"prompt": digits(1, 100), "n": 64, "echo": true, "logprobs": 100, "max_tokens": 0}).
		is(http.StatusBadRequest, "log probabilities")
}
