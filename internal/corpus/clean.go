package corpus

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"unicode/utf16"
	"unicode/utf8"
)

// Clean returns the text of r as UTF-8 with no byte order mark and with LF for CRLF.
// The source may be UTF-8 or UTF-16. Bytes that are neither, and NUL, give an error
// with name and the line. A Read waits for no more than the line that it is in.
func Clean(r io.Reader, name string) io.Reader {
	return &cleaner{in: bufio.NewReader(&endOnce{in: r}), name: name, line: 1}
}

// Decode is Clean for a text whose line ends matter: it leaves CRLF alone.
func Decode(r io.Reader, name string) io.Reader {
	return &cleaner{in: bufio.NewReader(&endOnce{in: r}), name: name, line: 1, keepCR: true}
}

// endOnce remembers the end of its input. A terminal reports it once for each Ctrl-D.
type endOnce struct {
	in    io.Reader
	ended bool
}

func (e *endOnce) Read(p []byte) (int, error) {
	if e.ended {
		return 0, io.EOF
	}
	n, err := e.in.Read(p)
	e.ended = errors.Is(err, io.EOF)
	return n, err
}

type cleaner struct {
	in      *bufio.Reader
	name    string
	line    int
	keepCR  bool
	started bool
	order   binary.ByteOrder // of UTF-16; nil for UTF-8
	// afterCR is set while a CR waits for the next character to decide on it.
	afterCR bool
	out     bytes.Buffer
	err     error
}

func (c *cleaner) Read(p []byte) (int, error) {
	if !c.started {
		c.started = true
		c.detect()
	}
	for c.err == nil && c.out.Len() < len(p) && (c.out.Len() == 0 || c.in.Buffered() > 0) {
		c.err = c.step()
	}
	if c.out.Len() > 0 {
		return c.out.Read(p)
	}
	return 0, c.err
}

// detect reads the byte order mark. Without one, UTF-16 shows by the zero byte in a
// first character from Latin-1.
func (c *cleaner) detect() {
	head, err := c.in.Peek(1)
	if err == nil && head[0] != '\n' || c.in.Buffered() > 1 {
		head, err = c.in.Peek(2)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		c.err = fmt.Errorf("reading %s: %w", c.name, err)
	}
	if len(head) < 2 {
		return
	}
	// Two such characters, where they have arrived, tell it from a stray NUL.
	head, _ = c.in.Peek(min(4, c.in.Buffered()))
	mark := 0
	switch last := len(head)&^1 - 2; {
	case head[0] == 0xff && head[1] == 0xfe:
		c.order, mark = binary.LittleEndian, 2
	case head[0] == 0xfe && head[1] == 0xff:
		c.order, mark = binary.BigEndian, 2
	case head[1] == 0 && head[last+1] == 0:
		c.order = binary.LittleEndian
	case head[0] == 0 && head[last] == 0:
		c.order = binary.BigEndian
	case head[0] == 0xef:
		if head, _ = c.in.Peek(3); string(head) == "\ufeff" {
			mark = 3
		}
	}
	_, _ = c.in.Discard(mark) // the bytes are buffered
}

// step moves one character to out.
func (c *cleaner) step() error {
	r, err := c.character()
	if c.afterCR && r != '\n' {
		c.out.WriteByte('\r')
	}
	c.afterCR = r == '\r' && !c.keepCR
	switch {
	case errors.Is(err, io.EOF):
		return io.EOF
	case err != nil:
		return fmt.Errorf("%s: line %d: %w", c.name, c.line, err)
	case r == 0:
		return fmt.Errorf("%s: line %d: a NUL character is no part of a text: is the file binary or compressed?", c.name, c.line)
	case c.afterCR:
		return nil
	case r == '\n':
		c.line++
	}
	c.out.WriteRune(r)
	return nil
}

var errBadUTF16 = errors.New("the text is not valid UTF-16: save it as UTF-8")

func (c *cleaner) character() (rune, error) {
	if c.order == nil {
		r, size, err := c.in.ReadRune()
		if err == nil && r == utf8.RuneError && size == 1 {
			_ = c.in.UnreadRune() // cannot fail after ReadRune, nor can the next read
			b, _ := c.in.ReadByte()
			return 0, fmt.Errorf("byte 0x%02X is not UTF-8: remove it, or save the text as UTF-8", b)
		}
		return r, err
	}
	first, err := c.unit()
	if err != nil || !utf16.IsSurrogate(first) {
		return first, err
	}
	second, _ := c.unit() // 0, which pairs with nothing, if there is none
	if r := utf16.DecodeRune(first, second); r != utf8.RuneError {
		return r, nil
	}
	return 0, errBadUTF16
}

func (c *cleaner) unit() (rune, error) {
	pair, err := c.in.Peek(2)
	if len(pair) == 1 && errors.Is(err, io.EOF) {
		return 0, errBadUTF16
	} else if err != nil {
		return 0, err
	}
	unit := rune(c.order.Uint16(pair))
	_, err = c.in.Discard(2)
	return unit, err
}
