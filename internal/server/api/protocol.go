// Package api has a thin adapter from each HTTP API to package host: OpenAI's, Anthropic's, Ollama's and
// llama-server's.
//
// A route first reads its request, and returns the action that answers it. Before that action runs, each field that
// the route did not read is refused by name, unless it is known to be harmless. So a route supports exactly the
// fields that it reads.
package api

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/decode"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/server/host"
	"github.com/zenlm/zq/internal/server/scheduler"
)

const (
	// patience is how long a client may take to send a body, or to take one write.
	patience = time.Minute
	// silence is how long a stream goes without a sign of life.
	silence = 10 * time.Second
	// StatusGone is logged for a client that has left, as nginx does.
	StatusGone = 499
)

type object = map[string]any

// Options says which routes there are.
type Options struct {
	Host   *host.Host
	Log    *slog.Logger
	Bodies *Bodies
	// Ignore names fields to pass over. "*" is any that is unknown.
	Ignore []string
	// Ollama adds its routes, and Manage those that download and delete.
	Ollama, Manage bool
}

type (
	route  func(body *fields) action
	action func(x *exchange) error
)

// bodiless makes a route of an action that reads no body.
func bodiless(act action) route { return func(*fields) action { return act } }

// routes returns the routes that every server has.
func routes() map[string]route {
	all := map[string]route{
		"POST /v1/completions": completion, "POST /completions": eitherCompletion,
		"POST /v1/embeddings": embeddings, "POST /embeddings": eitherEmbeddings, "POST /embedding": llamaEmbeddings,
		"POST /completion": llamaCompletion, "POST /infill": infill, "POST /v2/rerank": rerank,
		"POST /tokenize": tokenize, "POST /detokenize": detokenize, "POST /apply-template": applyTemplate,
		"GET /props": bodiless(props), "GET /slots": bodiless(slots), "GET /tokenizer_info": bodiless(tokenizerInfo),
	}
	for pattern, read := range map[string]route{
		"POST /v1/chat/completions": chatCompletion, "POST /v1/chat/completions/input_tokens": countChat,
		"POST /v1/responses": respond, "POST /v1/responses/input_tokens": countResponse,
		"POST /v1/messages": message, "POST /v1/messages/count_tokens": countMessage,
		"POST /v1/rerank": rerank, "POST /v1/reranking": rerank,
		"GET /v1/models": bodiless(listModels), "GET /v1/models/{name...}": bodiless(showModel),
	} {
		all[pattern] = read
		all[strings.Replace(pattern, "/v1", "", 1)] = read
	}
	return all
}

// Register adds the routes.
func Register(mux *http.ServeMux, o Options) {
	all := routes()
	if o.Ollama {
		maps.Copy(all, ollamaRoutes)
	}
	for pattern, read := range all {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			x := &exchange{Options: o, w: w, r: r, ctx: r.Context(), share: share{bodies: o.Bodies}}
			x.serve(read)
		})
	}
}

// exchange is one request and its reply.
type exchange struct {
	images []*picture.File // of the request's messages

	Options
	w     http.ResponseWriter
	r     *http.Request
	ctx   context.Context
	share share

	stream *host.Stream
	// failed, once a stream has begun, reports an error within it.
	failed   func(*host.Fault)
	writeErr error
}

func (x *exchange) serve(read route) {
	defer x.share.release()
	data := []byte("{}")
	if x.r.Method != http.MethodGet && x.r.Method != http.MethodHead {
		var err error
		data, err = x.share.read(x.w, x.r)
		if err != nil {
			x.share.release()
			RefuseUnread(x.w, x.r, x.fault(err))
			return
		}
	}
	act, err := x.prepare(read, data)
	if err == nil {
		err = act(x)
	}
	x.closeStream()
	switch {
	case err == nil:
	case x.failed != nil:
		x.failed(x.fault(err))
	default:
		Refuse(x.w, x.r, x.fault(err))
	}
}

// prepare reads a request, and accounts for all its fields and for the memory that they take.
func (x *exchange) prepare(read route, data []byte) (action, error) {
	body, err := parseBody(data, x.Ignore)
	if err != nil {
		return nil, err
	}
	act := read(body)
	x.images = body.images
	if err := body.settle(); err != nil {
		return nil, err
	}
	if body.ignored != nil {
		var names []string
		for _, name := range body.ignored {
			names = append(names, url.QueryEscape(name[:min(len(name), 60)]))
		}
		x.w.Header().Set("Zq-Ignored-Fields", strings.Join(names, ", "))
	}
	return act, x.share.grow(int64(body.entries*entryBytes + body.values*valueBytes))
}

// generate starts a request.
func (x *exchange) generate(r decode.Request) (err error) {
	x.stream, err = x.Host.Generate(x.ctx, x.withImages(r))
	return err
}

// events calls handle for each event, and with an idle event after each pause, until the client has gone.
func (x *exchange) events(pause time.Duration, handle func(decode.Event)) error {
	for e, err := range x.stream.Events(pause) {
		if err != nil {
			return err
		}
		handle(e)
		if x.writeErr != nil {
			return context.Canceled
		}
	}
	return nil
}

func (x *exchange) closeStream() {
	if x.stream == nil {
		return
	}
	x.stream.Close()
	u := x.stream.Usage()
	x.Log.Info("generated", "model", x.stream.Model, "prompt_tokens", u.Prompt, "cached_tokens", u.Cached,
		"output_tokens", u.Output, "first_token_seconds", u.FirstToken.Seconds())
	x.stream = nil
}

// fault returns what the client is to be told of an error.
func (x *exchange) fault(err error) *host.Fault {
	if f, known := errors.AsType[*host.Fault](err); known {
		return f
	}
	switch {
	case errors.Is(err, scheduler.ErrClosed) || errors.Is(context.Cause(x.ctx), scheduler.ErrClosed):
		return &host.Fault{Status: http.StatusServiceUnavailable, Message: scheduler.ErrClosed.Error()}
	case errors.Is(err, context.DeadlineExceeded):
		return &host.Fault{Status: http.StatusRequestTimeout, Message: "the request ran past the server's --timeout"}
	case errors.Is(err, context.Canceled):
		return &host.Fault{Status: StatusGone, Message: "the client has gone"}
	}
	x.Log.Error("a request failed", "error", err.Error())
	return &host.Fault{Status: http.StatusInternalServerError, Message: "the request failed: the server's log says why"}
}
