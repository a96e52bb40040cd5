// Package mmap shows a file as read-only memory, which the system pages in on use and
// drops under pressure. Another program may write to the file or cut it short at any time,
// so that memory is read inside File.Read, which turns either into an error.
package mmap

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"unsafe"

	"github.com/zenlm/zq/internal/base/filestamp"
)

// File is a mapped file.
type File struct {
	data []byte
	file *os.File

	mutex   sync.Mutex
	stamp   filestamp.Stamp
	changed bool
}

// open is every mapping, by address. The lock keeps Release off an address that Close has given up.
var open struct {
	sync.Mutex
	files []*File
}

func address(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

// search returns the place in open.files of a mapping that starts where data does.
func search(data []byte) (index int, found bool) {
	return slices.BinarySearchFunc(open.files, address(data), func(f *File, start uintptr) int {
		return cmp.Compare(address(f.data), start)
	})
}

// Holding returns the file that data lies in, or nil for ordinary memory.
func Holding(data []byte) *File {
	open.Lock()
	defer open.Unlock()
	return holding(data)
}

func holding(data []byte) *File {
	index, found := search(data)
	if !found {
		index--
	}
	if index < 0 || !open.files[index].holds(address(data)) {
		return nil
	}
	return open.files[index]
}

func (f *File) holds(at uintptr) bool { return at-address(f.data) < uintptr(len(f.data)) }

// Release takes the pages of all mapped files out of the process's resident memory. They
// stay in the system's cache, and come back when they are read, so it is safe at any time.
func Release() {
	open.Lock()
	defer open.Unlock()
	for _, f := range open.files {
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
	return Adopt(file)
}

// Adopt maps the whole of an open file, which is closed with the mapping, or after an error.
func Adopt(file *os.File) (*File, error) {
	f := &File{file: file}
	if err := f.mapWhole(); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return f, nil
}

func (f *File) mapWhole() (err error) {
	f.stamp, err = filestamp.OfOpen(f.file)
	if err != nil || f.stamp.Size == 0 {
		return err
	}
	if f.stamp.Size > math.MaxInt {
		return fmt.Errorf("%s is too large for a 32-bit system", f.file.Name())
	}
	f.data, err = mapFile(f.file, int(f.stamp.Size))
	if err != nil {
		return fmt.Errorf("cannot map %s into memory: %w", f.file.Name(), err)
	}
	open.Lock()
	defer open.Unlock()
	index, _ := search(f.data)
	open.files = slices.Insert(open.files, index, f)
	return nil
}

// Bytes returns the file's content. It must not be written to, nor used after Close.
func (f *File) Bytes() []byte { return f.data }

// Read calls use, which may read the file's bytes on the calling goroutine. If Read returns
// nil, they were those that the file had when it was opened. A nil File stands for ordinary memory.
func (f *File) Read(use func() error) (err error) {
	if f == nil {
		return use()
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		failure := recover()
		if changed := f.Check(); changed != nil { // which explains any other failure
			err = changed
			return
		}
		if f.caused(failure) {
			err = f.unreadable()
		} else if failure != nil {
			panic(failure)
		}
	}()
	return use()
}

// ReadAt copies bytes out of the file, under the guard of Read.
func (f *File) ReadAt(out []byte, offset int64) (count int, err error) {
	err = f.Read(func() (err error) {
		count, err = bytes.NewReader(f.data).ReadAt(out, offset)
		return err
	})
	return count, err
}

// Check returns an error that wraps filestamp.ErrChanged if the file has been written to since it was opened.
func (f *File) Check() error {
	if f == nil || isCopy {
		return nil
	}
	f.mutex.Lock()
	defer f.mutex.Unlock()
	now, err := filestamp.OfOpen(f.file)
	if err != nil {
		return err
	}
	if now != f.stamp {
		if now.Altered != f.stamp.Altered && f.renamed(now) { // which moves the ctime too
			f.stamp.Altered = now.Altered
		}
		f.changed = f.changed || now.WrittenSince(f.stamp)
		f.stamp = now
	}
	if f.changed {
		return filestamp.Changed(f.file.Name())
	}
	return nil
}

func (f *File) renamed(now filestamp.Stamp) bool {
	named, err := filestamp.Of(f.file.Name())
	return err != nil || !named.SameFile(now)
}

// Close removes the mapping. A second call does nothing.
func (f *File) Close() error {
	_ = f.file.Close() // it was only read
	open.Lock()
	defer open.Unlock()
	data := f.data
	if data == nil {
		return nil
	}
	index, _ := search(data)
	open.files = slices.Delete(open.files, index, index+1)
	f.data = nil
	return unmap(data)
}
