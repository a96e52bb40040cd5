package hub

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

func TestALargeFileComesInRangesFromTheFirstRequest(t *testing.T) {
	h := newTestHub(t)
	r := h.open(t)
	r.pieceBytes, r.patience.total = 400_000, 1 // a further piece is no retry
	h.fetch(t, r, weightsName)
	want := []string{"bytes=0-399999", "bytes=400000-799999", "bytes=800000-1048575"}
	if got := h.seen(weightsName); !slices.Equal(got, want) {
		t.Errorf("ranges %q", got)
	}
}

func TestServersThatTreatRangesOtherwise(t *testing.T) {
	weights := newTestHub(t).files[weightsName]
	for name, c := range map[string]struct {
		handle   http.HandlerFunc
		requests int
	}{
		"ignored": {answer(string(weights)), 1},
		"refused": {func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Range") != "" {
				w.WriteHeader(http.StatusRequestedRangeNotSatisfiable)
				return
			}
			_, _ = w.Write(weights)
		}, 2},
		"shortened": {func(w http.ResponseWriter, r *http.Request) {
			const most = 1 << 17
			var first int
			_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-", &first)
			w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, first+most-1, len(weights)))
			w.WriteHeader(http.StatusPartialContent)
			_, _ = w.Write(weights[first:][:most])
		}, 8},
	} {
		h := newTestHub(t)
		h.on(weightsName, always, c.handle)
		r := h.open(t)
		r.pieceBytes, r.patience.total = 400_000, 2
		h.fetch(t, r, weightsName)
		if got := h.seen(weightsName); len(got) != c.requests {
			t.Errorf("%s: ranges %q", name, got)
		}
	}
}

func TestFilesDownloadAtOnceAsOneStage(t *testing.T) {
	h := newTestHub(t)
	var names []string
	for i := range parallelFiles + 2 {
		names = append(names, fmt.Sprint("shard", i))
		h.files[names[i]] = fmt.Append(nil, "content", i)
	}
	// No file is served until as many as may be are asked for.
	var waiting atomic.Int32
	all := make(chan struct{})
	h.intercept = func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.Contains(r.URL.Path, "shard") {
			if waiting.Add(1) == parallelFiles {
				close(all)
			}
			select {
			case <-all:
			case <-r.Context().Done():
			}
		}
		return false
	}
	r := h.open(t)
	r.patience.attempts = 1
	var events []job.Event // with no lock, so that the race detector sees two events at once
	r.progress = func(e job.Event) { events = append(events, e) }
	h.fetch(t, r, names...)
	want := job.Event{Stage: "download 10 files of " + testID, Done: 80, Total: 80, Unit: "bytes"}
	if got := events[len(events)-1]; got != want || events[0].Stage != want.Stage {
		t.Errorf("events %+v", events)
	}
}

func TestARefusalEndsTheOtherDownloads(t *testing.T) {
	h := newTestHub(t)
	h.on("/resolve/", always, func(w http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, weightsName) {
			<-r.Context().Done()
			return
		}
		refuse(403, "X-Error-Code", "GatedRepo")(w, r)
	})
	testenv.WantError(t, h.open(t).Fetch(t.Context(), weightsName, configName), configName, "is gated")
}

func TestARateLimitsWholeWindowIsWaitedFor(t *testing.T) {
	for _, partlyCached := range []bool{false, true} {
		h := newTestHub(t)
		r := h.open(t)
		if partlyCached {
			h.fetch(t, r, configName)
		}
		h.on("/", always, refuse(429, "RateLimit", `"resolvers";r=0;t=300`, "Retry-After", "1"))
		if partlyCached {
			r = h.open(t)
		}
		ctx, cancel := context.WithCancel(t.Context())
		var note string
		r.progress = func(e job.Event) {
			note = e.Message
			cancel()
		}
		err := r.Fetch(ctx, weightsName)
		if !errors.Is(err, context.Canceled) || !strings.HasPrefix(note, "trying again in 5m1s") {
			t.Errorf("got %v after %q", err, note)
		}
	}
}
