package hub

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

// logIn saves a browser login beside another token, as "hf auth login" does.
func (h *testHub) logIn(t *testing.T, left time.Duration) login {
	t.Helper()
	home := t.TempDir()
	l := login{filepath.Join(home, "token")}
	store := "[a #1]\nhf_token = hf_other\n\n[oauth-me]\nhf_token = old\nrefresh_token = first\nexpires_at = %d\n\n"
	testenv.Must(t, os.WriteFile(l.storePath(), fmt.Appendf(nil, store, time.Now().Add(left).Unix()), 0o600))
	testenv.Must(t, os.WriteFile(l.tokenPath, []byte("old"), 0o600))
	env := map[string]string{"HF_HOME": home, "HF_ENDPOINT": h.URL}
	h.settings = FromEnvironment(func(name string) string { return env[name] })
	return l
}

func (h *testHub) lastAuthorization() string {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	return h.requests[len(h.requests)-1].Header.Get("Authorization")
}

func TestAnExpiredLoginIsRenewedOnceAndSaved(t *testing.T) {
	h := newTestHub(t)
	l := h.logIn(t, -time.Hour)
	h.on("/oauth/token", always, func(w http.ResponseWriter, r *http.Request) {
		if r.PostFormValue("refresh_token") != "first" || r.PostFormValue("grant_type") != "refresh_token" {
			t.Errorf("the form is %v", r.PostForm)
		}
		answer(`{"access_token": "new", "refresh_token": "second", "expires_in": 2592000}`)(w, r)
	})
	var group sync.WaitGroup
	for range 3 {
		group.Go(func() {
			r := h.repo(t, testID)
			if err := r.open(t.Context()); err != nil || r.token != "new" {
				t.Errorf("the token is %q: %v", r.token, err)
			}
		})
	}
	group.Wait()
	if got := len(h.seen("/oauth/")); got != 1 || l.token() != "new" || h.lastAuthorization() != "Bearer new" {
		t.Errorf("%d renewals, and the saved token is %q", got, l.token())
	}
	store := strings.Join(strings.Fields(string(testenv.ReadFile(t, l.storePath()))), " ")
	const want = "[a #1] hf_token = hf_other [oauth-me] hf_token = new refresh_token = second expires_at = "
	if !strings.HasPrefix(store, want) {
		t.Errorf("the store holds %q", store)
	}
	if info, err := os.Stat(l.storePath()); err != nil || runtime.GOOS != "windows" && info.Mode().Perm() != 0o600 {
		t.Errorf("the store is %v, %v", info, err)
	}
}

func TestALoginThatCannotBeRenewed(t *testing.T) {
	for left, want := range map[time.Duration]string{time.Hour: "Bearer old", -time.Hour: ""} {
		h := newTestHub(t)
		l := h.logIn(t, left)
		before := string(testenv.ReadFile(t, l.storePath()))
		h.on("/oauth/token", always, refuse(http.StatusTemporaryRedirect, "Location", "/elsewhere"))
		h.open(t)
		got := h.lastAuthorization()
		if got != want || !strings.Contains(strings.Join(h.messages, ""), "hf auth login") {
			t.Errorf("with %s left, the hub got %q, and the user %q", left, got, h.messages)
		}
		if len(h.seen("/elsewhere")) > 0 || string(testenv.ReadFile(t, l.storePath())) != before {
			t.Error("the refresh token followed a redirect, or the store changed")
		}
		if left < 0 {
			testenv.WantError(t, h.repo(t, "owner/private").open(t.Context()), "has expired", "hf auth login")
		}
	}
}

func TestALoginIsLeftAloneWhenItIsFreshOrNotUsed(t *testing.T) {
	h := newTestHub(t)
	h.logIn(t, 48*time.Hour)
	h.open(t)
	if got := h.lastAuthorization(); got != "Bearer old" {
		t.Errorf("the hub got %q", got)
	}
	h.logIn(t, -time.Hour)
	h.settings.Anonymous = true
	h.fetch(t, h.open(t), configName)
	h.settings.Anonymous, h.settings.Offline = false, true
	h.open(t)
	if got := h.lastAuthorization(); got != "" || len(h.seen("/oauth/")) > 0 {
		t.Errorf("the hub got %q, and %d renewals", got, len(h.seen("/oauth/")))
	}
}

func TestTokenFileMayComeFromPowerShell(t *testing.T) {
	l := login{tokenPath: filepath.Join(t.TempDir(), "token")}
	for _, saved := range []string{"\ufeffhf_a\r\n", "\xff\xfeh\x00f\x00_\x00a\x00\r\x00\n\x00"} {
		testenv.Must(t, os.WriteFile(l.tokenPath, []byte(saved), 0o600))
		if got := l.token(); got != "hf_a" {
			t.Errorf("%q gives %q", saved, got)
		}
	}
}
