package mmap

import "golang.org/x/sys/unix"

func release(data []byte) { _ = unix.Madvise(data, unix.MADV_DONTNEED) } // it is only advice
