package cuda

import (
	"fmt"
	"slices"
	"sync"
)

// fatalResults are those after which the driver fails every call until the process ends: an uncorrectable memory
// error, a kernel's fault or timeout, a lost context, and an unknown error.
var fatalResults = []uint32{214, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999}

// listeners has the channels of NotifyFatal.
var listeners sync.Map

// NotifyFatal sends the errors from which no GPU recovers to a channel that has room, until stop is called.
func NotifyFatal(to chan<- error) (stop func()) {
	listeners.Store(to, true)
	return func() { listeners.Delete(to) }
}

func reportIfFatal(result uint32, err error) {
	if !slices.Contains(fatalResults, result) {
		return
	}
	for listener := range listeners.Range {
		select {
		case listener.(chan<- error) <- fmt.Errorf("a GPU has failed for good, so start zq again: %w", err):
		default:
		}
	}
}
