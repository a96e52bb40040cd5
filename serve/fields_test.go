package serve

import (
	"fmt"
	"maps"
	"math"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

const responses, messages = "/v1/responses", "/v1/messages"

// with returns a request with some more fields.
func with(request object, more ...object) object {
	request = maps.Clone(request)
	for _, fields := range more {
		maps.Copy(request, fields)
	}
	return request
}

// textRoutes are those that take llama-server's settings, with a request and the path to its text.
var textRoutes = []struct {
	path, text string
	request    object
}{
	{chats, "choices.0.message.content", object{"messages": turns("user", "a")}},
	{"/chat/completions", "choices.0.message.content", object{"messages": turns("user", "a")}},
	{completions, "choices.0.text", object{"prompt": "a"}},
	{"/completions", "choices.0.text", object{"prompt": "a", "model": "m"}},
	{"/completions", "content", object{"prompt": "a"}},
	{"/completion", "content", object{"prompt": "a"}},
	{responses, "output.0.content.0.text", object{"input": "a"}},
	{messages, "content.0.text", object{"messages": turns("user", "a")}},
}

func TestEachRouteHoldsEachKindOfConstraint(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{}))
	schema := object{"const": 42}
	for _, route := range textRoutes {
		for _, constraint := range []object{
			{"grammar": `root ::= "4" "2"`}, {"json_schema": schema},
			{"guided_regex": "4[2]"}, {"guided_choice": []string{"42"}},
			{"response_format": object{"type": "json_object", "schema": schema}},
			{"structured_outputs": object{"json": `{"const": 42}`}}, {"extra_params": object{"json_schema": schema}},
		} {
			r := s.call(route.path, with(route.request, constraint, object{"n_predict": 200, "seed": 1})).
				is(http.StatusOK)
			if text, _ := r.get(route.text).(string); strings.TrimSpace(text) != "42" {
				t.Errorf("%s with %v answers %s", route.path, constraint, r.text)
			}
		}
	}
}

func TestEachSamplerChangesTheAnswer(t *testing.T) {
	s := start(t, Options{Ollama: true}, testmodel.Write(t, testmodel.Options{}))
	base := object{"seed": 1, "temperature": 0.3, "top_k": 0, "top_p": 1, "min_p": 0}
	for _, setting := range []object{
		{"typical_p": 0.2}, {"top_n_sigma": 0.5}, {"xtc_probability": 1, "xtc_threshold": 0.002},
		{"mirostat": 2, "mirostat_tau": 1},
		{"dynatemp_range": 0.3}, {"dry_multiplier": 9, "dry_allowed_length": 1, "top_k": 2}, {"samplers": []string{}},
	} {
		answers := func(settings object) (texts []any) {
			ollama := object{"prompt": "a", "stream": false, "options": with(settings, object{"num_predict": 60})}
			chat := with(settings, object{"messages": turns("user", "a"), "max_tokens": 60, "ignore_eos": true})
			return []any{
				s.call("/api/generate", ollama).is(http.StatusOK).get("response"),
				s.call(chats, chat).is(http.StatusOK).get("choices.0.message.content"),
			}
		}
		plain := answers(base)
		for i, text := range answers(with(base, setting)) {
			if text == plain[i] {
				t.Errorf("%v changes nothing on route %d", setting, i)
			}
		}
	}
}

func TestSamplingComesFromTheRequestTheFlagsTheModelAndTheProtocolInThatOrder(t *testing.T) {
	model := testmodel.Write(t, testmodel.Options{})
	testenv.Must(
		t,
		os.WriteFile(
			model+"/generation_config.json",
			[]byte(`{"do_sample": true, "temperature": 0.5, "top_k": 5, "top_p": 0.5}`),
			0o644,
		),
	)
	s := start(t, Options{Sampling: Sampling{Temperature: new(0.25), TopK: new(7)}}, model)
	r := s.call("/completion", object{"prompt": "a", "n_predict": 1, "temperature": 0.125})
	for name, wanted := range map[string]float64{"temperature": 0.125, "top_k": 7, "top_p": 0.5, "min_p": 0.05} {
		if got := r.get("generation_settings." + name); got != wanted {
			t.Errorf("%s is %v, want %v", name, got, wanted)
		}
	}
	if got := s.call("/props", nil).get("default_generation_settings.params.temperature"); got != 0.25 {
		t.Errorf("/props has the temperature %v", got)
	}
}

func TestOpenAIsRoutesHaveNoHiddenSampling(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{}))
	request := object{"prompt": "a", "seed": 1, "max_tokens": 50, "ignore_eos": true}
	plain := with(request, object{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0})
	got, wanted := s.call(completions, request), s.call(completions, plain)
	if got.get("choices.0.text") != wanted.get("choices.0.text") {
		t.Errorf("got %s, want %s", got.text, wanted.text)
	}
}

func TestAnUnfinishedAnswerIsContinued(t *testing.T) {
	const template = `{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}` +
		`{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}`
	s := start(
		t,
		Options{Ollama: true},
		testmodel.Scripted(t, template, []string{"assistant:", "A new turn."}, []string{"It is at", " noon."}),
	)
	request := object{"messages": turns("user", "When?", "assistant", "It is at"), "stream": false}
	s.call(messages, request).is(http.StatusOK, `" noon."`)
	s.call("/api/chat", request).is(http.StatusOK, `" noon."`)
	s.call(chats, with(request, object{"continue_final_message": true})).is(http.StatusOK, `" noon."`)
	s.call(chats, request).is(http.StatusOK, `"A new turn."`)
	s.call("/apply-template", with(request, object{"add_generation_prompt": false})).
		is(http.StatusOK, `It is at\u003c|im_end|\u003e"`)
}

func TestEchoGivesThePromptsLogProbabilities(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{}))
	written := s.call(
		"/completion",
		object{"prompt": []int{5}, "n_predict": 6, "n_probs": 1, "return_tokens": true, "ignore_eos": true},
	)
	prompt := append([]any{5}, written.get("tokens").([]any)...)
	for _, limit := range []int{0, 1} {
		// lm-eval drops the last entry, so there must be one even for a token that ends the text.
		request := object{
			"prompt":     []any{prompt},
			"echo":       true,
			"logprobs":   1,
			"max_tokens": limit,
			"logit_bias": object{fmt.Sprint(testmodel.TurnEnd): 100},
		}
		values := s.call(completions, request).is(http.StatusOK).get("choices.0.logprobs.token_logprobs").([]any)
		if len(values) != len(prompt)+limit || values[0] != nil {
			t.Fatalf("with max_tokens %d, they are %v", limit, values)
		}
		for i := range 6 {
			wanted := written.get(fmt.Sprintf("completion_probabilities.%d.logprob", i)).(float64)
			if math.Abs(values[i+1].(float64)-wanted) > 1e-3 {
				t.Errorf("token %d has %v, and had %v when it was written", i+1, values[i+1], wanted)
			}
		}
	}
	r := s.call(completions, object{"prompt": "1é2", "echo": true, "logprobs": 100, "max_tokens": 0}).
		is(http.StatusOK, `"text":"1é2"`, `bytes:\\xc3`)
	offsets, top := fmt.Sprint(
		r.get("choices.0.logprobs.text_offset"),
	), r.get("choices.0.logprobs.top_logprobs.1").(object)
	if offsets != "[0 1 2 2]" || len(top) != 100 {
		t.Errorf("the offsets are %s, and %d tokens are told apart", offsets, len(top))
	}
}

func TestBestOfReturnsTheLikeliest(t *testing.T) {
	s := start(t, Options{}, testmodel.Write(t, testmodel.Options{}))
	request := object{"prompt": "a", "seed": 1, "max_tokens": 1, "logprobs": 0, "ignore_eos": true}
	all := s.call(completions, with(request, object{"n": 6}))
	var values []float64
	for i := range 6 {
		values = append(values, all.get(fmt.Sprintf("choices.%d.logprobs.token_logprobs.0", i)).(float64))
	}
	best := s.call(completions, with(request, object{"best_of": 6}))
	if best.get("choices.0.logprobs.token_logprobs.0") != slices.Max(values) || best.get("choices.1") != nil {
		t.Errorf("of %v, got %s", values, best.text)
	}
}

func TestLlamaServersOwnRoutes(t *testing.T) {
	s := start(
		t,
		Options{Concurrent: 3, Context: 512},
		testmodel.Scripted(t, toolTemplate, []string{"@go", "one", " two", " three"}),
	)
	r := s.call("/completion", object{"prompt": []any{"1", 50, "@go"}, "temperature": 0, "stop": []string{" thr"}}).
		is(http.StatusOK, `"content":"one two"`, `"stop_type":"word"`, `"stopping_word":" thr"`, `"prompt":"12@go"`)
	if r.count("timings.prompt_n")+r.count("timings.cache_n") != 3 || r.count("timings.predicted_n") != 3 ||
		r.count("timings.predicted_per_second") <= 0 {
		t.Errorf("got %s", r.text)
	}
	r = s.call("/completion", object{"prompt": "@go", "temperature": 0, "stream": true, "return_progress": true}).
		is(http.StatusOK, `"stop_type":"eos"`)
	if r.joined("content") != "one two three" || r.all("prompt_progress") == nil || len(r.all("timings")) != 1 {
		t.Errorf("got %s", r.text)
	}
	s.call("/completion", object{
		"prompt": []string{"@go", "one"}, "n_predict": 1, "temperature": 0,
		"response_fields": []string{"content", "generation_settings/n_predict"},
	}).
		is(http.StatusOK, `[{"content":"one","generation_settings/n_predict":1},{"content":" two",`)
	s.call(messages, object{"messages": turns("user", "@go"), "max_tokens": 0}).
		is(http.StatusOK, `"content":[]`, `"output_tokens":0`)
	s.call("/tokenize", object{"content": "é", "with_pieces": true}).is(http.StatusOK, `{"id":195,"piece":[195]}`)
	s.call("/detokenize", object{"tokens": []int{195, 169}}).is(http.StatusOK, `"content":"é"`)
	s.call("/apply-template", object{"messages": turns("user", "hi")}).is(http.StatusOK, "user:hi")
	s.call("/props", nil).is(http.StatusOK, `"total_slots":3`, `"n_ctx":512`, "messages")
	s.call("/slots", nil).is(http.StatusOK, `{"id":2,"is_processing":false`)
	s.call("/infill", object{"input_prefix": "a", "input_suffix": "b"}).is(http.StatusBadRequest)
}

func TestEachRouteFillsInTheMiddle(t *testing.T) {
	s := start(
		t,
		Options{Ollama: true},
		testmodel.Scripted(
			t,
			toolTemplate,
			[]string{"<|fim_middle|>", "filled"},
			[]string{"<|fim_prefix|>"},
			[]string{"<|fim_suffix|>"},
		),
	)
	r := s.call("/infill", object{"input_prefix": "1", "input_suffix": "2", "temperature": 0}).
		is(http.StatusOK, `"content":"filled"`)
	if got := r.get("prompt"); got != "<|fim_prefix|>1<|fim_suffix|>2<|fim_middle|>" {
		t.Errorf("the prompt is %q", got)
	}
	// Editors send this, and warm the cache with no tokens to predict.
	editor := object{
		"input_prefix": "1", "input_suffix": "<|fim_middle|>", "prompt": "3", "n_indent": 0, "top_k": 40, "top_p": 0.9,
		"input_extra": []object{{"text": "other", "filename": "a.go", "time": []int{1, 2}}}, "cache_prompt": true,
		"samplers": []string{"top_k", "top_p", "infill"}, "t_max_prompt_ms": 500, "t_max_predict_ms": 1000,
	}
	s.call("/infill", with(editor, object{"n_predict": 0})).is(http.StatusOK, `"content":""`)
	r = s.call("/infill", editor).is(http.StatusOK, `"content":"filled"`)
	if prompt, _ := r.get("prompt").(string); !strings.Contains(prompt, "other<|fim_prefix|>13<|fim_suffix|>") {
		t.Errorf("the prompt is %q", prompt)
	}
	s.call(completions, object{"prompt": "1", "suffix": "2", "temperature": 0}).
		is(http.StatusOK, `"text":"filled"`, `"prompt_tokens":5`)
	s.call("/api/generate", object{"prompt": "1", "suffix": "2", "stream": false}).
		is(http.StatusOK, `"response":"filled"`)
}

func TestOllamasContextWindowAndKeepAlive(t *testing.T) {
	s := start(t, Options{Ollama: true}, testmodel.Write(t, testmodel.Options{}))
	request := object{
		"prompt":       "a",
		"stream":       false,
		"logprobs":     true,
		"top_logprobs": 2,
		"options":      object{"num_predict": 3, "seed": 1},
	}
	first := s.call("/api/generate", request).is(http.StatusOK)
	context := first.get("context").([]any)
	if len(context) != first.count("prompt_eval_count")+3 || first.get("logprobs.2.top_logprobs.1.token") == nil {
		t.Errorf("got %s", first.text)
	}
	second := s.call("/api/generate", with(request, object{"context": context}))
	if second.count("prompt_eval_count") != len(context)+first.count("prompt_eval_count") {
		t.Errorf("got %s", second.text)
	}

	chat := object{
		"messages": turns("user", digits(1, 100), "assistant", "b", "user", "c"),
		"stream":   false,
		"options":  object{"num_ctx": 60, "seed": 1},
	}
	s.call("/api/chat", chat).is(http.StatusBadRequest, "options.num_ctx")
	r := s.call("/api/chat", with(chat, object{"truncate": true})).is(http.StatusOK)
	if r.count("prompt_eval_count")+r.count("eval_count") > 60 {
		t.Errorf("got %s", r.text)
	}

	s.call("/api/generate", object{"keep_alive": "10h"}).is(http.StatusOK, `"load"`)
	expires, err := time.Parse(time.RFC3339, s.call("/api/ps", nil).get("models.0.expires_at").(string))
	if left := time.Until(expires); err != nil || left < 9*time.Hour || left > 10*time.Hour {
		t.Errorf("it expires in %v: %v", left, err)
	}
	for range 2 {
		s.call("/api/generate", object{"keep_alive": 0}).is(http.StatusOK, `"unload"`)
		s.call("/api/ps", nil).is(http.StatusOK, `"models":[]`)
	}
	s.call("/api/generate", with(request, object{"keep_alive": "0s"})).is(http.StatusOK)
	s.call("/api/ps", nil).is(http.StatusOK, `"models":[]`)
}

func TestAResponseDropsOldTurnsOnlyWhenAsked(t *testing.T) {
	s := start(t, Options{Context: 256}, testmodel.Write(t, testmodel.Options{}))
	input := turns("system", digits(0, 30), "user", digits(1, 300), "assistant", "a",
		"user", digits(2, 40), "assistant", "b", "user", "c")
	request := object{"input": input, "max_output_tokens": 1}
	s.call(responses, request).is(http.StatusBadRequest, "context_length_exceeded")
	wanted := s.call(responses+"/input_tokens", object{"input": slices.Concat(input[:1], input[3:])}).
		count("input_tokens")
	if r := s.call(responses, with(request, object{"truncation": "auto"})); r.count("usage.input_tokens") != wanted {
		t.Errorf("got %s, want %d tokens", r.text, wanted)
	}
}
