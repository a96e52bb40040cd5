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
	// Bytes counts every revision, and what is half downloaded.
	Bytes int64 `json:"bytes"`
	// Tags select the GGUF models that are downloaded.
	Tags []string `json:"tags"`
}

// Folder returns the cache's.
func Folder(settings job.Hub) (string, error) {
	c, err := newCache(settings.CacheDir, id{})
	return filepath.Dir(c.dir), err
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
	for _, entry := range entries {
		name, ok := strings.CutPrefix(entry.Name(), "models--")
		if name = strings.Replace(name, "--", "/", 1); !ok || !validName(name) {
			continue
		}
		c := cache{dir: filepath.Join(root, entry.Name())}
		var files []string
		for _, commit := range c.commits() {
			files = slices.AppendSeq(files, maps.Keys(c.walk(commit)))
		}
		all = append(all, Stored{name, c.dir, Size(c.dir), append([]string{}, Tags(files)...)})
	}
	return all, nil
}

// Size returns the bytes of a file, or of the files in a folder. Links within it count for nothing.
func Size(path string) (bytes int64) {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	_ = filepath.WalkDir(path, func(_ string, entry fs.DirEntry, err error) error { // what cannot be read is not counted
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				bytes += info.Size()
			}
		}
		return nil
	})
	return bytes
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

// Delete removes a model from the cache: all of it, or only a revision or a GGUF that ref
// names. It returns the bytes freed.
func Delete(ref string, settings job.Hub) (int64, error) {
	name, tag := CutTag(ref)
	model, err := parseID(name)
	if err != nil {
		return 0, err
	}
	c, err := newCache(settings.CacheDir, model)
	if err != nil {
		return 0, err
	}
	commits, before := c.commits(), Size(c.dir)
	pinned := strings.Contains(name, "@")
	if pinned {
		commits = slices.DeleteFunc(commits, func(commit string) bool { return commit != c.commit(model) })
	}
	switch {
	case !isDir(c.dir) || pinned && len(commits) == 0:
		return 0, fmt.Errorf("%s is not among the downloads in %s: see \"zq list\"", name, filepath.Dir(c.dir))
	case tag == "" && !pinned:
		err = os.RemoveAll(c.dir)
	default:
		err = c.remove(name, commits, tag)
	}
	return before - Size(c.dir), err
}

// remove deletes some snapshots, or a GGUF model in them, and then the blobs that only those used.
func (c cache) remove(name string, commits []string, tag string) error {
	root, err := os.OpenRoot(c.dir) // so that no link leads a removal elsewhere
	if err != nil {
		return err
	}
	defer closeQuietly(root)
	used := c.usedBlobs()
	var errs []error
	found, notFound := false, fmt.Errorf("nothing of %s is downloaded but parts: delete it without the tag", name)
	for _, commit := range commits {
		files := []string{""}
		if tag != "" {
			if files, err = SelectGGUF("the download of "+name, slices.Collect(maps.Keys(c.walk(commit))), tag); err != nil {
				notFound = err
			}
		}
		for _, file := range files {
			found, errs = true, append(errs, root.RemoveAll(filepath.Join("snapshots", commit, filepath.FromSlash(file))))
		}
	}
	if !found {
		return notFound
	}
	still := c.usedBlobs()
	for blob := range used {
		if !still[blob] {
			errs = append(errs, root.RemoveAll(filepath.Join("blobs", blob)))
		}
	}
	return errors.Join(errs...)
}

// usedBlobs returns the names of those that any snapshot links to, or has a copy of.
func (c cache) usedBlobs() map[string]bool {
	used := map[string]bool{}
	for _, commit := range c.commits() {
		listed := c.listing(commit)
		for name := range c.walk(commit) {
			blob := listed[name].checksum()
			if target, err := os.Readlink(filepath.Join(c.snapshot(commit), filepath.FromSlash(name))); err == nil {
				blob = filepath.Base(target)
			}
			if sha1Pattern.MatchString(blob) || sha256Pattern.MatchString(blob) {
				used[blob] = true
			}
		}
	}
	return used
}
