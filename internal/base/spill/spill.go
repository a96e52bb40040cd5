// Package spill moves read-only data out of the heap and into mapped files, which the system can drop and read again.
package spill

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"sync"

	"github.com/zenlm/zq/internal/base/mmap"
)

// Each slice starts on a cache line.
const alignment = 64

// Store has the files in one folder. They have no names where the system allows that, so a kill leaves nothing.
type Store struct {
	folder string

	mutex sync.Mutex
	files map[*file]bool
}

// NewStore returns one for a folder that exists.
func NewStore(folder string) *Store { return &Store{folder: folder, files: map[*file]bool{}} }

// Close removes all files. No slice of any Part may be read afterwards. A nil Store has none.
func (s *Store) Close() {
	if s == nil {
		return
	}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for f := range s.files {
		f.close()
	}
	clear(s.files)
}

func (s *Store) remove(f *file) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if s.files[f] {
		f.close()
		delete(s.files, f)
	}
}

type file struct {
	*os.File
	mapped *mmap.File
}

// close ignores errors, since nothing in the file is wanted any more.
func (f *file) close() {
	if f.mapped != nil {
		_ = f.mapped.Close()
	}
	_ = f.Close()
	_ = os.Remove(f.Name())
}

// Part is one file, which is removed once the Part is unreachable. So whatever holds its slices must hold it too.
type Part struct {
	file  *file
	size  int
	taken []place
	err   error // the first one
}

type place struct {
	slice        *[]byte
	offset, size int
}

// NewPart leaves any error to Map.
func (s *Store) NewPart() *Part {
	created, err := os.CreateTemp(s.folder, ".zq-spill-*")
	if err != nil {
		return &Part{err: err}
	}
	_ = os.Remove(created.Name()) // or else close does
	p := &Part{file: &file{File: created}}
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.files[p.file] = true
	runtime.AddCleanup(p, s.remove, p.file)
	return p
}

// Take writes a slice to the file, and leaves it nil until Map.
func (p *Part) Take(slice *[]byte) {
	if p.err == nil {
		_, p.err = p.file.WriteAt(*slice, int64(p.size))
	}
	p.taken = append(p.taken, place{slice, p.size, len(*slice)})
	p.size += (len(*slice) + alignment - 1) / alignment * alignment
	*slice = nil
}

// Map points each slice that was taken at its copy, which must not be written to. It may be called once.
func (p *Part) Map() error {
	if p.err == nil {
		// Vector kernels may read a little past their data.
		p.err = p.file.Truncate(int64(p.size + alignment))
	}
	var err error
	if p.err == nil {
		p.file.mapped, err = mmap.Adopt(p.file.File)
	}
	if err := cmp.Or(p.err, err); err != nil {
		return fmt.Errorf("cannot keep on disk what does not fit in memory: %w: "+
			"free some space beside the output, or raise --memory", err)
	}
	for _, t := range p.taken {
		*t.slice = p.file.mapped.Bytes()[t.offset:][:t.size:t.size]
	}
	p.taken = nil
	return nil
}
