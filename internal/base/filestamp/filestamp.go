// Package filestamp tells whether a file has been written to, without reading it.
package filestamp

import (
	"errors"
	"fmt"
	"os"
)

// ErrChanged is wrapped by the error for a file that was written to while zq was using it.
var ErrChanged = errors.New("changed while zq was using it")

// Changed returns the error for such a file.
func Changed(path string) error {
	return fmt.Errorf("%s %w: start again, and let nothing write to it meanwhile", path, ErrChanged)
}

// Stamp is what the file system records of a file. The fields that a system lacks are 0.
type Stamp struct {
	Device, Inode uint64
	Size          int64
	// Modified is the mtime and Altered the ctime, in the system's units. A program can set the
	// first back, as "cp -p" does, but not the second.
	Modified, Altered int64
	// A change to any of these moves the ctime too.
	Links             uint64
	Mode, User, Group uint32
}

// Of returns the stamp of the file that a path leads to.
func Of(path string) (Stamp, error) {
	file, err := os.Open(path)
	if err != nil {
		return Stamp{}, err
	}
	defer func() { _ = file.Close() }() // nothing was read
	return OfOpen(file)
}

// WrittenSince reports whether the file may have other content than it had at an earlier stamp.
func (s Stamp) WrittenSince(earlier Stamp) bool {
	if !s.SameFile(earlier) || s.Size != earlier.Size || s.Modified != earlier.Modified {
		return true
	}
	explained := s.Links != earlier.Links || s.Mode != earlier.Mode ||
		s.User != earlier.User || s.Group != earlier.Group
	return s.Altered != earlier.Altered && !explained
}

// SameFile reports whether two stamps are of one file.
func (s Stamp) SameFile(other Stamp) bool { return s.Device == other.Device && s.Inode == other.Inode }

// Set is the stamps of files that a job opens more than once, by path.
type Set map[string]Stamp

// Take stamps the ordinary files among some paths.
func Take(paths ...string) (Set, error) {
	set := Set{}
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil || !info.Mode().IsRegular() {
			continue
		}
		set[path], err = Of(path)
		if err != nil {
			return nil, err
		}
	}
	return set, nil
}

// Check returns an error if any path no longer leads to the content that it had.
func (s Set) Check() error {
	for path, earlier := range s {
		now, err := Of(path)
		if err != nil || now.WrittenSince(earlier) {
			return Changed(path)
		}
	}
	return nil
}
