package gguf

import (
	"encoding/binary"
	"errors"
	"fmt"
)

const (
	maxKeys       = 1 << 16
	maxTensors    = 1 << 20
	maxItems      = 1 << 26 // in all arrays together
	maxDepth      = 8
	maxNameLength = 1<<16 - 1
	maxHeader     = 1 << 30
)

// valueKind is the stored type of a metadata value.
type valueKind = uint32

const (
	kindUint8 valueKind = iota
	kindInt8
	kindUint16
	kindInt16
	kindUint32
	kindInt32
	kindFloat32
	kindBool
	kindString
	kindArray
	kindUint64
	kindInt64
	kindFloat64
)

var order = binary.LittleEndian

var errCutShort = errors.New("the file ends early, so it is cut short or damaged: download it again")

// decoder walks a header. After its first error every read gives zero.
type decoder struct {
	data  []byte
	at    int
	items uint64 // array items so far
	err   error
}

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}

// fits checks that count things of size bytes each lie within the file.
func (d *decoder) fits(count uint64, size int) bool {
	switch {
	case count > uint64((len(d.data)-d.at)/size):
		d.fail(errCutShort)
	case count > uint64((maxHeader-d.at)/size):
		d.fail(fmt.Errorf("the header is longer than the limit of %d bytes", maxHeader))
	}
	return d.err == nil
}

func (d *decoder) take(count uint64, size int) []byte {
	if !d.fits(count, size) {
		return nil
	}
	start := d.at
	d.at += int(count) * size
	return d.data[start:d.at]
}

func (d *decoder) uint32() uint32 {
	b := d.take(1, 4)
	if d.err == nil {
		return order.Uint32(b)
	}
	return 0
}

func (d *decoder) uint64() uint64 {
	b := d.take(1, 8)
	if d.err == nil {
		return order.Uint64(b)
	}
	return 0
}

func (d *decoder) text() []byte { return d.take(d.uint64(), 1) }

func (d *decoder) name() string {
	name := d.text()
	if len(name) == 0 || len(name) > maxNameLength {
		d.fail(fmt.Errorf("a name of %d bytes is outside the limits of 1 and %d", len(name), maxNameLength))
		return ""
	}
	return string(name)
}

// value reads one value, or with many an array's count items as a slice. depth
// is the number of arrays around it.
func (d *decoder) value(kind valueKind, many bool, count uint64, depth int) any {
	switch kind {
	case kindUint8:
		return fixed[uint8](d, many, count)
	case kindInt8:
		return fixed[int8](d, many, count)
	case kindUint16:
		return fixed[uint16](d, many, count)
	case kindInt16:
		return fixed[int16](d, many, count)
	case kindUint32:
		return fixed[uint32](d, many, count)
	case kindInt32:
		return fixed[int32](d, many, count)
	case kindUint64:
		return fixed[uint64](d, many, count)
	case kindInt64:
		return fixed[int64](d, many, count)
	case kindFloat32:
		return fixed[float32](d, many, count)
	case kindFloat64:
		return fixed[float64](d, many, count)
	case kindBool:
		return fixed[bool](d, many, count)
	case kindString:
		if many {
			return d.strings(count)
		}
		return string(d.text())
	case kindArray:
		if !many {
			return d.array(depth + 1)
		}
		arrays := []any{}
		for i := uint64(0); i < count && d.err == nil; i++ {
			arrays = append(arrays, d.array(depth+1))
		}
		return arrays
	}
	d.fail(fmt.Errorf("value type %d is unknown, so the file is damaged", kind))
	return nil
}

func (d *decoder) array(depth int) any {
	if depth > maxDepth {
		d.fail(fmt.Errorf("arrays are nested deeper than the limit of %d", maxDepth))
	}
	kind, count := d.uint32(), d.uint64()
	if !d.fits(count, 1) {
		return nil
	}
	d.items += count
	if d.items > maxItems {
		d.fail(fmt.Errorf("arrays hold more than the limit of %d items", maxItems))
		return nil
	}
	return d.value(kind, true, count, depth)
}

func fixed[T any](d *decoder, many bool, count uint64) any {
	var zero T
	data := d.take(count, binary.Size(zero))
	if d.err != nil {
		return nil
	}
	values := make([]T, count)
	if _, err := binary.Decode(data, order, values); err != nil {
		d.fail(err)
	}
	if many {
		return values
	}
	return values[0]
}

// strings checks every length before it allocates, then cuts the items out of
// one copy: a vocabulary has hundreds of thousands.
func (d *decoder) strings(count uint64) []string {
	start := d.at
	for i := uint64(0); i < count && d.err == nil; i++ {
		d.text()
	}
	if d.err != nil {
		return nil
	}
	all := string(d.data[start:d.at])
	values := make([]string, count)
	at := 0
	for i := range values {
		end := at + 8 + int(order.Uint64(d.data[start+at:]))
		values[i], at = all[at+8:end], end
	}
	return values
}

// encoder builds a header, within the same limits as the decoder.
type encoder struct {
	data  []byte
	items int
}

func (e *encoder) uint32(v uint32) { e.data = order.AppendUint32(e.data, v) }

func (e *encoder) uint64(v uint64) { e.data = order.AppendUint64(e.data, v) }

func (e *encoder) text(s string) {
	e.uint64(uint64(len(s)))
	e.data = append(e.data, s...)
}

// value writes a value's type and then the value.
func (e *encoder) value(value any) error {
	kind, count, ok := describe(value)
	if !ok {
		return fmt.Errorf("GGUF has no type for a Go %T", value)
	}
	if count >= 0 {
		e.uint32(kindArray)
		return e.array(value, 1)
	}
	e.uint32(kind)
	return e.content(value, 0)
}

func (e *encoder) array(value any, depth int) error {
	kind, count, ok := describe(value)
	if !ok || count < 0 {
		return fmt.Errorf("an array of arrays cannot hold a Go %T", value)
	}
	if depth > maxDepth {
		return fmt.Errorf("arrays are nested deeper than the limit of %d", maxDepth)
	}
	e.items += count
	if e.items > maxItems {
		return fmt.Errorf("arrays hold more than the limit of %d items", maxItems)
	}
	e.uint32(kind)
	e.uint64(uint64(count))
	return e.content(value, depth)
}

func (e *encoder) content(value any, depth int) (err error) {
	switch v := value.(type) {
	case string:
		e.text(v)
	case []string:
		for _, s := range v {
			e.text(s)
		}
	case []any:
		for _, item := range v {
			if err := e.array(item, depth+1); err != nil {
				return err
			}
		}
	default:
		e.data, err = binary.Append(e.data, order, value)
	}
	return err
}

// describe returns the kind of a scalar and -1, or that of a slice's items and their count.
func describe(value any) (kind valueKind, count int, ok bool) {
	if arrays, ok := value.([]any); ok {
		return kindArray, len(arrays), true
	}
	for kind, match := range matchers {
		if match == nil {
			continue
		}
		if count, ok := match(value); ok {
			return valueKind(kind), count, true
		}
	}
	return 0, 0, false
}

var matchers = [...]func(any) (int, bool){
	kindUint8: matches[uint8], kindInt8: matches[int8],
	kindUint16: matches[uint16], kindInt16: matches[int16],
	kindUint32: matches[uint32], kindInt32: matches[int32],
	kindUint64: matches[uint64], kindInt64: matches[int64],
	kindFloat32: matches[float32], kindFloat64: matches[float64],
	kindBool: matches[bool], kindString: matches[string],
}

func matches[T any](value any) (count int, ok bool) {
	if slice, ok := value.([]T); ok {
		return len(slice), true
	}
	_, ok = value.(T)
	return -1, ok
}
