package kvdisk

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

// maxKnown bounds the blocks whose tokens are remembered.
const maxKnown = 1 << 16

// Store is a folder of blocks. It is safe for concurrent use.
type Store struct {
	dir    string
	budget int64

	mutex sync.Mutex
	known map[string]Block // by path, which fixes the content
}

// Open makes the folder if need be, readable only by the user, and brings it within a budget of bytes.
func Open(dir string, budget int64) (*Store, error) {
	s := &Store{dir: filepath.Join(dir, "blocks"), budget: budget, known: map[string]Block{}}
	err := os.MkdirAll(s.dir, 0o700)
	if err == nil {
		err = os.Chmod(s.dir, 0o700)
	}
	if err == nil {
		_, err = s.Prune(time.Time{})
	}
	if err != nil {
		return nil, fmt.Errorf("cannot keep a KV cache in %s: %w: name another --kv-disk-dir", dir, err)
	}
	return s, nil
}

// Existing returns the store in a folder without changing it.
func Existing(dir string, budget int64) (*Store, error) {
	s := &Store{dir: filepath.Join(dir, "blocks"), budget: budget, known: map[string]Block{}}
	if _, err := os.Stat(s.dir); err != nil {
		return nil, fmt.Errorf("%s holds no KV cache (%w): give the --kv-disk-dir of \"zq serve\"", dir, err)
	}
	return s, nil
}

func (s *Store) folder(parent Key) string { return filepath.Join(s.dir, fmt.Sprintf("%x", parent)) }

func (s *Store) path(b Block) string {
	return filepath.Join(s.folder(b.Parent), fmt.Sprintf("%d-%x.kv", b.Depth, b.Key()))
}

// Has reports whether a block's file is there.
func (s *Store) Has(b Block) bool {
	_, err := os.Stat(s.path(b))
	return err == nil
}

// Children returns the pages' blocks that follow a key.
func (s *Store) Children(parent Key) (children []Block) {
	entries, _ := os.ReadDir(s.folder(parent)) // most blocks have none
	for _, entry := range entries {
		if b, err := s.describe(filepath.Join(s.folder(parent), entry.Name())); err == nil && !b.Snapshot {
			children = append(children, b)
		}
	}
	return children
}

func (s *Store) describe(path string) (Block, error) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if b, ok := s.known[path]; ok {
		return b, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return Block{}, err
	}
	defer func() { _ = file.Close() }() // it was only read
	b, _, err := readFront(file)
	if err != nil || s.path(b) != path {
		return b, cmp.Or(err, errDamaged)
	}
	if len(s.known) >= maxKnown {
		clear(s.known)
	}
	s.known[path] = b
	return b, nil
}

// Load fills a page. A damaged block is removed, so that it can be saved again.
func (s *Store) Load(b Block, page []byte) error {
	file, err := os.Open(s.path(b))
	if err != nil {
		return err
	}
	err = readWhole(file, b, page)
	_ = file.Close() // it was only read
	if errors.Is(err, errDamaged) {
		_ = os.Remove(s.path(b)) // another process may have done so
		return fmt.Errorf("%s: %w", s.path(b), err)
	}
	return err
}

// stamp makes a block seem older than those before it in its sequence, so that it goes first.
func (b Block) stamp(used time.Time) time.Time {
	return used.Add(-time.Duration(b.Depth) * time.Microsecond)
}

// Touch notes a use of a block, and reports whether it is there.
func (s *Store) Touch(b Block, used time.Time) bool {
	info, err := os.Stat(s.path(b))
	if err == nil && info.ModTime().Before(b.stamp(used)) {
		err = os.Chtimes(s.path(b), b.stamp(used), b.stamp(used))
	}
	return err == nil
}

// Save stores a block, if it can make room by removing those that were used before it. The
// file is not synced: after a power cut its checksum makes it a miss.
func (s *Store) Save(b Block, page []byte, used time.Time) error {
	if s.Touch(b, used) {
		return nil
	}
	var shorter []Block
	for _, other := range s.Children(b.Parent) {
		if len(other.Tokens) > len(b.Tokens) && slices.Equal(other.Tokens[:len(b.Tokens)], b.Tokens) {
			s.Touch(other, used)
			return nil
		}
		if len(other.Tokens) < len(b.Tokens) && slices.Equal(b.Tokens[:len(other.Tokens)], other.Tokens) {
			shorter = append(shorter, other)
		}
	}
	front := b.front(len(page), b.checksum(page))
	return s.locked(func() error {
		if fits, err := s.makeRoom(int64(len(front)+len(page)), b.stamp(used)); !fits || err != nil {
			return err
		}
		err := s.write(s.path(b), b.stamp(used), front, page)
		for i := 0; err == nil && i < len(shorter); i++ {
			_ = os.Remove(s.path(shorter[i])) // it would only take room
		}
		return err
	})
}

// writingName is the one file under construction, which only the holder of the lock has.
const writingName = "writing"

func (s *Store) write(path string, stamp time.Time, front, page []byte) error {
	temporary := filepath.Join(s.dir, writingName)
	defer func() { _ = os.Remove(temporary) }() // after a rename there is none
	file, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(front)
	if err == nil {
		_, err = file.Write(page)
	}
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	if err := os.Chtimes(temporary, stamp, stamp); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}
