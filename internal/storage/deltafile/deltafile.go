// Package deltafile reads and writes the file that holds a fine-tune as its difference from
// a base: a GGUF of byte tensors, followed by its SHA-256. docs/deltas.md has the layout.
package deltafile

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/compute/quantblock"
)

const (
	kind, version = "zq-delta", 1

	versionKey = "zq.delta.version"
	bitsKey    = "zq.delta.bits"
	keysKey    = "zq.delta.keys"
	namesKey   = "zq.delta.tensor_names"
	typesKey   = "zq.delta.tensor_types"
	shapesKey  = "zq.delta.tensor_shapes"
	ownPrefix  = "fine."
	dimensions = 4
)

// File is a delta.
type File struct {
	// Name is the fine-tune's. Base is the base's fingerprint.
	Name, BaseName, Base string
	// Bits is 1 or 2, or 0 for a lossless delta.
	Bits    int
	Entries []Entry
	// Close releases a file that Open returned.
	Close func() error

	// keys are the fine-tune's. own has all but the lists that the base has too, and
	// inherited is a digest of those.
	keys      []string
	own       gguf.Metadata
	inherited string
}

// Entry is one of the fine-tune's tensors. One without data is the base's.
type Entry struct {
	gguf.TensorInfo
	// Whole is the tensor itself. Packed is from Pack.
	Whole, Packed []byte
	// Codes are added to the base's rows, which are followed by those of Added.
	Codes, Added []byte
}

func (e *Entry) parts() []part {
	return []part{{"whole", &e.Whole}, {"packed", &e.Packed}, {"codes", &e.Codes}, {"added", &e.Added}}
}

type part struct {
	name string
	data *[]byte
}

func (p part) tensor(index int) string { return fmt.Sprintf("%d.%s", index, p.name) }

func (f *File) texts() ([]string, []*string) {
	keys := []string{"general.name", "zq.delta.base_name", "zq.delta.base", "zq.delta.inherited"}
	return keys, []*string{&f.Name, &f.BaseName, &f.Base, &f.inherited}
}

// CodeType returns the type of the entries' Codes.
func (f *File) CodeType() gguf.Type { return quantblock.Delta1 + gguf.Type(max(f.Bits, 1)-1) }

// Is reports whether a GGUF's keys are those of a delta.
func Is(meta *gguf.Metadata) bool {
	found, _ := meta.String("general.type")
	return found == kind
}

// IsPath reports whether a file is a delta.
func IsPath(path string) bool {
	file, err := gguf.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }() // it was only read
	return Is(file.Metadata())
}

// Write saves the file. It is whole only once Write has returned, so path should be a temporary one.
func (f *File) Write(path string) error {
	meta := &gguf.Metadata{}
	meta.Set("general.type", kind)
	meta.Set(versionKey, uint32(version))
	meta.Set(bitsKey, uint32(f.Bits))
	keys, texts := f.texts()
	for i, key := range keys {
		meta.Set(key, *texts[i])
	}
	names, types, shapes := []string{}, []int32{}, []int32{}
	var infos []gguf.TensorInfo
	var contents [][]byte
	for i, e := range f.Entries {
		var shape [dimensions]int32
		for d, size := range e.Shape {
			shape[d] = int32(size)
		}
		names = append(names, e.Name)
		types = append(types, int32(e.Type))
		shapes = append(shapes, shape[:]...)
		for _, p := range e.parts() {
			if len(*p.data) > 0 {
				infos = append(infos, gguf.TensorInfo{Name: p.tensor(i), Type: gguf.I8, Shape: []int{len(*p.data)}})
				contents = append(contents, *p.data)
			}
		}
	}
	meta.Set(namesKey, names)
	meta.Set(typesKey, types)
	meta.Set(shapesKey, shapes)
	meta.Set(keysKey, f.keys)
	for _, key := range f.own.Keys() {
		value, _ := f.own.Get(key)
		meta.Set(ownPrefix+key, value)
	}
	w, err := gguf.Create(path, meta, infos)
	if err != nil {
		return err
	}
	defer w.Abort()
	for _, data := range contents {
		if _, err := w.Write(data); err != nil {
			return err
		}
	}
	if err := w.Commit(); err != nil {
		return err
	}
	return seal(path)
}

func seal(path string) error {
	written, err := mmap.Open(path)
	if err != nil {
		return err
	}
	sum := sha256.Sum256(written.Bytes())
	_ = written.Close() // it was only read
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(sum[:])
	return errors.Join(err, file.Sync(), file.Close())
}

var errDamaged = errors.New("it is cut short or damaged: fetch or create it again")

// Open checks all of a file against its checksum.
func Open(path string) (*File, error) {
	file, err := gguf.Open(path)
	if err != nil {
		return nil, err
	}
	f := &File{Close: file.Close}
	switch found, _ := file.Metadata().Int(versionKey); {
	case !Is(file.Metadata()):
		err = errors.New(`it is no delta: make one with "zq delta create"`)
	case found > version:
		err = fmt.Errorf("it is of version %d, and this release reads up to %d: upgrade zq", found, version)
	default:
		err = checkSeal(path)
	}
	if err == nil {
		err = f.read(file)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return f, nil
}

func checkSeal(path string) error {
	file, err := mmap.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }() // it was only read
	data := file.Bytes()
	end := max(0, len(data)-sha256.Size)
	return file.Read(func() error {
		if sum := sha256.Sum256(data[:end]); !bytes.Equal(sum[:], data[end:]) {
			return errDamaged
		}
		return nil
	})
}

func (f *File) read(file *gguf.File) error {
	meta := file.Metadata()
	keys, texts := f.texts()
	for i, key := range keys {
		*texts[i], _ = meta.String(key)
	}
	f.Bits, _ = meta.Int(bitsKey)
	f.keys, _ = meta.Strings(keysKey)
	for _, key := range f.keys {
		if value, ok := meta.Get(ownPrefix + key); ok {
			f.own.Set(key, value)
		}
	}
	names, _ := meta.Strings(namesKey)
	types, _ := meta.Ints(typesKey)
	shapes, _ := meta.Ints(shapesKey)
	if len(types) != len(names) || len(shapes) != dimensions*len(names) || f.Bits < 0 || f.Bits > 2 {
		return errDamaged
	}
	var infos []gguf.TensorInfo
	for i, name := range names {
		e := Entry{TensorInfo: gguf.TensorInfo{Name: name, Type: gguf.Type(types[i])}}
		for _, size := range shapes[dimensions*i:][:dimensions] {
			if size > 0 {
				e.Shape = append(e.Shape, int(size))
			}
		}
		for _, p := range e.parts() {
			*p.data, _ = file.Data(p.tensor(i)) // most are absent
		}
		f.Entries, infos = append(f.Entries, e), append(infos, e.TensorInfo)
	}
	if _, err := gguf.Size(&gguf.Metadata{}, infos); err != nil || slices.ContainsFunc(f.Entries, f.misfits) {
		return errDamaged
	}
	return nil
}

// misfits reports whether an entry's data is not of the size that its shape gives.
func (f *File) misfits(e Entry) bool {
	switch t := f.CodeType(); {
	case len(e.Shape) == 0 || e.Rows() > math.MaxInt32:
		return true
	case e.Whole != nil:
		return int64(len(e.Whole)) != e.Bytes()
	case e.Codes != nil:
		return !quantblock.IsFloat(e.Type) || e.Columns()%t.BlockSize() != 0 ||
			len(e.Codes) != e.Rows()*t.RowBytes(e.Columns()) || len(e.Added)%e.Type.RowBytes(e.Columns()) != 0
	}
	return false
}
