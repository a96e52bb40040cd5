package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"

	"github.com/zenlm/zq/internal/base/atomicfile"
)

const (
	listingVersion = 1
	lockPoll       = 100 * time.Millisecond
)

// cache is one model's part of the cache that huggingface_hub uses:
//
//	models--OWNER--NAME/blobs/CHECKSUM         content, or a link into the sharedStore
//	models--OWNER--NAME/snapshots/COMMIT/FILE  a relative link to a blob, or a copy
//	models--OWNER--NAME/refs/REVISION          a commit
//	models--OWNER--NAME/trees/COMMIT.json      the commit's listing
//	.locks/models--OWNER--NAME/CHECKSUM.lock   held while a blob is written
type cache struct {
	dir, locks string
	symlink    func(target, path string) error
}

func newCache(root string, model id) (cache, error) {
	if root == "" {
		home, err := os.UserHomeDir()
		if err != nil {
			return cache{}, fmt.Errorf("no folder for downloads (%w): set HF_HOME", err)
		}
		root = filepath.Join(home, ".cache", "huggingface", "hub")
	}
	root, err := filepath.Abs(root)
	if err != nil {
		return cache{}, fmt.Errorf("no folder for downloads (%w): set HF_HOME", err)
	}
	return cache{filepath.Join(root, model.folder()), filepath.Join(root, ".locks", model.folder()), os.Symlink}, nil
}

func (c cache) root() string                  { return filepath.Dir(c.dir) }
func (c cache) shared() sharedStore           { return sharedStore{c.root()} }
func (c cache) blob(e entry) string           { return filepath.Join(c.dir, "blobs", e.checksum()) }
func (c cache) snapshot(commit string) string { return filepath.Join(c.dir, "snapshots", commit) }
func (c cache) ref(revision string) string    { return filepath.Join(c.dir, "refs", revision) }
func (c cache) tree(commit string) string     { return filepath.Join(c.dir, "trees", commit+".json") }

// commit is what the revision named when it was last used, or "".
func (c cache) commit(model id) string {
	if model.pinned() {
		return model.revision
	}
	commit := strings.TrimSpace(string(readSmall(c.ref(model.revision), 128)))
	if !sha1Pattern.MatchString(commit) {
		return ""
	}
	return commit
}

type savedListing struct {
	Version int     `json:"format_version"`
	Files   listing `json:"files"`
}

// listing returns the saved listing of a commit, or nil if there is no sound one.
func (c cache) listing(commit string) listing {
	return parseListing(readSmall(c.tree(commit), maxAnswerBytes))
}

func parseListing(data []byte) listing {
	var saved savedListing
	if json.Unmarshal(data, &saved) != nil || saved.Version != listingVersion || len(saved.Files) > maxFiles {
		return nil
	}
	for name, e := range saved.Files {
		if e.check(name) != nil {
			return nil
		}
	}
	return saved.Files
}

func (c cache) saveListing(commit string, files listing) error {
	data, err := json.MarshalIndent(savedListing{listingVersion, files}, "", " ")
	if err != nil {
		return err
	}
	return writeFile(c.tree(commit), strings.NewReader(string(data)), 0)
}

// walk lists what a snapshot folder holds, links to lost blobs included. It serves
// for caches whose writer saved no listing.
func (c cache) walk(commit string) listing {
	files := listing{}
	for _, name := range filesIn(c.snapshot(commit)) {
		if storable(name) {
			files[name] = entry{Size: -1}
		}
	}
	return files
}

// filesIn returns the slash-separated names of the files and links under dir. What cannot be read is as good as absent.
func filesIn(dir string) (names []string) {
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			names = append(names, name)
		}
		return nil
	})
	return names
}

// link puts a blob into a snapshot at path. Where links fail it copies the blob, or moves it if
// nothing else needs it. The caller holds the blob's lock.
func (c cache) link(e entry, path string, mayMove bool) error {
	if replaceWithLink(path, c.blob(e), c.symlink) == nil || holds(path, e) {
		return nil
	}
	if mayMove {
		return os.Rename(c.blob(e), path)
	}
	blob, err := os.Open(c.blob(e))
	if err != nil {
		return err
	}
	defer closeQuietly(blob)
	return writeFile(path, blob, e.Size)
}

// lock takes a blob's lock, as acquire does.
func (c cache) lock(ctx context.Context, e entry, waiting func()) (*flock.Flock, error) {
	if err := os.MkdirAll(c.locks, 0o777); err != nil {
		return nil, err
	}
	return acquire(ctx, filepath.Join(c.locks, e.checksum()+".lock"), waiting)
}

// acquire waits for a lock, and calls waiting once if another process has it.
// The lock is nil on a file system that has none.
func acquire(ctx context.Context, path string, waiting func()) (*flock.Flock, error) {
	// The mode lets the users of a shared cache take each other's locks.
	lock := flock.New(path, flock.SetPermissions(0o666))
	held, err := lock.TryLock()
	if err == nil && !held {
		waiting()
		held, _ = lock.TryLockContext(ctx, lockPoll)
	}
	if !held {
		return nil, ctx.Err()
	}
	return lock, nil
}

// holds reports whether path leads to a file of the entry's size. Checksums are
// verified when a blob is written, not on each use.
func holds(path string, e entry) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular() && (e.Size < 0 || info.Size() == e.Size)
}

// readSmall returns at most limit bytes of a file, and nil if it cannot be read.
func readSmall(path string, limit int64) []byte {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer closeQuietly(file)
	data, err := io.ReadAll(io.LimitReader(file, limit))
	if err != nil {
		return nil
	}
	return data
}

func writeFile(path string, content io.Reader, size int64) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	return atomicfile.Copy(path, content, size)
}

// explain adds the way out to a failure of the file system.
func (c cache) explain(err error) error {
	var onPath *fs.PathError
	switch {
	case diskFull(err):
		return fmt.Errorf("the disk of %s is full (%w): free some space and run again to resume, "+
			"or set HF_HOME to a folder on another disk",
			c.root(), err)
	case errors.As(err, &onPath):
		return fmt.Errorf("cannot use the cache (%w): set HF_HOME to a folder that you can write", err)
	}
	return err
}

func diskFull(err error) bool {
	const windowsHandleDiskFull, windowsDiskFull = syscall.Errno(39), syscall.Errno(112)
	if runtime.GOOS == "windows" {
		return errors.Is(err, windowsHandleDiskFull) || errors.Is(err, windowsDiskFull)
	}
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}
