package atomicfile

import (
	"os"

	"golang.org/x/sys/windows"
)

// hold has nothing to do: Windows does not remove a file that is open.
func hold(*os.File) {}

func removeUnlessHeld(path string) { _ = os.Remove(path) }

func publish(file *os.File, target string) error {
	if err := file.Close(); err != nil {
		return err
	}
	return os.Rename(file.Name(), target)
}

func freeSpace(dir string) (bytes uint64, known bool) {
	name, err := windows.UTF16PtrFromString(dir)
	if err != nil || windows.GetDiskFreeSpaceEx(name, &bytes, nil, nil) != nil {
		return 0, false
	}
	return bytes, true
}
