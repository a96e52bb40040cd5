//go:build nocuda || !((linux && (amd64 || arm64)) || (windows && amd64))

package cuda

import "errors"

// Built says that this program can load a driver.
const Built = false

func openLibrary() (find func(name string) (uintptr, error), err error) {
	return nil, errors.New("this build has no CUDA: that needs Linux or Windows, and no nocuda tag")
}

func invoke(uintptr, ...uintptr) uintptr { return 0 }
