package lineedit

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

const (
	// A terminal in bracketed paste mode puts these around a paste.
	pasteStart, pasteEnd = "\x1b[200~", "\x1b[201~"
	ctrlC, escape        = 3, 0x1b
	// maxInline is the most bytes of a paste that go into the line, where they can be edited.
	maxInline = 512
	// burstPause is the silence that ends a paste without brackets. Nobody types so fast.
	burstPause = 50 * time.Millisecond
)

// keyboard gives a terminal's input to x/term. In place of a paste that is long or has several lines, it gives
// a label, which expand turns back into the text.
type keyboard struct {
	ctx   context.Context
	in    io.Reader
	limit int
	pause time.Duration
	// waiting is called when input has arrived after a wait.
	waiting func()

	// arrivals has the result of the read under way, if there is one. None starts before it is needed.
	arrivals chan arrival
	err      error
	// unread is yet to be looked at, and ready is for x/term.
	unread, ready         []byte
	pastes                map[string]string
	cancelled, overflowed bool
	// brackets says that the terminal has been seen to send them.
	brackets bool
}

type arrival struct {
	data []byte
	err  error
}

func newKeyboard(ctx context.Context, in io.Reader, limit int) *keyboard {
	return &keyboard{
		ctx: ctx, in: in, limit: limit, pause: burstPause, waiting: func() {}, pastes: map[string]string{},
	}
}

// receive adds to unread, and reports whether there was anything before the timeout, which may be nil.
func (k *keyboard) receive(timeout <-chan time.Time) bool {
	if k.err != nil {
		return false
	}
	if k.arrivals == nil {
		k.arrivals = make(chan arrival, 1)
		go func(arrivals chan<- arrival) {
			data := make([]byte, 32<<10)
			n, err := k.in.Read(data)
			arrivals <- arrival{data[:n], err}
		}(k.arrivals)
	}
	select {
	case a := <-k.arrivals:
		k.unread, k.err, k.arrivals = append(k.unread, a.data...), a.err, nil
		return len(a.data) > 0 || a.err == nil
	case <-k.ctx.Done():
		k.err = k.ctx.Err()
	case <-timeout:
	}
	return false
}

// Read stops after the end of a line, so that Ctrl-C is told of with the line that it ends.
func (k *keyboard) Read(p []byte) (int, error) {
	for len(k.ready) == 0 {
		if len(k.unread) == 0 && !k.receive(nil) {
			return 0, k.err
		}
		k.waiting()
		k.interpret()
	}
	n := copy(p, k.ready)
	k.ready = k.ready[n:]
	return n, nil
}

// interpret moves the start of unread to ready.
func (k *keyboard) interpret() {
	for k.isUnfinished() {
		if !k.receive(nil) {
			k.unread = nil
			return
		}
	}
	switch {
	case k.unread[0] == ctrlC:
		k.unread, k.ready, k.cancelled = k.unread[1:], []byte("\r"), true
	case bytes.HasPrefix(k.unread, []byte(pasteStart)):
		k.bracketed()
	case k.brackets && isLineEnd(k.unread[0]):
		k.keys()
	default:
		k.plain()
	}
}

// isUnfinished reports whether unread is only the start of a character, or of what may be a paste's marker.
func (k *keyboard) isUnfinished() bool {
	beginsMarker := len(k.unread) < len(pasteStart) && strings.HasPrefix(pasteStart, string(k.unread))
	return beginsMarker || !utf8.FullRune(k.unread)
}

func (k *keyboard) bracketed() {
	k.unread, k.brackets = k.unread[len(pasteStart):], true
	var text []byte
	for {
		before, after, ended := bytes.Cut(k.unread, []byte(pasteEnd))
		if !ended { // the last bytes may begin the marker
			kept := max(len(k.unread)-len(pasteEnd), 0)
			before, after = k.unread[:kept], k.unread[kept:]
		}
		if len(text) <= k.limit {
			text = append(text, before...)
		}
		k.unread = after
		if ended || !k.receive(nil) {
			break
		}
	}
	k.paste(string(text))
}

// plain looks for a paste without brackets: text that comes all at once. A terminal may have none, and none
// sends them while an answer is being written.
func (k *keyboard) plain() {
	length := textLength(k.unread)
	for length == len(k.unread) && length > utf8.UTFMax && length <= k.limit {
		if !k.receive(time.After(k.pause)) {
			break
		}
		length += textLength(k.unread[length:])
	}
	text := k.unread[:length]
	// The last line's end is the Enter key, and a command after it is not a part of the paste.
	if command := commandLine.FindIndex(text); command != nil {
		text = text[:command[0]]
	}
	text = bytes.TrimRight(text, "\r\n")
	if bytes.ContainsAny(text, "\r\n") || len(text) > maxInline {
		k.unread = k.unread[len(text):]
		k.paste(string(text))
	} else {
		k.keys()
	}
}

// keys passes on whole characters, up to the end of a line or whatever needs another look.
func (k *keyboard) keys() {
	for len(k.ready) < maxInline && utf8.FullRune(k.unread) {
		r, size := utf8.DecodeRune(k.unread)
		if len(k.ready) > 0 && (r == ctrlC || r == escape) {
			return
		}
		if bytes.HasPrefix(k.unread, []byte("\r\n")) {
			size = 2
		}
		if r == utf8.RuneError { // x/term would stall at it
			r = '?'
		}
		k.ready, k.unread = utf8.AppendRune(k.ready, r), k.unread[size:]
		if r == '\r' || r == '\n' {
			return
		}
	}
}

var commandLine = regexp.MustCompile(`(^|[\r\n])/[a-z]+[\r\n]+$`)

func isLineEnd(b byte) bool { return b == '\r' || b == '\n' }

// textLength returns the number of bytes before the first that only a key would send.
func textLength(data []byte) int {
	for i, b := range data {
		if b < ' ' && b != '\t' && !isLineEnd(b) || b == 0x7f {
			return i
		}
	}
	return len(data)
}

func (k *keyboard) paste(text string) {
	k.overflowed = k.overflowed || len(text) > k.limit
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.ToValidUTF8(text, "\ufffd"))
	isOdd := func(r rune) bool { return unicode.IsControl(r) || r == utf8.RuneError }
	if len(text) <= maxInline && !strings.ContainsFunc(text, isOdd) {
		k.ready = []byte(text)
		return
	}
	size := fmt.Sprint(utf8.RuneCountInString(text), " characters")
	if lines := strings.Count(strings.TrimSuffix(text, "\n"), "\n") + 1; lines > 1 {
		size = fmt.Sprint(lines, " lines")
	}
	label := fmt.Sprintf("[paste %d: %s]", len(k.pastes)+1, size)
	k.pastes[label], k.ready = text, []byte(label)
}

var pasteLabel = regexp.MustCompile(`\[paste \d+: \d+ [a-z]+\]`)

// expand puts each paste in the place of its label.
func (k *keyboard) expand(line string) string {
	return pasteLabel.ReplaceAllStringFunc(line, func(label string) string {
		if text, ok := k.pastes[label]; ok {
			return text
		}
		return label
	})
}

// takeFlags reports whether Ctrl-C has ended the line, and whether a paste in it was cut.
func (k *keyboard) takeFlags() (cancelled, overflowed bool) {
	cancelled, overflowed = k.cancelled, k.overflowed
	k.cancelled, k.overflowed = false, false
	return cancelled, overflowed
}
