//go:build (amd64 || arm64) && !nocuda

package cuda

import (
	"errors"

	"github.com/ebitengine/purego"
)

// Built says that this program can load a driver.
const Built = true

func openLibrary() (find func(name string) (uintptr, error), err error) {
	library, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		return nil, errors.New("there is no NVIDIA driver (libcuda.so.1)")
	}
	return func(name string) (uintptr, error) { return purego.Dlsym(library, name) }, nil
}

//go:uintptrescapes
func invoke(function uintptr, arguments ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(function, arguments...)
	return result
}
