package arch

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
)

// Where llama.cpp ignores a window, it is stored under keys of zq's own. So the model's
// fingerprint, which deltas store, is the same with and without them.
const (
	keyOwnWindow     = "zq.attention.sliding_window"
	keySlidingLayers = "zq.attention.sliding_layers"
)

// Window is sliding attention, which a model lacks if Size is 0.
type Window struct {
	// Size is how many positions a token sees, its own among them.
	Size int
	// If Period is not 0, the last of every Period layers sees all positions. Otherwise
	// Layers says which ones slide, and nil means all.
	Period int
	Layers []bool
	// Listed says that Layers is among the architecture's own keys.
	Listed bool
	// RopeBase is that of the sliding layers, in an architecture that gives them their own.
	RopeBase float32
}

// Slides reports whether a layer has the window.
func (w Window) Slides(layer int) bool {
	if w.Period > 0 {
		return w.Size > 0 && (layer+1)%w.Period != 0
	}
	return w.Size > 0 && (w.Layers == nil || w.Layers[layer])
}

// IgnoredByLlamaCpp reports whether llama.cpp lets each token see all positions instead.
// It applies only a window that has a Period or is Listed.
func (w Window) IgnoredByLlamaCpp() bool { return w.Size > 0 && w.Period == 0 && !w.Listed }

func (w *Window) periodKey(s *Spec, k keys, absent int) {
	k.count(keyWindowPattern, &w.Period, absent)
	if w.Period == 0 { // every layer
		w.Period = s.Layers + 1
	}
}

// setWindow gives the model a window that llama.cpp ignores, unless the context fits in it.
func (v *Conversion) setWindow(size int, layers []bool) {
	if size >= v.Spec.Context {
		return
	}
	v.Spec.Window = Window{Size: size}
	if slices.Contains(layers, false) {
		v.Spec.Window.Layers = layers
	}
	v.warnf("the model attends to a sliding window of %d tokens, which zq applies and llama.cpp ignores for %s: "+
		"there, results match the original's only up to %[1]d tokens of its context of %[3]d",
		size, v.Spec.Architecture, v.Spec.Context)
}

func (w Window) writeKeys(meta *gguf.Metadata) {
	if !w.IgnoredByLlamaCpp() {
		return
	}
	meta.Set(keyOwnWindow, uint32(w.Size))
	if w.Layers != nil {
		meta.Set(keySlidingLayers, w.Layers)
	}
}

// readWindow also takes the key that llama.cpp's converter writes, as it does for Phi-3.
func (s *Spec) readWindow(k *keyReader) {
	var w Window
	k.count(keyWindow, &w.Size, 0)
	k.count(keyOwnWindow, &w.Size, w.Size)
	if value, present := k.meta.Get(keySlidingLayers); present {
		w.Layers, _ = value.([]bool)
		if len(w.Layers) != s.Layers {
			k.fail(fmt.Errorf("key %s must list true or false for each of %d layers", keySlidingLayers, s.Layers))
		}
	}
	if w.Size > 0 && w.Size < s.Context {
		s.Window = w
	}
}
