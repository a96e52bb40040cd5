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
)

const (
	copyBufferBytes = 1 << 20
	// pieceBytes bounds the range of one request. The hub's storage refuses to send tens of gigabytes
	// in one answer, and each request counts against a rate limit.
	pieceBytes = 1 << 30
)

// transfer is the download of one file. Between attempts, file holds exactly done
// bytes and sum has seen those.
type transfer struct {
	*client
	entry      entry
	address    string
	file       *os.File
	sum        hash.Hash
	done       int64
	furthest   int64 // the highest done so far
	mismatches int
	// unranged is set once the server has failed at a range from the file's start.
	unranged bool
	report   func(done int64)
}

// download completes the file at partial, verifies it and syncs it.
func (b *batch) download(ctx context.Context, name, partial string) error {
	file, err := os.OpenFile(partial, os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	e := b.files[name]
	t := &transfer{client: b.client, entry: e, address: b.fileURL(b.commit, name), file: file, sum: e.newHash()}
	t.report = func(done int64) { b.meter.advance(e, done) }
	// Hashing what an earlier run left also moves the file's offset to its end.
	t.done, err = io.Copy(t.sum, contextReader{ctx, file})
	t.furthest = t.done
	if err == nil {
		err = b.retry(ctx, func() error { return t.attempt(ctx) })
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
	var err error
	for err == nil && t.done < t.entry.Size {
		err = t.receive(ctx)
	}
	var transient *transientError
	if errors.As(err, &transient) {
		transient.gained = t.done > t.furthest
	}
	t.furthest = max(t.furthest, t.done)
	if errors.Is(err, errRange) {
		t.unranged = t.done == 0
		return t.startOver(&transientError{err: err})
	}
	if err != nil {
		return err
	}
	got := hex.EncodeToString(t.sum.Sum(nil))
	if got == t.entry.checksum() {
		return nil
	}
	err = fmt.Errorf("the checksum is %s, not %s as listed: something between here and %s alters the file",
		got, t.entry.checksum(), t.site())
	// One mismatch may come from a damaged partial file; a second is the server's doing.
	t.mismatches++
	if t.mismatches == 1 {
		err = &transientError{err: err}
	}
	return t.startOver(err)
}

// receive appends the next piece of the file, and never goes past its listed size.
func (t *transfer) receive(ctx context.Context) error {
	body, err := t.request(ctx)
	if err != nil {
		return err
	}
	defer closeQuietly(body)
	if body.start != t.done { // the server ignored the range
		if err := t.startOver(nil); err != nil {
			return err
		}
	}
	buffer := make([]byte, min(t.entry.Size, copyBufferBytes))
	if _, err := io.CopyBuffer(t, io.LimitReader(body, body.end-t.done), buffer); err != nil {
		return err
	}
	if t.done < body.end {
		err := fmt.Errorf("%s sent only %d of %d bytes: run again to resume", t.site(), t.done, t.entry.Size)
		return &transientError{err: err}
	}
	return nil
}

func (t *transfer) request(ctx context.Context) (span, error) {
	size := t.entry.Size
	if !t.unranged || t.done > 0 {
		return t.getRange(ctx, t.address, t.done, min(t.done+t.pieceBytes, size), size)
	}
	response, err := t.get(ctx, t.address, "")
	if err != nil {
		return span{}, err
	}
	return span{response.Body, 0, size}, nil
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
	t.report(t.done)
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
