package gguf

import (
	"maps"
	"slices"
)

// Metadata is an ordered set of keys and values. The zero value is empty and
// ready to use, and a nil *Metadata reads as empty.
//
// A value is a uint8, int8, uint16, int16, uint32, int32, uint64, int64,
// float32, float64, bool or string, or a slice of one of these. An array of
// arrays is a []any whose items are slices. The Go type is the stored type, so
// a value keeps its type from reading to writing; a plain int is refused.
//
// Slices are shared, not copied: replace one with Set rather than change it.
type Metadata struct {
	keys   []string
	values map[string]any
}

// Get returns the value of a key.
func (m *Metadata) Get(key string) (any, bool) {
	if m == nil {
		return nil, false
	}
	value, ok := m.values[key]
	return value, ok
}

// Set gives a key its value. A new key goes last; an old one keeps its place.
func (m *Metadata) Set(key string, value any) {
	if m.values == nil {
		m.values = map[string]any{}
	}
	if _, ok := m.values[key]; !ok {
		m.keys = append(m.keys, key)
	}
	m.values[key] = value
}

// Delete removes a key if it is there.
func (m *Metadata) Delete(key string) {
	if _, ok := m.Get(key); ok {
		delete(m.values, key)
		m.keys = slices.DeleteFunc(m.keys, func(k string) bool { return k == key })
	}
}

// Keys returns a copy of the keys, in order.
func (m *Metadata) Keys() []string {
	if m == nil {
		return nil
	}
	return slices.Clone(m.keys)
}

// Clone returns a copy whose keys can be set and deleted independently.
func (m *Metadata) Clone() *Metadata {
	if m == nil {
		return &Metadata{}
	}
	return &Metadata{keys: slices.Clone(m.keys), values: maps.Clone(m.values)}
}

func typed[T any](m *Metadata, key string) (T, bool) {
	value, _ := m.Get(key)
	result, ok := value.(T)
	return result, ok
}

// String returns a string value. Like the other typed getters, it reports
// false if the key is absent or holds something else.
func (m *Metadata) String(key string) (string, bool) { return typed[string](m, key) }

// Bool returns a boolean value.
func (m *Metadata) Bool(key string) (bool, bool) { return typed[bool](m, key) }

// Strings returns an array of strings.
func (m *Metadata) Strings(key string) ([]string, bool) { return typed[[]string](m, key) }

// Floats returns an array of float32.
func (m *Metadata) Floats(key string) ([]float32, bool) { return typed[[]float32](m, key) }

// Int returns a value of any integer type that fits an int.
func (m *Metadata) Int(key string) (int, bool) {
	value, _ := m.Get(key)
	switch v := value.(type) {
	case uint8:
		return narrow[int](v)
	case int8:
		return narrow[int](v)
	case uint16:
		return narrow[int](v)
	case int16:
		return narrow[int](v)
	case uint32:
		return narrow[int](v)
	case int32:
		return narrow[int](v)
	case uint64:
		return narrow[int](v)
	case int64:
		return narrow[int](v)
	}
	return 0, false
}

// Float returns a value of any floating-point or integer type.
func (m *Metadata) Float(key string) (float64, bool) {
	value, _ := m.Get(key)
	switch v := value.(type) {
	case float32:
		return float64(v), true
	case float64:
		return v, true
	}
	n, ok := m.Int(key)
	return float64(n), ok
}

// Ints returns an array of any integer type whose items all fit an int32.
func (m *Metadata) Ints(key string) ([]int32, bool) {
	value, _ := m.Get(key)
	switch v := value.(type) {
	case []int32:
		return v, true
	case []uint8:
		return narrowAll(v)
	case []int8:
		return narrowAll(v)
	case []uint16:
		return narrowAll(v)
	case []int16:
		return narrowAll(v)
	case []uint32:
		return narrowAll(v)
	case []uint64:
		return narrowAll(v)
	case []int64:
		return narrowAll(v)
	}
	return nil, false
}

type integer interface {
	int | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64
}

func narrow[To, From integer](v From) (To, bool) {
	result := To(v)
	if From(result) != v || (result < 0) != (v < 0) {
		return 0, false
	}
	return result, true
}

func narrowAll[From integer](values []From) ([]int32, bool) {
	result := make([]int32, len(values))
	for i, v := range values {
		narrowed, ok := narrow[int32](v)
		if !ok {
			return nil, false
		}
		result[i] = narrowed
	}
	return result, true
}
