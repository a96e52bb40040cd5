package hub

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"time"
)

const (
	copyBufferBytes  = 1 << 20
	progressInterval = 100 * time.Millisecond
)

// transfer is the download of one file. Between attempts, file holds exactly done
// bytes and sum has seen those.
type transfer struct {
	*client
	entry          entry
	address, stage string
	file           *os.File
	sum            hash.Hash
	done           int64
	furthest       int64 // the highest done so far
	mismatches     int
	reported       time.Time
}

// download completes the file at partial, verifies it and syncs it.
func (r *Repo) download(ctx context.Context, name, partial string) error {
	file, err := os.OpenFile(partial, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	t := &transfer{client: r.client, entry: r.files[name], address: r.fileURL(r.commit, name), stage: "download " + name, file: file}
	t.sum = t.entry.newHash()
	// Hashing what an earlier run left also moves the file's offset to its end.
	t.done, err = io.Copy(t.sum, contextReader{ctx, file})
	t.furthest = t.done
	if err == nil {
		err = r.retry(ctx, func() error { return t.attempt(ctx) })
	}
	if err == nil {
		err = file.Sync()
	}
	if closeErr := file.Close(); err == nil {
		err = closeErr
	}
	if err != nil && t.done == 0 {
		_ = os.Remove(partial) // there is nothing to resume
	}
	return err
}

// newHash starts the file's checksum: SHA-256 under Git LFS, else git's own.
func (e entry) newHash() hash.Hash {
	if e.SHA256 != "" {
		return sha256.New()
	}
	sum := sha1.New()
	_, _ = fmt.Fprintf(sum, "blob %d\x00", e.Size) // a hash's Write cannot fail
	return sum
}

func (t *transfer) attempt(ctx context.Context) error {
	err := t.receive(ctx)
	var transient *transientError
	if errors.As(err, &transient) {
		transient.gained = t.done > t.furthest
	}
	t.furthest = max(t.furthest, t.done)
	if errors.Is(err, errRange) {
		return t.startOver(&transientError{err: err})
	}
	if err != nil {
		return err
	}
	got := hex.EncodeToString(t.sum.Sum(nil))
	if got == t.entry.checksum() {
		t.progress.Bytes(t.stage, t.done, t.entry.Size)
		return nil
	}
	err = fmt.Errorf("the checksum is %s, not %s as listed: something between here and %s alters the file", got, t.entry.checksum(), t.site())
	// One mismatch may come from a damaged partial file; a second is the server's doing.
	if t.mismatches++; t.mismatches == 1 {
		err = &transientError{err: err}
	}
	return t.startOver(err)
}

// receive appends the rest of the file, and never more than its listed size.
func (t *transfer) receive(ctx context.Context) error {
	if t.done >= t.entry.Size {
		return nil
	}
	body, err := t.request(ctx)
	if err != nil {
		return err
	}
	defer closeQuietly(body)
	if _, err := io.CopyBuffer(t, io.LimitReader(body, t.entry.Size-t.done), make([]byte, min(t.entry.Size, copyBufferBytes))); err != nil {
		return err
	}
	if t.done < t.entry.Size {
		return &transientError{err: fmt.Errorf("%s sent only %d of %d bytes: run again to resume", t.site(), t.done, t.entry.Size)}
	}
	return nil
}

// request returns a body that begins at byte done.
func (t *transfer) request(ctx context.Context) (io.ReadCloser, error) {
	if t.done == 0 {
		response, err := t.get(ctx, t.address, "")
		if err != nil {
			return nil, err
		}
		return response.Body, nil
	}
	body, start, err := t.getFrom(ctx, t.address, t.done, t.entry.Size-1)
	if err != nil || start == t.done {
		return body, err
	}
	if err := t.startOver(nil); err != nil {
		closeQuietly(body)
		return nil, err
	}
	return body, nil
}

// startOver empties the partial file, and returns cause unless that fails.
func (t *transfer) startOver(cause error) error {
	t.sum, t.done = t.entry.newHash(), 0
	if err := t.file.Truncate(0); err != nil {
		return err
	}
	if _, err := t.file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return cause
}

func (t *transfer) Write(p []byte) (int, error) {
	n, err := t.file.Write(p)
	t.sum.Write(p[:n])
	t.done += int64(n)
	if t.done < t.entry.Size && time.Since(t.reported) >= progressInterval {
		t.reported = time.Now()
		t.progress.Bytes(t.stage, t.done, t.entry.Size)
	}
	return n, err
}

// contextReader lets a long read of a local file be interrupted.
type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}
