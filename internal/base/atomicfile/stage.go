package atomicfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// Stage is a temporary folder in which a set of files can be written and read back
// under their own names, before any takes its place.
type Stage struct {
	dir  string
	held *os.File
}

// NewStage makes one beside path, if size bytes are free there.
func NewStage(path string, size int64) (*Stage, error) {
	if err := Check(size, path); err != nil {
		return nil, err
	}
	s := &Stage{dir: filepath.Join(filepath.Dir(path), tempPrefix(path)+rand.Text()[:tagLength]+tempSuffix)}
	err := os.Mkdir(s.dir, 0o777)
	if err == nil {
		s.held, err = os.Open(s.dir)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot write %s: %w: choose another folder", path, cause(err))
	}
	hold(s.held)
	return s, nil
}

// Path returns where to write a file that is to become path.
func (s *Stage) Path(path string) string { return filepath.Join(s.dir, filepath.Base(path)) }

// Commit moves the files into place. Readers of a set start from its first file, so an
// older first is removed before the others change, and the new one comes last: no
// mixture of old and new ever opens.
func (s *Stage) Commit(paths []string) error {
	if target, _, err := resolve(paths[0]); err == nil && len(paths) > 1 {
		if err := os.Remove(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	for _, path := range slices.Backward(paths) {
		if err := Move(s.Path(path), path); err != nil {
			return fmt.Errorf("writing %s: %w", path, err)
		}
	}
	return nil
}

// Move gives a finished file the name path, as Commit would: through a link, and with an older file's permissions.
func Move(finished, path string) error {
	target, old, err := resolve(path)
	if err != nil {
		return err
	}
	file, err := os.Open(finished)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it was only read
	if old != nil {
		_ = file.Chmod(old.Mode().Perm()) // some file systems have no permissions to set
	}
	err = publish(file, target)
	if err == nil || target == path {
		return err
	}
	return Copy(path, file, 0) // the link leads to another disk
}

// Close removes the folder, with whatever is left in it.
func (s *Stage) Close() {
	_ = s.held.Close()
	_ = os.RemoveAll(s.dir)
}
