package gguf

import (
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strconv"

	"github.com/zenlm/zq/internal/base/mmap"
)

// File is an open GGUF file, or a whole set of shards. All its methods but
// Close may be called concurrently.
type File struct {
	version  int
	meta     *Metadata
	tensors  []TensorInfo
	data     map[string][]byte // nil once closed
	paths    []string
	mappings []*mmap.File
}

// Open maps a file and checks its header against its size. Given any shard of
// a split model (NAME-00002-of-00003.gguf) it opens them all. The files must
// not be written to while the bytes from Data are in use.
func Open(path string) (*File, error) {
	f := &File{data: map[string][]byte{}}
	if err := f.open(path); err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

func (f *File) open(path string) error {
	given, err := f.load(path)
	if err != nil {
		return err
	}
	count, _ := given.meta.Int("split.count")
	if count <= 1 {
		return f.add(path, given)
	}
	paths, err := shardPaths(path, count)
	if err != nil {
		return err
	}
	for i, shardPath := range paths {
		shard := given
		if shardPath != path {
			shard, err = f.load(shardPath)
			if errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("%s, shard %d of %d, is missing: put all the shards in one folder",
					shardPath, i+1, count)
			} else if err != nil {
				return err
			}
		}
		number, _ := shard.meta.Int("split.no")
		if of, _ := shard.meta.Int("split.count"); number != i || of != count {
			return fmt.Errorf("%s calls itself shard %d of %d, not %d of %d: restore the shards' names",
				shardPath, number+1, of, i+1, count)
		}
		if err := f.add(shardPath, shard); err != nil {
			return err
		}
	}
	if want, ok := f.meta.Int("split.tensors.count"); ok && want != len(f.tensors) {
		return fmt.Errorf("%s announces %d tensors and its shards hold %d: download all the shards from one release",
			paths[0], want, len(f.tensors))
	}
	return nil
}

var shardName = regexp.MustCompile(`(?is)^(.*-)(\d{5})(-of-(\d{5})\.gguf)$`)

// shardPaths returns the names of all shards of the set that path is in.
func shardPaths(path string, count int) ([]string, error) {
	var paths []string
	if match := shardName.FindStringSubmatch(path); match != nil {
		if named, _ := strconv.Atoi(match[4]); named == count {
			for i := range count {
				paths = append(paths, fmt.Sprintf("%s%05d%s", match[1], i+1, match[3]))
			}
		}
	}
	if !slices.Contains(paths, path) {
		return nil, fmt.Errorf("%s is one of %d shards, and its name does not lead to the others: "+
			"name them like NAME-00001-of-%05d.gguf", path, count, count)
	}
	return paths, nil
}

func (f *File) load(path string) (*contents, error) {
	mapping, err := mmap.Open(path)
	if err != nil {
		return nil, err
	}
	f.mappings = append(f.mappings, mapping)
	data := mapping.Bytes()
	var c *contents
	err = mapping.Read(func() (err error) {
		if err := mmap.CheckNotStandIn(path, data, int64(len(data))); err != nil {
			return err
		}
		c, err = parse(data)
		if err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		return nil
	})
	return c, err
}

func (f *File) add(path string, c *contents) error {
	if f.meta == nil {
		f.version, f.meta = c.version, c.meta
	}
	f.paths = append(f.paths, path)
	for i, tensor := range c.tensors {
		if _, twice := f.data[tensor.Name]; twice {
			return fmt.Errorf("%s repeats tensor %.80q of an earlier shard: download all the shards from one release",
				path, tensor.Name)
		}
		f.data[tensor.Name] = c.data[i]
	}
	f.tensors = append(f.tensors, c.tensors...)
	return nil
}

// Version returns the format's version, 2 or 3.
func (f *File) Version() int { return f.version }

// Metadata returns a copy of the keys, which stays valid after Close. For a
// split model they are the first shard's, split.* included.
func (f *File) Metadata() *Metadata { return f.meta.Clone() }

// Tensors returns a copy of the list of tensors, in the order of the header.
func (f *File) Tensors() []TensorInfo {
	tensors := slices.Clone(f.tensors)
	for i := range tensors {
		tensors[i].Shape = slices.Clone(tensors[i].Shape)
	}
	return tensors
}

// Paths returns the file's path, or those of all shards in order.
func (f *File) Paths() []string { return slices.Clone(f.paths) }

// Data returns a tensor's bytes without copying them. They are read-only, and
// must not be used after Close.
func (f *File) Data(name string) ([]byte, error) {
	if f.data == nil {
		return nil, fmt.Errorf("reading tensor %q: %w", name, fs.ErrClosed)
	}
	data, ok := f.data[name]
	if !ok {
		return nil, fmt.Errorf("%s has no tensor %q", f.paths[0], name)
	}
	return data, nil
}

// Close releases the mappings. A second call does nothing.
func (f *File) Close() error {
	var errs []error
	for _, mapping := range f.mappings {
		errs = append(errs, mapping.Close())
	}
	f.data, f.mappings = nil, nil
	return errors.Join(errs...)
}
