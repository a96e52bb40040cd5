package hub

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

const (
	testID      = "owner/model"
	testCommit  = "1111111111111111111111111111111111111111"
	testXetHash = "abababababababababababababababababababababababababababababababab"
	weightsName = "model.safetensors"
	configName  = "config.json"
	nestedName  = "sub dir/50% #1.txt"
	// configBlob is what "git hash-object" prints for "{}\n".
	configBlob = "0967ef424bce6791893e9a57bb952f80fd536e93"
)

// testHub serves one model, with its listing in pages of two files.
type testHub struct {
	*httptest.Server
	settings job.Hub

	mutex    sync.Mutex
	commit   string
	files    map[string][]byte
	requests []*http.Request
	messages []string
	// intercept may answer a request itself, and then returns true.
	intercept func(w http.ResponseWriter, r *http.Request) bool
}

func newTestHub(t *testing.T) *testHub {
	weights := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(weights)
	h := &testHub{commit: testCommit, files: map[string][]byte{
		configName: []byte("{}\n"), weightsName: weights, "empty": {}, nestedName: []byte("nested"),
	}}
	h.Server = httptest.NewServer(h)
	t.Cleanup(h.Close)
	h.settings = job.Hub{Endpoint: h.URL + "/", CacheDir: t.TempDir()}
	return h
}

func (h *testHub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.mutex.Lock()
	h.requests = append(h.requests, r.Clone(r.Context()))
	intercept, commit, files := h.intercept, h.commit, maps.Clone(h.files)
	h.mutex.Unlock()
	if intercept != nil && intercept(w, r) {
		return
	}
	name, isFile := strings.CutPrefix(r.URL.Path, "/"+testID+"/resolve/"+commit+"/")
	switch path := r.URL.EscapedPath(); {
	case isFile:
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(files[name]))
	case path == "/api/models/"+testID+"/revision/main", path == "/api/models/"+testID+"/revision/refs%2Fpr%2F1":
		_, _ = fmt.Fprintf(w, `{"sha": %q}`, commit)
	case path == "/api/models/"+testID+"/tree/"+commit:
		serveListing(w, r, files)
	default:
		http.NotFound(w, r)
	}
}

func serveListing(w http.ResponseWriter, r *http.Request, files map[string][]byte) {
	names := slices.Sorted(maps.Keys(files))
	first := len(r.URL.Query().Get("cursor"))
	if first+2 < len(names) {
		cursor := strings.Repeat("x", first+2)
		link := fmt.Sprintf(`<http://%s/elsewhere?recursive=true&cursor=%s>; rel="next"`, r.Host, cursor)
		w.Header().Set("Link", link)
	}
	items := []map[string]any{{"type": "directory", "path": "sub dir"}}
	for _, name := range names[first:min(first+2, len(names))] {
		data := files[name]
		item := map[string]any{"type": "file", "path": name, "size": len(data),
			"oid": fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(data), data)))}
		if name == weightsName {
			item["oid"] = strings.Repeat("a", 40) // that of the pointer file
			item["lfs"] = map[string]any{"oid": fmt.Sprintf("%x", sha256.Sum256(data)), "size": len(data)}
			item["xetHash"] = testXetHash
		}
		items = append(items, item)
	}
	_ = json.NewEncoder(w).Encode(items)
}

// on has handle answer the first times requests whose path contains part.
func (h *testHub) on(part string, times int, handle http.HandlerFunc) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	h.intercept = func(w http.ResponseWriter, r *http.Request) bool {
		if !strings.Contains(r.URL.Path, part) || len(h.seen(part)) > times {
			return false
		}
		handle(w, r)
		return true
	}
}

const always = 1 << 30

// seen returns the Range header of each request whose path contains part.
func (h *testHub) seen(part string) (ranges []string) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	for _, r := range h.requests {
		if strings.Contains(r.URL.Path, part) {
			ranges = append(ranges, r.Header.Get("Range"))
		}
	}
	return ranges
}

// repo is an unopened Repo with pauses short enough for tests.
func (h *testHub) repo(t *testing.T, ref string) *Repo {
	t.Helper()
	r, err := newRepo(ref, h.settings, func(e job.Event) {
		h.mutex.Lock()
		defer h.mutex.Unlock()
		h.messages = append(h.messages, e.Message)
	})
	testenv.Must(t, err)
	r.patience.backoff = time.Millisecond
	return r
}

func (h *testHub) open(t *testing.T) *Repo {
	t.Helper()
	r := h.repo(t, testID)
	testenv.Must(t, r.open(t.Context()))
	return r
}

// fetch fetches files and compares them with the server's.
func (h *testHub) fetch(t *testing.T, r *Repo, names ...string) {
	t.Helper()
	testenv.Must(t, r.Fetch(t.Context(), names...))
	for _, name := range names {
		got, err := os.ReadFile(filepath.Join(r.Dir(), name))
		testenv.Must(t, err)
		if !bytes.Equal(got, h.files[name]) || !r.Cached(name) {
			t.Fatalf("%s: cached %v, %d bytes that differ from the %d served",
				name, r.Cached(name), len(got), len(h.files[name]))
		}
	}
}

func refuse(status int, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for pair := range slices.Chunk(headers, 2) {
			w.Header().Set(pair[0], pair[1])
		}
		w.WriteHeader(status)
	}
}

func answer(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(body)) }
}
