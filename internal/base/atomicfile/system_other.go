//go:build !linux && !darwin && !freebsd && !windows

package atomicfile

import "os"

// Without locks a live run's file looks like a dead one's, so none is removed.

func hold(*os.File) {}

func removeUnlessHeld(string) {}

func publish(file *os.File, target string) error {
	if err := file.Close(); err != nil {
		return err
	}
	return os.Rename(file.Name(), target)
}

func freeSpace(string) (bytes uint64, known bool) { return 0, false }
