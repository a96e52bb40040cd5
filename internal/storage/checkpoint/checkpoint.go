// Package checkpoint reads the weights of a Hugging Face checkpoint: safetensors files
// or those of torch.save, single or sharded. It knows nothing of architectures.
package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/base/parallel"
)

// headerReaders is the number of files opened at once. The work is waiting, for
// a disk or a server, so it does not depend on the processors.
const headerReaders = 8

// Checkpoint is an open set of weight files.
type Checkpoint struct {
	// Tensors go by their names without what torch.compile, DDP, FSDP and the like add.
	Tensors map[string]*Tensor
	// Unlisted names, sorted, the tensors that are left out because the index lacks them.
	Unlisted []string
	// Paths are the mapped files and the index.
	Paths []string

	shards []shard
}

type shard struct {
	mapping *mmap.File // nil if remote
	tensors map[string]*Tensor
}

// Remote gives access to a file and its size, or a nil reader if the file is on disk.
type Remote func(name string) (io.ReaderAt, int64, error)

// Open reads and checks the header of every file. remote may be nil.
func (l *Layout) Open(ctx context.Context, remote Remote) (*Checkpoint, error) {
	c := &Checkpoint{Tensors: map[string]*Tensor{}, shards: make([]shard, len(l.Files))}
	err := parallel.Ordered(ctx, headerReaders, len(l.Files),
		func(_, i int) ([]byte, error) { return nil, c.shards[i].open(l, l.Files[i], remote) },
		func(i int, _ []byte) error { return c.add(l, l.Files[i], c.shards[i]) })
	if err == nil {
		err = c.checkIndex(l)
	}
	if err == nil {
		c.Tensors, err = Rename(c.Tensors, unwrap)
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

func (l *Layout) path(name string) string { return filepath.Join(l.dir, filepath.FromSlash(name)) }

func (s *shard) open(l *Layout, name string, remote Remote) error {
	read := readSafetensors
	if IsPickle(name) {
		read = readTorch
	}
	if remote != nil {
		file, size, err := remote(name)
		if err != nil {
			return err
		}
		if file != nil {
			s.tensors, err = read(name, file, size)
			return err
		}
	}
	path := l.path(name)
	var err error
	s.mapping, err = mmap.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		if l.index != nil {
			return fmt.Errorf("%s is missing, though %s names it: download it into the folder", path, l.Index)
		}
		return fmt.Errorf("%s is a link to nothing: download the file again", path)
	} else if err != nil {
		return err
	}
	data := s.mapping.Bytes()
	s.tensors, err = read(path, s.mapping, int64(len(data)))
	for _, tensor := range s.tensors {
		start, end := tensor.span()
		tensor.Data = data[start:end:end]
	}
	return err
}

func (c *Checkpoint) add(l *Layout, file string, s shard) error {
	if s.mapping != nil {
		c.Paths = append(c.Paths, l.path(file))
	}
	for _, name := range slices.Sorted(maps.Keys(s.tensors)) {
		switch listedIn, listed := l.index[name]; {
		case l.index != nil && !listed:
			c.Unlisted = append(c.Unlisted, name)
		case l.index != nil && listedIn != file:
			// A stale copy: the index says which one counts.
		case c.Tensors[name] != nil:
			return fmt.Errorf("tensor %.120q is in both %s and %s: restore the index.json that says which one counts",
				name, c.Tensors[name].Path, l.path(file))
		default:
			c.Tensors[name] = s.tensors[name]
		}
	}
	return nil
}

func (c *Checkpoint) checkIndex(l *Layout) error {
	if l.index == nil {
		return nil
	}
	c.Paths = append(c.Paths, l.path(l.Index))
	slices.Sort(c.Unlisted)
	for _, name := range slices.Sorted(maps.Keys(l.index)) {
		if c.Tensors[name] == nil {
			return fmt.Errorf("%s has no tensor %.120q, though %s says so: "+
				"download the index and the shards again, from one revision",
				l.path(l.index[name]), name, l.Index)
		}
	}
	return nil
}

// Close releases the files. No tensor's data may be used afterwards.
func (c *Checkpoint) Close() error {
	var errs []error
	for _, s := range c.shards {
		if s.mapping != nil {
			errs = append(errs, s.mapping.Close())
		}
	}
	return errors.Join(errs...)
}
