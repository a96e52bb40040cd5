package hub

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	sharedMarker     = ".huggingface-shared-blobs"
	sharedVersion    = "1"
	maxManifestBytes = 16 << 20
)

// sharedStore is where huggingface_hub keeps one copy of a large file for all repositories that have it:
//
//	blobs/.huggingface-shared-blobs  the layout's version
//	blobs/XX/XETHASH                 the payload, to which each repository's blobs/CHECKSUM links
//	blobs/XX/XETHASH.refs            the manifest: those links, one a line, each written before its link is
//	blobs/XX/XETHASH.lock            held while a link is made or the payload is removed
//
// zq links to payloads and removes them. It adds none, since it does not compute Xet hashes.
type sharedStore struct{ root string }

// exists is false for a folder of that name without the marker, which is the user's own.
func (s sharedStore) exists() bool {
	return strings.TrimSpace(string(readSmall(filepath.Join(s.root, "blobs", sharedMarker), 16))) == sharedVersion
}

func (s sharedStore) payload(xetHash string) string {
	return filepath.Join(s.root, "blobs", xetHash[:2], xetHash)
}

// has reports whether a payload of the entry's hash and size is there.
func (s sharedStore) has(e entry) bool {
	return sha256Pattern.MatchString(e.XetHash) && s.exists() && holds(s.payload(e.XetHash), e)
}

// target returns the payload that a repository's blob links to, or "".
func (s sharedStore) target(blob string) string {
	target, isLink := readLink(blob)
	hash := filepath.Base(target)
	if !isLink || !sha256Pattern.MatchString(hash) || realParent(target) != realParent(s.payload(hash)) {
		return ""
	}
	return s.payload(hash)
}

// link makes blob a link to the entry's payload. Only the listing ties the Xet hash to the
// checksum, so the payload is verified like a download.
func (s sharedStore) link(ctx context.Context, e entry, blob string) error {
	payload := s.payload(e.XetHash)
	if err := verify(ctx, payload, e); err != nil {
		return err
	}
	lock, err := s.lock(ctx, payload)
	if err != nil {
		return err
	}
	defer closeQuietly(lock)
	if !holds(payload, e) {
		return fs.ErrNotExist
	}
	line, err := filepath.Rel(s.root, blob)
	if err != nil {
		return err
	}
	if err := appendLine(payload+".refs", filepath.ToSlash(line)); err != nil {
		return err
	}
	return replaceWithLink(blob, payload, os.Symlink)
}

// lock fails on a file system without locks, where the store is better left alone.
func (s sharedStore) lock(ctx context.Context, payload string) (io.Closer, error) {
	lock, err := acquire(ctx, payload+".lock", func() {})
	if lock == nil {
		return nil, errors.Join(err, errors.ErrUnsupported)
	}
	return lock, nil
}

// sweep removes a payload if no link in its manifest is left, and returns the bytes freed.
// As in huggingface_hub, any doubt keeps it.
func (s sharedStore) sweep(ctx context.Context, payload string) (int64, error) {
	lock, err := s.lock(ctx, payload)
	if err != nil {
		return 0, ctx.Err()
	}
	defer closeQuietly(lock)
	manifest := readSmall(payload+".refs", maxManifestBytes)
	info, err := os.Lstat(payload)
	if err != nil || !info.Mode().IsRegular() || manifest == nil || len(manifest) == maxManifestBytes {
		return 0, nil //nolint:nilerr // there is nothing that may be removed
	}
	for line := range strings.Lines(string(manifest)) {
		blob := filepath.Join(s.root, filepath.FromSlash(strings.TrimRight(line, "\r\n")))
		_, err := os.Lstat(blob)
		if err != nil && !errors.Is(err, fs.ErrNotExist) || s.target(blob) == payload {
			return 0, nil
		}
	}
	if err := os.Remove(payload); err != nil {
		return 0, err
	}
	return info.Size(), os.Remove(payload + ".refs")
}

func verify(ctx context.Context, path string, e entry) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer closeQuietly(file)
	sum := e.newHash()
	if _, err := io.Copy(sum, contextReader{ctx, file}); err != nil {
		return err
	}
	if hex.EncodeToString(sum.Sum(nil)) != e.checksum() {
		return fmt.Errorf("%s does not have the checksum %s", path, e.checksum())
	}
	return nil
}

func appendLine(path, line string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	_, err = file.WriteString(line + "\n")
	if err == nil {
		err = file.Sync()
	}
	return errors.Join(err, file.Close())
}
