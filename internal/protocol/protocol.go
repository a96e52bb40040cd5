// Package protocol has a thin adapter from each HTTP API to package host: OpenAI's,
// Anthropic's and Ollama's. It imports host, schedule and pyjson.
package protocol

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/host"
	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/internal/schedule"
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
	Host *host.Host
	Log  *slog.Logger
	// Ollama adds its routes, and Manage those that download and delete.
	Ollama, Manage bool
}

// Register adds the routes.
func Register(mux *http.ServeMux, o Options) {
	routes := map[string]func(*exchange) error{
		"POST /v1/chat/completions": chatCompletion, "POST /v1/completions": completion, "POST /v1/responses": respond,
		"POST /v1/embeddings": embeddings, "POST /v1/rerank": rerank, "POST /tokenize": tokenize,
		"GET /v1/models": listModels, "GET /v1/models/{name...}": showModel,
		"POST /v1/messages": message, "POST /v1/messages/count_tokens": countTokens,
	}
	if o.Ollama {
		for pattern, handle := range ollamaRoutes {
			routes[pattern] = handle
		}
	}
	for pattern, handle := range routes {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			x := &exchange{Options: o, w: w, r: r, ctx: r.Context()}
			err := x.read()
			if err == nil {
				err = handle(x)
			}
			x.finish(err)
		})
	}
}

// exchange is one request and its reply.
type exchange struct {
	Options
	w    http.ResponseWriter
	r    *http.Request
	ctx  context.Context
	body fields

	stream *host.Stream
	// failed, once a stream has begun, reports an error within it.
	failed   func(*host.Fault)
	writeErr error
}

func (x *exchange) read() error {
	if x.r.Method == http.MethodGet || x.r.Method == http.MethodHead {
		return nil
	}
	control := http.NewResponseController(x.w)
	_ = control.SetReadDeadline(time.Now().Add(patience)) // a recorder has none
	data, err := io.ReadAll(x.r.Body)
	_ = control.SetReadDeadline(time.Time{})
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return &host.Fault{Status: http.StatusRequestEntityTooLarge, Message: fmt.Sprintf("the body is past the limit of %d bytes: send less, or raise --body-limit", tooLarge.Limit)}
	} else if errors.Is(err, os.ErrDeadlineExceeded) {
		return &host.Fault{Status: http.StatusRequestTimeout, Message: "the body took too long to arrive"}
	}
	var value any
	if err == nil {
		value, err = pyjson.Parse(data)
	}
	whole, ok := value.(pyjson.Object)
	if err != nil || !ok {
		return host.Invalid("", "the body must be a JSON object: %v", errors.Join(err, errors.New("it is none")))
	}
	x.body = fields{values: whole, err: new(error)}
	return nil
}

// generate starts a request, unless reading it has failed.
func (x *exchange) generate(r host.Request) (err error) {
	if err = *x.body.err; err == nil {
		x.stream, err = x.Host.Generate(x.ctx, r)
	}
	return err
}

// events calls handle for each, until the client has gone.
func (x *exchange) events(handle func(host.Event)) error {
	for e, err := range x.stream.Events(silence) {
		if err != nil {
			return err
		}
		if handle(e); x.writeErr != nil {
			return context.Canceled
		}
	}
	return nil
}

func (x *exchange) finish(err error) {
	if x.stream != nil {
		x.stream.Close()
		u := x.stream.Usage()
		x.Log.Info("generated", "model", x.stream.Model, "prompt_tokens", u.Prompt, "cached_tokens", u.Cached, "output_tokens", u.Output,
			"first_token_seconds", u.FirstToken.Seconds())
	}
	if err == nil {
		return
	}
	f, known := errors.AsType[*host.Fault](err)
	switch cause := context.Cause(x.ctx); {
	case known:
	case errors.Is(err, schedule.ErrClosed) || errors.Is(cause, schedule.ErrClosed):
		f = &host.Fault{Status: http.StatusServiceUnavailable, Message: schedule.ErrClosed.Error()}
	case errors.Is(err, context.DeadlineExceeded):
		f = &host.Fault{Status: http.StatusRequestTimeout, Message: "the request ran past the server's --timeout"}
	case errors.Is(err, context.Canceled):
		f = &host.Fault{Status: StatusGone, Message: "the client has gone"}
	default:
		x.Log.Error("a request failed", "error", err.Error())
		f = &host.Fault{Status: http.StatusInternalServerError, Message: "the request failed: the server's log says why"}
	}
	if x.failed != nil {
		x.failed(f)
	} else {
		Refuse(x.w, x.r, f)
	}
}

// Refuse writes an error in the shape that the route's clients expect.
func Refuse(w http.ResponseWriter, r *http.Request, f *host.Fault) {
	body := openAIError(f)
	if strings.HasPrefix(r.URL.Path, "/v1/messages") {
		body = anthropicError(f)
	} else if strings.HasPrefix(r.URL.Path, "/api/") {
		body = object{"error": f.Message}
	}
	if f.Status == http.StatusTooManyRequests || f.Status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	Reply(w, f.Status, body)
}

// Reply writes JSON.
func Reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(patience)) // a recorder has none
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client may have gone
}

func (x *exchange) reply(body any) error {
	Reply(x.w, http.StatusOK, body)
	return nil
}

// begin starts a stream of some content type.
func (x *exchange) begin(kind string, failed func(*host.Fault)) {
	x.failed = failed
	x.w.Header().Set("Content-Type", kind)
	x.w.Header().Set("Cache-Control", "no-cache")
	x.w.Header().Set("X-Accel-Buffering", "no")
	x.write("")
}

const eventStream = "text/event-stream"

func (x *exchange) write(text string) {
	if control := http.NewResponseController(x.w); x.writeErr == nil {
		_ = control.SetWriteDeadline(time.Now().Add(patience)) // a recorder has none
		if _, x.writeErr = io.WriteString(x.w, text); x.writeErr == nil {
			x.writeErr = control.Flush()
		}
	}
}

func encode(value any) string {
	data, _ := json.Marshal(value) // all numbers are finite
	return string(data)
}

func (x *exchange) data(value object) { x.write("data: " + encode(value) + "\n\n") }

// event writes one that has its type as its name.
func (x *exchange) event(kind string, value object) {
	value["type"] = kind
	x.write("event: " + kind + "\ndata: " + encode(value) + "\n\n")
}

// orNull makes "" null.
func orNull[T ~string](text T) any {
	if text == "" {
		return nil
	}
	return text
}
