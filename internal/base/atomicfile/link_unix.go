//go:build linux || darwin

package atomicfile

import "golang.org/x/sys/unix"

// link gives a file a second name. Unlike os.Link, it follows a symbolic link on no system.
func link(from, to string) error { return unix.Linkat(unix.AT_FDCWD, from, unix.AT_FDCWD, to, 0) }

func hasOtherName(path string) bool {
	var state unix.Stat_t
	return unix.Lstat(path, &state) == nil && state.Nlink > 1
}
