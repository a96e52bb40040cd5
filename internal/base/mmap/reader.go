package mmap

import (
	"cmp"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"sync/atomic"
)

// Reader is File.Read for many short readings, on many goroutines: each has a Guard, which makes no system call,
// and one Err follows them all. Its zero value is ready to use.
type Reader struct {
	files   []*File
	faulted atomic.Pointer[File]
}

// Add lets Guard read a file. No Guard may be running.
func (r *Reader) Add(f *File) {
	if !slices.Contains(r.files, f) {
		r.files = append(r.files, f)
	}
}

// Guard calls use, and ends it early if a part of a file cannot be read.
func (r *Reader) Guard(use func()) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		failure := recover()
		if failure == nil {
			return
		}
		// A change explains any other failure.
		index := slices.IndexFunc(r.files, func(f *File) bool { return f.caused(failure) || f.Check() != nil })
		if index < 0 {
			panic(failure)
		}
		r.faulted.Store(r.files[index])
	}()
	use()
}

// Err returns nil if all that was read since its last call was what the files had when they were opened.
func (r *Reader) Err() error {
	faulted := r.faulted.Swap(nil)
	for _, f := range r.files {
		if err := f.Check(); err != nil {
			return err
		}
	}
	if faulted != nil {
		return faulted.unreadable()
	}
	return nil
}

// caused reports whether a panic is a fault at one of the file's addresses.
func (f *File) caused(failure any) bool {
	fault, ok := failure.(interface{ Addr() uintptr })
	return ok && f.holds(fault.Addr())
}

func (f *File) unreadable() error {
	return fmt.Errorf("%s cannot be read: check its disk", f.file.Name())
}

// ReleasePart is Release for the pages that a part of a mapped file touches. It leaves ordinary memory alone.
func ReleasePart(part []byte) {
	open.Lock()
	defer open.Unlock()
	if f := holding(part); f != nil {
		release(f.pagesOf(part))
	}
}

// CopyPart fills out from a part of the file, as under Read. It brings no page into the process's memory,
// where reading the mapping can bring megabytes.
func (f *File) CopyPart(out, part []byte) error {
	if isCopy {
		copy(out, part)
		return nil
	}
	_, err := f.file.ReadAt(out[:len(part)], int64(address(part)-address(f.data)))
	return cmp.Or(f.Check(), err) // a change explains any other failure
}

// Request has the system start to read a part of the file, in large pieces, unless it is in memory.
func (f *File) Request(part []byte) { request(f.pagesOf(part)) }

func (f *File) pagesOf(part []byte) []byte {
	start := int(address(part) - address(f.data))
	return f.data[start-start%os.Getpagesize() : min(start+len(part), len(f.data))]
}
