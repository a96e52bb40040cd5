//go:build (linux || darwin) && (amd64 || arm64) && (!nocuda || llama)

package llamacpp

import "github.com/ebitengine/purego"

// openLibrary also finds the functions of ggml, on which the library depends.
func openLibrary(path string) (finder, error) {
	library, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	return func(name string) uintptr {
		address, _ := purego.Dlsym(library, name) // 0 says it all
		return address
	}, err
}
