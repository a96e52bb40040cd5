package hub

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

func TestCacheHasTheStandardLayout(t *testing.T) {
	h := newTestHub(t)
	r := h.open(t)
	if want := []string{configName, "empty", weightsName, nestedName}; !slices.Equal(r.Files(), want) {
		t.Fatalf("files %q, want %q", r.Files(), want)
	}
	if left, _ := os.ReadDir(h.settings.CacheDir); len(left) > 0 || r.Cached(configName) {
		t.Errorf("opening wrote %v", left)
	}
	h.fetch(t, r, r.Files()...)

	root := filepath.Join(h.settings.CacheDir, "models--owner--model")
	if ref, _ := os.ReadFile(filepath.Join(root, "refs", "main")); string(ref) != testCommit {
		t.Errorf("refs/main holds %q", ref)
	}
	if want := filepath.Join(root, "snapshots", testCommit); r.Dir() != want {
		t.Errorf("snapshot at %s, want %s", r.Dir(), want)
	}
	_, err := os.Stat(filepath.Join(h.settings.CacheDir, ".locks", "models--owner--model", configBlob+".lock"))
	testenv.Must(t, err)
	if runtime.GOOS != "windows" {
		config, _ := os.Readlink(filepath.Join(r.Dir(), configName))
		nested, _ := os.Readlink(filepath.Join(r.Dir(), nestedName))
		if config != "../../blobs/"+configBlob || !strings.HasPrefix(nested, "../../../blobs/") {
			t.Errorf("links to %q and %q", config, nested)
		}
	}

	before := len(h.seen("/"))
	h.fetch(t, h.open(t), r.Files()...)
	if got := len(h.seen("/")) - before; got != 1 {
		t.Errorf("a second run made %d requests, want only the one for the revision", got)
	}
}

func TestRevisionsOpenOffline(t *testing.T) {
	for _, revision := range []string{"refs/pr/1", testCommit} {
		h := newTestHub(t)
		for _, h.settings.Offline = range []bool{false, true} {
			r := h.repo(t, testID+"@"+revision)
			testenv.Must(t, r.open(t.Context()))
			h.fetch(t, r, configName)
		}
		testenv.WantError(t, h.repo(t, testID).open(t.Context()), "not in the cache", "HF_HUB_OFFLINE")
	}
}

func TestCopiesWhereLinksFail(t *testing.T) {
	h := newTestHub(t)
	h.settings.NoSymlinks, h.files["twin"] = true, h.files[nestedName]
	r := h.open(t)
	h.fetch(t, r, weightsName, nestedName, "twin", "empty")
	if info, _ := os.Lstat(r.path(weightsName)); !info.Mode().IsRegular() {
		t.Errorf("mode %v", info.Mode())
	}
	if blobs := filesIn(filepath.Join(r.cache.dir, "blobs")); len(blobs) > 0 {
		t.Errorf("the files are on the disk a second time, as %q", blobs)
	}
}

func TestNewCommitReusesBlobs(t *testing.T) {
	h := newTestHub(t)
	h.fetch(t, h.open(t), configName, weightsName)
	h.mutex.Lock()
	h.commit, h.files[configName] = strings.Repeat("2", 40), []byte(`{"a": 1}`)
	h.mutex.Unlock()
	r := h.open(t)
	if got := r.cache.commit(r.id); got != testCommit {
		t.Errorf("main moved to %s before anything of it was cached", got)
	}
	h.fetch(t, r, configName, weightsName)
	if got := len(h.seen(weightsName)); got != 1 || r.cache.commit(r.id) != h.commit {
		t.Errorf("weights were fetched %d times; main is %s", got, r.cache.commit(r.id))
	}
}

func TestOfflineNamesWhatIsMissing(t *testing.T) {
	for _, keepListing := range []bool{true, false} {
		h := newTestHub(t)
		r := h.open(t)
		h.fetch(t, r, configName, nestedName)
		testenv.Must(t, os.Remove(r.path(nestedName)))
		testenv.Must(t, os.Remove(r.cache.blob(r.files[nestedName])))
		if !keepListing {
			testenv.Must(t, os.Remove(r.cache.tree(testCommit)))
		}
		before := len(h.seen("/"))
		h.settings.Offline = true
		r = h.open(t)
		h.fetch(t, r, configName)
		testenv.WantError(t, r.Fetch(t.Context(), configName, weightsName, nestedName),
			`lacks "model.safetensors" "sub dir/`, "HF_HUB_OFFLINE")
		_, _, err := r.ReaderAt(t.Context(), weightsName)
		testenv.WantError(t, err, `lacks "model.safetensors"`)
		if slices.Contains(r.Files(), weightsName) != keepListing || len(h.seen("/")) != before {
			t.Errorf("files %q after %d requests", r.Files(), len(h.seen("/"))-before)
		}
	}
}

func TestUnreachableHubFallsBackToTheCache(t *testing.T) {
	h := newTestHub(t)
	h.fetch(t, h.open(t), configName)
	h.on("/", always, func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })
	r := h.open(t)
	h.fetch(t, r, configName)
	if !strings.Contains(strings.Join(h.messages, "\n"), "using the cached copy") {
		t.Errorf("no warning among %q", h.messages)
	}
	testenv.WantError(t, r.Fetch(t.Context(), weightsName), `lacks "model.safetensors"`, "cannot reach")
	testenv.WantError(t, h.repo(t, "owner/other").open(t.Context()), "cannot reach", "HTTPS_PROXY")
}

func TestDamagedCacheIsMended(t *testing.T) {
	h := newTestHub(t)
	r := h.open(t)
	h.fetch(t, r, configName, weightsName)
	testenv.Must(t, os.Truncate(r.path(weightsName), 10))
	testenv.Must(t, os.Remove(r.cache.blob(r.files[configName])))
	testenv.Must(t, os.WriteFile(r.cache.tree(testCommit), []byte("{"), 0o666))
	testenv.Must(t, os.WriteFile(r.cache.ref("main"), []byte("../.."), 0o666))
	h.fetch(t, h.open(t), configName, weightsName)
	if r.cache.commit(r.id) != testCommit || len(r.cache.listing(testCommit)) != len(h.files) {
		t.Error("the ref or the listing was not rewritten")
	}
}

func TestEachRefusalHasItsMessage(t *testing.T) {
	for _, c := range []struct {
		name, token, on string
		handle          http.HandlerFunc
		requests        int
		want            string
	}{
		{"gated", "", "/resolve/", refuse(401, "X-Error-Code", "GatedRepo"), 1, "is gated: accept its terms at http"},
		{"gated with token", "hf_x", "/resolve/", refuse(403, "X-Error-Code", "GatedRepo"), 1,
			"with the account of HF_TOKEN"},
		{"gated listing", "", "/tree/", answer(`[{"type":"file","path":"a","lfs":{"oid":"****","size":1}}]`), 1,
			"is gated"},
		{"missing", "hf_x", "/revision/", refuse(404), 1, "owner/model was not found"},
		{"missing or private", "", "/revision/", refuse(401), 1, "a private model needs HF_TOKEN"},
		{"expired token", "hf_x", "/revision/", refuse(401, "X-Error-Code", "RepoNotFound",
			"X-Error-Message", "Token is expired"), 1, "hf auth login"},
		{"bad token", "hf_x", "/revision/", refuse(401), 1, "rejected the token"},
		{"revision", "", "/revision/", refuse(404, "X-Error-Code", "RevisionNotFound"), 1,
			`no branch, tag or commit "main"`},
		{"rate limit", "", "/revision/", refuse(429), 5, "rate limit"},
		{"long wait", "", "/revision/", refuse(429, "Retry-After", "3600"), 1, "try again in 1h0m0s"},
		{"long window", "", "/revision/", refuse(429, "RateLimit", `"api";r=0;t=3599`), 1, "try again in 1h0m0s"},
		{"outage", "", "/resolve/", refuse(503), 5, "is failing (HTTP 503)"},
		{"login page", "", "/revision/", answer("<html>"), 1, "does not answer like a model hub"},
		{"redirect loop", "", "/revision/", refuse(302, "Location", "main"), 11, "more than 10 redirects"},
		{"endless listing", "", "/tree/", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Link", `<?cursor=x>; rel="next"`)
			answer("[]")(w, r)
		}, maxPages, "200 pages"},
	} {
		t.Run(c.name, func(t *testing.T) {
			h := newTestHub(t)
			h.settings.Token = c.token
			h.on(c.on, always, c.handle)
			r := h.repo(t, testID)
			err := r.open(t.Context())
			if err == nil {
				err = r.Fetch(t.Context(), configName)
			}
			testenv.WantError(t, err, c.want)
			got := len(h.seen(c.on))
			if got != c.requests || strings.Contains(err.Error(), "hf_x") || strings.Contains(err.Error(), "%!") {
				t.Errorf("%d requests, want %d; error %v", got, c.requests, err)
			}
		})
	}
}

func TestFullDisk(t *testing.T) {
	h := newTestHub(t)
	huge := fmt.Sprintf(`[{"type":"file","path":"a","oid":%q,"size":%d}]`, configBlob, int64(maxFileBytes))
	h.on("/tree/", always, answer(huge))
	r := h.open(t)
	if err := r.checkSpace([]string{"a"}); err == nil {
		t.Skip("this disk has room for the largest file that a listing may have")
	}
	testenv.WantError(t, r.Fetch(t.Context(), "a"), "cannot take owner/model", "HF_HOME", "free")
	if len(h.seen("/resolve/")) > 0 {
		t.Error("the download began")
	}
	if runtime.GOOS != "windows" {
		full := &fs.PathError{Op: "write", Path: "a", Err: syscall.ENOSPC}
		testenv.WantError(t, r.cache.explain(full), "is full", "resume")
	}
}

func TestListingCannotLeaveTheModelsFolder(t *testing.T) {
	item := func(path, oid string) string {
		quoted, _ := json.Marshal(path)
		return fmt.Sprintf(`[{"type":"file","path":%s,"oid":%q,"size":3}]`, quoted, oid)
	}
	bodies := []string{
		item("a", "../../a"), item("a", ""), `[{"type":"file","path":"a","lfs":{"oid":"../a","size":3}}]`,
	}
	for _, name := range []string{"../a", "a/../../b", "/a", `..\a`, "", ".", "a//b", "a\x00", "a\x1b[2J"} {
		bodies = append(bodies, item(name, configBlob))
	}
	for _, body := range bodies {
		h := newTestHub(t)
		h.on("/tree/", always, answer(body))
		testenv.WantError(t, h.repo(t, testID).open(t.Context()), "refusing the listing")
	}
	h := newTestHub(t)
	if err := h.open(t).Fetch(t.Context(), "../a"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("fetching an unlisted name: %v", err)
	}
	h.on("/revision/", always, answer(`{"sha": "../../a"}`))
	testenv.WantError(t, h.repo(t, testID).open(t.Context()), "malformed commit")
}

func FuzzNamesStayInTheCache(f *testing.F) {
	f.Add("a/b@c/d", []byte(`{"format_version":1,"files":{"a/b":{"size":3,"blob_id":"`+configBlob+`"}}}`))
	f.Add("a@../b", []byte(`{"format_version":1,"files":{"../b":{"size":3,"lfs_sha256":"../a"}}}`))
	root := f.TempDir()
	f.Fuzz(func(t *testing.T, ref string, saved []byte) {
		model, err := parseID(ref)
		if err != nil {
			return
		}
		c, err := newCache(root, model)
		testenv.Must(t, err)
		paths := []string{c.ref(model.revision)}
		for name, e := range parseListing(saved) {
			paths = append(paths, c.blob(e), filepath.Join(c.snapshot(testCommit), name))
		}
		for _, path := range paths {
			if filepath.Dir(c.dir) != root || !strings.HasPrefix(path, c.dir+string(filepath.Separator)) {
				t.Errorf("%q leaves %q", path, c.dir)
			}
		}
	})
}
