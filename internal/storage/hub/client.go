package hub

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode"

	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/job"
)

const (
	defaultEndpoint = "https://huggingface.co"
	maxRedirects    = 10
)

// transport is shared so that connections are reused. Compression is off because
// ranges and checksums count the stored bytes.
var transport = &http.Transport{
	Proxy:              http.ProxyFromEnvironment,
	DisableCompression: true,
	IdleConnTimeout:    90 * time.Second,
	// Pings retire a dead HTTP/2 connection, which a retry would otherwise reuse.
	HTTP2: &http.HTTP2Config{SendPingTimeout: 15 * time.Second},
}

// client makes the requests for one model.
type client struct {
	id       id
	endpoint *url.URL
	token    string
	// tokenAdvice says, for a client without a token, what would give it one.
	tokenAdvice string
	// pieceBytes is the most that one request for a file asks for.
	pieceBytes int64
	patience   patience
	progress   job.Progress
	http       http.Client
}

func newClient(model id, settings job.Hub, progress job.Progress) (*client, error) {
	address := strings.TrimRight(strings.TrimSpace(settings.Endpoint), "/")
	if address == "" {
		address = defaultEndpoint
	}
	endpoint, err := url.Parse(address)
	if err != nil || endpoint.Host == "" || endpoint.RawQuery != "" || endpoint.Fragment != "" ||
		(endpoint.Scheme != "http" && endpoint.Scheme != "https") {
		// The address is not repeated, as it may hold a password.
		return nil, fmt.Errorf("the hub's endpoint is not a web address: set HF_ENDPOINT to one like %s",
			defaultEndpoint)
	}
	token := strings.TrimSpace(strings.TrimPrefix(settings.Token, "\uFEFF"))
	if !isToken(token) {
		return nil, errors.New("the hub token holds a space or a character that no token has: check HF_TOKEN")
	}
	c := &client{
		id: model, endpoint: endpoint, token: token, tokenAdvice: `HF_TOKEN, or "hf auth login"`,
		pieceBytes: pieceBytes, patience: defaultPatience, progress: progress,
	}
	if settings.Anonymous {
		c.token, c.tokenAdvice = "", "a token, and HF_HUB_DISABLE_IMPLICIT_TOKEN keeps zq from sending one: unset it"
	}
	c.patience.stall = cmp.Or(settings.StallTimeout, c.patience.stall)
	c.http = http.Client{Transport: transport, CheckRedirect: c.checkRedirect}
	return c, nil
}

func isToken(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r >= unicode.MaxASCII })
}

var (
	errRedirectLoop  = fmt.Errorf("more than %d redirects", maxRedirects)
	errRedirectDrops = errors.New("a redirect that would drop or expose what is sent")
)

// checkRedirect removes the token for good once a chain of redirects leaves the
// endpoint's scheme, host and port. net/http alone would pass it to subdomains, to
// other ports and from https to http.
func (c *client) checkRedirect(next *http.Request, via []*http.Request) error {
	if len(via) > maxRedirects {
		return errRedirectLoop
	}
	// net/http turns a POST or a PUT into a GET after a 301, a 302 or a 303, and its 200 would pass for success.
	if via[0].Method != http.MethodGet && (next.Method != via[0].Method || !c.isAsSafe(next.URL)) {
		return errRedirectDrops
	}
	left := !sameOrigin(next.URL, c.endpoint)
	for _, hop := range via {
		left = left || !sameOrigin(hop.URL, c.endpoint)
	}
	if left {
		next.Header.Del("Authorization")
	}
	return nil
}

// isAsSafe reports whether an address is encrypted, if the endpoint is.
func (c *client) isAsSafe(address *url.URL) bool {
	return address.Scheme == "https" || address.Scheme == c.endpoint.Scheme
}

func sameOrigin(a, b *url.URL) bool {
	return a.Scheme == b.Scheme && strings.EqualFold(a.Hostname(), b.Hostname()) && port(a) == port(b)
}

func port(u *url.URL) string {
	switch {
	case u.Port() != "":
		return u.Port()
	case u.Scheme == "https":
		return "443"
	}
	return "80"
}

// site is the endpoint as messages show it, without any user name or password.
func (c *client) site() string {
	shown := *c.endpoint
	shown.User = nil
	return shown.String()
}

func (c *client) apiURL(kind, revision string) string {
	return fmt.Sprintf("%s/api/models/%s/%s/%s", c.endpoint, c.id.name, kind, url.PathEscape(revision))
}

func (c *client) fileURL(commit, name string) string {
	parts := strings.Split(name, "/")
	for i, part := range parts {
		parts[i] = url.PathEscape(part)
	}
	return fmt.Sprintf("%s/%s/resolve/%s/%s", c.endpoint, c.id.name, commit, strings.Join(parts, "/"))
}

// get makes one request to an address under the endpoint, and returns a 200 or 206 answer.
func (c *client) get(ctx context.Context, address, byteRange string) (*http.Response, error) {
	r := request{method: http.MethodGet, address: address, header: http.Header{}}
	if byteRange != "" {
		r.header.Set("Range", byteRange)
	}
	response, err := c.send(ctx, r)
	if err != nil {
		return nil, err
	}
	if response.StatusCode != http.StatusOK && response.StatusCode != http.StatusPartialContent {
		defer closeQuietly(response.Body)
		return nil, c.statusError(response)
	}
	return response, nil
}

type request struct {
	method, address string
	header          http.Header
	// body, if not nil, gives the length bytes to send, afresh at each call.
	body   func() io.Reader
	length int64
	// signed says that the address carries its own permission, so it gets no token on any host.
	signed bool
}

// answerPatience is how many stall timeouts the answer to a body may take: the hub joins a
// file's parts, or makes a commit, before it says anything.
const answerPatience = 10

// send makes one request, with the token only if it goes to the endpoint's own scheme, host and port.
// Waiting for the answer, and each read of either body, is limited by the stall timeout.
func (c *client) send(ctx context.Context, r request) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	outgoing, err := http.NewRequestWithContext(ctx, r.method, r.address, nil)
	if err != nil {
		cancel(nil)
		return nil, err
	}
	maps.Copy(outgoing.Header, r.header)
	outgoing.Header.Set("User-Agent", "zq")
	if c.token != "" && !r.signed && sameOrigin(outgoing.URL, c.endpoint) {
		outgoing.Header.Set("Authorization", "Bearer "+c.token)
	}
	stall := c.patience.stall
	body := &watchedBody{client: c, ctx: ctx, cancel: cancel, stall: stall}
	body.timer = time.AfterFunc(stall, func() { cancel(fmt.Errorf("nothing arrived for %s", stall)) })
	if r.body != nil {
		outgoing.ContentLength = r.length
		outgoing.GetBody = func() (io.ReadCloser, error) {
			return io.NopCloser(&sentBody{Reader: r.body(), left: r.length, watch: body}), nil
		}
		outgoing.Body, _ = outgoing.GetBody() // it cannot fail
	}
	response, err := c.http.Do(outgoing)
	body.timer.Stop()
	if err != nil {
		defer cancel(nil)
		return nil, c.networkError(ctx, err)
	}
	body.ReadCloser, response.Body = response.Body, body
	return response, nil
}

// sentBody puts off the stall timeout whenever the connection takes more.
type sentBody struct {
	io.Reader
	left  int64
	watch *watchedBody
}

func (b *sentBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	b.left -= int64(n)
	wait := b.watch.stall
	if b.left <= 0 {
		wait *= answerPatience
	}
	b.watch.timer.Reset(wait)
	return n, err
}

// quote makes a server's words fit for a message. A server may repeat the token.
func (c *client) quote(words string) string {
	if c.token != "" {
		words = strings.ReplaceAll(words, c.token, "[token]")
	}
	return fmt.Sprintf("%.300q", words)
}

// span is the body of an answer, with the bytes of the file that it stands for: from start, and before end.
type span struct {
	io.ReadCloser
	start, end int64
}

// getRange asks for the bytes of a file from start, and before end. A server may send fewer,
// or ignore the range and send the whole file, which has the given size.
func (c *client) getRange(ctx context.Context, address string, start, end, size int64) (span, error) {
	response, err := c.get(ctx, address, fmt.Sprintf("bytes=%d-%d", start, end-1))
	if err != nil {
		return span{}, err
	}
	if response.StatusCode == http.StatusOK {
		return span{response.Body, 0, size}, nil
	}
	var first, last int64
	got := response.Header.Get("Content-Range")
	_, err = fmt.Sscanf(got, "bytes %d-%d", &first, &last)
	if err != nil || first != start || last < first {
		closeQuietly(response.Body)
		return span{}, fmt.Errorf("%w: asked from byte %d, got %.60q", errRange, start, got)
	}
	return span{response.Body, start, min(last, size-1) + 1}, nil
}

func (c *client) networkError(ctx context.Context, err error) error {
	var withURL *url.Error
	if errors.As(err, &withURL) {
		err = withURL.Err // a redirect's address carries a signature
	}
	if cause := context.Cause(ctx); cause != nil {
		err = cause
	}
	var certificate *tls.CertificateVerificationError
	switch {
	case errors.As(err, &certificate):
		return fmt.Errorf("cannot trust %s (%w): behind a proxy, add its certificate to the system's", c.site(), err)
	case errors.Is(err, filestamp.ErrChanged):
		return err
	case errors.Is(err, errRedirectLoop), errors.Is(err, errRedirectDrops):
		return fmt.Errorf("%s answered with %w: check HF_ENDPOINT and HTTPS_PROXY", c.site(), err)
	}
	err = fmt.Errorf("cannot reach %s (%w): check the network, HTTPS_PROXY and HF_ENDPOINT", c.site(), err)
	return &transientError{err: err}
}

// watchedBody fails a read that brings nothing for the stall timeout. Time spent
// between reads, on a slow disk for one, does not count.
type watchedBody struct {
	io.ReadCloser
	client *client
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	stall  time.Duration
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.stall)
	n, err := b.ReadCloser.Read(p)
	b.timer.Stop()
	if err != nil && !errors.Is(err, io.EOF) {
		err = b.client.networkError(b.ctx, err)
	}
	return n, err
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}

// closeQuietly closes something whose closing cannot lose data.
func closeQuietly(c io.Closer) { _ = c.Close() }
