package api

import (
	"encoding/json"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/server/host"
)

// Refuse writes an error in the shape that the route's clients expect.
func Refuse(w http.ResponseWriter, r *http.Request, f *host.Fault) {
	var body object
	switch path := strings.TrimPrefix(r.URL.Path, "/v1"); {
	case strings.HasPrefix(path, "/messages") || r.Header.Get("Anthropic-Version") != "":
		body = anthropicError(f)
	case strings.HasPrefix(path, "/api/"):
		body = object{"error": f.Message}
	default:
		body = openAIError(f)
	}
	if f.Status == http.StatusTooManyRequests || f.Status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	// With its length, the reply is whole for the client while the request's body is still going by.
	w.Header().Set("Content-Length", strconv.Itoa(len(encode(body))+1))
	Reply(w, f.Status, body)
}

func openAIError(f *host.Fault) object {
	kind := "invalid_request_error"
	if f.Status == http.StatusTooManyRequests {
		kind = "rate_limit_error"
	} else if f.Status >= http.StatusInternalServerError {
		kind = "server_error"
	}
	return object{"error": object{"message": f.Message, "type": kind, "param": orNull(f.Param), "code": orNull(f.Code)}}
}

var anthropicErrors = map[int]string{
	http.StatusUnauthorized:          "authentication_error",
	http.StatusForbidden:             "permission_error",
	http.StatusNotFound:              "not_found_error",
	http.StatusRequestEntityTooLarge: "request_too_large",
	http.StatusTooManyRequests:       "rate_limit_error",
	http.StatusInternalServerError:   "api_error",
	http.StatusServiceUnavailable:    "overloaded_error",
}

func anthropicError(f *host.Fault) object {
	kind, ok := anthropicErrors[f.Status]
	if !ok {
		kind = "invalid_request_error"
	}
	return object{"type": "error", "error": object{"type": kind, "message": f.Message}}
}

// Reply writes JSON.
func Reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(patience)) // A recorder has none.
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The client may have gone.
}

func (x *exchange) reply(body any) error {
	Reply(x.w, http.StatusOK, body)
	return nil
}

const (
	eventStream = "text/event-stream"
	// heartbeat is a comment, which keeps a stream of events open while nothing happens.
	heartbeat = ": working\n\n"
)

// begin starts a stream of some content type.
func (x *exchange) begin(kind string, failed func(*host.Fault)) {
	x.failed = failed
	x.w.Header().Set("Content-Type", kind)
	x.w.Header().Set("Cache-Control", "no-cache")
	x.w.Header().Set("X-Accel-Buffering", "no")
	x.write("")
}

func (x *exchange) write(text string) {
	if x.writeErr != nil {
		return
	}
	control := http.NewResponseController(x.w)
	_ = control.SetWriteDeadline(time.Now().Add(patience)) // A recorder has none.
	_, x.writeErr = io.WriteString(x.w, text)
	if x.writeErr == nil {
		x.writeErr = control.Flush()
	}
}

func encode(value any) string {
	data, _ := json.Marshal(value) // All numbers are finite.
	return string(data)
}

func (x *exchange) data(value object) { x.write("data: " + encode(value) + "\n\n") }

// event writes a server-sent event that has its type as its name.
func (x *exchange) event(kind string, value object) {
	value["type"] = kind
	x.write("event: " + kind + "\ndata: " + encode(value) + "\n\n")
}

// sender returns x.event after beginning a stream, or if there is to be none a function that does nothing.
func (x *exchange) sender(streams bool, failed func(*host.Fault)) func(kind string, value object) {
	if !streams {
		return func(string, object) {}
	}
	x.begin(eventStream, failed)
	return x.event
}

// orNull makes "" null.
func orNull[T ~string](text T) any {
	if text == "" {
		return nil
	}
	return text
}

// orEmpty makes a nil slice an empty list.
func orEmpty[T any](items []T) []T {
	if items == nil {
		return []T{}
	}
	return items
}

// argumentObject is for the protocols whose arguments are an object. Those of a call that was cut short are none.
func argumentObject(arguments string) json.RawMessage {
	if !json.Valid([]byte(arguments)) {
		return json.RawMessage("{}")
	}
	return json.RawMessage(arguments)
}
