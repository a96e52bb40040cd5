package hub

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

// sendPart answers as for the whole of data, but sends only count bytes.
func sendPart(w http.ResponseWriter, r *http.Request, data []byte, count int) {
	var first int
	_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-", &first)
	w.Header().Set("Content-Length", strconv.Itoa(len(data)-first))
	if first > 0 {
		w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, len(data)-1, len(data)))
		w.WriteHeader(http.StatusPartialContent)
	}
	_, _ = w.Write(data[first:min(first+count, len(data))])
	w.(http.Flusher).Flush()
}

func TestBrokenConnectionsResumeWhileTheyGain(t *testing.T) {
	h := newTestHub(t)
	h.on(weightsName, always, func(w http.ResponseWriter, r *http.Request) {
		sendPart(w, r, h.files[weightsName], 100_000)
	})
	h.fetch(t, h.open(t), weightsName)
	if got := h.seen(weightsName); len(got) != 11 || got[10] != "bytes=1000000-1048575" {
		t.Errorf("ranges %q", got)
	}
}

func TestTrickleIsGivenUp(t *testing.T) {
	h := newTestHub(t)
	h.on(weightsName, always, func(w http.ResponseWriter, r *http.Request) { sendPart(w, r, h.files[weightsName], 1) })
	r := h.open(t)
	r.patience.total = 8
	testenv.WantError(t, r.Fetch(t.Context(), weightsName), weightsName, "unexpected EOF")
	if got := len(h.seen(weightsName)); got != 8 {
		t.Errorf("%d attempts", got)
	}
}

func TestStallEndsTheAttempt(t *testing.T) {
	h := newTestHub(t)
	h.on(weightsName, 2, func(w http.ResponseWriter, r *http.Request) {
		if len(h.seen(weightsName)) == 2 {
			sendPart(w, r, h.files[weightsName], 1000)
		}
		<-r.Context().Done()
	})
	r := h.open(t)
	r.patience.stall = 250 * time.Millisecond
	h.fetch(t, r, weightsName)
	if got := h.seen(weightsName); !slices.Contains(got, "bytes=1000-1048575") {
		t.Errorf("ranges %q", got)
	}
}

func TestInterruptedRunResumes(t *testing.T) {
	h := newTestHub(t)
	h.on(weightsName, 1, func(w http.ResponseWriter, r *http.Request) { sendPart(w, r, h.files[weightsName], 5000) })
	r := h.open(t)
	r.patience.backoff = time.Hour
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	r.progress = onMessage(cancel)
	if err := r.Fetch(ctx, weightsName); !errors.Is(err, context.Canceled) || r.Cached(weightsName) {
		t.Fatalf("error %v, cached %v", err, r.Cached(weightsName))
	}
	h.fetch(t, h.open(t), weightsName)
	if got := h.seen(weightsName); !slices.Equal(got, []string{"bytes=0-1048575", "bytes=5000-1048575"}) {
		t.Errorf("ranges %q", got)
	}
}

func TestPartialFileOfAnyKindIsCompleted(t *testing.T) {
	weights := newTestHub(t).files[weightsName]
	for name, c := range map[string]struct {
		partial  []byte
		handle   http.HandlerFunc
		requests int
	}{
		"whole":         {weights, nil, 0},
		"too long":      {append(slices.Clone(weights), 0), nil, 1},
		"damaged":       {make([]byte, 100), nil, 2},
		"range ignored": {weights[:100], answer(string(weights)), 1},
		"range refused": {weights[:100], refuse(416), 2},
		"range wrong":   {weights[:100], refuse(206, "Content-Range", "bytes 7-8/9"), 2},
	} {
		t.Run(name, func(t *testing.T) {
			h := newTestHub(t)
			if c.handle != nil {
				h.on(weightsName, 1, c.handle)
			}
			r := h.open(t)
			partial := r.cache.blob(r.files[weightsName]) + ".incomplete"
			testenv.Must(t, os.MkdirAll(filepath.Dir(partial), 0o777))
			testenv.Must(t, os.WriteFile(partial, c.partial, 0o666))
			h.fetch(t, r, weightsName)
			if got := h.seen(weightsName); len(got) != c.requests {
				t.Errorf("ranges %q, want %d requests", got, c.requests)
			}
		})
	}
}

func TestWrongContentIsNeverKept(t *testing.T) {
	for _, name := range []string{configName, weightsName} {
		h := newTestHub(t)
		altered := slices.Clone(h.files[name])
		altered[1] ^= 1
		h.on(name, always, answer(string(altered)))
		r := h.open(t)
		testenv.WantError(t, r.Fetch(t.Context(), name), name, "checksum")
		blobs, _ := os.ReadDir(filepath.Join(r.cache.dir, "blobs"))
		if len(blobs) > 0 || r.Cached(name) || len(h.seen(name)) != 2 {
			t.Errorf("%s left %v after %d requests", name, blobs, len(h.seen(name)))
		}
	}
}

func TestRetryAfterIsObeyed(t *testing.T) {
	t.Parallel()
	h := newTestHub(t)
	h.on(configName, 1, refuse(429, "Retry-After", "1"))
	start := time.Now()
	h.fetch(t, h.open(t), configName)
	if took := time.Since(start); took < time.Second {
		t.Errorf("came back after %s", took)
	}
	date := time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)
	wait := requestedWait(&http.Response{Header: http.Header{"Retry-After": {date}}})
	if wait.Round(time.Minute) != time.Hour {
		t.Errorf("%s is %s away", date, wait)
	}
}

func TestHeaderIsReadWithOneSmallRequest(t *testing.T) {
	h := newTestHub(t)
	r := h.open(t)
	reader, size, err := r.ReaderAt(t.Context(), weightsName)
	testenv.Must(t, err)
	header := make([]byte, 30_000)
	_, err = reader.ReadAt(header[:8], 0)
	testenv.Must(t, err)
	_, err = reader.ReadAt(header[8:], 8)
	testenv.Must(t, err)
	got := h.seen(weightsName)
	if !slices.Equal(got, []string{"bytes=0-131071"}) || size != 1<<20 || r.Cached(weightsName) {
		t.Errorf("ranges %q, size %d", got, size)
	}
	if !bytes.Equal(header, h.files[weightsName][:len(header)]) {
		t.Error("wrong bytes")
	}
}

func TestReaderAtEqualsTheFile(t *testing.T) {
	for _, kind := range []string{"ranges", "ranges ignored", "cached"} {
		h := newTestHub(t)
		r, weights := h.open(t), h.files[weightsName]
		switch kind {
		case "ranges":
			h.on(weightsName, 1, func(w http.ResponseWriter, r *http.Request) { sendPart(w, r, weights, 0) })
		case "ranges ignored":
			h.on(weightsName, always, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(weights) })
		case "cached":
			h.fetch(t, r, weightsName)
			h.on("/", always, refuse(403))
		}
		reader, _, err := r.ReaderAt(t.Context(), weightsName)
		testenv.Must(t, err)
		rapid.Check(t, func(t *rapid.T) {
			offset := rapid.Int64Range(0, int64(len(weights))+10).Draw(t, "offset")
			got := make([]byte, rapid.IntRange(1, 300_000).Draw(t, "length"))
			want := make([]byte, len(got))
			n, err := reader.ReadAt(got, offset)
			wantN, wantErr := bytes.NewReader(weights).ReadAt(want, offset)
			failed := err != nil && !errors.Is(err, io.EOF)
			if n != wantN || !bytes.Equal(got, want) || (err == nil) != (wantErr == nil) || failed {
				t.Fatalf("%s: read %d (%v), want %d (%v)", kind, n, err, wantN, wantErr)
			}
		})
	}
}
