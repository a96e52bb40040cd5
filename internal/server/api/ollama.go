package api

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/server/host"
)

// ollamaVersion is the release whose API this follows. Clients compare it.
const ollamaVersion = "0.17.4"

var ollamaRoutes = map[string]route{
	"POST /api/chat": ollamaChat, "POST /api/generate": ollamaGenerate,
	"POST /api/embed": ollamaEmbed, "POST /api/embeddings": ollamaEmbedOne,
	"GET /api/tags": bodiless(ollamaTags), "GET /api/ps": bodiless(ollamaLoaded), "POST /api/show": ollamaShow,
	"POST /api/pull": ollamaPull, "DELETE /api/delete": ollamaDelete,
	"GET /api/version": bodiless(func(x *exchange) error { return x.reply(object{"version": ollamaVersion}) }),
}

func (x *exchange) line(value object) { x.write(encode(value) + "\n") }

func (x *exchange) beginLines() {
	x.begin("application/x-ndjson", func(f *host.Fault) { x.line(object{"error": f.Message}) })
}

// ollamaShape makes the fields of a reply that have a part of the answer, or all of it.
type ollamaShape func(m decode.Message, firstCall int) object

func ollamaMessage(m decode.Message, firstCall int) object {
	message := object{"role": "assistant", "content": m.Content}
	if m.Reasoning != "" {
		message["thinking"] = m.Reasoning
	}
	var calls []object
	for i, call := range m.Calls {
		if json.Valid([]byte(call.Arguments)) { // A call that was cut short cannot be told here.
			function := object{"index": firstCall + i, "name": call.Name, "arguments": json.RawMessage(call.Arguments)}
			calls = append(calls, object{"id": call.ID, "function": function})
			message["tool_calls"] = calls
		}
	}
	return object{"message": message}
}

func ollamaResponse(m decode.Message, _ int) object {
	if m.Reasoning != "" {
		return object{"response": m.Content, "thinking": m.Reasoning}
	}
	return object{"response": m.Content}
}

func (r *ollamaRequest) action(shape ollamaShape) action {
	return func(x *exchange) error {
		w := ollamaWriter{r, x, shape}
		if r.Messages == nil && r.Prompts == nil {
			return w.load()
		}
		if err := r.fit(x); err != nil {
			return err
		}
		if err := x.generate(r.Request); err != nil {
			return err
		}
		return w.answer()
	}
}

// fit enforces options.num_ctx. Where Ollama would cut the prompt unasked, that is an error here.
func (r *ollamaRequest) fit(x *exchange) error {
	window := r.window
	if window == 0 {
		window = unbounded
	}
	if r.truncates {
		if err := x.dropOldTurns(&r.Request, window); err != nil {
			return err
		}
	}
	if r.window == 0 {
		return nil
	}
	tokens, context, err := x.measure(r.Request)
	if err != nil || window >= context {
		return err
	}
	if tokens >= window {
		const format = "the prompt has %d tokens, and options.num_ctx is %d: raise it, or leave it out"
		return &host.Fault{
			Status: http.StatusBadRequest, Code: "context_length_exceeded", Param: "options.num_ctx",
			Message: fmt.Sprintf(format, tokens, window),
		}
	}
	limitTokens(&r.Request, new(window-tokens))
	return nil
}

// release applies keep_alive, once the request's own work is done.
func (r *ollamaRequest) release(x *exchange) error {
	x.closeStream()
	if r.keepAlive == nil {
		return nil
	}
	return x.Host.KeepAlive(r.Model, *r.keepAlive)
}

type ollamaWriter struct {
	*ollamaRequest
	x     *exchange
	shape ollamaShape
}

func (w ollamaWriter) body(m decode.Message, firstCall int, logprobs []decode.Logprob) object {
	body := w.shape(m, firstCall)
	body["model"], body["created_at"], body["done"] = w.Model, time.Now().UTC(), false
	if logprobs != nil {
		body["logprobs"] = entryForm{}.entries(logprobs)
	}
	return body
}

// load answers a request without a prompt, which is how a client asks for a model to be loaded or unloaded.
func (w ollamaWriter) load() error {
	body := w.body(decode.Message{}, 0, nil)
	body["done"], body["done_reason"] = true, "unload"
	if w.keepAlive == nil || *w.keepAlive != 0 {
		body["done_reason"] = "load"
		if err := w.x.Host.Load(w.x.ctx, w.Model); err != nil {
			return err
		}
	}
	if err := w.release(w.x); err != nil {
		return err
	}
	return w.x.reply(body)
}

func (w ollamaWriter) answer() error {
	x, stream := w.x, w.x.stream
	if w.streams {
		x.beginLines()
	}
	var joiner decode.Joiner
	err := x.events(silence, func(e decode.Event) {
		joiner.Add(e)
		part := decode.Message{Reasoning: e.Reasoning, Content: e.Content}
		if e.Call != nil {
			part.Calls = []decode.Call{*e.Call}
		}
		if w.streams && (e.Reasoning != "" || e.Content != "" || e.Call != nil || e.Logprobs != nil || e.Idle()) {
			x.line(w.body(part, e.CallIndex, e.Logprobs))
		}
	})
	if err != nil {
		return err
	}
	if err := w.release(x); err != nil {
		return err
	}
	whole, u := joiner.Answer(), stream.Usage()
	end := w.body(decode.Message{}, 0, nil)
	if !w.streams {
		end = w.body(whole.Message, 0, whole.Logprobs)
	}
	end["done"], end["done_reason"] = true, decode.Stopped
	if whole.Finish == decode.Cut {
		end["done_reason"] = decode.Cut
	}
	end["total_duration"], end["load_duration"] = u.Total, u.Load
	end["prompt_eval_count"], end["prompt_cached_count"], end["prompt_eval_duration"] = u.Prompt, u.Cached, u.PromptTime
	end["eval_count"], end["eval_duration"] = u.Output, u.OutputTime
	if w.returnsContext {
		end["context"] = slices.DeleteFunc(slices.Concat(stream.Prompts[0], whole.Tokens), softtoken.Is)
	}
	if !w.streams {
		return x.reply(end)
	}
	x.line(end)
	return nil
}

func ollamaEmbed(f *fields) action {
	return f.ollamaEmbedding("input", func(s host.Summaries, spent time.Duration) object {
		return object{
			"model": s.Model, "embeddings": orEmpty(s.Values),
			"total_duration": spent, "load_duration": 0, "prompt_eval_count": s.Tokens,
		}
	})
}

func ollamaEmbedOne(f *fields) action {
	f.get("prompt").text()
	return f.ollamaEmbedding("prompt", func(s host.Summaries, _ time.Duration) object {
		return object{"embedding": orEmpty(slices.Concat(s.Values...))}
	})
}

// ollamaEmbedding cuts long texts unless the request says not to. A request without a text only loads or unloads the
// model.
func (f *fields) ollamaEmbedding(key string, shape func(host.Summaries, time.Duration) object) action {
	r := f.ollamaOptions()
	embedding := host.Embedding{
		Model:      r.Model,
		Dimensions: orZero(f.get("dimensions").integer(0, unbounded)),
		Truncation: host.Truncation{Allowed: f.get("truncate").is(true), Tokens: r.window},
	}
	if input := f.get(key); !input.empty() {
		embedding.Texts = input.inputs()
	}
	return func(x *exchange) (err error) {
		began, s := time.Now(), host.Summaries{Model: r.Model}
		if embedding.Texts != nil {
			s, err = x.Host.Embed(x.ctx, embedding)
		} else if r.keepAlive == nil || *r.keepAlive != 0 {
			err = x.Host.Load(x.ctx, r.Model)
		}
		if err != nil {
			return err
		}
		if err := r.release(x); err != nil {
			return err
		}
		return x.reply(shape(s, time.Since(began)))
	}
}
