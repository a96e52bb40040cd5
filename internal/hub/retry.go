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

var defaultPatience = patience{attempts: 5, total: 100, backoff: 500 * time.Millisecond, maxWait: 2 * time.Minute, stall: 30 * time.Second}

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

// windowPattern finds the seconds left in the hub's RateLimit header: "api";r=0;t=55.
var windowPattern = regexp.MustCompile(`;\s*t=(\d+)`)

// requestedWait is the pause that a refusal asks for, or 0.
func requestedWait(response *http.Response) time.Duration {
	value := response.Header.Get("Retry-After")
	if date, err := http.ParseTime(value); err == nil {
		return max(time.Until(date), 0)
	}
	if value == "" && response.StatusCode == http.StatusTooManyRequests {
		if match := windowPattern.FindStringSubmatch(response.Header.Get("RateLimit")); match != nil {
			value = match[1]
		}
	}
	seconds, err := strconv.ParseUint(value, 10, 31)
	if err != nil {
		return 0
	}
	return time.Duration(seconds) * time.Second
}

var (
	errRange = errors.New("the server did not send the range of bytes asked for")
	// ErrNotFound is wrapped by the error for a model that the hub does not show.
	ErrNotFound = errors.New("was not found")
)

// statusError turns a refusal into its cause and the way out.
func (c *client) statusError(response *http.Response) error {
	status, code := response.StatusCode, response.Header.Get("X-Error-Code")
	answer := fmt.Sprintf("HTTP %d", status)
	if message := response.Header.Get("X-Error-Message"); message != "" {
		answer += fmt.Sprintf(", %.200q", message)
	}
	switch {
	case status == http.StatusTooManyRequests:
		wait, advice := requestedWait(response), "try again later"
		if wait > 0 {
			advice = "try again in " + wait.Round(time.Second).String()
		}
		if c.token == "" {
			advice += ", or set HF_TOKEN for a higher limit"
		}
		return &transientError{err: fmt.Errorf("the rate limit of %s is used up: %s", c.site(), advice), wait: wait}
	case status >= 500 || status == http.StatusRequestTimeout:
		return &transientError{err: fmt.Errorf("%s is failing (%s): try again later", c.site(), answer), wait: requestedWait(response)}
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
		return &transientError{err: fmt.Errorf("%q, to which the hub redirects, refused (%s): check that the network allows that host",
			response.Request.URL.Host, answer)}
	case status == http.StatusUnauthorized && c.token != "" && code != "RepoNotFound":
		return fmt.Errorf("%s rejected the token (%s): set HF_TOKEN to a valid one, or unset it", c.site(), answer)
	case status == http.StatusNotFound || status == http.StatusUnauthorized:
		// To a stranger the hub answers 401 for missing and private models alike.
		return fmt.Errorf("%s %w on %s: check the spelling; a private model needs HF_TOKEN set to a token that can read it",
			c.id.name, ErrNotFound, c.site())
	}
	return fmt.Errorf("%s refused access to %s (%s): check the id, HF_TOKEN and HF_ENDPOINT", c.site(), c.id.name, answer)
}

func (c *client) gatedError() error {
	advice := "then set HF_TOKEN to a token of that account"
	if c.token != "" {
		advice = "with the account of HF_TOKEN, and let that token read gated models"
	}
	return fmt.Errorf("%s is gated: accept its terms at %s/%[1]s, %[3]s", c.id.name, c.site(), advice)
}
