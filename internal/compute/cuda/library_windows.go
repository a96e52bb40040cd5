//go:build amd64 && !nocuda

package cuda

import (
	"fmt"
	"syscall"

	"golang.org/x/sys/windows"
)

// Built says that this program can load a driver.
const Built = true

func openLibrary() (find func(name string) (uintptr, error), err error) {
	library, err := windows.LoadLibraryEx("nvcuda.dll", 0, windows.LOAD_LIBRARY_SEARCH_SYSTEM32)
	if err != nil {
		return nil, fmt.Errorf("%w (nvcuda.dll)", ErrNoDriver)
	}
	return func(name string) (uintptr, error) { return windows.GetProcAddress(library, name) }, nil
}

//go:uintptrescapes
func invoke(function uintptr, arguments ...uintptr) uintptr {
	result, _, _ := syscall.SyscallN(function, arguments...)
	return result
}
