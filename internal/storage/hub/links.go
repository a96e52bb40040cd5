package hub

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// maxLinkHops ends a loop of links.
const maxLinkHops = 40

// realParent resolves the links among a path's folders, but not the path's own, so that two names
// of one directory entry compare equal.
func realParent(path string) string {
	return filepath.Join(realPath(filepath.Dir(path)), filepath.Base(path))
}

// realPath is the path itself if it leads nowhere.
func realPath(path string) string {
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return path
}

// readLink follows one link.
func readLink(path string) (target string, isLink bool) {
	target, err := os.Readlink(path)
	if err != nil {
		return "", false
	}
	if !filepath.IsAbs(target) {
		target = filepath.Join(realPath(filepath.Dir(path)), target)
	}
	return target, true
}

// replaceWithLink makes path a relative link to target.
func replaceWithLink(path, target string, symlink func(target, path string) error) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	relative, err := filepath.Rel(filepath.Dir(path), target)
	if err != nil {
		return err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return symlink(relative, path)
}

// linkUsers maps each path that a link leads to or through, as realParent gives it, to the folder
// of a repository that has such a link.
type linkUsers map[string]string

// otherUsers follows the links of every repository in the cache but this one, data sets included.
// Manifests alone would miss a repository that was copied or renamed, and links made by hand.
func (c cache) otherUsers() (linkUsers, error) {
	entries, err := os.ReadDir(c.root())
	if err != nil {
		return nil, err
	}
	users := linkUsers{}
	for _, entry := range entries {
		dir := filepath.Join(c.root(), entry.Name())
		if !strings.Contains(entry.Name(), "--") || c.is(dir) {
			continue
		}
		users.follow(dir, entry.Name())
		if realPath(dir) == realPath(c.dir) {
			continue // it is a second name for this repository, with no links of its own
		}
		// What another user keeps closed is left to the manifests.
		_ = filepath.WalkDir(realPath(dir), func(path string, d fs.DirEntry, err error) error {
			if err == nil && d.Type()&fs.ModeSymlink != 0 {
				users.follow(path, entry.Name())
			}
			return nil
		})
	}
	return users, nil
}

// is reports whether dir is this repository's own entry, whose letter case may differ on some file systems.
func (c cache) is(dir string) bool {
	own, ownErr := os.Lstat(c.dir)
	other, otherErr := os.Lstat(dir)
	return ownErr == nil && otherErr == nil && os.SameFile(own, other)
}

func (u linkUsers) follow(path, folder string) {
	for range maxLinkHops {
		target, isLink := readLink(path)
		if !isLink {
			return
		}
		path = realParent(target)
		u[path] = folder
	}
}

// of returns a repository that uses path or anything under it, or "".
func (u linkUsers) of(path string) string {
	path = realParent(path)
	if folder := u[path]; folder != "" || !isDir(path) {
		return folder
	}
	for target, folder := range u {
		if strings.HasPrefix(target, path+string(filepath.Separator)) {
			return folder
		}
	}
	return ""
}
