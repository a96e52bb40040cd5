package mmap

import (
	"slices"

	"golang.org/x/sys/unix"
)

func release(data []byte) { _ = unix.Madvise(data, unix.MADV_DONTNEED) } // it is only advice

func request(data []byte) {
	const readAhead = 128 << 10 // one call reads no more than the disk's setting, and this is the usual one
	for piece := range slices.Chunk(data, readAhead) {
		_ = unix.Madvise(piece, unix.MADV_WILLNEED) // it is only advice
	}
}
