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
	"math"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/mapped"
)

const (
	maxHeader     = 100_000_000 // the format's own limit
	maxDimensions = 16
)

var floatTypes = map[string]gguf.Type{"F32": gguf.F32, "F16": gguf.F16, "BF16": gguf.BF16}

// Tensor is one stored tensor.
type Tensor struct {
	Name string
	// DType is spelled as in the header, such as "BF16".
	DType string
	// Shape is in PyTorch's order.
	Shape []int
	// Path names the file that holds the tensor.
	Path string
	// Data is the mapped bytes, or nil if the file is remote.
	Data []byte
	// Section reads the same bytes, wherever the file is.
	Section *io.SectionReader
}

// Type returns the tensor's type, or an error if it is not one that zq reads.
func (t *Tensor) Type() (gguf.Type, error) {
	kind, ok := floatTypes[t.DType]
	if !ok {
		return 0, fmt.Errorf("%s: tensor %q is stored as %.20q: zq reads F32, F16 and BF16, so save the model in one of those", t.Path, t.Name, t.DType)
	}
	return kind, nil
}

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
		if err = cmp.Or(err, e.check()); err != nil {
			return nil, fmt.Errorf("%s has a damaged entry for tensor %.120q (%w): download it again", path, name, err)
		}
		if e.Offsets[1] > size-start {
			return nil, fmt.Errorf("%s is cut short: its %d bytes end before tensor %.120q does: download it again", path, size, name)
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
	if err := mapped.CheckNotStandIn(path, start, size); err != nil {
		return nil, err
	}
	if len(start) > 8 {
		length := binary.LittleEndian.Uint64(start)
		switch {
		case !bytes.HasPrefix(bytes.TrimSpace(start[8:]), []byte("{")):
			return nil, fmt.Errorf("%s is not a safetensors file (it starts with %q): download it again", path, start[:8])
		case length > maxHeader:
			return nil, fmt.Errorf("%s claims a header of %d bytes, past the limit of %d: download it again", path, length, maxHeader)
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
		if size < 0 || int64(size) > math.MaxInt64/8/max(elements, 1) {
			return fmt.Errorf("shape %v is impossible", e.Shape)
		}
		elements *= int64(size)
	}
	stored := e.Offsets[1] - e.Offsets[0]
	if kind, ok := floatTypes[e.DType]; ok && elements*int64(kind.BlockBytes()) != stored {
		return fmt.Errorf("%d bytes do not fit shape %v in %v", stored, e.Shape, kind)
	}
	return nil
}

// span returns where the tensor starts and ends in its file.
func (t *Tensor) span() (start, end int64) {
	_, start, size := t.Section.Outer()
	return start, start + size
}

func checkOverlap(path string, tensors map[string]*Tensor) error {
	sorted := slices.SortedFunc(maps.Values(tensors), func(a, b *Tensor) int {
		startA, _ := a.span()
		startB, _ := b.span()
		return cmp.Or(cmp.Compare(startA, startB), cmp.Compare(a.Section.Size(), b.Section.Size()), cmp.Compare(a.Name, b.Name))
	})
	for i := 1; i < len(sorted); i++ {
		_, end := sorted[i-1].span()
		if start, _ := sorted[i].span(); start < end {
			return fmt.Errorf("%s is damaged: tensors %.120q and %.120q overlap: download it again", path, sorted[i-1].Name, sorted[i].Name)
		}
	}
	return nil
}
