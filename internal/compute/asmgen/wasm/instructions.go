package wasm

import (
	"encoding/binary"
	"math"
	"slices"
)

// The opcodes are those of the WebAssembly 2.0 specification.
const (
	loop         = 0x03
	end          = 0x0b
	branchIf     = 0x0d
	localGet     = 0x20
	localSet     = 0x21
	noResult     = 0x40
	functionType = 0x60
	functionKind = 0
	memoryKind   = 2
)

// Op applies an instruction to its operands.
type Op func(operands ...Code) Code

func op(code Code) Op {
	return func(operands ...Code) Code { return append(slices.Concat(operands...), code...) }
}

func simd(number int, immediates ...byte) Code {
	return slices.Concat(Code{0xfd}, unsigned(number), immediates)
}

// Instructions on scalars.
var (
	Plus  = op(Code{0x6a})
	Times = op(Code{0x6c})
)

// Instructions on vectors. Those without a size take 32-bit lanes, and those with an F floats.
var (
	Swizzle       = op(simd(0x0e))
	SplatFloat    = op(simd(0x13))
	FirstInteger  = op(simd(0x1b, 0))
	FirstFloat    = op(simd(0x1f, 0))
	And           = op(simd(0x4e))
	Or            = op(simd(0x50))
	NarrowTo8     = op(simd(0x65))
	NarrowTo16    = op(simd(0x85))
	ExtendTo16    = op(simd(0x87))
	ShiftLeft16   = op(simd(0x8b))
	ShiftSigned16 = op(simd(0x8c))
	ShiftRight16  = op(simd(0x8d))
	Subtract16    = op(simd(0x91))
	ExtendTo32    = op(simd(0xa7))
	ShiftLeft     = op(simd(0xab))
	ShiftRight    = op(simd(0xad))
	Add           = op(simd(0xae))
	Subtract      = op(simd(0xb1))
	Multiply      = op(simd(0xb5))
	Max           = op(simd(0xb8))
	// Dot adds each two neighbouring products of signed 16-bit lanes.
	Dot       = op(simd(0xba))
	FAbsolute = op(simd(0xe0))
	FAdd      = op(simd(0xe4))
	FSubtract = op(simd(0xe5))
	FMultiply = op(simd(0xe6))
	FDivide   = op(simd(0xe7))
	// FMin and FMax give their first operand if either is NaN.
	FMin    = op(simd(0xea))
	FMax    = op(simd(0xeb))
	ToFloat = op(simd(0xfa))
)

// Access reads or writes memory, some bytes past an address.
type Access func(address Code, offset int, value ...Code) Code

func access(code Code) Access {
	return func(address Code, offset int, value ...Code) Code {
		return slices.Concat(address, slices.Concat(value...), code, Code{0}, unsigned(offset))
	}
}

// The loads and stores. LoadBytes widens eight unsigned bytes, and LoadInt16 four int16 values.
var (
	Load       = access(simd(0x00))
	LoadBytes  = access(simd(0x02))
	LoadInt16  = access(simd(0x03))
	LoadSplat  = access(simd(0x09))
	LoadLane   = access(simd(0x5c))
	Store      = access(simd(0x0b))
	StoreWord  = access(Code{0x36})
	StoreInt16 = access(Code{0x3b})
)

// Int is a constant Integer.
func Int(n int) Code {
	code := Code{0x41}
	for ; n < -64 || n > 63; n >>= 7 {
		code = append(code, byte(n)|0x80)
	}
	return append(code, byte(n)&0x7f)
}

// Table is a constant Vector of up to 16 bytes.
func Table(bytes []byte) Code {
	return simd(0x0c, slices.Concat(bytes, make([]byte, Bytes-len(bytes)))...)
}

// Words is a constant Vector of equal lanes.
func Words(word uint32) Code {
	return Table(slices.Repeat(binary.LittleEndian.AppendUint32(nil, word), Lanes))
}

// Floats is Words for a float.
func Floats(v float32) Code { return Words(math.Float32bits(v)) }

// Exchange swaps each lane of v with the one whose number differs by the bits of flip.
func Exchange(v Local, flip int) Code {
	var order []byte
	for i := range Bytes {
		order = append(order, byte(i^flip*4))
	}
	return op(simd(0x0d, order...))(v, v)
}

// Fold returns a variable each of whose lanes combines all those of v.
func (f *Function) Fold(combine Op, v Code) Local {
	all := f.Let(Vector, v)
	f.Set(all, combine(all, Exchange(all, 2)))
	f.Set(all, combine(all, Exchange(all, 1)))
	return all
}
