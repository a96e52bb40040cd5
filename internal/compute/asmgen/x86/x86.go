// Package x86 hides the differences between AVX2 and AVX-512 from the kernel
// generators.
package x86

import (
	"fmt"
	"math"
	"os"
	"strings"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/gotypes"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Level is one instruction set.
type Level struct {
	Name      string // as in package simd
	Lanes     int    // float32s in a register
	Registers int
}

// The levels that kernels are generated for.
var (
	AVX2   = Level{"AVX2", 8, 16}
	AVX512 = Level{"AVX512", 16, 32}
	Levels = []Level{AVX2, AVX512}
)

// Bytes returns the size of a register.
func (l Level) Bytes() int { return 4 * l.Lanes }

// Kernel is a function being written. It hands out physical registers, because
// avo's allocator may give an AVX2 kernel the upper sixteen.
type Kernel struct {
	Level
	used, labels int
}

// Begin starts the function name+level and returns it with its full name.
func (l Level) Begin(name, signature string) (*Kernel, string) {
	name += l.Name
	TEXT(name, NOSPLIT, signature)
	Pragma("noescape")
	return &Kernel{Level: l}, name
}

// End finishes the function.
func (f *Kernel) End() {
	VZEROUPPER()
	RET()
}

// Vector returns a register that the function has not used yet.
func (f *Kernel) Vector() reg.VecPhysical {
	if f.used == f.Registers {
		panic("out of vector registers")
	}
	spec := reg.S256
	if f.Level == AVX512 {
		spec = reg.S512
	}
	f.used++
	return reg.Vector.Lookup(reg.Index(f.used-1), spec).(reg.VecPhysical)
}

// Left returns how many vector registers the function has not used.
func (f *Kernel) Left() int { return f.Registers - f.used }

// Vectors returns count unused registers.
func (f *Kernel) Vectors(count int) []reg.VecPhysical {
	vectors := make([]reg.VecPhysical, count)
	for i := range vectors {
		vectors[i] = f.Vector()
	}
	return vectors
}

// Integer loads a pointer or integer argument.
func Integer(name string) reg.Register { return Load(Param(name), GP64()) }

// Copy returns a new general register with the value of r.
func Copy(r Op) reg.GPVirtual {
	copied := GP64()
	MOVQ(r, copied)
	return copied
}

// At is the memory at base + offset.
func At(base reg.Register, offset int) Mem { return Mem{Base: base, Disp: offset} }

// Advance adds a constant to each pointer.
func Advance(bytes int, pointers ...reg.Register) {
	for _, p := range pointers {
		ADDQ(I32(bytes), p)
	}
}

// Broadcast fills a new register with a float32 argument.
func (f *Kernel) Broadcast(name string) reg.VecPhysical {
	v := f.Vector()
	VBROADCASTSS(slot(Param(name)), v)
	return v
}

// Result stores a register's lowest float32 as the result.
func Result(v reg.VecPhysical) { VMOVSS(v.AsX(), slot(ReturnIndex(0))) }

// slot addresses an argument or a result. avo's Load and Store would move a float with an
// SSE instruction, which among AVX instructions stalls the processor.
func slot(c gotypes.Component) Mem {
	basic, err := c.Resolve()
	if err != nil {
		panic(err)
	}
	return basic.Addr
}

// Label places a new label and returns a reference to it.
func (f *Kernel) Label() LabelRef {
	f.labels++
	name := fmt.Sprintf("loop%d", f.labels)
	Label(name)
	return LabelRef(name)
}

// Loop repeats body while counter, lowered by step each time, stays positive.
func (f *Kernel) Loop(counter reg.Register, step int, body func()) {
	top := f.Label()
	body()
	SUBQ(I32(step), counter)
	JG(top)
}

// Repeat loops over body a fixed number of times.
func (f *Kernel) Repeat(count int, body func()) { f.Loop(Copy(I32(count)), 1, body) }

// Zero clears registers.
func Zero(vectors ...reg.VecPhysical) {
	for _, v := range vectors {
		VXORPS(v, v, v)
	}
}

// LoadBF16 is VCVTPH2PS for bfloat16: it takes a source and a register.
func LoadBF16(operands ...Op) {
	VPMOVZXWD(operands...)
	VPSLLD(U8(16), operands[1], operands[1])
}

// DotPairs adds to each lane of sum the products of the two bfloat16 numbers in a's and b's.
func DotPairs(a, b, sum reg.VecPhysical) {
	// VDPBF16PS is EVEX.512.F3.0F38.W0 52 /r, which the assembler does not know.
	r, v, m := uint64(sum.PhysicalIndex()), uint64(a.PhysicalIndex()), uint64(b.PhysicalIndex())
	prefix := ^(r>>3&1<<7|m>>4<<6|m>>3&1<<5|r>>4<<4)&0xf0 | 0x02
	for _, code := range []uint64{0x62, prefix, ^v&15<<3 | 0x06, 0x40 | ^v>>4&1<<3, 0x52, 0xc0 | r&7<<3 | m&7} {
		Instruction(&ir.Instruction{Opcode: "BYTE", Operands: []Op{U8(code)}})
	}
}

// DotInt16 returns a DotPairs for 16-bit integers, which takes a register.
func (f *Kernel) DotInt16() func(a, b, sum reg.VecPhysical) {
	product := f.Vector()
	return func(a, b, sum reg.VecPhysical) {
		VPMADDWD(a, b, product)
		VPADDD(product, sum, sum)
	}
}

// Round rounds floats to the nearest integer, ties to even.
func (f *Kernel) Round(x, dst Op) {
	if f.Level == AVX512 {
		VRNDSCALEPS(U8(8), x, dst)
	} else {
		VROUNDPS(U8(8), x, dst)
	}
}

// Less marks the lanes where a < b, for Choose. AVX-512 marks them in K1, not in mask.
func (f *Kernel) Less(a, b, mask Op) {
	if f.Level == AVX512 {
		mask = reg.K1
	}
	VCMPPS(U8(1), b, a, mask)
}

// Choose copies src to the lanes of dst that Less marked.
func (f *Kernel) Choose(mask, src, dst Op) {
	if f.Level == AVX512 {
		VBLENDMPS(src, dst, reg.K1, dst)
	} else {
		VBLENDVPS(mask, src, dst, dst)
	}
}

// Reduce folds all lanes of v into its lowest with a three-operand instruction.
func (f *Kernel) Reduce(fold func(...Op), v, spare reg.VecPhysical) {
	if f.Level == AVX512 {
		VEXTRACTF32X8(U8(1), v, spare.AsY())
		fold(spare.AsY(), v.AsY(), v.AsY())
	}
	VEXTRACTF128(U8(1), v.AsY(), spare.AsX())
	fold(spare.AsX(), v.AsX(), v.AsX())
	FoldQuarters(fold, v.AsX(), spare.AsX())
}

// FoldQuarters folds each run of four 32-bit lanes into all four.
func FoldQuarters(fold func(...Op), v, spare Op) {
	for _, order := range []U8{0x4e, 0xb1} {
		VPSHUFD(order, v, spare)
		fold(spare, v, v)
	}
}

var constants = map[string]Mem{}

// Words returns 64 bytes of read-only memory that repeat the given words.
func Words(words ...uint32) Mem {
	name := "words" + strings.NewReplacer("[", "_", " ", "_", "]", "").Replace(fmt.Sprintf("%x", words))
	if _, ok := constants[name]; !ok {
		constants[name] = GLOBL(name, RODATA|NOPTR)
		for i := 0; i < 16; i += 2 {
			DATA(4*i, U64(uint64(words[i%len(words)])|uint64(words[(i+1)%len(words)])<<32))
		}
	}
	return constants[name]
}

// Float returns read-only memory with v in every lane.
func Float(v float32) Mem { return Words(math.Float32bits(v)) }

// WriteTable writes a generated Go file.
func WriteTable(path, source string) {
	const header = "// Code generated by internal/compute/asmgen. DO NOT EDIT.\n\n"
	if err := os.WriteFile(path, []byte(header+source), 0o644); err != nil {
		panic(err)
	}
}
