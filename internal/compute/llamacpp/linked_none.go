//go:build !llama

package llamacpp

// Linked says whether this program has a llama.cpp of its own.
const Linked = false

func linkedCall(string) uintptr { return 0 }
