// Command mockhub runs the mock hub for tests in other languages, and prints its address and its token.
// GET /log gives what it has seen. After POST /hold?after=N, storage stalls once it has N files and a part of the
// next, until POST /hold.
package main

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/zenlm/zq/internal/testkit/testhub"
)

//nolint:forbidigo // it is a command
func main() {
	hub := testhub.New(64 << 10)
	var holdAfter, held atomic.Int64
	hub.Intercept(func(w http.ResponseWriter, r *http.Request, usual http.Handler) {
		holds := holdAfter.Load() > 0 && int64(len(hub.Log().Stored)) >= holdAfter.Load()
		switch {
		case r.URL.Path == "/log":
			_ = json.NewEncoder(w).Encode(struct {
				testhub.Log
				Held int64 `json:"held"`
			}{hub.Log(), held.Load()})
		case r.URL.Path == "/hold":
			after, _ := strconv.Atoi(r.URL.Query().Get("after")) // without one it is 0
			holdAfter.Store(int64(after))
		case holds && r.URL.RawQuery == testhub.Signature && !strings.HasSuffix(r.URL.Path, "/1"):
			_, _ = io.Copy(io.Discard, r.Body) // only then does the server see the client leave
			held.Add(1)
			<-r.Context().Done()
		default:
			usual.ServeHTTP(w, r)
		}
	})
	_ = json.NewEncoder(os.Stdout).Encode(map[string]string{"url": hub.URL, "token": testhub.Token})
	_, _ = io.Copy(io.Discard, os.Stdin) // it ends with the test that started it
}
