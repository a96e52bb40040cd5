//go:build (amd64 || arm64) && (!nocuda || llama)

package llamacpp

import (
	"path/filepath"

	"golang.org/x/sys/windows"
)

// openLibrary also finds the functions of ggml, which lies beside the library.
func openLibrary(path string) (finder, error) {
	const beside = windows.LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | windows.LOAD_LIBRARY_SEARCH_SYSTEM32
	var modules []windows.Handle
	for _, name := range []string{filepath.Base(path), "ggml.dll", "ggml-base.dll"} {
		module, err := windows.LoadLibraryEx(filepath.Join(filepath.Dir(path), name), 0, beside)
		if err != nil {
			return nil, err
		}
		modules = append(modules, module)
	}
	return func(name string) uintptr {
		for _, module := range modules {
			if address, err := windows.GetProcAddress(module, name); err == nil {
				return address
			}
		}
		return 0
	}, nil
}
