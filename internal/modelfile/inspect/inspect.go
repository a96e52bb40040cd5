// Package inspect sums up a model from its headers, compares two models, and lists the devices.
package inspect

import (
	"cmp"
	"fmt"
	"math"
	"reflect"
	"slices"

	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/mix"
)

// Model is what "zq info" shows.
type Model struct {
	Name         string `json:"name"`
	Architecture string `json:"architecture"`
	// Format is "gguf", "safetensors" or "pytorch"; Version is that of a GGUF, and Scheme
	// how a checkpoint is quantized.
	Scheme        string      `json:"quantized_by,omitempty"`
	Format        string      `json:"format"`
	Version       int         `json:"version,omitempty"`
	Type          string      `json:"type"`
	Parameters    int64       `json:"parameters"`
	TensorBytes   int64       `json:"tensor_bytes"`
	BitsPerWeight float64     `json:"bits_per_weight"`
	Types         []TypeShare `json:"types"`
	// Chat is left to the caller, since ChatOf loads the tokenizer.
	Chat *Chat `json:"chat,omitempty"`
	// Metadata has a Long in place of each long array. Keys lists it in the file's order.
	Metadata map[string]any `json:"metadata"`
	Keys     []string       `json:"-"`
	Tensors  []Tensor       `json:"tensors"`
}

// TypeShare is the part of a model that one tensor type holds.
type TypeShare struct {
	Type    string `json:"type"`
	Tensors int    `json:"tensors"`
	Bytes   int64  `json:"bytes"`
}

// Tensor is one tensor. Its shape starts with the length of a row.
type Tensor struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Shape []int  `json:"shape"`
	Bytes int64  `json:"bytes"`
}

// Long stands for an array that is too long to show.
type Long struct {
	Length int `json:"length"`
}

const longestShown = 64

// Of describes a model.
func Of(src *source.Model) Model {
	m := Model{
		Name: src.Name, Format: src.Format, Scheme: src.Scheme, Version: src.Version, Type: FileType(src),
		Keys: src.Meta.Keys(), Metadata: map[string]any{}, Tensors: []Tensor{},
	}
	m.Architecture, _ = src.Meta.String("general.architecture")
	for _, key := range m.Keys {
		value, _ := src.Meta.Get(key)
		m.Metadata[key] = plain(reflect.ValueOf(value))
	}
	for _, t := range src.Tensors {
		m.Tensors = append(m.Tensors, Tensor{t.Name, t.Type.String(), t.Shape, t.Bytes()})
		m.Parameters += t.Elements()
		m.TensorBytes += t.Bytes()
	}
	m.BitsPerWeight = 8 * float64(m.TensorBytes) / float64(max(1, m.Parameters))
	m.Types = Shares(m.Tensors)
	return m
}

// Shares adds up tensors by type, largest share first.
func Shares(tensors []Tensor) []TypeShare {
	shares := []TypeShare{}
	for _, t := range tensors {
		i := slices.IndexFunc(shares, func(s TypeShare) bool { return s.Type == t.Type })
		if i < 0 {
			i, shares = len(shares), append(shares, TypeShare{Type: t.Type})
		}
		shares[i].Tensors++
		shares[i].Bytes += t.Bytes
	}
	slices.SortStableFunc(shares, func(a, b TypeShare) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return shares
}

// FileType names a model's mix, or else the type that holds most of it.
func FileType(src *source.Model) string {
	if id, ok := src.Meta.Int("general.file_type"); ok {
		for _, name := range mix.Names() {
			if m, err := mix.Parse(name); err == nil && int(m.FileType) == id {
				return name
			}
		}
	}
	return src.MainType().String()
}

// plain returns a metadata value in a form that JSON can hold.
func plain(v reflect.Value) any {
	switch v.Kind() {
	case reflect.Interface:
		return plain(v.Elem())
	case reflect.Slice:
		if v.Len() > longestShown {
			return Long{v.Len()}
		}
		items := make([]any, v.Len())
		for i := range items {
			items[i] = plain(v.Index(i))
		}
		return items
	case reflect.Float32, reflect.Float64:
		if math.IsNaN(v.Float()) || math.IsInf(v.Float(), 0) {
			return fmt.Sprint(v.Float())
		}
	}
	return v.Interface()
}
