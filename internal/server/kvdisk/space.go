package kvdisk

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/gofrs/flock"
)

// usageName holds a number that is no less than the bytes of all blocks, which saves most
// writers a look at every file.
const usageName = "usage"

var blockName = regexp.MustCompile(`^(\d{1,9})-[0-9a-f]{64}\.kv$`)

func (s *Store) locked(work func() error) error {
	lock := flock.New(filepath.Join(s.dir, "lock"), flock.SetPermissions(0o600))
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	if _, err := lock.TryLockContext(ctx, 5*time.Millisecond); err != nil {
		return fmt.Errorf("cannot take %s: %w", lock.Path(), err)
	}
	return errors.Join(work(), lock.Unlock())
}

type entry struct {
	path  string
	depth int
	bytes int64
	used  time.Time
}

// scan returns the blocks in the order in which they should go, and their bytes.
func (s *Store) scan() (entries []entry, total int64) {
	// What cannot be read is not counted.
	_ = filepath.WalkDir(s.dir, func(path string, d fs.DirEntry, err error) error {
		match := blockName.FindStringSubmatch(filepath.Base(path))
		if err != nil || match == nil || !d.Type().IsRegular() {
			return nil
		}
		if info, err := d.Info(); err == nil {
			depth, _ := strconv.Atoi(match[1])
			entries = append(entries, entry{path, depth, info.Size(), info.ModTime()})
			total += info.Size()
		}
		return nil
	})
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Or(a.used.Compare(b.used), b.depth-a.depth) })
	return entries, total
}

func (e entry) remove() error {
	err := os.Remove(e.path)
	_ = os.Remove(filepath.Dir(e.path)) // only an empty folder goes
	return err
}

func (s *Store) setUsage(bytes int64) error {
	return os.WriteFile(filepath.Join(s.dir, usageName), fmt.Appendf(nil, "%d\n", bytes), 0o600)
}

// makeRoom counts in some more bytes, if they fit once blocks that are older than a time have gone.
func (s *Store) makeRoom(bytes int64, before time.Time) (fits bool, err error) {
	var usage int64
	noted, _ := os.ReadFile(filepath.Join(s.dir, usageName)) // without it the blocks are counted
	_, err = fmt.Sscanf(string(noted), "%d\n", &usage)
	if err != nil || usage < 0 || usage > s.budget-bytes {
		usage = s.evict(bytes, before)
	}
	fits = usage+bytes <= s.budget
	if fits {
		usage += bytes
	}
	return fits, s.setUsage(usage)
}

// evict removes blocks that are older than a time, if some more bytes would not fit, and returns the bytes of
// those that are left. It frees a little more than it must, so that the next blocks need no scan.
func (s *Store) evict(bytes int64, before time.Time) (usage int64) {
	entries, usage := s.scan()
	if usage+bytes <= s.budget {
		return usage
	}
	future := time.Now().Add(time.Minute) // a block from there would otherwise stay for ever
	for _, e := range entries {
		if usage+bytes <= s.budget-s.budget/16 {
			break
		}
		if !e.used.Before(before) && !e.used.After(future) {
			continue
		}
		if err := e.remove(); err == nil {
			usage -= e.bytes
		}
	}
	return usage
}

// Removed counts blocks.
type Removed struct {
	Blocks int   `json:"removed_blocks"`
	Bytes  int64 `json:"removed_bytes"`
	// Damaged is for the caller to fill in, from Verify.
	Damaged int `json:"removed_damaged"`
}

// Prune removes the blocks last used before a time, and then the oldest until the budget holds.
func (s *Store) Prune(before time.Time) (r Removed, err error) {
	err = s.locked(func() error {
		_ = os.Remove(filepath.Join(s.dir, writingName)) // a kill may have left one
		entries, usage := s.scan()
		for _, e := range entries {
			if usage <= s.budget && !e.used.Before(before) {
				continue
			}
			if err := e.remove(); err == nil {
				usage -= e.bytes
				r.Blocks++
				r.Bytes += e.bytes
			}
		}
		return s.setUsage(usage)
	})
	return r, err
}
