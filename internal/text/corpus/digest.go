package corpus

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// ErrNotOrdinary is wrapped by the error for a pipe or a device where a text has to be read again.
var ErrNotOrdinary = errors.New("must be an ordinary file")

// Inputs returns the files that some paths stand for. It leaves out "", and a path that Check would refuse.
func Inputs(paths ...string) []string {
	var all []string
	for _, path := range paths {
		files, _ := Files(path)
		all = append(all, files...)
	}
	return all
}

// SHA256 returns the digest of a file, or of the names and digests of a folder's data files.
func SHA256(path string) (string, error) {
	files, err := Files(path)
	if err != nil {
		return "", err
	}
	if files[0] == path {
		return digestFile(path)
	}
	whole := sha256.New()
	for _, file := range files {
		digest, err := digestFile(file)
		if err != nil {
			return "", err
		}
		name, _ := filepath.Rel(path, file)                                  // it is below path
		_, _ = fmt.Fprintf(whole, "%s %q\n", digest, filepath.ToSlash(name)) // a hash cannot fail
	}
	return fmt.Sprintf("%x", whole.Sum(nil)), nil
}

// CheckOrdinary refuses a pipe or a device, for a job that reads a text more than once.
func CheckOrdinary(path string) error {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is read more than once, so it %w", path, ErrNotOrdinary)
	}
	return nil
}

func digestFile(path string) (string, error) {
	if err := CheckOrdinary(path); err != nil {
		return "", err
	}
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }() // it was only read
	digest := sha256.New()
	_, err = io.Copy(digest, file)
	return fmt.Sprintf("%x", digest.Sum(nil)), err
}
