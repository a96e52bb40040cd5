package hub

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/job"
)

func onMessage(call func()) job.Progress {
	return func(e job.Event) {
		if e.Message != "" {
			call()
		}
	}
}

// dialOnly sends every connection to a test's own server, whatever its host name.
func dialOnly(address string) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, _ string) (net.Conn, error) {
		return (&net.Dialer{}).DialContext(ctx, network, address)
	}
}

func TestTokenStaysWithTheEndpoint(t *testing.T) {
	var tokens sync.Map // by the path of the last hop
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if next, ok := strings.CutPrefix(r.URL.RawQuery, "to="); ok {
			http.Redirect(w, r, next, http.StatusFound)
			return
		}
		tokens.Store(r.URL.Path, r.Header.Get("Authorization"))
	})
	secure, plain := httptest.NewTLSServer(handler), httptest.NewServer(handler)
	defer secure.Close()
	defer plain.Close()
	c, err := newClient(id{testID, "main"}, job.Hub{Endpoint: "https://example.com", Token: " hf_x\r\n"}, nil)
	testenv.Must(t, err)
	c.http.Transport = &http.Transport{
		DialContext: dialOnly(plain.Listener.Addr().String()),
		DialTLSContext: func(context.Context, string, string) (net.Conn, error) {
			config := secure.Client().Transport.(*http.Transport).TLSClientConfig
			return tls.Dial("tcp", secure.Listener.Addr().String(), config)
		},
	}
	for i, hop := range []struct{ to, want string }{
		{"", "Bearer hf_x"},
		{"https://example.com:443", "Bearer hf_x"},
		{"https://cdn.example.com", ""},
		{"https://example.com:8443", ""},
		{"https://example.org", ""},
		{"http://example.com", ""},
		{"http://example.com:443", ""},
		{"https://cdn.example.com/?to=https://example.com", ""},
	} {
		path := fmt.Sprintf("/%d", i)
		response, err := c.get(t.Context(), "https://example.com/?to="+hop.to+path, "")
		testenv.Must(t, err)
		closeQuietly(response.Body)
		if got, _ := tokens.Load(path); got != hop.want {
			t.Errorf("%q got the header %q, want %q", hop.to, got, hop.want)
		}
	}
}

func TestRedirectKeepsTheRangeAndHidesTheSignature(t *testing.T) {
	h, storage := newTestHub(t), newTestHub(t)
	h.on(weightsName, always, func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, storage.URL+r.URL.Path+"?signature=secret", http.StatusFound)
	})
	storage.on(weightsName, always, func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasPrefix(r.Header.Get("Range"), "bytes=0-") {
			panic(http.ErrAbortHandler)
		}
		sendPart(w, r, storage.files[weightsName], 10)
	})
	r := h.open(t)
	if err := r.Fetch(t.Context(), weightsName); err == nil || strings.Contains(err.Error(), "secret") {
		t.Fatalf("error %v", err)
	}
	storage.on(weightsName, 0, nil)
	h.fetch(t, r, weightsName)
	if got := storage.seen(weightsName); got[len(got)-1] != "bytes=10-1048575" {
		t.Errorf("ranges %q", got)
	}
}

func TestUnknownCertificateIsRefused(t *testing.T) {
	h := newTestHub(t)
	server := httptest.NewUnstartedServer(h)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	h.settings.Endpoint = server.URL
	testenv.WantError(t, h.repo(t, testID).open(t.Context()), "cannot trust")
}

func TestBadSettingsAreNamedButNotShown(t *testing.T) {
	for want, settings := range map[string]job.Hub{
		"HF_ENDPOINT": {Endpoint: "user:secret@example.com"}, "HF_TOKEN": {Token: "hf secret"},
	} {
		_, err := newClient(id{testID, "main"}, settings, nil)
		testenv.WantError(t, err, want)
		if strings.Contains(err.Error(), "secret") {
			t.Error(err)
		}
	}
}

func TestWaitForAnotherDownloadCanBeCancelled(t *testing.T) {
	r := newTestHub(t).open(t)
	lock, err := r.cache.lock(t.Context(), r.files[configName], nil)
	testenv.Must(t, err)
	defer closeQuietly(lock)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	r.progress = onMessage(cancel)
	if err := r.Fetch(ctx, configName); !errors.Is(err, context.Canceled) {
		t.Errorf("error %v", err)
	}
}

// The children reach the hub only as a proxy, which net/http reads once a process.
func TestProcessesShareOneDownloadThroughAProxy(t *testing.T) {
	if cache := os.Getenv("ZQ_TEST_HUB_CACHE"); cache != "" {
		transport.DialContext = dialOnly(strings.TrimPrefix(os.Getenv("HTTP_PROXY"), "http://"))
		r, err := Open(t.Context(), testID, job.Hub{Endpoint: "http://hub.invalid", CacheDir: cache}, nil)
		testenv.Must(t, err)
		testenv.Must(t, r.Fetch(t.Context(), r.Files()...))
		return
	}
	t.Parallel()
	h := newTestHub(t)
	h.on(weightsName, always, func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(300 * time.Millisecond)
		sendPart(w, r, h.files[weightsName], 1<<20)
	})
	var group sync.WaitGroup
	for range 3 {
		group.Go(func() {
			child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
			child.Env = append(os.Environ(), "ZQ_TEST_HUB_CACHE="+h.settings.CacheDir,
				"HTTP_PROXY="+h.URL, "NO_PROXY=", "no_proxy=")
			if output, err := child.CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, output)
			}
		})
	}
	group.Wait()
	if got := len(h.seen("/resolve/")); got != 3 {
		t.Errorf("%d downloads of the 3 files that are not empty", got)
	}
	if got := h.requests[0].RequestURI; !strings.HasPrefix(got, "http://hub.invalid/") {
		t.Errorf("%q is not a request to a proxy", got)
	}
	h.settings.Offline = true
	r := h.open(t)
	h.fetch(t, r, configName, weightsName, nestedName, "empty")
}
