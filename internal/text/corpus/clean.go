package corpus

import (
	"bytes"
	"fmt"
	"io"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Clean returns the text of r as UTF-8 with no byte order mark, and with LF for CRLF and CR.
// The source is UTF-8, or UTF-16 with its mark. Other bytes, and NUL, give an error with
// name and the line. A Read waits for no more than the line that it is in.
func Clean(r io.Reader, name string) io.Reader {
	return decode(r, &checker{name: name, line: 1})
}

// Decode is Clean for a text whose line ends matter: it leaves them alone.
func Decode(r io.Reader, name string) io.Reader {
	return decode(r, &checker{name: name, line: 1, keepCR: true})
}

func decode(r io.Reader, c *checker) io.Reader {
	decoded := transform.NewReader(r, &prompt{Transformer: unicode.BOMOverride(transform.Nop)})
	return transform.NewReader(decoded, c)
}

// prompt keeps BOMOverride from waiting for a third byte when the first line, as typed in a chat, is shorter.
type prompt struct {
	transform.Transformer
	started bool
}

func (p *prompt) Transform(dst, src []byte, atEOF bool) (written, read int, err error) {
	shortLine := !p.started && len(src) < 3 && bytes.HasSuffix(src, []byte("\n"))
	written, read, err = p.Transformer.Transform(dst, src, atEOF || shortLine)
	p.started = p.started || read > 0
	return written, read, err
}

// checker refuses what is no text, and unifies line ends.
type checker struct {
	transform.NopResetter
	name    string
	line    int
	keepCR  bool
	afterCR bool
}

func (c *checker) Transform(dst, src []byte, atEOF bool) (written, read int, err error) {
	for read < len(src) {
		r, size := utf8.DecodeRune(src[read:])
		switch {
		case written+size > len(dst):
			return written, read, transform.ErrShortDst
		case !atEOF && !utf8.FullRune(src[read:]):
			return written, read, transform.ErrShortSrc
		case r == utf8.RuneError && size == 1:
			return written, read, fmt.Errorf("%s: line %d: byte 0x%02X is not UTF-8: "+
				"save the text as UTF-8, or as UTF-16 with a byte order mark", c.name, c.line, src[read])
		case r == 0:
			return written, read, fmt.Errorf("%s: line %d: a NUL character is no part of a text: "+
				"the file is binary, or UTF-16 without a byte order mark; save it as UTF-8", c.name, c.line)
		}
		endsLine := r == '\r' || r == '\n' && !c.afterCR
		switch {
		case c.keepCR || r != '\r' && r != '\n':
			written += copy(dst[written:], src[read:read+size])
		case endsLine:
			dst[written] = '\n'
			written++
		}
		if endsLine {
			c.line++
		}
		c.afterCR = r == '\r'
		read += size
	}
	return written, read, nil
}
