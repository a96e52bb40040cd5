package deltafile

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"reflect"

	"github.com/zenlm/zq/gguf"
)

// SetKeys takes the fine-tune's keys. Its lists, such as the vocabulary, are left to the base if that has the same.
func (f *File) SetKeys(fine, base *gguf.Metadata) {
	f.keys = fine.Keys()
	for _, key := range f.keys {
		value, _ := fine.Get(key)
		other, _ := base.Get(key)
		if reflect.TypeOf(value).Kind() != reflect.Slice || !reflect.DeepEqual(value, other) {
			f.own.Set(key, value)
		}
	}
	_, f.inherited = f.join(base)
}

// Keys returns the fine-tune's keys.
func (f *File) Keys(base *gguf.Metadata) (*gguf.Metadata, error) {
	meta, inherited := f.join(base)
	if inherited != f.inherited {
		return nil, errors.New("the model has the weights of its base, but another tokenizer: give the base as it was")
	}
	return meta, nil
}

func (f *File) join(base *gguf.Metadata) (meta *gguf.Metadata, inherited string) {
	meta, digest := &gguf.Metadata{}, sha256.New()
	for _, key := range f.keys {
		value, ok := f.own.Get(key)
		if !ok {
			value, ok = base.Get(key)
			_, _ = fmt.Fprintf(digest, "%q %v\n", key, value) // a hash cannot fail
		}
		if ok {
			meta.Set(key, value)
		}
	}
	return meta, fmt.Sprintf("sha256:%x", digest.Sum(nil))
}

// Summary describes a delta.
type Summary struct {
	Path     string `json:"path"`
	Name     string `json:"name"`
	BaseName string `json:"base_name"`
	Base     string `json:"base_fingerprint"`
	// Bits is 0 for a lossless delta.
	Bits      int   `json:"bits"`
	Bytes     int64 `json:"bytes"`
	FineBytes int64 `json:"fine_bytes"`
	// The tensors are counted by how they are stored.
	Differences int `json:"difference_tensors"`
	Whole       int `json:"whole_tensors"`
	Unchanged   int `json:"unchanged_tensors"`
}

// Summary leaves Path and Bytes to the caller.
func (f *File) Summary() Summary {
	s := Summary{Name: f.Name, BaseName: f.BaseName, Base: f.Base, Bits: f.Bits}
	for _, e := range f.Entries {
		s.FineBytes += e.Bytes()
		switch {
		case e.Whole != nil:
			s.Whole++
		case e.Codes != nil || e.Packed != nil:
			s.Differences++
		default:
			s.Unchanged++
		}
	}
	return s
}
