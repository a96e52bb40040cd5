package hub

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"regexp"
	"strconv"
	"time"
)

// patience bounds how long a failing hub is waited for.
type patience struct {
	attempts int           // in a row that gain nothing
	total    int           // attempts for one file, however much each gains
	backoff  time.Duration // the first pause; each further one doubles
	maxWait  time.Duration // a longer Retry-After is reported instead of obeyed
	stall    time.Duration // silence that ends an attempt
}

// The hub's rate limits count in windows of 5 minutes, and maxWait outlasts one with room to spare.
var defaultPatience = patience{
	attempts: 5, total: 100, backoff: 500 * time.Millisecond, maxWait: 15 * time.Minute, stall: 30 * time.Second,
}

// transientError is a failure that another attempt may not meet.
type transientError struct {
	err    error
	wait   time.Duration // what the server asked for, or 0
	gained bool          // the attempt got further than any before it
}

func (e *transientError) Error() string { return e.err.Error() }
func (e *transientError) Unwrap() error { return e.err }

// retry calls attempt until it succeeds, fails for good or patience ends.
func (c *client) retry(ctx context.Context, attempt func() error) error {
	fruitless := 0
	for total := 1; ; total++ {
		err := attempt()
		if err != nil && ctx.Err() != nil {
			return ctx.Err()
		}
		var transient *transientError
		if !errors.As(err, &transient) {
			return err
		}
		if transient.gained {
			fruitless = 0
		}
		fruitless++
		if fruitless >= c.patience.attempts || total >= c.patience.total || transient.wait > c.patience.maxWait {
			return err
		}
		pause := c.patience.backoff << (fruitless - 1)
		pause = max(pause+rand.N(pause/4+1), transient.wait)
		c.progress.Notef("trying again in %s: %v", pause.Round(100*time.Millisecond), err)
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// windowPattern finds the seconds left of a used-up quota in the hub's RateLimit header: "api";r=0;t=55.
var windowPattern = regexp.MustCompile(`;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)`)

// requestedWait is the pause that a refusal asks for, or 0.
func requestedWait(response *http.Response) time.Duration {
	window := windowPattern.FindStringSubmatch(response.Header.Get("RateLimit"))
	if window != nil && response.StatusCode == http.StatusTooManyRequests {
		return parseSeconds(window[1]) + time.Second // the hub rounds the time that is left down
	}
	value := response.Header.Get("Retry-After")
	if date, err := http.ParseTime(value); err == nil {
		return max(time.Until(date), 0)
	}
	return parseSeconds(value)
}

func parseSeconds(value string) time.Duration {
	seconds, err := strconv.ParseUint(value, 10, 31)
	if err != nil {
		return 0
	}
	return time.Duration(seconds) * time.Second
}

var (
	errRange     = errors.New("the server did not send the range of bytes asked for")
	errRateLimit = errors.New("the rate limit is used up")
	// ErrNotFound is wrapped by the error for a model that the hub does not show.
	ErrNotFound = errors.New("was not found")
)

// statusError turns a refusal into its cause and the way out.
func (c *client) statusError(response *http.Response) error {
	status, code := response.StatusCode, response.Header.Get("X-Error-Code")
	answer := fmt.Sprintf("HTTP %d", status)
	if message := response.Header.Get("X-Error-Message"); message != "" {
		answer += ", " + c.quote(message)
	}
	switch {
	case status == http.StatusTooManyRequests:
		wait, advice := requestedWait(response), "try again later"
		if wait > 0 {
			advice = "try again in " + wait.Round(time.Second).String()
		}
		if c.token == "" {
			advice += "; a higher limit needs " + c.tokenAdvice
		}
		return &transientError{err: fmt.Errorf("%w at %s: %s", errRateLimit, c.site(), advice), wait: wait}
	case status >= 500 || status == http.StatusRequestTimeout:
		err := fmt.Errorf("%s is failing (%s): try again later", c.site(), answer)
		return &transientError{err: err, wait: requestedWait(response)}
	case status == http.StatusRequestedRangeNotSatisfiable:
		return fmt.Errorf("%w (%s)", errRange, answer)
	case code == "GatedRepo":
		return c.gatedError()
	case code == "RevisionNotFound":
		return fmt.Errorf("%s has no branch, tag or commit %q: see %s/%[1]s", c.id.name, c.id.revision, c.site())
	case code == "EntryNotFound":
		return fmt.Errorf("%s lists the file but does not have it (%s): try again later", c.site(), answer)
	case !sameOrigin(response.Request.URL, c.endpoint):
		// Storage hosts refuse a signed address that has expired, and a new attempt gets a new one.
		err := fmt.Errorf("%q, to which the hub redirects, refused (%s): check that the network allows that host",
			response.Request.URL.Host, answer)
		return &transientError{err: err}
	case status == http.StatusUnauthorized && c.token != "" &&
		(code != "RepoNotFound" || blamesToken.MatchString(answer)):
		return fmt.Errorf(`%s rejected the token (%s): `+
			`run "hf auth login" again, or if HF_TOKEN is set, replace or unset it`,
			c.site(), answer)
	case status == http.StatusNotFound || status == http.StatusUnauthorized:
		// To a stranger the hub answers 401 for missing and private models alike.
		advice := c.tokenAdvice
		if c.token != "" {
			advice = "a login or an HF_TOKEN that can read it"
		}
		return fmt.Errorf("%s %w on %s: check the spelling; a private model needs %s",
			c.id.name, ErrNotFound, c.site(), advice)
	}
	return fmt.Errorf("%s refused access to %s (%s): check the id, HF_TOKEN and HF_ENDPOINT",
		c.site(), c.id.name, answer)
}

// blamesToken matches the hub's words for a token that is no good, whichever error code comes with them.
var blamesToken = regexp.MustCompile(`(?i)expired|invalid credentials`)

func (c *client) gatedError() error {
	advice := "and then it needs " + c.tokenAdvice
	if c.token != "" {
		advice = "with the account of HF_TOKEN or of the login, and let that token read gated models"
	}
	return fmt.Errorf("%s is gated: accept its terms at %s/%[1]s, %[3]s", c.id.name, c.site(), advice)
}
