package hub

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/job"
)

// Stored is a model in the cache.
type Stored struct {
	Name string `json:"name"`
	Path string `json:"path"`
	// Bytes counts every revision, what is half downloaded, and the model's files in the shared store.
	Bytes int64 `json:"bytes"`
	// Repeated is how many of those bytes an earlier model of the list has too. A total leaves them out.
	Repeated int64 `json:"-"`
	// Tags select the GGUF models that are downloaded.
	Tags []string `json:"tags"`
}

// Folder returns the cache's folder.
func Folder(settings job.Hub) (string, error) {
	c, err := newCache(settings.CacheDir, id{})
	return c.root(), err
}

// List returns the models in the cache, by name.
func List(settings job.Hub) ([]Stored, error) {
	root, err := Folder(settings)
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("cannot list the models: %w", err)
	}
	var all []Stored
	counted := map[string]bool{}
	for _, entry := range entries {
		name, isModel := strings.CutPrefix(entry.Name(), "models--")
		name = strings.Replace(name, "--", "/", 1)
		if !isModel || !validName(name) {
			continue
		}
		c := cache{dir: filepath.Join(root, entry.Name())}
		stored := Stored{Name: name, Path: c.dir, Tags: c.tags()}
		for file, size := range fileSizes(c.dir) {
			stored.Bytes += size
			if counted[file] {
				stored.Repeated += size
			}
			counted[file] = true
		}
		all = append(all, stored)
	}
	return all, nil
}

// tags are those of the GGUF models in any snapshot. The result is never nil, so that its JSON is a list.
func (c cache) tags() []string {
	files := listing{}
	for _, commit := range c.commits() {
		maps.Copy(files, c.walk(commit))
	}
	return append([]string{}, Tags(slices.Collect(maps.Keys(files)))...)
}

// Size returns the bytes of a file, or of the files in a folder. A file counts once, however many links lead to it.
func Size(path string) (bytes int64) {
	for _, size := range fileSizes(path) {
		bytes += size
	}
	return bytes
}

// fileSizes maps the real path of each file at or under path to its size. What cannot be read is left out.
func fileSizes(path string) map[string]int64 {
	sizes := map[string]int64{}
	for _, name := range append(filesIn(path), ".") {
		file := realPath(filepath.Join(path, name))
		if info, err := os.Stat(file); err == nil && info.Mode().IsRegular() {
			sizes[file] = info.Size()
		}
	}
	return sizes
}

func (c cache) commits() (commits []string) {
	entries, _ := os.ReadDir(filepath.Join(c.dir, "snapshots")) // there are none before the first file is whole
	for _, entry := range entries {
		if sha1Pattern.MatchString(entry.Name()) {
			commits = append(commits, entry.Name())
		}
	}
	return commits
}
