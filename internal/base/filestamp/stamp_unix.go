//go:build unix

package filestamp

import (
	"os"

	"golang.org/x/sys/unix"
)

// OfOpen returns the stamp of an open file. It allocates nothing.
func OfOpen(file *os.File) (Stamp, error) {
	var s unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &s); err != nil {
		return Stamp{}, &os.PathError{Op: "stat", Path: file.Name(), Err: err}
	}
	return Stamp{
		Device: uint64(s.Dev), Inode: s.Ino, Size: s.Size, Modified: s.Mtim.Nano(), Altered: s.Ctim.Nano(),
		Links: uint64(s.Nlink), Mode: uint32(s.Mode), User: s.Uid, Group: s.Gid,
	}, nil
}
