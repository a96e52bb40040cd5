package hub

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"gopkg.in/ini.v1"

	"github.com/zenlm/zq/internal/base/pyjson"
)

const (
	// loginClientID is the public OAuth client that "hf auth login" signs in as. Only it can renew such a login.
	loginClientID = "26be6b09-91c5-47da-9861-d2d2bb7a7e36"
	// renewalMargin is huggingface_hub's. It lets a long download end before its token does.
	renewalMargin  = 24 * time.Hour
	renewalTimeout = 30 * time.Second
	maxLoginBytes  = 1 << 20
)

// The keys of a section of stored_tokens.
const tokenKey, refreshKey, expiryKey = "hf_token", "refresh_token", "expires_at"

// login is what "hf auth login" saves: the active token in one file, and beside it an INI file with
// a section for each token. A login through the browser expires, and has a refresh token there.
type login struct{ tokenPath string }

func (l login) storePath() string { return filepath.Join(filepath.Dir(l.tokenPath), "stored_tokens") }

func (l login) token() string {
	// PowerShell's > writes UTF-16. What is no text is passed on, to be refused as a token.
	data := readSmall(l.tokenPath, maxLoginBytes)
	if text, err := pyjson.Text(data); err == nil {
		data = text
	}
	return strings.TrimSpace(string(data))
}

// read returns the stored tokens and the active one's section, which is nil unless that token expires.
func (l login) read() (*ini.File, *ini.Section) {
	// These options read values as Python's configparser does.
	options := ini.LoadOptions{IgnoreInlineComment: true, IgnoreContinuation: true, PreserveSurroundedQuote: true}
	store, err := ini.LoadSources(options, readSmall(l.storePath(), maxLoginBytes))
	if err != nil {
		return nil, nil
	}
	token := l.token()
	for _, section := range store.Sections() {
		if token != "" && section.KeysHash()[tokenKey] == token && !expiryOf(section).IsZero() {
			return store, section
		}
	}
	return store, nil
}

func expiryOf(section *ini.Section) time.Time {
	seconds, err := strconv.ParseInt(section.KeysHash()[expiryKey], 10, 64)
	if err != nil {
		return time.Time{}
	}
	return time.Unix(seconds, 0)
}

func isDue(section *ini.Section) bool {
	return section != nil && time.Until(expiryOf(section)) < renewalMargin
}

// useLogin takes the token of a browser login, and renews it first if it is about to expire.
// One that has expired is not sent, since the hub would then refuse even public models.
func (c *client) useLogin(ctx context.Context, l login) {
	c.token = l.token()
	_, section := l.read()
	if !isDue(section) {
		return
	}
	err := c.renew(ctx, l)
	if err == nil || ctx.Err() != nil {
		return
	}
	if expiry := expiryOf(section); time.Now().Before(expiry) {
		c.progress.Warnf(`the Hugging Face login expires at %s, and was not renewed (%v): run "hf auth login"`,
			expiry.Format(time.DateTime), err)
		return
	}
	c.token, c.tokenAdvice = "", `a new login, as the saved one has expired: run "hf auth login"`
	c.progress.Warnf(`going on without the Hugging Face login, which has expired and was not renewed (%v): `+
		`run "hf auth login"`, err)
}

// renew holds huggingface_hub's lock throughout, because a refresh token may work only once.
func (c *client) renew(ctx context.Context, l login) error {
	ctx, cancel := context.WithTimeout(ctx, renewalTimeout)
	defer cancel()
	// Where this fails, the new tokens could not be saved, so the old ones must not be spent.
	if err := checkWritable(l.storePath()); err != nil {
		return err
	}
	lock, err := acquire(ctx, l.storePath()+".lock", func() {})
	if err != nil {
		return err
	}
	if lock != nil {
		defer closeQuietly(lock)
	}
	store, section := l.read()
	if !isDue(section) {
		c.token = l.token() // another process has renewed it
		return nil
	}
	grant, err := c.exchange(ctx, section.KeysHash()[refreshKey])
	if err != nil {
		return err
	}
	c.token = grant.AccessToken
	if err := l.save(store, section, grant); err != nil {
		c.progress.Warnf(`the renewed Hugging Face login was not saved (%v): `+
			`run "hf auth login" before the next download`, err)
	}
	return nil
}

// grant is the answer of an OAuth token endpoint.
type grant struct {
	AccessToken  string `json:"access_token"`
	RefreshToken string `json:"refresh_token"`
	ExpiresIn    int64  `json:"expires_in"`
	Error        string `json:"error"`
}

func (c *client) exchange(ctx context.Context, refreshToken string) (g grant, err error) {
	if refreshToken == "" {
		return g, errors.New("it has no refresh token")
	}
	form := url.Values{"grant_type": {"refresh_token"}, "refresh_token": {refreshToken}, "client_id": {loginClientID}}
	address := c.endpoint.String() + "/oauth/token"
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, address, strings.NewReader(form.Encode()))
	if err != nil {
		return g, err
	}
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	request.Header.Set("User-Agent", "zq")
	// A transport follows no redirect, which would carry the refresh token to another host.
	response, err := c.http.Transport.RoundTrip(request)
	if err != nil {
		return g, c.networkError(ctx, err)
	}
	defer closeQuietly(response.Body)
	err = json.NewDecoder(io.LimitReader(response.Body, maxLoginBytes)).Decode(&g)
	if err != nil || g.AccessToken == "" || !isToken(g.AccessToken+g.RefreshToken) {
		return g, fmt.Errorf("%s answered %.60q", c.site(), cmp.Or(g.Error, response.Status))
	}
	return g, nil
}

func (l login) save(store *ini.File, section *ini.Section, g grant) error {
	old := section.KeysHash()
	section.Key(tokenKey).SetValue(g.AccessToken)
	section.Key(refreshKey).SetValue(cmp.Or(g.RefreshToken, old[refreshKey]))
	section.DeleteKey(expiryKey)
	if g.ExpiresIn > 0 {
		section.Key(expiryKey).SetValue(strconv.FormatInt(time.Now().Unix()+g.ExpiresIn, 10))
	}
	var text bytes.Buffer
	if _, err := store.WriteTo(&text); err != nil {
		return err
	}
	if err := writeSecret(l.storePath(), text.Bytes()); err != nil {
		return err
	}
	if l.token() != old[tokenKey] {
		return nil // the user has switched to another account meanwhile
	}
	return writeSecret(l.tokenPath, []byte(g.AccessToken))
}

// createBeside makes a file that only its owner can read, in the folder where path really is.
func createBeside(path string) (file *os.File, target string, err error) {
	target, err = filepath.EvalSymlinks(path)
	if err != nil {
		return nil, "", err
	}
	file, err = os.CreateTemp(filepath.Dir(target), ".token-*")
	return file, target, err
}

func checkWritable(path string) error {
	file, _, err := createBeside(path)
	if err != nil {
		return err
	}
	closeQuietly(file)
	return os.Remove(file.Name())
}

// writeSecret replaces a file in one step, and at no time lets others read it.
func writeSecret(path string, data []byte) error {
	file, target, err := createBeside(path)
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }() // after the rename there is nothing to remove
	_, err = file.Write(data)
	if err == nil {
		err = file.Sync()
	}
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), target)
}
