package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
)

// A request fetches more than was asked, since headers are parsed in small reads.
// The amount doubles for as long as the reads run on from one another.
const (
	minWindowBytes = 128 << 10
	maxWindowBytes = 8 << 20
)

// ReaderAt gives access to the named file and returns its size, for reading a header
// without a download. It reads the cached file if there is one; otherwise it makes
// range requests under ctx, whose bytes are neither checksummed nor stored.
func (r *Repo) ReaderAt(ctx context.Context, name string) (io.ReaderAt, int64, error) {
	e, listed := r.files[name]
	switch {
	case !listed:
		return nil, 0, r.notListed(name)
	case r.Cached(name):
		info, err := os.Stat(r.path(name))
		if err != nil {
			return nil, 0, err
		}
		return localFile(r.path(name)), info.Size(), nil
	case r.hasBlob(e):
		return localFile(r.cache.blob(e)), e.Size, nil
	case r.cutOff != nil:
		return nil, 0, r.incomplete([]string{name})
	}
	return &remoteFile{ctx: ctx, repo: r, name: name, size: e.Size}, e.Size, nil
}

// localFile is a path that is opened for each read, so that it needs no closing.
type localFile string

func (f localFile) ReadAt(p []byte, offset int64) (int, error) {
	file, err := os.Open(string(f))
	if err != nil {
		return 0, err
	}
	defer closeQuietly(file)
	return file.ReadAt(p, offset)
}

type remoteFile struct {
	ctx  context.Context
	repo *Repo
	name string
	size int64

	mutex  sync.Mutex
	start  int64 // of window in the file
	window []byte
}

func (f *remoteFile) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, fmt.Errorf("reading %q of %s at the negative offset %d", f.name, f.repo.id, offset)
	}
	f.mutex.Lock()
	defer f.mutex.Unlock()
	done := 0
	for done < len(p) {
		at := offset + int64(done)
		if at >= f.size {
			return done, io.EOF
		}
		if at < f.start || at >= f.start+int64(len(f.window)) {
			if err := f.move(at, len(p)-done); err != nil {
				return done, fmt.Errorf("reading %q of %s: %w", f.name, f.repo.id, err)
			}
		}
		done += copy(p[done:], f.window[at-f.start:])
	}
	return done, nil
}

// move refills the window from offset on.
func (f *remoteFile) move(offset int64, wanted int) error {
	if offset == f.start+int64(len(f.window)) {
		wanted = max(wanted, 2*len(f.window))
	}
	window := make([]byte, min(int64(max(wanted, minWindowBytes)), maxWindowBytes, f.size-offset))
	address := f.repo.fileURL(f.repo.commit, f.name)
	err := f.repo.retry(f.ctx, func() error {
		body, err := f.repo.getRange(f.ctx, address, offset, offset+int64(len(window)), f.size)
		if err != nil {
			return err
		}
		defer closeQuietly(body)
		_, err = io.CopyN(io.Discard, body, offset-body.start)
		if err == nil {
			_, err = io.ReadFull(body, window)
		}
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			err = fmt.Errorf("%s sent fewer bytes than were asked for: try again later", f.repo.site())
			return &transientError{err: err}
		}
		return err
	})
	if err == nil {
		f.start, f.window = offset, window
	}
	return err
}
