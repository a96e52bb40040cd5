package source

import (
	"fmt"
	"path"
	"path/filepath"
	"strings"
)

// inner returns one of the folders within f.
func (f *folder) inner(name string) (*folder, error) {
	name = path.Clean(filepath.ToSlash(name))
	if !filepath.IsLocal(name) {
		return nil, fmt.Errorf("--subfolder %q does not lie within %s", name, f.label)
	}
	if f.repo == nil {
		return listFolder(f.path(name))
	}
	own := &folder{label: f.label + "/" + name, dir: f.path(name), repo: f.repo, within: f.within + name + "/"}
	for _, file := range f.names {
		if rest, found := strings.CutPrefix(file, name+"/"); found {
			own.names = append(own.names, rest)
		}
	}
	if own.names == nil {
		return nil, fmt.Errorf("%s has no folder %q", f.label, name)
	}
	return own, nil
}

// beside returns a folder that has the same parent as f.
func (f *folder) beside(name string) (*folder, error) {
	if f.repo == nil {
		return listFolder(filepath.Join(f.dir, "..", name))
	}
	whole := &folder{label: f.label, dir: f.repo.Dir(), names: f.repo.Files(), repo: f.repo}
	return whole.inner(path.Join(f.within, "..", name))
}

// inRepo returns the names that some of the folder's files have in its repository.
func (f *folder) inRepo(names ...string) (whole []string) {
	for _, name := range names {
		whole = append(whole, f.within+name)
	}
	return whole
}
