package gguf

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"slices"
)

const (
	magic            = "GGUF"
	writtenVersion   = 3
	alignmentKey     = "general.alignment"
	defaultAlignment = 32
	maxAlignment     = 1 << 24
)

// contents is one parsed file. data[i] holds the bytes of tensors[i].
type contents struct {
	version int
	meta    *Metadata
	tensors []TensorInfo
	data    [][]byte
}

// parse reads the header of a whole file held in memory.
func parse(file []byte) (*contents, error) {
	d := &decoder{data: file}
	version, err := d.version()
	if err != nil {
		return nil, err
	}
	tensorCount, keyCount := d.uint64(), d.uint64()
	// The smallest key takes 14 bytes and the smallest tensor entry 25.
	if !d.fits(keyCount, 14) || !d.fits(tensorCount, 25) {
		return nil, fmt.Errorf("reading %d keys and %d tensors: %w", keyCount, tensorCount, d.err)
	}
	if err := checkCounts(int(keyCount), int(tensorCount)); err != nil {
		return nil, err
	}
	c := &contents{version: version}
	c.meta, err = d.metadata(int(keyCount))
	if err != nil {
		return nil, err
	}
	align, err := alignment(c.meta)
	if err != nil {
		return nil, err
	}
	var offsets []uint64
	c.tensors, offsets, err = d.tensors(int(tensorCount))
	if err != nil {
		return nil, err
	}
	// A file without tensor data may end before its padding.
	start := min(roundUp(int64(d.at), align), int64(len(file)))
	c.data, err = locate(c.tensors, offsets, file[start:], align)
	return c, err
}

func (d *decoder) version() (int, error) {
	start := d.take(4, 1)
	switch string(start) {
	case magic:
	case "lmgg", "fmgg", "tjgg":
		return 0, errors.New("it has the GGML format that came before GGUF: convert the original model again")
	default:
		if bytes.HasPrefix([]byte(magic), d.data) {
			return 0, errCutShort
		}
		return 0, fmt.Errorf("not a GGUF file: it starts with %q", d.data[:min(len(d.data), 8)])
	}
	version := d.uint32()
	switch swapped := bits.ReverseBytes32(version); {
	case d.err != nil:
		return 0, d.err
	case version == 2 || version == 3:
		return int(version), nil
	case version == 1:
		return 0, errors.New("GGUF version 1 is obsolete: convert the original model again")
	case swapped >= 1 && swapped <= 3:
		return 0, errors.New("it is a big-endian GGUF: use the little-endian edition of the model")
	}
	return 0, fmt.Errorf("GGUF version %d is unknown: zq reads versions 2 and 3", version)
}

func (d *decoder) metadata(count int) (*Metadata, error) {
	meta := &Metadata{}
	for i := range count {
		key := d.name()
		if d.err != nil {
			return nil, fmt.Errorf("key %d of %d: %w", i+1, count, d.err)
		}
		if _, twice := meta.Get(key); twice {
			return nil, fmt.Errorf("key %.80q appears twice", key)
		}
		meta.Set(key, d.value(d.uint32(), false, 1, 0))
		if d.err != nil {
			return nil, fmt.Errorf("key %.80q: %w", key, d.err)
		}
	}
	return meta, nil
}

func (d *decoder) tensors(count int) (tensors []TensorInfo, offsets []uint64, err error) {
	for i := range count {
		tensor := TensorInfo{Name: d.name()}
		dimensions := d.uint32()
		if dimensions > maxDimensions {
			return nil, nil, fmt.Errorf("tensor %.80q has %d dimensions; the limit is %d",
				tensor.Name, dimensions, maxDimensions)
		}
		for range dimensions {
			tensor.Shape = append(tensor.Shape, int(min(d.uint64(), math.MaxInt)))
		}
		tensor.Type = Type(d.uint32())
		offsets = append(offsets, d.uint64())
		if d.err != nil {
			return nil, nil, fmt.Errorf("tensor %d of %d: %w", i+1, count, d.err)
		}
		tensors = append(tensors, tensor)
	}
	return tensors, offsets, checkTensors(tensors)
}

// locate cuts each tensor out of the data section.
func locate(tensors []TensorInfo, offsets []uint64, section []byte, align int64) ([][]byte, error) {
	data := make([][]byte, len(tensors))
	var filled []int // the tensors that have any bytes
	for i, tensor := range tensors {
		start, size := offsets[i], uint64(tensor.Bytes())
		if start%uint64(align) != 0 {
			return nil, fmt.Errorf("tensor %.80q starts at offset %d, which is no multiple of the alignment %d",
				tensor.Name, start, align)
		}
		if start > uint64(len(section)) || size > uint64(len(section))-start {
			return nil, fmt.Errorf("tensor %.80q: %w", tensor.Name, errCutShort)
		}
		data[i] = section[start : start+size : start+size]
		if size > 0 {
			filled = append(filled, i)
		}
	}
	slices.SortStableFunc(filled, func(a, b int) int { return cmp.Compare(offsets[a], offsets[b]) })
	for n := 1; n < len(filled); n++ {
		if a, b := filled[n-1], filled[n]; offsets[a]+uint64(len(data[a])) > offsets[b] {
			return nil, fmt.Errorf("tensors %.80q and %.80q overlap, so the file is damaged",
				tensors[a].Name, tensors[b].Name)
		}
	}
	return data, nil
}

// plan is a file about to be written.
type plan struct {
	header []byte // with its padding
	align  int64
	size   int64
}

func newPlan(meta *Metadata, tensors []TensorInfo) (plan, error) {
	keys := meta.Keys()
	align, err := alignment(meta)
	err = cmp.Or(err, checkCounts(len(keys), len(tensors)), checkTensors(tensors))
	if err != nil {
		return plan{}, err
	}
	e := &encoder{data: []byte(magic)}
	e.uint32(writtenVersion)
	e.uint64(uint64(len(tensors)))
	e.uint64(uint64(len(keys)))
	for _, key := range keys {
		if err := checkName(key); err != nil {
			return plan{}, err
		}
		e.text(key)
		value, _ := meta.Get(key)
		if err := e.value(value); err != nil {
			return plan{}, fmt.Errorf("key %.80q: %w", key, err)
		}
	}
	var offset int64
	for _, tensor := range tensors {
		e.text(tensor.Name)
		e.uint32(uint32(len(tensor.Shape)))
		for _, size := range tensor.Shape {
			e.uint64(uint64(size))
		}
		e.uint32(uint32(tensor.Type))
		e.uint64(uint64(offset))
		if tensor.Bytes() > math.MaxInt64/2-offset {
			return plan{}, fmt.Errorf("tensor %.80q makes the file impossibly large", tensor.Name)
		}
		offset += roundUp(tensor.Bytes(), align)
	}
	length := int64(len(e.data))
	if length > maxHeader {
		return plan{}, fmt.Errorf("the header is longer than the limit of %d bytes", maxHeader)
	}
	header := append(e.data, make([]byte, roundUp(length, align)-length)...)
	return plan{header: header, align: align, size: int64(len(header)) + offset}, nil
}

func checkCounts(keys, tensors int) error {
	if keys > maxKeys || tensors > maxTensors {
		return fmt.Errorf("%d keys and %d tensors are past the limits of %d and %d", keys, tensors, maxKeys, maxTensors)
	}
	return nil
}

func checkName(name string) error {
	if name == "" || len(name) > maxNameLength {
		return fmt.Errorf("a name of %d bytes is outside the limits of 1 and %d", len(name), maxNameLength)
	}
	return nil
}

func checkTensors(tensors []TensorInfo) error {
	seen := make(map[string]bool, len(tensors))
	for _, tensor := range tensors {
		if err := cmp.Or(checkName(tensor.Name), tensor.check()); err != nil {
			return err
		}
		if seen[tensor.Name] {
			return fmt.Errorf("tensor %.80q appears twice", tensor.Name)
		}
		seen[tensor.Name] = true
	}
	return nil
}

func alignment(meta *Metadata) (int64, error) {
	value, ok := meta.Get(alignmentKey)
	if !ok {
		return defaultAlignment, nil
	}
	align, _ := value.(uint32)
	if bits.OnesCount32(align) != 1 || align > maxAlignment {
		return 0, fmt.Errorf("%s must be a uint32 power of two up to %d", alignmentKey, maxAlignment)
	}
	return int64(align), nil
}

func roundUp(n, align int64) int64 { return (n + align - 1) / align * align }
