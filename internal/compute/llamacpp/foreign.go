//go:build (linux || darwin || windows) && (amd64 || arm64) && (!nocuda || llama)

package llamacpp

import "github.com/ebitengine/purego"

const callsC = true

// bind makes a pointer to a func call the C function at an address.
func bind(function any, address uintptr) { purego.RegisterFunc(function, address) }

// callback returns the address at which C can call a func. There is room for only a few, and none is ever freed.
func callback(function any) uintptr { return purego.NewCallback(function) }
