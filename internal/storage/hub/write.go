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
	"strings"
)

// refusal is a request to write that the server turned down, and would turn down again.
type refusal struct {
	status int
	err    error
}

func (r *refusal) Error() string { return r.err.Error() }

func isRefusal(err error, status int) bool {
	refused, ok := errors.AsType[*refusal](err)
	return ok && refused.status == status
}

// withData returns a request that sends some bytes of a media type.
func withData(method, address, mediaType string, data []byte) request {
	return request{
		method: method, address: address, header: http.Header{"Content-Type": {mediaType}},
		body: func() io.Reader { return bytes.NewReader(data) }, length: int64(len(data)),
	}
}

func withJSON(method, address string, value any) request {
	data, _ := json.Marshal(value) // it is plain data
	return withData(method, address, "application/json", data)
}

// write sends a request until it is answered, and decodes the answer unless that is nil. what names the
// request in errors.
func (c *client) write(ctx context.Context, what string, r request, answer any) (header http.Header, err error) {
	var data []byte
	err = c.retry(ctx, func() error {
		response, err := c.send(ctx, r)
		if err != nil {
			return err
		}
		defer closeQuietly(response.Body)
		header = response.Header
		data, err = io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes+1))
		if err != nil || response.StatusCode/100 == 2 {
			return err
		}
		return c.writeError(what, response, data)
	})
	if err != nil || answer == nil {
		return header, err
	}
	return header, c.decodeAnswer(data, answer)
}

func (c *client) writeError(what string, response *http.Response, body []byte) error {
	status := response.StatusCode
	if status >= 500 || status == http.StatusTooManyRequests || status == http.StatusRequestTimeout {
		return c.statusError(response)
	}
	answer := fmt.Sprintf("HTTP %d", status)
	if !sameOrigin(response.Request.URL, c.endpoint) { // a storage host's words may repeat the signed address
		return &refusal{status, fmt.Errorf("%q, which the hub names for storage, refused %s (%s): "+
			"check that the network allows that host", response.Request.URL.Host, what, answer)}
	}
	if reason := cmp.Or(response.Header.Get("X-Error-Message"), reasonIn(body)); reason != "" {
		answer += ", " + c.quote(reason)
	}
	advice := "mend that, and push again"
	switch status {
	case http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound:
		advice = fmt.Sprintf(`check the owner's name, and that HF_TOKEN or the login may write to %s`, c.id.name)
	case http.StatusPreconditionFailed:
		advice = "another commit came meanwhile, so look at it, and push again"
	}
	return &refusal{status, fmt.Errorf("%s refused %s (%s): %s", c.site(), what, answer, advice)}
}

// reasonIn finds the hub's words in the body of a refusal.
func reasonIn(body []byte) string {
	var answer struct {
		Error, Message string
		Errors         []struct{ Message string }
	}
	_ = json.Unmarshal(body, &answer) // any other body gives no reason
	var reasons []string
	for _, e := range answer.Errors {
		reasons = append(reasons, e.Message)
	}
	return cmp.Or(answer.Error, answer.Message, strings.Join(reasons, "; "))
}
