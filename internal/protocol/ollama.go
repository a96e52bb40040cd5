package protocol

import (
	"cmp"
	"encoding/json"
	"maps"
	"time"

	"github.com/zenlm/zq/internal/host"
	"github.com/zenlm/zq/internal/pyjson"
)

// ollamaVersion is the release whose API this follows. Clients compare it.
const ollamaVersion = "0.17.4"

const lines = "application/x-ndjson"

var ollamaRoutes = map[string]func(*exchange) error{
	"POST /api/chat": ollamaChat, "POST /api/generate": ollamaGenerate, "POST /api/embed": ollamaEmbed, "POST /api/embeddings": ollamaEmbedOne,
	"GET /api/tags": ollamaTags, "GET /api/ps": ollamaLoaded, "POST /api/show": ollamaShow, "POST /api/pull": ollamaPull, "DELETE /api/delete": ollamaDelete,
	"GET /api/version": func(x *exchange) error { return x.reply(object{"version": ollamaVersion}) },
}

func (x *exchange) line(value object) { x.write(encode(value) + "\n") }

func (x *exchange) beginLines() {
	x.begin(lines, func(f *host.Fault) { x.line(object{"error": f.Message}) })
}

func (f fields) ollamaRequest() host.Request {
	options := f.object("options")
	r := host.Request{Model: f.text("model"), Sampling: options.sampling(), Stop: options.texts("stop"), MaxTokens: max(0, orZero(options.integer("num_predict", -2, unbounded)))}
	if effort, ok := f.get("think").(string); ok {
		r.Thinking = thinking(effort)
	} else {
		r.Thinking = f.flag("think")
	}
	switch format := f.get("format").(type) {
	case pyjson.Object:
		r.Schema = format
	case nil:
	default:
		if format == "json" {
			r.Schema = anyObject
		} else if format != "" {
			f.fail("format", `must be "json" or a JSON Schema`)
		}
	}
	return r
}

func ollamaChat(x *exchange) error {
	r := x.body.ollamaRequest()
	x.body.chat(&r)
	return x.ollama(r, func(m host.Message, firstCall int) object {
		message := object{"role": "assistant", "content": m.Content}
		if m.Reasoning != "" {
			message["thinking"] = m.Reasoning
		}
		var calls []object
		for i, call := range m.Calls {
			calls = append(calls, object{"id": call.ID, "function": object{"index": firstCall + i, "name": call.Name, "arguments": json.RawMessage(call.Arguments)}})
			message["tool_calls"] = calls
		}
		return object{"message": message}
	})
}

func ollamaGenerate(x *exchange) error {
	f, r := x.body, x.body.ollamaRequest()
	for _, key := range []string{"suffix", "template", "images", "context"} {
		if value := f.json(key); value != "" && value != "[]" {
			f.fail(key, "is not supported")
		}
	}
	switch prompt, system := f.text("prompt"), f.text("system"); {
	case prompt == "":
	case f.is("raw", false):
		r.Prompts = []host.Prompt{{Text: prompt}}
	case system != "":
		r.Messages = []host.Message{{Role: "system", Content: system}, {Role: "user", Content: prompt}}
	default:
		r.Messages = []host.Message{{Role: "user", Content: prompt}}
	}
	return x.ollama(r, func(m host.Message, _ int) object {
		if m.Reasoning != "" {
			return object{"response": m.Content, "thinking": m.Reasoning}
		}
		return object{"response": m.Content}
	})
}

// ollama answers a request, with the fields that shape makes of a part of the answer or all of it.
func (x *exchange) ollama(r host.Request, shape func(m host.Message, firstCall int) object) error {
	streams := x.body.is("stream", true)
	with := func(m host.Message, firstCall int, more object) object {
		body := shape(m, firstCall)
		body["model"], body["created_at"], body["done"] = r.Model, time.Now().UTC(), more != nil
		maps.Copy(body, more)
		return body
	}
	if r.Messages == nil && r.Prompts == nil { // that is how a client asks for a model to be loaded
		if err := cmp.Or(*x.body.err, x.Host.Load(x.ctx, r.Model)); err != nil {
			return err
		}
		return x.reply(with(host.Message{}, 0, object{"done_reason": "load"}))
	}
	if err := x.generate(r); err != nil {
		return err
	}
	if streams {
		x.beginLines()
	}
	var whole host.Answer
	if err := x.events(func(e host.Event) {
		var part host.Answer
		part.Add(e)
		if whole.Add(e); streams && e.Finish == "" {
			x.line(with(part.Message, e.CallIndex, nil))
		}
	}); err != nil {
		return err
	}
	u, reason := x.stream.Usage(), host.Stopped
	if whole.Finish == host.Cut {
		reason = host.Cut
	}
	end := object{
		"done_reason": reason, "total_duration": u.Total, "load_duration": 0, "prompt_eval_count": u.Prompt, "prompt_cached_count": u.Cached,
		"prompt_eval_duration": u.FirstToken, "eval_count": u.Output, "eval_duration": u.Total - u.FirstToken,
	}
	if !streams {
		return x.reply(with(whole.Message, 0, end))
	}
	x.line(with(host.Message{}, 0, end))
	return nil
}

func (x *exchange) ollamaEmbedding(key string) (host.Summaries, error) {
	f := x.body
	r := host.Embedding{Model: f.text("model"), Texts: f.prompts(key), Dimensions: orZero(f.integer("dimensions", 0, unbounded))}
	r.Truncation = f.ollamaTruncation()
	if *f.err != nil {
		return host.Summaries{}, *f.err
	}
	return x.Host.Embed(x.ctx, r)
}

func ollamaEmbed(x *exchange) error {
	began := time.Now()
	s, err := x.ollamaEmbedding("input")
	if err != nil {
		return err
	}
	return x.reply(object{"model": s.Model, "embeddings": s.Values, "total_duration": time.Since(began), "load_duration": 0, "prompt_eval_count": s.Tokens})
}

func ollamaEmbedOne(x *exchange) error {
	s, err := x.ollamaEmbedding("prompt")
	if err != nil {
		return err
	}
	return x.reply(object{"embedding": s.Values[0]})
}
