// Package wasm writes a WebAssembly module of functions that work on an imported memory. Code is built
// as nested expressions.
package wasm

import (
	"encoding/binary"
	"slices"
)

// Code is the instructions of one expression.
type Code []byte

// Type is a value type.
type Type byte

// The types that kernels use.
const (
	Integer Type = 0x7f
	Float   Type = 0x7d
	Vector  Type = 0x7b
)

// Bytes is the size of a Vector, and Lanes its number of 32-bit values.
const (
	Bytes = 16
	Lanes = 4
)

// Local is a variable. As an operand, it is the code that reads it.
type Local = Code

// Function is one under construction.
type Function struct {
	parameters int
	locals     []Type
	body       Code
}

func (f *Function) declare(t Type) Local {
	f.locals = append(f.locals, t)
	return Code(binary.AppendUvarint([]byte{localGet}, uint64(len(f.locals)-1)))
}

// Let returns a new variable that holds a value.
func (f *Function) Let(t Type, value Code) Local {
	local := f.declare(t)
	f.Set(local, value)
	return local
}

// Set assigns to a variable.
func (f *Function) Set(local Local, value Code) { f.Do(value, Code{localSet}, local[1:]) }

// Do appends statements, or the function's result.
func (f *Function) Do(code ...Code) { f.body = append(f.body, slices.Concat(code...)...) }

// Advance adds some bytes to pointers.
func (f *Function) Advance(bytes int, pointers ...Local) {
	for _, p := range pointers {
		f.Set(p, Plus(p, Int(bytes)))
	}
}

// Loop runs body count/step times, which must be whole and at least 1.
func (f *Function) Loop(count Code, step int, body func()) {
	left := f.Let(Integer, count)
	f.Do(Code{loop, noResult})
	body()
	f.Advance(-step, left)
	f.Do(left, Code{branchIf, 0, end})
}

// Module is a set of exported functions. Those with the same code are stored once.
type Module struct {
	types, bodies, exports []Code
	typeOf                 []Code // for each body
}

// Function adds one. body gets its parameters.
func (m *Module) Function(name string, parameters, results []Type, body func(*Function, []Local)) {
	f := &Function{parameters: len(parameters)}
	var arguments []Local
	for _, t := range parameters {
		arguments = append(arguments, f.declare(t))
	}
	body(f, arguments)
	var locals []Code
	for _, t := range f.locals[f.parameters:] {
		locals = append(locals, Code{1, byte(t)})
	}
	signature := intern(&m.types, slices.Concat(Code{functionType}, sized(parameters), sized(results)))
	index := intern(&m.bodies, sized(slices.Concat(list(locals), f.body, Code{end})))
	if index == len(m.typeOf) {
		m.typeOf = append(m.typeOf, unsigned(signature))
	}
	m.exports = append(m.exports, slices.Concat(sized([]byte(name)), Code{functionKind}, unsigned(index)))
}

// Binary returns the module, which imports its memory as "go" "mem".
func (m *Module) Binary() []byte {
	section := func(id byte, items []Code) Code { return append(Code{id}, sized(list(items))...) }
	memory := slices.Concat(sized([]byte("go")), sized([]byte("mem")), Code{memoryKind, 0, 0})
	return slices.Concat(Code("\x00asm\x01\x00\x00\x00"),
		section(1, m.types), section(2, []Code{memory}), section(3, m.typeOf),
		section(7, m.exports), section(10, m.bodies))
}

func intern(all *[]Code, item Code) int {
	index := slices.IndexFunc(*all, func(other Code) bool { return slices.Equal(other, item) })
	if index < 0 {
		index, *all = len(*all), append(*all, item)
	}
	return index
}

func unsigned(n int) Code { return binary.AppendUvarint(nil, uint64(n)) }

func list(items []Code) Code { return append(unsigned(len(items)), slices.Concat(items...)...) }

func sized[T ~byte](items []T) Code {
	code := unsigned(len(items))
	for _, item := range items {
		code = append(code, byte(item))
	}
	return code
}
