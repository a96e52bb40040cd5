package api

import (
	"encoding/json"
	"maps"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/sample"
	"github.com/zenlm/zq/internal/server/host"
)

// llamaRequest is a request to llama-server's own routes for text.
type llamaRequest struct {
	decode.Request
	delivery
}

func (f *fields) llamaRequest() *llamaRequest {
	r := &llamaRequest{Request: f.generation()}
	r.Defaults = sample.LlamaDefaults()
	r.delivery = f.delivery(&r.Request)
	if top := f.get("logprobs").integer(0, host.MaxLogprobs); orZero(top) > 0 && r.Logprobs == nil {
		r.Logprobs = top
	}
	r.ReturnTokens = r.ReturnTokens || r.streams
	return r
}

func llamaCompletion(f *fields) action {
	r := f.llamaRequest()
	r.Prompts = f.get("prompt").prompts()
	return r.answer
}

func infill(f *fields) action {
	r := f.llamaRequest()
	gap := &decode.Infill{Prefix: f.get("input_prefix").text(), Suffix: f.get("input_suffix").text()}
	for _, key := range []string{"input_prefix", "input_suffix"} {
		if !f.has(key) {
			f.get(key).fail("is missing")
		}
	}
	for extra := range f.get("input_extra").objects() {
		gap.Files = append(gap.Files, decode.File{Name: extra.get("filename").text(), Text: extra.get("text").text()})
	}
	r.Prompts = []decode.Prompt{{Text: f.get("prompt").text(), Infill: gap}}
	return r.answer
}

func (r *llamaRequest) answer(x *exchange) error {
	if err := x.generate(r.Request); err != nil {
		return err
	}
	prompts := make([]string, len(x.stream.Prompts))
	for i, p := range r.Prompts {
		prompts[i] = p.Text
		if p.Tokens == nil && p.Parts == nil && p.Infill == nil {
			continue
		}
		var err error
		prompts[i], err = x.Host.Detokenize(x.ctx, x.stream.Model, x.stream.Prompts[i])
		if err != nil {
			return err
		}
	}
	promptOf := func(choice int) string { return prompts[choice/max(r.Choices, 1)] }
	if r.streams {
		return r.stream(x, promptOf)
	}
	answers, err := x.stream.Answers()
	if err != nil {
		return err
	}
	var results []object
	for i, a := range answers {
		e := decode.Event{
			Choice: i, Content: a.Content, Tokens: a.Tokens, Logprobs: a.Logprobs,
			Finish: a.Finish, Stop: a.Stop, Full: a.Full, Usage: &a.Usage,
		}
		results = append(results, r.pick(r.result(x, e, promptOf(i))))
	}
	if len(results) == 1 {
		return x.reply(results[0])
	}
	return x.reply(results)
}

func (r *llamaRequest) stream(x *exchange, promptOf func(choice int) string) error {
	x.begin(eventStream, func(f *host.Fault) { x.data(openAIError(f)) })
	return x.events(r.pause, func(e decode.Event) {
		switch {
		case e.Idle():
			x.write(heartbeat)
		case e.Finish == "":
			x.data(r.part(x, e))
		default:
			x.data(r.pick(r.result(x, e, promptOf(e.Choice))))
		}
	})
}

// part is what every chunk has.
func (r *llamaRequest) part(x *exchange, e decode.Event) object {
	part := object{"index": e.Choice, "content": e.Content, "tokens": orEmpty(e.Tokens), "stop": false, "id_slot": -1}
	if e.Logprobs != nil {
		part["completion_probabilities"] = entryForm{ids: true, probabilities: r.AfterSampling}.entries(e.Logprobs)
	}
	r.annotate(part, e, x.stream)
	return part
}

// result is the end of one answer.
func (r *llamaRequest) result(x *exchange, e decode.Event, prompt string) object {
	kind := "eos"
	if e.Finish == decode.Cut {
		kind = "limit"
	} else if e.Stop != "" {
		kind = "word"
	}
	settings := samplingObject(x.stream.Sampling)
	limit := -1
	if r.MaxTokens > 0 || r.PromptOnly {
		limit = r.MaxTokens
	}
	maps.Copy(settings, object{
		"n_predict": limit, "max_tokens": limit, "stop": orEmpty(r.Stop), "ignore_eos": r.IgnoreStopTokens,
		"stream": r.streams, "n_probs": orZero(r.Logprobs), "post_sampling_probs": r.AfterSampling,
		"timings_per_token": r.timed, "model": x.stream.Model,
	})
	result := r.part(x, e)
	maps.Copy(result, object{
		"stop": true, "stop_type": kind, "stopping_word": e.Stop, "truncated": e.Full,
		"model": x.stream.Model, "prompt": prompt, "generation_settings": settings,
		"tokens_predicted": e.Usage.Output, "tokens_evaluated": e.Usage.Prompt, "tokens_cached": e.Usage.Cached,
	})
	return result
}

// samplingObject has the settings under llama-server's names. The biases are left out, since there may be very many.
func samplingObject(s decode.Sampling) object {
	s.Bias, s.TextBias = nil, nil
	var raw map[string]json.RawMessage
	_ = json.Unmarshal([]byte(encode(s)), &raw) // It was just written.
	settings := object{}
	for name, value := range raw {
		settings[name] = value
	}
	return settings
}
