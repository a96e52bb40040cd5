//go:build !unix && !windows

package mmap

import (
	"io"
	"os"
)

// isCopy says that the bytes are in memory of their own, so the file no longer matters.
const isCopy = true

func mapFile(file *os.File, size int) ([]byte, error) {
	data := make([]byte, size)
	_, err := io.ReadFull(file, data)
	return data, err
}

func unmap([]byte) error { return nil }
