package serve

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// announce sends the headers of a request, and nothing of its body.
func (s running) announce(path string, length int) net.Conn {
	connection, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
	testenv.Must(s.t, err)
	s.t.Cleanup(func() { _ = connection.Close() })
	_, err = fmt.Fprintf(connection, "POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n", path, length)
	testenv.Must(s.t, err)
	return connection
}

func wantStatus(t *testing.T, connection net.Conn, status int) {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(connection), nil)
	testenv.Must(t, err)
	defer func() { _ = response.Body.Close() }()
	if text, err := io.ReadAll(response.Body); err != nil || response.StatusCode != status {
		t.Errorf("got %d %s and %v, want %d", response.StatusCode, text, err, status)
	}
}

func TestABodyIsAdmittedBeforeItIsRead(t *testing.T) {
	const limit = 24 << 20
	s := start(t, Options{InFlightBytes: 32 << 20, MCPServer: true}, testmodel.Write(t, testmodel.Options{}))
	wantStatus(t, s.announce(chats, limit+1), http.StatusRequestEntityTooLarge)

	first := s.announce(chats, limit)
	s.await("zq_bodies_in_flight_bytes", func(bytes int) bool { return bytes == limit })
	wantStatus(t, s.announce("/mcp", 2<<20), http.StatusTooManyRequests)
	s.call(completions, greedy("a", 1)).is(http.StatusOK)

	// A client that reads nothing until it has sent all must still get the refusal.
	second := s.announce(chats, limit)
	_, err := second.Write(make([]byte, limit))
	testenv.Must(t, err)
	wantStatus(t, second, http.StatusTooManyRequests)

	testenv.Must(t, first.Close())
	s.await("zq_bodies_in_flight_bytes", func(bytes int) bool { return bytes == 0 })
}

func TestABodyOfUnknownLengthHasTheSameLimit(t *testing.T) {
	s := start(t, Options{BodyBytes: 50000}, testmodel.Write(t, testmodel.Options{}))
	const request = `{"prompt": "a", "max_tokens": 1}`
	for length, status := range map[int]int{50000: http.StatusOK, 50001: http.StatusRequestEntityTooLarge} {
		body := io.MultiReader(strings.NewReader(strings.Repeat(" ", length-len(request))), strings.NewReader(request))
		response, err := http.Post(s.url+completions, "", body)
		testenv.Must(t, err)
		testenv.Must(t, response.Body.Close())
		if response.StatusCode != status {
			t.Errorf("%d bytes get %d", length, response.StatusCode)
		}
	}
}

func TestTheBoundsOnBodiesFitTheContainer(t *testing.T) {
	for _, memory := range []int64{256 << 20, 1 << 30, 64 << 30} {
		b := (&Options{}).bodies(memory)
		if 10*b.InFlight > memory/4 || b.Limit > min(b.InFlight, 32<<20) || b.Limit < 4<<20 {
			t.Errorf("in %d bytes, a body may have %d and all %d", memory, b.Limit, b.InFlight)
		}
	}
	if b := (&Options{BodyBytes: 1 << 30}).bodies(0); b.Limit != 1<<30 || b.InFlight <= b.Limit {
		t.Errorf("a body may have %d bytes, and all %d", b.Limit, b.InFlight)
	}
}
