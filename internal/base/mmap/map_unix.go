//go:build unix

package mmap

import (
	"os"

	"golang.org/x/sys/unix"
)

const isCopy = false

func mapFile(file *os.File, size int) ([]byte, error) {
	// A private mapping also works on FUSE mounts that refuse shared ones, and
	// since it is never written its pages stay backed by the file.
	return unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ, unix.MAP_PRIVATE)
}

func unmap(data []byte) error { return unix.Munmap(data) }
