// Package pickle reads the pickles that torch.save writes, and runs nothing. It knows a short list of Python's names,
// and what each would build; any other is refused.
package pickle

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
)

// MaxBytes limits one pickle, which describes tensors but does not hold them.
const MaxBytes = 32 << 20

// Dict is a Python dictionary, without the entries whose keys are not strings.
type Dict map[string]any

// List is a Python list. A tuple is a []any.
type List struct{ Items []any }

// The other values are nil, bool, int64, float64, string, *Tensor, and some of this
// package's own that mean nothing outside it.

// ErrForbidden is wrapped by the error for a pickle that would call something unknown.
var ErrForbidden = errors.New("is not among the functions that rebuild tensors")

// Reader reads pickles one after another.
type Reader struct {
	in *bufio.Reader
	// Offset is the number of bytes taken so far.
	Offset int64
	// Storages has those that the pickles named, by key.
	Storages map[string]*Storage

	start int64 // of the current pickle
	stack []any
	marks []int
	memo  map[uint64]any
	err   error
}

// NewReader returns a Reader at the start of in.
func NewReader(in io.Reader) *Reader {
	return &Reader{in: bufio.NewReaderSize(in, 64<<10), Storages: map[string]*Storage{}}
}

// Next returns the value of the next pickle.
func (r *Reader) Next() (any, error) {
	r.start, r.stack, r.marks, r.memo = r.Offset, nil, nil, map[uint64]any{}
	for r.err == nil {
		if code := byte(r.number(1)); code == '.' {
			return r.pop(), r.err
		} else if r.err == nil && !r.constant(code) {
			r.operate(code)
		}
	}
	return nil, r.err
}

func (r *Reader) failf(format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf(format, args...)
	}
}

// take returns the next bytes. It allocates only as they arrive.
func (r *Reader) take(count uint64) string {
	if count > uint64(MaxBytes-(r.Offset-r.start)) {
		r.failf("its pickle is longer than the limit of %d bytes", MaxBytes)
	}
	var text strings.Builder
	for r.err == nil && uint64(text.Len()) < count {
		part, err := r.in.Peek(min(int(count)-text.Len(), r.in.Size()))
		if errors.Is(err, io.EOF) {
			r.failf("it ends within its pickle")
		} else if err != nil {
			r.err = err
		}
		text.Write(part)
		taken, _ := r.in.Discard(len(part)) // they are in the buffer
		r.Offset += int64(taken)
	}
	return text.String()
}

// number reads a little-endian one of at most 8 bytes.
func (r *Reader) number(size uint64) uint64 {
	var data [8]byte
	copy(data[:], r.take(size))
	return binary.LittleEndian.Uint64(data[:])
}

func (r *Reader) line() string {
	var text []byte
	for c := byte(r.number(1)); c != '\n' && r.err == nil; c = byte(r.number(1)) {
		text = append(text, c)
	}
	return string(text)
}

func (r *Reader) push(value any) { r.stack = append(r.stack, value) }

// popFrom removes and returns the values from one on, which may not lie below the last mark.
func (r *Reader) popFrom(first int) []any {
	if first < 0 || len(r.marks) > 0 && first < r.marks[len(r.marks)-1] {
		r.failf("its pickle takes more values than it gave")
		return make([]any, len(r.stack)-first)
	}
	values := slices.Clone(r.stack[first:])
	r.stack = r.stack[:first]
	return values
}

func (r *Reader) popLast(count int) []any { return r.popFrom(len(r.stack) - count) }

func (r *Reader) pop() any { return r.popLast(1)[0] }

func (r *Reader) top() any {
	value := r.pop()
	r.push(value)
	return value
}

func (r *Reader) popMarked() []any {
	if len(r.marks) == 0 {
		r.failf("its pickle lacks a mark")
		return nil
	}
	values := r.popFrom(r.marks[len(r.marks)-1])
	r.marks = r.marks[:len(r.marks)-1]
	return values
}

// textLengths has the size of the length that follows each opcode for a string or bytes.
var textLengths = map[byte]uint64{'U': 1, 'C': 1, 0x8c: 1, 'T': 4, 'B': 4, 'X': 4, 0x8d: 8, 0x8e: 8}

// constant handles an opcode that only adds a value, and reports whether it was one.
func (r *Reader) constant(code byte) bool {
	switch code {
	case 'N': // NONE
		r.push(nil)
	case 0x88, 0x89: // NEWTRUE, NEWFALSE
		r.push(code == 0x88)
	case 'K': // BININT1
		r.push(int64(r.number(1)))
	case 'M': // BININT2
		r.push(int64(r.number(2)))
	case 'J': // BININT
		r.push(int64(int32(r.number(4))))
	case 0x8a: // LONG1
		if size := r.number(1); size > 8 { // too large to be a size, so its bytes will do
			r.push(r.take(size))
		} else {
			r.push(int64(r.number(size)<<(64-8*size)) >> (64 - 8*size))
		}
	case 'G': // BINFLOAT
		r.push(math.Float64frombits(binary.BigEndian.Uint64(binary.LittleEndian.AppendUint64(nil, r.number(8)))))
	case '}': // EMPTY_DICT
		r.push(Dict{})
	case ']': // EMPTY_LIST
		r.push(&List{})
	case ')': // EMPTY_TUPLE
		r.push([]any{})
	default:
		size, isText := textLengths[code]
		if isText {
			r.push(r.take(r.number(size)))
		}
		return isText
	}
	return true
}

func (r *Reader) operate(code byte) {
	switch code {
	case 0x80: // PROTO
		r.take(1)
	case 0x95: // FRAME
		r.take(8)
	case '(': // MARK
		r.marks = append(r.marks, len(r.stack))
	case 't': // TUPLE
		r.push(r.popMarked())
	case 0x85, 0x86, 0x87: // TUPLE1 to TUPLE3
		r.push(r.popLast(int(code - 0x84)))
	case 'a': // APPEND
		r.extend(r.popLast(1))
	case 'e': // APPENDS
		r.extend(r.popMarked())
	case 's': // SETITEM
		r.update(r.popLast(2))
	case 'u': // SETITEMS
		r.update(r.popMarked())
	case 'q': // BINPUT
		r.memo[r.number(1)] = r.top()
	case 'r': // LONG_BINPUT
		r.memo[r.number(4)] = r.top()
	case 0x94: // MEMOIZE
		r.memo[uint64(len(r.memo))] = r.top()
	case 'h': // BINGET
		r.push(r.memo[r.number(1)])
	case 'j': // LONG_BINGET
		r.push(r.memo[r.number(4)])
	case 'c', 'i': // GLOBAL, and INST, which no known name is ever used with
		r.push(r.lookUp(r.line(), r.line()))
		if code == 'i' {
			r.failf("its pickle makes an instance of a class")
		}
	case 0x93: // STACK_GLOBAL
		names := r.popLast(2)
		module, _ := names[0].(string)
		name, _ := names[1].(string)
		r.push(r.lookUp(module, name))
	case 'R': // REDUCE
		call := r.popLast(2)
		r.push(r.build(call[0], call[1]))
	case 'b': // BUILD, whose attributes are no weights
		r.pop()
	case 'Q': // BINPERSID
		r.push(r.storage(r.pop()))
	default:
		r.failf("its pickle has the opcode %#x, which no dictionary of tensors needs", code)
	}
}

func (r *Reader) extend(items []any) {
	if list, ok := r.top().(*List); ok {
		list.Items = append(list.Items, items...)
	} else {
		r.failf("its pickle appends to what is no list")
	}
}

func (r *Reader) update(pairs []any) {
	dict, ok := r.top().(Dict)
	if !ok || len(pairs)%2 != 0 {
		r.failf("its pickle sets an item of what is no dictionary")
		return
	}
	for pair := range slices.Chunk(pairs, 2) {
		if key, ok := pair[0].(string); ok {
			dict[key] = pair[1]
		}
	}
}
