package hub

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testhub"
	"github.com/zenlm/zq/job"
)

const partBytes = 1000

// pushing is a mock, and a push of a card and three large files: one whole, and two in parts.
type pushing struct {
	*testhub.Hub
	Push
	t        *testing.T
	contents map[string][]byte
	said     strings.Builder
}

func newPushing(t *testing.T) *pushing {
	p := &pushing{Hub: testhub.New(partBytes), t: t, contents: map[string][]byte{"README.md": []byte("# A card\n")}}
	t.Cleanup(p.Close)
	p.Push = Push{Repository: testID, Message: "Upload"}
	random, folder := rand.NewChaCha8([32]byte{2}), t.TempDir()
	for name, size := range map[string]int{"a.gguf": 700, "b 100%.gguf": 12 * partBytes, "c.gguf": 3*partBytes + 1} {
		p.contents[name] = make([]byte, size)
	}
	for _, name := range slices.Sorted(maps.Keys(p.contents)) {
		u := Upload{Name: name, Data: p.contents[name], Size: int64(len(p.contents[name]))}
		if name != "README.md" {
			_, _ = random.Read(u.Data)
			u.Path = filepath.Join(folder, name)
			testenv.Must(t, os.WriteFile(u.Path, u.Data, 0o644))
			u.Data = nil
		}
		u.SHA256 = fmt.Sprintf("%x", sha256.Sum256(p.contents[name]))
		p.Files = append(p.Files, u)
	}
	return p
}

// push also sees that no secret has gone anywhere.
func (p *pushing) push(ctx context.Context) (Pushed, error) {
	p.t.Helper()
	pusher, err := newPusher(p.Push, job.Hub{Endpoint: p.URL, Token: testhub.Token}, func(e job.Event) {
		p.said.WriteString(e.Message + e.Stage + "\n")
	})
	testenv.Must(p.t, err)
	pusher.patience.backoff, pusher.patience.stall = time.Millisecond, 5*time.Second
	pushed, err := pusher.run(ctx)
	all := fmt.Sprint(p.said.String(), pushed, err)
	if strings.Contains(all, testhub.Token) || strings.Contains(all, testhub.Signature) || p.Log().Leaks > 0 {
		p.t.Errorf("storage got the token %d times, and the output is %q", p.Log().Leaks, all)
	}
	return pushed, err
}

func (p *pushing) succeeds() Pushed {
	p.t.Helper()
	pushed, err := p.push(p.t.Context())
	testenv.Must(p.t, err)
	for name, data := range p.contents {
		if !bytes.Equal(p.Hub.Repository(testID).Files[name], data) {
			p.t.Errorf("the hub has another %s", name)
		}
	}
	return pushed
}

func (p *pushing) fails(parts ...string) {
	p.t.Helper()
	_, err := p.push(p.t.Context())
	testenv.WantError(p.t, err, parts...)
}

// on has handle answer the first requests whose address contains part.
func (p *pushing) on(part string, times int64, handle testhub.Intercept) {
	var seen atomic.Int64
	p.Intercept(func(w http.ResponseWriter, r *http.Request, usual http.Handler) {
		if strings.Contains(r.URL.String(), part) && seen.Add(1) <= times {
			handle(w, r, usual)
		} else {
			usual.ServeHTTP(w, r)
		}
	})
}

func refusing(status int, message string) testhub.Intercept {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) { testhub.Refuse(w, status, message) }
}

// rewriting changes the hub's usual answer.
func rewriting(old, with string) testhub.Intercept {
	return func(w http.ResponseWriter, r *http.Request, usual http.Handler) {
		recorded := httptest.NewRecorder()
		usual.ServeHTTP(recorded, r)
		w.WriteHeader(recorded.Code)
		_, _ = io.WriteString(w, strings.ReplaceAll(recorded.Body.String(), old, with))
	}
}

func losingTheAnswer(_ http.ResponseWriter, r *http.Request, usual http.Handler) {
	usual.ServeHTTP(httptest.NewRecorder(), r)
	panic(http.ErrAbortHandler)
}

func TestAPushIsOnePrivateCommitAndASecondIsNone(t *testing.T) {
	p := newPushing(t)
	p.DryRun = true
	pushed, err := p.push(t.Context())
	if err != nil || len(pushed.Changed) != 4 || p.Hub.Repository(testID).Files != nil {
		t.Fatalf("a dry run gives %+v and %v", pushed, err)
	}
	p.DryRun = false
	first, second := p.succeeds(), p.succeeds()
	if r := p.Hub.Repository(testID); !r.Private || r.Commits != 2 || len(r.Files) != 5 {
		t.Errorf("the repository is private: %t, with %d commits and %d files", r.Private, r.Commits, len(r.Files))
	}
	if len(first.Sent) != 4 || second.Changed != nil || second.Commit != first.Commit {
		t.Errorf("the pushes give %+v and %+v", first, second)
	}
}

func TestAStoppedPushSendsNoFinishedFileAgain(t *testing.T) {
	p := newPushing(t)
	ctx, stop := context.WithCancel(t.Context())
	p.on(p.Files[3].SHA256, always, func(_ http.ResponseWriter, r *http.Request, _ http.Handler) {
		stop()
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done() // an answer might outrun the stop
	})
	if _, err := p.push(ctx); !errors.Is(err, context.Canceled) || p.Hub.Repository(testID).Commits != 1 {
		t.Fatalf("the stop gives %v, and %d commits", err, p.Hub.Repository(testID).Commits)
	}
	p.Intercept(nil)
	if pushed := p.succeeds(); !slices.Equal(pushed.Sent, []string{"README.md", "c.gguf"}) {
		t.Errorf("the second push sends %q", pushed.Sent)
	}
	for _, u := range p.Files[1:3] {
		if got := p.Log().Received[u.SHA256]; int64(got) != u.Size {
			t.Errorf("storage has received %d bytes of the %d of %s", got, u.Size, u.Name)
		}
	}
}

func TestAPushOutlastsPassingFaults(t *testing.T) {
	for name, c := range map[string]struct {
		part   string
		handle testhub.Intercept
	}{
		"a failing part":       {"/3?", refusing(http.StatusInternalServerError, "")},
		"an expired address":   {"/3?", refusing(http.StatusForbidden, "")},
		"a rate limit":         {"/batch", refusing(http.StatusTooManyRequests, "")},
		"a part's lost answer": {"/2?", losingTheAnswer},
		"a lost repository":    {"/create", losingTheAnswer},
		"a lost commit":        {"/commit/", losingTheAnswer},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPushing(t)
			p.on(c.part, 1, c.handle)
			p.succeeds()
			if commits := p.Hub.Repository(testID).Commits; commits != 2 {
				t.Errorf("there are %d commits", commits)
			}
		})
	}
}

func TestARefusedPushNamesTheCauseAndCommitsNothing(t *testing.T) {
	redirecting := func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		http.Redirect(w, r, "/elsewhere", http.StatusFound)
	}
	for want, c := range map[string]struct {
		part   string
		handle testhub.Intercept
	}{
		"may write to owner/model": {"/create", refusing(http.StatusForbidden, "no rights for "+testhub.Token)},
		"[token]":                  {"/revision/", refusing(http.StatusUnauthorized, "expired: "+testhub.Token)},
		"which the hub names":      {"/0?", refusing(http.StatusForbidden, testhub.Signature)},
		"would drop":               {"/0?", redirecting},
		"metadata of README.md":    {"/validate-yaml", refusing(http.StatusBadRequest, "bad licence")},
		".gitignore":               {"/preupload/", rewriting(`"shouldIgnore":false`, `"shouldIgnore":true`)},
		"--split-max-size":         {"/batch", rewriting(`"actions"`, `"error":{"message":"too large"},"x"`)},
		"the parts of b 100%.gguf": {"/batch", rewriting(`"chunk_size":"1000"`, `"chunk_size":"500"`)},
		"to confirm a.gguf":        {"/0?", func(http.ResponseWriter, *http.Request, http.Handler) {}},
		"does not list":            {"/commit/", func(http.ResponseWriter, *http.Request, http.Handler) {}},
		"another commit came":      {"/commit/", refusing(http.StatusPreconditionFailed, "")},
	} {
		t.Run(want, func(t *testing.T) {
			p := newPushing(t)
			p.on(c.part, always, c.handle)
			p.fails(want)
			if commits := p.Hub.Repository(testID).Commits; commits > 1 {
				t.Errorf("there are %d commits", commits)
			}
		})
	}
}

func TestTheTokenGoesToNoHostThatTheHubNames(t *testing.T) {
	p := newPushing(t)
	p.on("/batch", always, rewriting(p.URL+"/"+testID+".git", p.Storage.URL))
	p.fails("to confirm a.gguf")
	p.on("/batch", always, func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		http.Redirect(w, r, p.Storage.URL+"/moved", http.StatusTemporaryRedirect)
	})
	p.fails("which the hub names")
}

func TestAddressesFromTheHubAreCheckedBeforeUse(t *testing.T) {
	p := pusher{client: &client{endpoint: &url.URL{Scheme: "https", Host: "mirror.test"}}}
	if got, err := p.named(defaultEndpoint + "/a?b"); got != "https://mirror.test/a?b" || err != nil {
		t.Errorf("the public hub's address becomes %q, %v", got, err)
	}
	for address, want := range map[string]string{"http://storage.test/a": "without https", "/a": "malformed"} {
		_, err := p.named(address)
		testenv.WantError(t, err, want)
	}
}

func TestNothingBecomesPublicUnasked(t *testing.T) {
	p := newPushing(t)
	p.on("/create", 1, func(w http.ResponseWriter, r *http.Request, usual http.Handler) {
		r.Body = io.NopCloser(strings.NewReader(`{"organization": "owner", "name": "model"}`)) // as an old hub reads it
		usual.ServeHTTP(w, r)
	})
	p.fails("is public", "--public")
	p.fails("is public", "--public")
	if len(p.Log().Received) > 0 {
		t.Error("content went to a public repository")
	}

	p.SetRepository(testID, testhub.Repository{Private: true, Commits: 1, Files: map[string][]byte{"notes.txt": {1}}})
	p.Public = true
	p.fails(`would also show its "notes.txt"`)

	empty := testhub.Repository{Private: true, Commits: 1, Files: map[string][]byte{}}
	p.SetRepository(testID, empty)
	p.Public = false
	p.on("/verify", 1, func(w http.ResponseWriter, r *http.Request, usual http.Handler) {
		p.SetRepository(testID, testhub.Repository{Commits: 1, Files: map[string][]byte{}})
		usual.ServeHTTP(w, r)
	})
	p.fails("is public")

	p.SetRepository(testID, empty)
	p.succeeds()
	p.Public = true
	p.succeeds()
	if r := p.Hub.Repository(testID); r.Private || r.Commits != 2 {
		t.Errorf("after --public it is private: %t, with %d commits", r.Private, r.Commits)
	}
}

func TestOtherFilesStayUnlessPruned(t *testing.T) {
	p := newPushing(t)
	others := map[string][]byte{"old.gguf": {1}, "notes.txt": {2}}
	p.SetRepository(testID, testhub.Repository{Private: true, Commits: 1, Files: others})
	p.succeeds()
	if !strings.Contains(p.said.String(), `also has "old.gguf"`) || len(p.Hub.Repository(testID).Files) != 6 {
		t.Errorf("it says %q", p.said.String())
	}
	p.Prune = true
	p.succeeds()
	if files := p.Hub.Repository(testID).Files; files["old.gguf"] != nil || files["notes.txt"] == nil {
		t.Errorf("pruning leaves %q", slices.Sorted(maps.Keys(files)))
	}
}

func TestOnlyCheckedContentIsSent(t *testing.T) {
	p := newPushing(t)
	path, data := p.Files[2].Path, p.contents[p.Files[2].Name]
	for _, wrong := range [][]byte{make([]byte, len(data)), data[1:], append(slices.Clone(data), 0)} {
		testenv.Must(t, os.WriteFile(path, wrong, 0o644))
		if _, err := p.push(t.Context()); !errors.Is(err, ErrChecksum) || p.Hub.Repository(testID).Files != nil {
			t.Errorf("other content gives %v", err)
		}
	}
	testenv.Must(t, os.WriteFile(path, data, 0o644))
	p.on("/verify", 1, func(w http.ResponseWriter, r *http.Request, usual http.Handler) {
		testenv.Must(t, os.WriteFile(path, make([]byte, len(data)), 0o644))
		testenv.Must(t, os.Chtimes(path, time.Time{}, time.Now().Add(time.Hour)))
		usual.ServeHTTP(w, r)
	})
	if _, err := p.push(t.Context()); !errors.Is(err, filestamp.ErrChanged) || p.Log().Received[p.Files[2].SHA256] > 0 {
		t.Errorf("a file that changes gives %v, and storage has %v", err, p.Log().Received)
	}
}
