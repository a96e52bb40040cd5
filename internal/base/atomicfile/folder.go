package atomicfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// Transfer takes a file into a folder or out of it. Both places are on one file system.
type Transfer struct {
	// Name is the file's in the folder, and Path its place outside.
	Name, Path string
	Leaves     bool
}

// Folder is a directory whose files change together.
type Folder struct {
	// Path has no links in it. Mirror is an unused path on the same file system, outside the folder.
	Path, Mirror string
	// Step, if not nil, is called before each change to the file system. Its error stands for that of the change.
	Step func() error
}

// Change makes all of some transfers in order, or none. None replaces a file.
//
// Where the system can exchange two directories, Path shows the old content or the new at
// every moment, also after a kill. A mirror made of hard links takes the folder's place while
// the folder itself is changed. So it stays the same directory, for its permissions and for
// shells that are in it. Elsewhere the files move one by one.
//
// Call ClearMirror before and after.
func (f Folder) Change(transfers []Transfer) error {
	if f.do(func() error { return linkTree(f.Path, f.Mirror) }) != nil || f.do(f.exchange) != nil {
		return f.transfer(f.Path, transfers, func() error { return nil })
	}
	err := f.transfer(f.Mirror, transfers, f.exchange)
	if err != nil && !errors.Is(err, errNotUndone) {
		_ = f.exchange() // if that fails too, the mirror has the same files
	}
	syncFolder(filepath.Dir(f.Path))
	return err
}

var errNotUndone = errors.New("the files could not be moved back")

func (f Folder) exchange() error { return exchange(f.Path, f.Mirror) }

func (f Folder) do(change func() error) error {
	if f.Step != nil {
		if err := f.Step(); err != nil {
			return err
		}
	}
	return change()
}

// transfer moves the files and calls finish. After an error it moves them back.
func (f Folder) transfer(folder string, transfers []Transfer, finish func() error) (err error) {
	var done [][2]string
	defer func() {
		for _, move := range slices.Backward(done) {
			if err != nil && renameToFree(move[1], move[0]) != nil {
				err = errors.Join(err, fmt.Errorf("%w: %s is now %s", errNotUndone, move[0], move[1]))
			}
		}
	}()
	for _, t := range transfers {
		from, to := t.Path, filepath.Join(folder, t.Name)
		if t.Leaves {
			from, to = to, from
		}
		if err := f.do(func() error { return renameToFree(from, to) }); err != nil {
			return err
		}
		done = append(done, [2]string{from, to})
	}
	syncFolder(folder)
	return f.do(finish)
}

func renameToFree(from, to string) error {
	if _, err := os.Lstat(to); err == nil {
		return &fs.PathError{Op: "rename", Path: to, Err: fs.ErrExist}
	}
	return os.Rename(from, to)
}

// syncFolder makes new names durable, on file systems that can.
func syncFolder(path string) {
	if folder, err := os.Open(path); err == nil {
		_ = folder.Sync()
		_ = folder.Close()
	}
}

func linkTree(from, to string) error {
	return filepath.WalkDir(from, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		target := to + path[len(from):]
		if !entry.IsDir() {
			return link(path, target)
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		return os.Mkdir(target, info.Mode().Perm()|0o700)
	})
}

// ClearMirror removes what Change leaves at Mirror, also after a kill. It gives to keep, which
// must move it away, each file that has no other name.
func (f Folder) ClearMirror(keep func(path string) error) error {
	var folders []string
	err := filepath.WalkDir(f.Mirror, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err != nil:
			return err
		case entry.IsDir():
			folders = append(folders, path)
			return os.Chmod(path, 0o700)
		case hasOtherName(path):
			return f.do(func() error { return os.Remove(path) })
		}
		return keep(path)
	})
	for _, folder := range slices.Backward(folders) {
		if err == nil {
			err = os.Remove(folder)
		}
	}
	return err
}
