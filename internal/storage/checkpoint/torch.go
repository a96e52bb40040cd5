package checkpoint

import (
	"archive/zip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/zenlm/zq/internal/base/mmap"
	"github.com/zenlm/zq/internal/storage/checkpoint/pickle"
)

// legacyMagic is the number that the first pickle of a legacy file holds, as its bytes.
const legacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"

// extent is where a storage lies in its file.
type extent struct{ start, size int64 }

// readTorch returns the tensors of a file from torch.save by name, without their Data.
func readTorch(name string, file io.ReaderAt, size int64) (map[string]*Tensor, error) {
	start := make([]byte, min(size, 64))
	if _, err := io.ReadFull(io.NewSectionReader(file, 0, size), start); err != nil {
		return nil, fmt.Errorf("reading the start of %s: %w", name, err)
	}
	if err := mmap.CheckNotStandIn(name, start, size); err != nil {
		return nil, err
	}
	read := readLegacy
	if strings.HasPrefix(string(start), "PK") {
		read = readArchive
	}
	root, extents, err := read(file, size)
	var tensors map[string]*Tensor
	if err == nil {
		tensors, err = placeTensors(name, file, root, extents)
	}
	switch {
	case errors.Is(err, pickle.ErrForbidden):
		return nil, fmt.Errorf("%s is refused, and nothing in it was run: %w: "+
			"if you trust the file, save only the model's state_dict(), or as safetensors", name, err)
	case err != nil:
		return nil, fmt.Errorf("%s is not a whole file of weights from torch.save (%w): download or save it again",
			name, err)
	}
	return tensors, nil
}

// readArchive reads the zip form, in which FOLDER/data.pkl is the pickle and FOLDER/data/KEY a storage.
func readArchive(file io.ReaderAt, size int64) (any, map[string]extent, error) {
	archive, err := zip.NewReader(file, size)
	if err != nil {
		return nil, nil, err
	}
	entries := map[string]*zip.File{}
	for _, entry := range archive.File {
		_, name, _ := strings.Cut(entry.Name, "/")
		entries[name] = entry
	}
	locate := func(name string) (extent, error) {
		entry := entries[name]
		if entry == nil {
			return extent{}, fmt.Errorf("it has no entry %.80q", name)
		}
		start, err := entry.DataOffset()
		if err == nil && (entry.Method != zip.Store || start < 0 || start > size ||
			entry.UncompressedSize64 > uint64(size-start)) {
			err = fmt.Errorf("its entry %.80q is compressed or cut short", name)
		}
		return extent{start, int64(entry.UncompressedSize64)}, err
	}
	if order, err := locate("byteorder"); err == nil && order.size != int64(len("little")) {
		return nil, nil, errors.New("it is big-endian")
	}
	at, err := locate("data.pkl")
	if err != nil {
		return nil, nil, err
	}
	r, extents := pickle.NewReader(io.NewSectionReader(file, at.start, at.size)), map[string]extent{}
	root, err := r.Next()
	for _, key := range slices.Sorted(maps.Keys(r.Storages)) {
		if err == nil {
			extents[key], err = locate(path.Join("data", key))
		}
	}
	return root, extents, err
}

// readLegacy reads five pickles: a magic number, a version, facts on the system, the
// object, and the keys of the storages that follow, each after its number of values.
func readLegacy(file io.ReaderAt, size int64) (any, map[string]extent, error) {
	r := pickle.NewReader(io.NewSectionReader(file, 0, size))
	var values [5]any
	for i := range values {
		var err error
		values[i], err = r.Next()
		if err != nil {
			return nil, nil, err
		}
		if magic, _ := values[0].(string); magic != legacyMagic {
			return nil, nil, errors.New("it is some other pickle")
		}
	}
	system, _ := values[2].(pickle.Dict)
	keys, ok := values[4].(*pickle.List)
	if !ok || system["little_endian"] != true {
		return nil, nil, errors.New("it is big-endian, or lacks its list of storages")
	}
	extents, at := map[string]extent{}, r.Offset
	for _, item := range keys.Items {
		key, _ := item.(string)
		s := r.Storages[key]
		var count int64
		err := binary.Read(io.NewSectionReader(file, at, 8), binary.LittleEndian, &count)
		if err != nil || s == nil || count != s.Size || count > (size-at-8)/int64(valueBytes[s.DType]) {
			return nil, nil, fmt.Errorf("its storage %.80q is cut short or damaged", key)
		}
		extents[key] = extent{at + 8, count * int64(valueBytes[s.DType])}
		at += 8 + extents[key].size
	}
	return values[3], extents, nil
}

// stateKeys are the keys under which training programs keep a state dict.
var stateKeys = []string{"state_dict", "model_state_dict", "model", "module"}

func placeTensors(name string, file io.ReaderAt, root any, extents map[string]extent) (map[string]*Tensor, error) {
	dict, _ := root.(pickle.Dict)
	for _, key := range stateKeys {
		if inner, ok := dict[key].(pickle.Dict); ok {
			dict = inner
		}
	}
	tensors := map[string]*Tensor{}
	for _, key := range slices.Sorted(maps.Keys(dict)) {
		view, ok := dict[key].(*pickle.Tensor)
		if !ok {
			continue
		}
		t := &Tensor{Name: key, DType: view.DType, Path: name}
		if !t.place(file, view, extents[view.Storage.Key]) {
			return nil, fmt.Errorf("tensor %.120q reaches outside its storage", key)
		}
		tensors[key] = t
	}
	if len(tensors) == 0 {
		return nil, errors.New("it holds no dictionary of tensors")
	}
	return tensors, nil
}

// place gives t a view's shape and bytes, and reports whether those are within the storage.
func (t *Tensor) place(file io.ReaderAt, view *pickle.Tensor, storage extent) bool {
	size := int64(valueBytes[t.DType])
	room, last, elements, contiguous := storage.size/size, view.Offset, int64(1), true
	t.Shape, t.Strides = make([]int, len(view.Shape)), make([]int, len(view.Shape))
	for i, length := range slices.Backward(view.Shape) {
		if length > maxElements/max(elements, 1) || length > 1 && view.Strides[i] > (room-last)/(length-1) {
			return false
		}
		contiguous = contiguous && (length <= 1 || view.Strides[i] == elements)
		t.Shape[i], t.Strides[i], elements = int(length), int(view.Strides[i]), elements*length
		last += max(length-1, 0) * view.Strides[i]
	}
	if contiguous || elements == 0 {
		t.Strides = nil
	}
	if elements == 0 {
		t.Section = io.NewSectionReader(file, 0, 0)
		return true
	}
	t.Section = io.NewSectionReader(file, storage.start+view.Offset*size, (last+1-view.Offset)*size)
	return last < room
}
