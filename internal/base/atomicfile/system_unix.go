//go:build linux || darwin || freebsd

package atomicfile

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// hold marks a temporary file as in use until it is closed or its process dies.
// Where locks do not work, removeUnlessHeld cannot take one either.
func hold(file *os.File) { _ = unix.Flock(int(file.Fd()), unix.LOCK_EX) }

func removeUnlessHeld(path string) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	if unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) == nil {
		_ = os.RemoveAll(path)
	}
	_ = file.Close()
}

// publish renames a synced file while it is still held.
func publish(file *os.File, target string) error {
	if err := os.Rename(file.Name(), target); err != nil {
		return err
	}
	_ = file.Close()
	syncFolder(filepath.Dir(target))
	return nil
}

func freeSpace(dir string) (bytes uint64, known bool) {
	var state unix.Statfs_t
	// Some network and FUSE file systems report no blocks at all.
	if unix.Statfs(dir, &state) != nil || state.Blocks == 0 {
		return 0, false
	}
	return uint64(state.Bavail) * uint64(state.Bsize), true
}
