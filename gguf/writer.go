package gguf

import (
	"bufio"
	"fmt"
	"io/fs"

	"github.com/zenlm/zq/internal/base/atomicfile"
)

// Size returns the exact size of the file that Create would write.
func Size(meta *Metadata, tensors []TensorInfo) (int64, error) {
	p, err := newPlan(meta, tensors)
	return p.size, err
}

// Writer streams tensor data into a new file. Nothing appears under the file's
// name until Commit succeeds. It is not safe for concurrent use.
type Writer struct {
	path    string
	file    *atomicfile.File
	buffer  *bufio.Writer // keeps the first error; nil once committed or aborted
	align   int64
	pending []extent // the tensors that still lack bytes, in order
	written int64    // bytes of pending[0]
}

type extent struct {
	name string
	size int64
}

// Create checks that there is room for the whole file and writes its header.
// The caller then writes the bytes of all tensors and calls Commit, or Abort.
func Create(path string, meta *Metadata, tensors []TensorInfo) (*Writer, error) {
	p, err := newPlan(meta, tensors)
	if err != nil {
		return nil, fmt.Errorf("cannot write %s: %w", path, err)
	}
	file, err := atomicfile.Create(path, p.size)
	if err != nil {
		return nil, err
	}
	if _, err := file.Write(p.header); err != nil {
		file.Abort()
		return nil, err
	}
	w := &Writer{path: path, file: file, buffer: bufio.NewWriterSize(file, 64<<10), align: p.align}
	for _, tensor := range tensors {
		if size := tensor.Bytes(); size > 0 {
			w.pending = append(w.pending, extent{tensor.Name, size})
		}
	}
	return w, nil
}

// Write takes the tensors' bytes in order, in pieces of any size, and adds the
// padding between tensors itself.
func (w *Writer) Write(data []byte) (int, error) {
	if w.buffer == nil {
		return 0, fmt.Errorf("writing %s: %w", w.path, fs.ErrClosed)
	}
	done := 0
	for done < len(data) {
		if len(w.pending) == 0 {
			w.Abort()
			return done, fmt.Errorf("writing %s: %d bytes more than its tensors hold", w.path, len(data)-done)
		}
		size := w.pending[0].size
		n, err := w.buffer.Write(data[done:][:min(int64(len(data)-done), size-w.written)])
		done += n
		w.written += int64(n)
		if err == nil && w.written == size {
			w.pending, w.written = w.pending[1:], 0
			_, err = w.buffer.Write(make([]byte, roundUp(size, w.align)-size))
		}
		if err != nil {
			return done, err
		}
	}
	return done, nil
}

// Commit puts the finished file in place. If it fails, the file is discarded
// and an older one of the same name survives.
func (w *Writer) Commit() error {
	if w.buffer == nil {
		return fmt.Errorf("writing %s: %w", w.path, fs.ErrClosed)
	}
	defer w.Abort()
	if err := w.buffer.Flush(); err != nil {
		return err
	}
	if len(w.pending) > 0 {
		return fmt.Errorf("writing %s: tensor %q got %d of its %d bytes",
			w.path, w.pending[0].name, w.written, w.pending[0].size)
	}
	return w.file.Commit()
}

// Abort discards the file. After Commit it does nothing, so it can be deferred.
func (w *Writer) Abort() {
	w.file.Abort()
	w.buffer = nil
}
