package matmul

import (
	"os"

	"golang.org/x/sys/unix"
)

// adviseHugePages spares the products a page walk for every 4 KiB of weights.
func adviseHugePages(data []byte) {
	_ = unix.Madvise(alignUp(data, uintptr(os.Getpagesize())), unix.MADV_HUGEPAGE) // only a hint
}
