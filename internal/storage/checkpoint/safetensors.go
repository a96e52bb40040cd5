package checkpoint

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/zenlm/zq/internal/base/mmap"
)

const (
	maxHeader     = 100_000_000 // the format's own limit
	maxDimensions = 16
)

type headerEntry struct {
	DType   string  `json:"dtype"`
	Shape   []int   `json:"shape"`
	Offsets []int64 `json:"data_offsets"`
}

// readSafetensors returns a file's tensors by name, without their Data.
func readSafetensors(path string, file io.ReaderAt, size int64) (map[string]*Tensor, error) {
	header, err := readHeader(path, file, size)
	if err != nil {
		return nil, err
	}
	var entries map[string]json.RawMessage
	if err := json.Unmarshal(header, &entries); err != nil {
		return nil, fmt.Errorf("%s has a damaged header (%w): download it again", path, err)
	}
	delete(entries, "__metadata__")
	start := 8 + int64(len(header))
	tensors := make(map[string]*Tensor, len(entries))
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		var e headerEntry
		err := json.Unmarshal(entries[name], &e)
		if err == nil {
			err = e.check()
		}
		if err != nil {
			return nil, fmt.Errorf("%s has a damaged entry for tensor %.120q (%w): download it again", path, name, err)
		}
		if e.Offsets[1] > size-start {
			return nil, fmt.Errorf("%s is cut short: its %d bytes end before tensor %.120q does: download it again",
				path, size, name)
		}
		section := io.NewSectionReader(file, start+e.Offsets[0], e.Offsets[1]-e.Offsets[0])
		tensors[name] = &Tensor{Name: name, DType: e.DType, Shape: e.Shape, Path: path, Section: section}
	}
	if err := checkOverlap(path, tensors); err != nil {
		return nil, err
	}
	return tensors, nil
}

func readHeader(path string, file io.ReaderAt, size int64) ([]byte, error) {
	read := func(at, count int64) ([]byte, error) {
		data := make([]byte, count)
		if _, err := io.ReadFull(io.NewSectionReader(file, at, count), data); err != nil {
			return nil, fmt.Errorf("reading the header of %s: %w", path, err)
		}
		return data, nil
	}
	start, err := read(0, min(size, 64))
	if err != nil {
		return nil, err
	}
	if err := mmap.CheckNotStandIn(path, start, size); err != nil {
		return nil, err
	}
	if len(start) > 8 {
		length := binary.LittleEndian.Uint64(start)
		switch {
		case !bytes.HasPrefix(bytes.TrimSpace(start[8:]), []byte("{")):
			return nil, fmt.Errorf("%s is not a safetensors file (it starts with %q): download it again",
				path, start[:8])
		case length > maxHeader:
			return nil, fmt.Errorf("%s claims a header of %d bytes, past the limit of %d: download it again",
				path, length, maxHeader)
		case int64(length) <= size-8:
			return read(8, int64(length))
		}
	}
	return nil, fmt.Errorf("%s is cut short: its %d bytes end within the header: download it again", path, size)
}

// check leaves alone the size of a tensor whose type zq does not read: such a
// tensor is either a buffer that is skipped, or is refused by name.
func (e *headerEntry) check() error {
	if len(e.Offsets) != 2 || e.Offsets[0] < 0 || e.Offsets[1] < e.Offsets[0] {
		return errors.New("data_offsets is no range")
	}
	if len(e.Shape) > maxDimensions {
		return fmt.Errorf("%d dimensions are past the limit of %d", len(e.Shape), maxDimensions)
	}
	elements := int64(1)
	for _, size := range e.Shape {
		if size < 0 || int64(size) > maxElements/max(elements, 1) {
			return fmt.Errorf("shape %v is impossible", e.Shape)
		}
		elements *= int64(size)
	}
	stored := e.Offsets[1] - e.Offsets[0]
	if size, ok := valueBytes[e.DType]; ok && elements*int64(size) != stored {
		return fmt.Errorf("%d bytes do not fit shape %v in %v", stored, e.Shape, e.DType)
	}
	return nil
}

func checkOverlap(path string, tensors map[string]*Tensor) error {
	sorted := slices.SortedFunc(maps.Values(tensors), func(a, b *Tensor) int {
		startA, _ := a.span()
		startB, _ := b.span()
		bySize := cmp.Compare(a.Section.Size(), b.Section.Size())
		return cmp.Or(cmp.Compare(startA, startB), bySize, cmp.Compare(a.Name, b.Name))
	})
	for i := 1; i < len(sorted); i++ {
		_, end := sorted[i-1].span()
		if start, _ := sorted[i].span(); start < end {
			return fmt.Errorf("%s is damaged: tensors %.120q and %.120q overlap: download it again",
				path, sorted[i-1].Name, sorted[i].Name)
		}
	}
	return nil
}
