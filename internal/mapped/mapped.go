// Package mapped shows a file as read-only memory, which the system pages in on
// use and drops under pressure. It imports nothing from this module.
package mapped

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"sync"
)

// File is a mapped file.
type File struct {
	data []byte
}

// open is every mapping. The lock keeps Release off an address that Close has given up.
var open = struct {
	sync.Mutex
	files map[*File]bool
}{files: map[*File]bool{}}

// Release takes the pages of all mapped files out of the process's resident memory. They
// stay in the system's cache, and come back when they are read, so it is safe at any time.
func Release() {
	open.Lock()
	defer open.Unlock()
	for f := range open.files {
		release(f.data)
	}
}

// Open maps a whole file. On a system without mappings it reads the file.
func Open(path string) (*File, error) {
	// Opening a pipe would block, so the kind is checked by name first.
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return nil, fmt.Errorf("%s is a folder, not a file", path)
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is a device or a pipe: save it as an ordinary file first", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	if info, err = file.Stat(); err != nil {
		return nil, err
	}
	if info.Size() == 0 {
		return &File{}, nil
	}
	if info.Size() > math.MaxInt {
		return nil, fmt.Errorf("%s is too large for a 32-bit system", path)
	}
	data, err := mapFile(file, int(info.Size()))
	if err != nil {
		return nil, fmt.Errorf("cannot map %s into memory: %w", path, err)
	}
	f := &File{data: data}
	open.Lock()
	defer open.Unlock()
	open.files[f] = true
	return f, nil
}

// Bytes returns the file's content. It must not be written to, nor used after Close.
func (f *File) Bytes() []byte { return f.data }

// Close removes the mapping. A second call does nothing.
func (f *File) Close() error {
	open.Lock()
	delete(open.files, f)
	open.Unlock()
	data := f.data
	f.data = nil
	if data == nil {
		return nil
	}
	return unmap(data)
}

// CheckNotStandIn recognises what a failed download or clone leaves in place of
// a file of weights, given the file's first bytes and its size.
func CheckNotStandIn(name string, start []byte, size int64) error {
	text := bytes.TrimLeft(start[:min(len(start), 64)], "\ufeff \t\r\n")
	text = bytes.ToLower(text)
	switch {
	case size == 0:
		return fmt.Errorf("%s is empty: download it again", name)
	case bytes.HasPrefix(text, []byte("version https://git-lfs")):
		return fmt.Errorf(`%s is a Git LFS pointer (%d bytes), not weights: run "git lfs pull"`, name, size)
	case bytes.HasPrefix(text, []byte("<!doctype html")), bytes.HasPrefix(text, []byte("<html")):
		return fmt.Errorf("%s is a web page, not weights: download the file itself, not the page that shows it", name)
	}
	return nil
}
