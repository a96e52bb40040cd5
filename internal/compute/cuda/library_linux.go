//go:build (amd64 || arm64) && !nocuda

package cuda

import (
	"fmt"

	"github.com/ebitengine/purego"
)

// Built says that this program can load a driver.
const Built = true

func openLibrary() (find func(name string) (uintptr, error), err error) {
	library, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)
	if err != nil {
		return nil, fmt.Errorf("%w (libcuda.so.1)", ErrNoDriver)
	}
	return func(name string) (uintptr, error) { return purego.Dlsym(library, name) }, nil
}

//go:uintptrescapes
func invoke(function uintptr, arguments ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(function, arguments...)
	return result
}
