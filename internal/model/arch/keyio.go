package arch

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// keys reads an architecture's keys into a Spec, or writes them from one, so that one
// list serves both ways. The last argument is the value of an absent key.
type keys interface {
	count(key string, value *int, absent int)
	amount(key string, value *float32, absent float32)
	flag(key string, value *bool)
	numbers(key string, values *[]int32)
	// These two are for a list with a value for each block. Any further values are passed over.
	blockNumbers(key string, s *Spec, values *[]int32)
	blockAmounts(key string, s *Spec, values *[]float32)
	// layerSizes is for a size that only some layers have, and that is 0 in the rest. An MTP head has it.
	layerSizes(key string, s *Spec, size int, has *[]bool)
	// sizes is for a size that each layer has. A file lists them only if they differ. usual is the Spec's own.
	sizes(key string, s *Spec, sizes *[]int32, usual int)
	// exactly is for a size that follows from others, and may be absent.
	exactly(key string, size int)
	// layerFlags leaves the flags as they are for an absent key. That of an MTP head is false.
	layerFlags(key string, s *Spec, flags []bool)
	// passOver is for keys that llama.cpp's converter writes, and that its graph does not use.
	passOver(keys ...string)
	// has returns whether a file has a key, or else whether the Spec needs it.
	has(key string, needed bool) bool
}

// fullKey puts the architecture's name before a key, unless it is the tokenizer's or zq's own.
func fullKey(prefix, key string) string {
	if strings.HasPrefix(key, "tokenizer.") || strings.HasPrefix(key, "zq.") {
		return key
	}
	return prefix + key
}

type keyWriter struct {
	meta   *gguf.Metadata
	prefix string
}

func (k keyWriter) count(key string, value *int, _ int) {
	k.meta.Set(fullKey(k.prefix, key), uint32(*value))
}

func (k keyWriter) amount(key string, value *float32, _ float32) { k.meta.Set(k.prefix+key, *value) }

func (k keyWriter) flag(key string, value *bool) { k.meta.Set(k.prefix+key, *value) }

func (k keyWriter) numbers(key string, values *[]int32) { k.meta.Set(k.prefix+key, *values) }

func (k keyWriter) blockNumbers(key string, s *Spec, values *[]int32) {
	k.meta.Set(k.prefix+key, (*values)[:s.Layers+s.DraftLayers])
}

func (k keyWriter) blockAmounts(key string, s *Spec, values *[]float32) {
	k.meta.Set(k.prefix+key, (*values)[:s.Layers+s.DraftLayers])
}

func (k keyWriter) layerSizes(key string, s *Spec, size int, has *[]bool) {
	sizes := slices.Repeat([]int32{int32(size)}, s.Layers+s.DraftLayers)
	for layer, present := range *has {
		if !present {
			sizes[layer] = 0
		}
	}
	k.meta.Set(k.prefix+key, sizes)
}

func (k keyWriter) sizes(key string, _ *Spec, sizes *[]int32, _ int) {
	if slices.Min(*sizes) == slices.Max(*sizes) {
		k.exactly(key, int((*sizes)[0]))
	} else {
		k.numbers(key, sizes)
	}
}

func (k keyWriter) exactly(key string, size int) { k.count(key, &size, 0) }

func (k keyWriter) layerFlags(key string, s *Spec, flags []bool) {
	k.meta.Set(k.prefix+key, slices.Concat(flags, make([]bool, s.DraftLayers)))
}

func (keyWriter) passOver(...string) {}

func (keyWriter) has(_ string, needed bool) bool { return needed }

// keyReader keeps the first error, and returns harmless values after it.
type keyReader struct {
	meta   *gguf.Metadata
	prefix string
	err    error
	// applied has the keys that have been read.
	applied map[string]bool
	// layerKeys are the architecture's.
	layerKeys []string
}

// take returns a key's whole name, and notes that it is applied.
func (k *keyReader) take(key string) string {
	key = fullKey(k.prefix, key)
	if k.applied == nil {
		k.applied = map[string]bool{}
	}
	k.applied[key] = true
	return key
}

func (k *keyReader) fail(err error) { k.err = cmp.Or(k.err, err) }

// size returns a whole number above 0. The key is required if fallback is 0.
func (k *keyReader) size(key string, fallback int) int {
	byLayer := slices.Contains(k.layerKeys, key)
	key = k.take(key)
	value, present := k.meta.Get(key)
	size, _ := k.meta.Int(key)
	if sizes, _ := k.meta.Ints(key); len(sizes) > 0 && (byLayer || slices.Min(sizes) == slices.Max(sizes)) {
		size = int(slices.Max(sizes))
	}
	switch {
	case size >= 1 && size <= maxSize:
		return size
	case !present && fallback > 0:
		return fallback
	case !present:
		k.fail(fmt.Errorf("key %s is missing: convert the model again", key))
	case reflect.ValueOf(value).Kind() == reflect.Slice:
		k.fail(fmt.Errorf("key %s has a value for each layer, which is %w", key, ErrUnsupported))
	default:
		k.fail(fmt.Errorf("key %s is %.60q, but must be a whole number from 1 to %d", key, fmt.Sprint(value), maxSize))
	}
	return 1
}

// number returns a finite number that is not negative, and 0 for an absent key.
func (k *keyReader) number(key string) float32 {
	key = k.take(key)
	number, ok := k.meta.Float(key)
	if value, present := k.meta.Get(key); present && (!ok || number != 0 && !isPositive(number)) {
		k.fail(fmt.Errorf("key %s is %.60q, but must be a finite number above 0", key, fmt.Sprint(value)))
		return 0
	}
	return float32(number)
}

func (k *keyReader) count(key string, value *int, absent int) {
	_, present := k.meta.Get(k.take(key))
	if n, ok := k.meta.Int(fullKey(k.prefix, key)); ok && n == 0 {
		*value = 0
	} else if present {
		*value = k.size(key, 0)
	} else {
		*value = absent
	}
}

func (k *keyReader) amount(key string, value *float32, absent float32) {
	*value = cmp.Or(k.number(key), absent)
}

func (k *keyReader) flag(key string, value *bool) { *value, _ = k.meta.Bool(k.take(key)) }

func (k *keyReader) numbers(key string, values *[]int32) { *values, _ = k.meta.Ints(k.take(key)) }

func (k *keyReader) blockNumbers(key string, s *Spec, values *[]int32) {
	k.numbers(key, values)
	k.checkBlocks(key, s, len(*values))
}

func (k *keyReader) blockAmounts(key string, s *Spec, values *[]float32) {
	*values, _ = k.meta.Floats(k.take(key))
	if slices.ContainsFunc(*values, func(v float32) bool { return v != 0 && !isPositive(float64(v)) }) {
		*values = nil
	}
	k.checkBlocks(key, s, len(*values))
}

func (k *keyReader) checkBlocks(key string, s *Spec, listed int) {
	if blocks := s.Layers + s.DraftLayers; listed < blocks {
		k.fail(fmt.Errorf("key %s%s must list a number of 0 or more for each of the %d blocks", k.prefix, key, blocks))
	}
}

func (k *keyReader) layerSizes(key string, s *Spec, size int, has *[]bool) {
	sizes, listed := k.meta.Ints(k.take(key))
	isOther := func(own int32) bool { return own != 0 && int(own) != size }
	if listed && (len(sizes) != s.Layers+s.DraftLayers || slices.ContainsFunc(sizes, isOther)) {
		k.fail(fmt.Errorf("key %s%s is %w unless it has either 0 or one size for each of the %d blocks",
			k.prefix, key, ErrUnsupported, s.Layers+s.DraftLayers))
		listed = false
	}
	*has = s.eachLayer(func(layer int) bool { return !listed || sizes[layer] != 0 })
}

func (k *keyReader) sizes(key string, s *Spec, sizes *[]int32, usual int) {
	listed, ok := k.meta.Ints(k.take(key))
	*sizes = slices.Repeat([]int32{int32(usual)}, min(s.Layers, maxLayers))
	if ok && (len(listed) != s.Layers || slices.Min(listed) < 1) {
		k.fail(fmt.Errorf("key %s%s must list a size above 0 for each of the %d blocks", k.prefix, key, s.Layers))
		return
	}
	copy(*sizes, listed)
}

func (k *keyReader) exactly(key string, size int) {
	if stated := k.size(key, max(size, 1)); stated != size {
		k.fail(fmt.Errorf("key %s%s = %d is %w: it must be %d", k.prefix, key, stated, ErrUnsupported, size))
	}
}

func (k *keyReader) layerFlags(key string, s *Spec, flags []bool) {
	value, present := k.meta.Get(k.take(key))
	listed, _ := value.([]bool)
	if present && len(listed) != s.Layers+s.DraftLayers {
		k.fail(fmt.Errorf("key %s%s must list true or false for each of the %d blocks",
			k.prefix, key, s.Layers+s.DraftLayers))
	}
	copy(flags, listed)
}

func (k *keyReader) passOver(keys ...string) {
	for _, key := range keys {
		k.take(key)
	}
}

func (k *keyReader) has(key string, _ bool) bool {
	_, present := k.meta.Get(k.prefix + key)
	return present
}
