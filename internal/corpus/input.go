package corpus

import (
	"errors"
	"fmt"
	"io"
	"os"
)

// input is a file that is read twice.
type input struct {
	file  *os.File
	start int64
	// spool keeps what is read from a file that cannot go back. It is nil for others.
	spool *os.File
	// linked is set if spool still has a name to remove.
	linked bool
}

func openInput(path string) (*input, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("cannot read the text: %w", err)
	}
	in := &input{file: file}
	info, err := file.Stat()
	switch {
	case err != nil:
	case info.IsDir():
		err = fmt.Errorf("%s is a folder: name one text file", path)
	case info.Mode().IsRegular():
		// On some systems /dev/stdin shares its position with the standard input.
		in.start, err = file.Seek(0, io.SeekCurrent)
	default:
		if in.spool, err = os.CreateTemp("", "zq-text-*"); err != nil {
			err = fmt.Errorf("%s is a pipe, and cannot be kept in a temporary file: %w", path, err)
		} else {
			// Where an open file can lose its name, a killed run leaves nothing behind.
			in.linked = os.Remove(in.spool.Name()) != nil
		}
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return in, nil
}

// first returns the bytes for the first reading.
func (in *input) first() io.Reader {
	if in.spool == nil {
		return in.file
	}
	return io.TeeReader(in.file, in.spool)
}

// again returns the same bytes from their start.
func (in *input) again() (io.Reader, error) {
	file := in.file
	if in.spool != nil {
		file = in.spool
	}
	_, err := file.Seek(in.start, io.SeekStart)
	return file, err
}

func (in *input) close() error {
	err := in.file.Close()
	if in.spool != nil {
		err = errors.Join(err, in.spool.Close())
	}
	if in.linked {
		err = errors.Join(err, os.Remove(in.spool.Name()))
	}
	return err
}
