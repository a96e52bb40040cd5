package llamacpp

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"sync"
)

const (
	errorLevel = 4
	keptBytes  = 2048
)

// logged has llama.cpp's errors since the last failure.
var logged struct {
	sync.Mutex
	text string
}

//nolint:forbidigo // a prober's output is its result, and llama.cpp may abort before it returns
func keepError(level int32, text *byte, _ uintptr) uintptr {
	if level != errorLevel {
		return 0
	}
	if probing() {
		fmt.Fprint(os.Stderr, goString(text))
	}
	logged.Lock()
	defer logged.Unlock()
	if len(logged.text) < keptBytes {
		logged.text += goString(text)
	}
	return 0
}

// failure returns an error with what llama.cpp has logged.
func failure(what string) error {
	logged.Lock()
	defer logged.Unlock()
	reason := cmp.Or(firstLine(logged.text), "it gives no reason")
	logged.text = ""
	return fmt.Errorf("llama.cpp %s: %s", what, reason)
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return line[:min(len(line), 400)]
}
