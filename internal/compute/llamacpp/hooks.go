package llamacpp

import (
	"sync"
	"sync/atomic"
)

// hooks are what llama.cpp calls back for during a model's pass. It is given their id.
type hooks struct {
	id       uintptr
	watching *watching // or nil
}

var (
	hooksByID sync.Map
	lastHooks atomic.Uintptr
)

func newHooks() *hooks {
	h := &hooks{id: lastHooks.Add(1)}
	hooksByID.Store(h.id, h)
	return h
}

func (h *hooks) close() { hooksByID.Delete(h.id) }

func hooksOf(id uintptr) *hooks {
	h, _ := hooksByID.Load(id)
	return h.(*hooks)
}

// cBool is for the results of callbacks, which on Windows must fill a register.
func cBool(b bool) uintptr {
	if b {
		return 1
	}
	return 0
}

// watchCallback is called for each node of a graph.
var watchCallback = sync.OnceValue(func() uintptr {
	return callback(func(node *tensor, ask bool, id uintptr) uintptr {
		w := hooksOf(id).watching
		if w == nil || !isProduct(node) {
			return cBool(!ask)
		}
		return cBool(w.watch(node, ask))
	})
})

func isProduct(node *tensor) bool {
	return node.operation == lib.plainProduct || lib.OperationName(node.operation) == "MUL_MAT_ID"
}
