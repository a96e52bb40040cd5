package mmap

import (
	"bytes"
	"fmt"
)

// CheckNotStandIn recognises what a failed download or clone leaves in place of
// a file of weights, given the file's first bytes and its size.
func CheckNotStandIn(name string, start []byte, size int64) error {
	text := bytes.TrimLeft(start[:min(len(start), 64)], "\ufeff \t\r\n")
	text = bytes.ToLower(text)
	switch {
	case size == 0:
		return fmt.Errorf("%s is empty: download it again", name)
	case bytes.HasPrefix(text, []byte("version https://git-lfs")):
		return fmt.Errorf(`%s is a Git LFS pointer (%d bytes), not weights: run "git lfs pull"`, name, size)
	case bytes.HasPrefix(text, []byte("<!doctype html")), bytes.HasPrefix(text, []byte("<html")):
		return fmt.Errorf("%s is a web page, not weights: download the file itself, not the page that shows it", name)
	}
	return nil
}
