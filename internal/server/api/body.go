package api

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/zenlm/zq/internal/server/host"
)

// Bodies bounds the size of each request, and of all that are under way together.
type Bodies struct {
	// Limit is for one body. InFlight must be at least InFlightFor(Limit).
	Limit, InFlight int64

	mutex sync.Mutex
	held  int64
}

// A body past smallBody may not take the last quarter of the bytes in flight, so that a few clients with large
// bodies cannot shut out all the others.
const smallBody = 1 << 20

// InFlightFor returns the least bound on bytes in flight that admits a body of some size.
func InFlightFor(limit int64) int64 { return limit + limit/3 + 4 }

// LimitWithin returns the largest body that a bound on bytes in flight admits.
func LimitWithin(inFlight int64) int64 { return inFlight - inFlight/4 }

// Held returns the bytes in flight now.
func (b *Bodies) Held() int64 {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.held
}

// share is one request's part of the bytes in flight.
type share struct {
	bodies *Bodies
	bytes  int64
}

// grow takes more bytes, or refuses the request. It does not wait, since a waiting request holds bytes too.
func (s *share) grow(more int64) error {
	b := s.bodies
	room := b.InFlight
	if s.bytes+more > smallBody {
		room = LimitWithin(room)
	}
	more = min(more, room-s.bytes) // A request within the limits always fits an idle server.
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if more > 0 && b.held+more > room {
		return &host.Fault{
			Status: http.StatusTooManyRequests, Code: "rate_limit_exceeded",
			Message: "the requests under way take all of the server's --bodies-in-flight: try again shortly",
		}
	}
	b.held += more
	s.bytes += more
	return nil
}

func (s *share) release() {
	s.bodies.mutex.Lock()
	defer s.bodies.mutex.Unlock()
	s.bodies.held -= s.bytes
	s.bytes = 0
}

// read admits a request before it reads any of its body.
func (s *share) read(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	limit := s.bodies.Limit
	tooLarge := &host.Fault{
		Status:  http.StatusRequestEntityTooLarge,
		Message: fmt.Sprintf("the body is past the limit of %d bytes: send less, or raise --body-limit", limit),
	}
	if r.ContentLength > limit {
		return nil, tooLarge
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(patience)) // A recorder has none.
	data, err := s.take(r, limit)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, &host.Fault{Status: http.StatusRequestTimeout, Message: "the body took too long to arrive"}
	}
	_ = control.SetReadDeadline(time.Time{})
	if _, refused := errors.AsType[*host.Fault](err); refused {
		return nil, err
	}
	if err != nil {
		return nil, host.Invalid("", "the body is cut short: %v", err)
	}
	if int64(len(data)) > limit {
		return nil, tooLarge
	}
	return data, nil
}

// take reads up to a byte more than the limit. A body of unknown length is admitted a piece at a time.
func (s *share) take(r *http.Request, limit int64) ([]byte, error) {
	if r.ContentLength >= 0 {
		if err := s.grow(r.ContentLength); err != nil {
			return nil, err
		}
		data := make([]byte, r.ContentLength)
		_, err := io.ReadFull(r.Body, data)
		return data, err
	}
	const piece = 16 << 10
	var data bytes.Buffer
	for int64(data.Len()) <= limit {
		if err := s.grow(piece); err != nil {
			return nil, err
		}
		_, err := io.CopyN(&data, r.Body, piece)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, err
		}
	}
	return data.Bytes(), nil
}

// Admit puts the handler of another JSON protocol under the same bounds. Since it will parse all of a body,
// that is held to the limit on values.
func (b *Bodies) Admit(handler http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		own := share{bodies: b}
		defer own.release()
		data, err := own.read(w, r)
		if fault, refused := errors.AsType[*host.Fault](err); refused {
			own.release()
			RefuseUnread(w, r, fault)
			return
		}
		values := countValues(string(data))
		if values > maxValues {
			message := fmt.Sprintf("the body is past the limit of %d JSON values", maxValues)
			Refuse(w, r, &host.Fault{Status: http.StatusBadRequest, Message: message})
			return
		}
		if fault, refused := errors.AsType[*host.Fault](own.grow(int64(values * valueBytes))); refused {
			Refuse(w, r, fault)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(data))
		handler.ServeHTTP(w, r)
	})
}

// maxDiscarded bounds what is read of a refused body.
const maxDiscarded = 256 << 20

// RefuseUnread refuses a request at once, and then lets the rest of its body go by. Most clients read nothing
// until they have sent it all, and would otherwise see only a broken connection.
func RefuseUnread(w http.ResponseWriter, r *http.Request, f *host.Fault) {
	if r.ContentLength == 0 {
		Refuse(w, r, f)
		return
	}
	control := http.NewResponseController(w)
	_ = control.EnableFullDuplex() // HTTP/2 is that already.
	w.Header().Set("Connection", "close")
	Refuse(w, r, f)
	if control.Flush() != nil || f.Status == http.StatusRequestTimeout {
		return
	}
	_ = control.SetReadDeadline(time.Now().Add(patience))
	_, _ = io.CopyN(io.Discard, r.Body, maxDiscarded) // The client may stop at any point.
}
