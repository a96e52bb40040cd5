//go:build !((linux || darwin || windows) && (amd64 || arm64) && (!nocuda || llama))

package llamacpp

const callsC = false

func openLibrary(string) (finder, error) { return nil, errNoLoader }

func bind(any, uintptr) {}

func callback(any) uintptr { return 0 }
