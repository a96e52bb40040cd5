package api

import (
	"unicode/utf8"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/server/host"
)

func completion(f *fields) action { return f.completion(false) }

// eitherCompletion serves the path that is llama-server's own, and OpenAI's without /v1. OpenAI's clients always
// name a model. Since llama-server's may too, the reply to such a request has the text under both names.
func eitherCompletion(f *fields) action {
	if !f.has("model") {
		return llamaCompletion(f)
	}
	return f.completion(true)
}

func (f *fields) completion(mirrored bool) action {
	r := f.generation()
	d := f.delivery(&r)
	r.Prompts = f.get("prompt").prompts()
	r.Echo = f.get("echo").is(false)
	if v := f.get("logprobs"); v.raw == "true" {
		r.Logprobs = new(0)
	} else if v.given() && v.raw != "false" {
		r.Logprobs = v.integer(0, host.MaxLogprobs)
	}
	bare := !f.get("add_special_tokens").is(true)
	for i := range r.Prompts {
		r.Prompts[i].NoBOS = bare
	}
	f.get("suffix").suffix(&r)

	w := textWriter{logprobs: r.Logprobs != nil, offsets: map[int]int{}}
	c := completer{
		delivery: d, prefix: "cmpl-", kind: "text_completion", chunkKind: "text_completion",
		whole: w.whole, delta: w.delta, mirrored: mirrored,
	}
	v := f.get("best_of")
	if candidates := orZero(v.integer(0, host.MaxChoices)); candidates > max(r.Choices, 1) {
		v.must(!d.streams, "no more than n in a stream, since the best answers are known only at the end")
		c.best, r.Choices = max(r.Choices, 1), candidates
		r.Logprobs = new(orZero(r.Logprobs))
	}
	return c.action(r)
}

// suffix makes each prompt the start of a text whose middle is to be filled in.
func (v field) suffix(r *decode.Request) {
	suffix := v.text()
	if suffix == "" {
		return
	}
	if r.Echo {
		v.fail("cannot be used with echo, since the model does not read the prompt in the order of the text")
	}
	v.charge((len(r.Prompts) - 1) * len(suffix) / valueBytes) // Each prompt has its own tokens of it.
	for i, p := range r.Prompts {
		if p.Tokens != nil || p.Parts != nil {
			v.fail("needs a prompt that is text")
		}
		r.Prompts[i] = decode.Prompt{Infill: &decode.Infill{Prefix: p.Text, Suffix: suffix}, NoBOS: p.NoBOS}
	}
}

// textWriter makes the choices of a completion.
type textWriter struct {
	logprobs bool
	// offsets has how many characters each choice of a stream has had.
	offsets map[int]int
}

func (w textWriter) whole(a decode.Answer) object {
	choice, _ := w.choice(decode.Event{Prompt: a.Prompt, Content: a.Content, Logprobs: a.Logprobs, Finish: a.Finish}, 0)
	return choice
}

func (w textWriter) delta(e decode.Event, _ bool) (choice object) {
	choice, w.offsets[e.Choice] = w.choice(e, w.offsets[e.Choice])
	return choice
}

// choice is given the offset of the event's text, and returns that of the next.
func (w textWriter) choice(e decode.Event, offset int) (object, int) {
	text, table := e.Content, newColumns()
	if e.Prompt != nil {
		text = e.Prompt.Text + text
		table.addPrompt(e.Prompt.Text, e.Prompt.Logprobs)
		offset = utf8.RuneCountInString(e.Prompt.Text)
	}
	choice := object{"text": text, "logprobs": nil, "finish_reason": orNull(e.Finish)}
	if !w.logprobs {
		return choice, offset
	}
	for _, l := range e.Logprobs {
		table.add(l, offset)
		offset += characters(l.Bytes)
	}
	choice["logprobs"] = table
	return choice, offset
}
