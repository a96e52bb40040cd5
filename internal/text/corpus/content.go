package corpus

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"
)

// content is the bytes of a file or a pipe, which can be read more than once.
type content interface {
	io.ReaderAt
	io.Closer
	// size may have to read a pipe to its end.
	size() (int64, error)
}

func fromStart(c content) io.Reader { return io.NewSectionReader(c, 0, math.MaxInt64) }

func openContent(path string) (content, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the text: %w", err)
	}
	c, err := contentOf(file)
	if err != nil {
		_ = file.Close() // it was not read
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

func contentOf(file *os.File) (content, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if !info.Mode().IsRegular() {
		return newSpool(file)
	}
	// On some systems /dev/stdin shares its position with the standard input.
	start, err := file.Seek(0, io.SeekCurrent)
	if err != nil {
		return nil, err
	}
	return regular{io.NewSectionReader(file, start, info.Size()-start), file}, nil
}

type regular struct {
	*io.SectionReader
	io.Closer
}

func (r regular) size() (int64, error) { return r.Size(), nil }

// spool keeps what is read from a pipe in a temporary file. It takes no more from the pipe
// than is asked for, so the pipe may be endless.
type spool struct {
	source io.ReadCloser
	file   *os.File
	length int64
	// err is what ended the source: io.EOF or a fault.
	err error
	// linked is set if file still has a name to remove.
	linked bool
}

func newSpool(source io.ReadCloser) (content, error) {
	file, err := os.CreateTemp("", "zq-text-*")
	if err != nil {
		return nil, fmt.Errorf("it can be read only once, and cannot be kept in a temporary file: %w", err)
	}
	// Where an open file can lose its name, a killed run leaves nothing behind.
	linked := os.Remove(file.Name()) != nil
	return &spool{source: source, file: file, linked: linked}, nil
}

// fill takes from the source until the file has end bytes, or the source has no more.
func (s *spool) fill(end int64) error {
	if s.err == nil && end > s.length {
		var count int64
		count, s.err = io.CopyN(io.NewOffsetWriter(s.file, s.length), s.source, end-s.length)
		s.length += count
	}
	if end > s.length && !errors.Is(s.err, io.EOF) {
		return s.err
	}
	return nil
}

func (s *spool) ReadAt(p []byte, offset int64) (int, error) {
	if err := s.fill(offset + int64(len(p))); err != nil {
		return 0, err
	}
	return s.file.ReadAt(p, offset)
}

func (s *spool) size() (int64, error) {
	err := s.fill(math.MaxInt64)
	return s.length, err
}

func (s *spool) Close() error {
	err := errors.Join(s.source.Close(), s.file.Close())
	if s.linked {
		err = errors.Join(err, os.Remove(s.file.Name()))
	}
	return err
}
