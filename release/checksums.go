package release

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/text/corpus"
)

// checksums caches each file's SHA-256, so that a file that has not changed is read only once.
type checksums map[filestamp.Stamp]string

// of describes an ordinary file. zq writes no links, so a link is none of its files.
func (c checksums) of(path string) (File, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return File{}, err
	}
	if !info.Mode().IsRegular() {
		return File{}, fmt.Errorf("%s is not an ordinary file", path)
	}
	stamp, err := filestamp.Of(path)
	if err != nil {
		return File{}, err
	}
	if c[stamp] == "" {
		sum, err := corpus.SHA256(path)
		if err != nil {
			return File{}, err
		}
		c[stamp] = sum
	}
	return File{filepath.Base(path), stamp.Size, c[stamp]}, nil
}

// matches reports whether a path holds just that file.
func (c checksums) matches(path string, wanted File) bool {
	if info, err := os.Lstat(path); err != nil || info.Size() != wanted.Bytes {
		return false
	}
	found, err := c.of(path)
	return err == nil && found == wanted
}

func describeData(name string, data []byte) File {
	return File{name, int64(len(data)), fmt.Sprintf("%x", sha256.Sum256(data))}
}
