// Package atomicfile writes a file so that its name only ever holds the old
// content or the whole new one.
package atomicfile

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	tempSuffix = ".tmp"
	// tagLength is the number of random letters that keep two runs apart.
	tagLength = 8
)

// File is an output under construction. It is not safe for concurrent use.
type File struct {
	path   string   // as the caller spelled it
	target string   // path with links followed
	temp   *os.File // nil once committed or aborted
	err    error    // the first failed write
}

// Check reports whether some files, of size bytes in all (0 if unknown), can be written,
// so that a long job can fail at its start.
func Check(size int64, paths ...string) error {
	tried := map[string]bool{}
	for _, path := range paths {
		target, _, err := resolve(path)
		if err != nil {
			return err
		}
		if tried[filepath.Dir(target)] {
			continue
		}
		tried[filepath.Dir(target)] = true
		file, err := Create(path, size)
		if err != nil {
			return err
		}
		file.Abort()
	}
	return nil
}

// Create starts a file that Commit will move to path, or to the file that path
// links to. It checks that size bytes (0 if unknown) are free, after removing
// what killed runs left behind for the same path.
func Create(path string, size int64) (*File, error) {
	target, old, err := resolve(path)
	if err != nil {
		return nil, err
	}
	dir, prefix := filepath.Dir(target), tempPrefix(target)
	if !strings.HasSuffix(dir, tempSuffix) { // a Stage is new, and may get thousands of shards
		sweep(dir, prefix)
	}
	if free, known := freeSpace(dir); known && size > 0 && uint64(size) > free {
		return nil, fmt.Errorf("%s needs %.1f MB and its disk has %.1f MB free: make room or choose another folder",
			path, float64(size)/1e6, float64(free)/1e6)
	}
	temp, err := createTemp(dir, prefix)
	if err != nil {
		return nil, fmt.Errorf("cannot write %s: %w: choose another folder", path, cause(err))
	}
	if old != nil {
		// Some file systems have no permissions to set.
		_ = temp.Chmod(old.Mode().Perm())
	}
	return &File{path: path, target: target, temp: temp}, nil
}

// resolve follows links and returns the file to replace, with its state if it exists.
func resolve(path string) (string, fs.FileInfo, error) {
	if path == "" {
		return "", nil, errors.New("the output has no name: give a file name")
	}
	old, err := os.Stat(path)
	switch {
	case os.IsPathSeparator(path[len(path)-1]) || err == nil && old.IsDir():
		return "", nil, fmt.Errorf("the output %s is a folder: give a file name", path)
	case err == nil && !old.Mode().IsRegular():
		return "", nil, fmt.Errorf("the output %s is a device or a pipe: give the name of an ordinary file", path)
	case err == nil:
		target, err := filepath.EvalSymlinks(path)
		if err != nil {
			return "", nil, fmt.Errorf("cannot write %s: %w", path, err)
		}
		return target, old, nil
	}
	dir := filepath.Dir(path)
	if info, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) || err == nil && !info.IsDir() {
		return "", nil, fmt.Errorf("cannot write %s: the folder %s does not exist: create it first", path, dir)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return "", nil, fmt.Errorf("cannot write %s: %w", path, cause(err))
	}
	return path, nil, nil
}

// tempPrefix shortens the name so that the temporary one stays within the 255
// bytes that file systems allow.
func tempPrefix(target string) string {
	name := filepath.Base(target)
	if len(name) > 200 {
		name = strings.ToValidUTF8(name[:200], "")
	}
	return name + ".zq-"
}

func createTemp(dir, prefix string) (*os.File, error) {
	for {
		name := filepath.Join(dir, prefix+rand.Text()[:tagLength]+tempSuffix)
		file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if err != nil {
			return nil, err
		}
		hold(file)
		// Another run's sweep may have come between the two steps above.
		if _, err := os.Stat(name); !errors.Is(err, fs.ErrNotExist) {
			return file, nil
		}
		_ = file.Close()
	}
}

func sweep(dir, prefix string) {
	entries, _ := os.ReadDir(dir) // a folder may be writable and not readable
	for _, entry := range entries {
		name := entry.Name()
		if (entry.Type().IsRegular() || entry.IsDir()) && len(name) == len(prefix)+tagLength+len(tempSuffix) &&
			strings.HasPrefix(name, prefix) && strings.HasSuffix(name, tempSuffix) {
			removeUnlessHeld(filepath.Join(dir, name))
		}
	}
}

// cause drops the temporary name from an error.
func cause(err error) error {
	if inner := errors.Unwrap(err); inner != nil {
		return inner
	}
	return err
}

// Write appends to the file. After one failure, later writes and Commit fail too.
func (f *File) Write(data []byte) (int, error) {
	if f.temp == nil {
		return 0, fmt.Errorf("writing %s: %w", f.path, fs.ErrClosed)
	}
	if f.err != nil {
		return 0, f.err
	}
	n, err := f.temp.Write(data)
	if err != nil {
		f.err = fmt.Errorf("writing %s: %w", f.path, cause(err))
	}
	return n, f.err
}

// Commit flushes the file to disk and gives it its name. If that fails, the
// file is removed and an older one survives.
func (f *File) Commit() error {
	if f.temp == nil {
		return fmt.Errorf("writing %s: %w", f.path, fs.ErrClosed)
	}
	defer f.Abort()
	if f.err != nil {
		return f.err
	}
	err := f.temp.Sync()
	if err == nil {
		err = publish(f.temp, f.target)
	}
	if err != nil {
		return fmt.Errorf("writing %s: %w", f.path, cause(err))
	}
	f.temp = nil
	return nil
}

// Abort discards the file. After Commit it does nothing, so it can be deferred.
func (f *File) Abort() {
	if f.temp != nil {
		_ = f.temp.Close()
		_ = os.Remove(f.temp.Name())
		f.temp = nil
	}
}

// Write saves data as a file, whole or not at all.
func Write(path string, data []byte) error {
	return Copy(path, bytes.NewReader(data), int64(len(data)))
}

// Copy is Write for content that needs size bytes of room.
func Copy(path string, content io.Reader, size int64) error {
	file, err := Create(path, size)
	if err != nil {
		return err
	}
	defer file.Abort()
	if _, err := io.Copy(file, content); err != nil {
		return err
	}
	return file.Commit()
}
