package corpus

import (
	"bytes"
	"compress/bzip2"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"regexp"

	"github.com/klauspost/compress/zstd"
)

const (
	// Past freeBytes, data may be at most maxExpansion times as large as its compressed form.
	// Texts reach about 10, and rows that repeat one long prompt about 200.
	freeBytes    = 16 << 20
	maxExpansion = 500
	// maxWindow is also the limit of the zstd command.
	maxWindow = 128 << 20
)

// compression is a format that is told by its first bytes.
type compression struct {
	name   string
	starts func(head []byte) bool
	open   func(io.Reader) (io.ReadCloser, error)
}

var compressions = []compression{
	{"gzip", startsWith("\x1f\x8b"), func(r io.Reader) (io.ReadCloser, error) { return gzip.NewReader(r) }},
	{"zstd", startsZstd, openZstd},
	{"bzip2", regexp.MustCompile(`^BZh[1-9]1AY&SY`).Match, openBzip2},
}

func startsWith(magic string) func([]byte) bool {
	return func(head []byte) bool { return bytes.HasPrefix(head, []byte(magic)) }
}

// startsZstd also takes a skippable frame, with which pzstd starts its files.
func startsZstd(head []byte) bool {
	skippable := len(head) > 0 && head[0]&0xf0 == 0x50 && bytes.HasPrefix(head[1:], []byte("\x2a\x4d\x18"))
	return skippable || bytes.HasPrefix(head, []byte("\x28\xb5\x2f\xfd"))
}

func openZstd(r io.Reader) (io.ReadCloser, error) {
	decoder, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(maxWindow))
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

func openBzip2(r io.Reader) (io.ReadCloser, error) { return io.NopCloser(bzip2.NewReader(r)), nil }

// compressionOf returns nil for data that is not compressed.
func compressionOf(head []byte) *compression {
	for i := range compressions {
		if compressions[i].starts(head) {
			return &compressions[i]
		}
	}
	return nil
}

// expander decompresses a file, within the limit on its growth.
type expander struct {
	io.ReadCloser
	name, format string
	in           counter
	out          int64
}

func (c *compression) expand(r io.Reader, name string) (io.ReadCloser, error) {
	e := &expander{name: name, format: c.name, in: counter{Reader: r}}
	reader, err := c.open(&e.in)
	if err != nil {
		return nil, e.fault(err)
	}
	e.ReadCloser = reader
	return e, nil
}

func (e *expander) Read(p []byte) (int, error) {
	n, err := e.ReadCloser.Read(p)
	e.out += int64(n)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return n, e.fault(err)
	case e.out > freeBytes+maxExpansion*e.in.count:
		return n, fmt.Errorf("%s expands to more than %d times its size: "+
			"if that is as it should be, decompress it first", e.name, maxExpansion)
	}
	return n, err
}

// fault does not wrap the error, since a reader would take io.ErrUnexpectedEOF for the end of the text.
func (e *expander) fault(err error) error {
	if errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded) {
		return fmt.Errorf("%s needs a zstd window of more than %d MiB: decompress it first, with \"zstd -d --long=31\"",
			e.name, maxWindow>>20)
	}
	return fmt.Errorf("%s is %s data that is damaged or cut short (%s): fetch it again", e.name, e.format, err.Error())
}

type counter struct {
	io.Reader
	count int64
}

func (c *counter) Read(p []byte) (int, error) {
	n, err := c.Reader.Read(p)
	c.count += int64(n)
	return n, err
}
