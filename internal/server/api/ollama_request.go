package api

import (
	"regexp"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/decode/sample"
)

// ollamaRequest is a request to /api/chat or /api/generate.
type ollamaRequest struct {
	decode.Request
	streams bool
	// window, if not 0, limits the prompt and the answer together. truncates lets old turns go to fit.
	window    int
	truncates bool
	keepAlive *time.Duration
	// returnsContext puts the tokens so far in the reply, as "context".
	returnsContext bool
}

// ollamaOptions reads the object "options".
func (f *fields) ollamaOptions() *ollamaRequest {
	options := f.get("options").object()
	r := &ollamaRequest{keepAlive: f.get("keep_alive").duration()}
	r.Model = f.get("model").text()
	r.Sampling, r.Defaults = options.sampling(), sample.OllamaDefaults()
	r.Stop = options.get("stop").texts()
	r.MaxTokens = max(0, orZero(options.get("num_predict").integer(-2, unbounded)))
	r.window = max(0, orZero(options.get("num_ctx").integer(-1, unbounded)))
	return r
}

func (f *fields) ollamaRequest() *ollamaRequest {
	r := f.ollamaOptions()
	r.streams, r.truncates = f.get("stream").is(true), f.get("truncate").is(false)
	f.logprobs(&r.Request)
	if think := f.get("think"); think.isText() {
		think.effort(&r.Request)
	} else {
		r.Thinking = think.flag()
	}
	r.ConstraintField = "format"
	if format := f.get("format"); !format.isText() && format.given() {
		r.Schema = format.schema()
	} else if format.oneOf("json") == "json" {
		r.Schema = anyObject
	}
	return r
}

// duration reads seconds, or a string such as "5m". A negative one is for ever.
func (v field) duration() *time.Duration {
	if v.empty() {
		return nil
	}
	if !v.isText() {
		seconds := orZero(v.number(-1e18, 1e18))
		return new(time.Duration(max(-1, min(seconds, unbounded)) * float64(time.Second)))
	}
	d, err := time.ParseDuration(v.text())
	v.must(err == nil, `a number of seconds, or a time such as "5m"`)
	return &d
}

func ollamaChat(f *fields) action {
	r := f.ollamaRequest()
	r.Messages, _ = f.get("messages").chatMessages()
	r.Prefill = endsWithAnswer(r.Messages)
	var tools toolset
	for definition := range f.get("tools").objects() {
		definition.get("type").oneOf("function")
		tools.addChat(definition)
	}
	tools.offer(&r.Request)
	return r.action(ollamaMessage)
}

func ollamaGenerate(f *fields) action {
	r := f.ollamaRequest()
	prompt, system, template := f.get("prompt").text(), f.get("system"), f.get("template")
	suffix, context, raw := f.get("suffix"), f.get("context"), f.get("raw").is(false)
	images := f.get("images")
	// unused refuses the fields for which a kind of prompt has no place.
	unused := func(kind string, others ...field) {
		for _, other := range others {
			if !other.empty() {
				other.fail("cannot be used with %s: leave one of them out", kind)
			}
		}
	}
	switch {
	case !suffix.empty():
		unused("suffix", system, template, context, images)
		r.Prompts = []decode.Prompt{{Text: prompt}}
		suffix.suffix(&r.Request)
	case prompt == "" && images.empty():
	case raw:
		unused("raw", system, template, context, images)
		r.Prompts = []decode.Prompt{{Text: prompt}}
	case !template.empty():
		unused("template", images)
		r.Prompts, r.returnsContext = []decode.Prompt{{Text: template.fill(prompt, system.text())}}, true
		if !context.empty() {
			r.Prompts[0] = decode.Prompt{Parts: []decode.Prompt{{Tokens: context.tokens()}, r.Prompts[0]}}
		}
	default:
		if !system.empty() {
			r.Messages = []decode.Message{{Role: "system", Content: system.text()}}
		}
		r.Messages = append(r.Messages, decode.Message{Role: "user", Content: images.imageList() + prompt})
		r.Before, r.returnsContext = context.tokens(), true
	}
	r.ReturnTokens = r.returnsContext
	return r.action(ollamaResponse)
}

var templateAction = regexp.MustCompile(`\{\{\s*\.(Prompt|System|Response)\s*\}\}`)

// fill renders a template of Ollama's that only places the texts. One that computes would be a program from a
// client, which Go's templates run without any bound.
func (v field) fill(prompt, system string) string {
	template := v.text()
	places := templateAction.FindAllStringSubmatchIndex(template, 4)
	if len(places) > 3 || strings.Count(template, "{{") != len(places) {
		v.fail("may have only {{ .System }}, {{ .Prompt }} and {{ .Response }}: render any other yourself, and set raw")
		return ""
	}
	var text strings.Builder
	copied := 0
	for _, place := range places {
		text.WriteString(template[copied:place[0]])
		copied = place[1]
		switch template[place[2]:place[3]] {
		case "Prompt":
			text.WriteString(prompt)
		case "System":
			text.WriteString(system)
		default:
			return text.String()
		}
	}
	return text.String() + template[copied:]
}
