package arm

// Op is a vector instruction, with its register fields zero.
type Op struct {
	name string
	code uint32
}

// For Do, with two sources. They work on 32-bit lanes unless their names say otherwise.
var (
	FADD       = Op{"fadd", 0x4e20d400}
	FSUB       = Op{"fsub", 0x4ea0d400}
	FMUL       = Op{"fmul", 0x6e20dc00}
	FDIV       = Op{"fdiv", 0x6e20fc00}
	FMLA       = Op{"fmla", 0x4e20cc00}
	FMLS       = Op{"fmls", 0x4ea0cc00}
	FMAX       = Op{"fmax", 0x4e20f400}
	FMIN       = Op{"fmin", 0x4ea0f400}
	FADDP      = Op{"faddp", 0x6e20d400}
	FCMGT      = Op{"fcmgt", 0x6ea0e400}
	CMEQ       = Op{"cmeq", 0x6ea08c00}
	MUL        = Op{"mul", 0x4ea09c00}
	MLS        = Op{"mls", 0x6ea09400}
	SMIN       = Op{"smin", 0x4ea06c00}
	ADD        = Op{"add", 0x4ea08400}
	MLA        = Op{"mla", 0x4ea09400}
	SMAX       = Op{"smax", 0x4ea06400}
	SDOT       = Op{"sdot", 0x4e809400}
	SMMLA      = Op{"smmla", 0x4e80a400} // which needs i8mm
	AND        = Op{"and", 0x4e201c00}
	ORR        = Op{"orr", 0x4ea01c00}
	EOR        = Op{"eor", 0x6e201c00}
	BIC        = Op{"bic", 0x4e601c00}
	BIT        = Op{"bit", 0x6ea01c00} // takes the first source's bits where the second's are set
	ZIP1       = Op{"zip1", 0x4e803800}
	ZIP2       = Op{"zip2", 0x4e807800}
	ZIP1Halves = Op{"zip1.2d", 0x4ec03800}
	ZIP2Halves = Op{"zip2.2d", 0x4ec07800}
	SUBBytes   = Op{"sub.16b", 0x6e208400}
	TBL        = Op{"tbl", 0x4e000000}
	TBL2       = Op{"tbl.2", 0x4e002000} // whose table is so many registers in a row
	TBL4       = Op{"tbl.4", 0x4e006000}
	EXT8       = Op{"ext.8", 0x6e004000} // the first source's high half, and then the second's low one
)

// For Do, with one source. One that widens reads the low half, and one that narrows
// writes it; High gives the form for the other half.
var (
	SCVTF      = Op{"scvtf", 0x4e21d800}
	FCVTNS     = Op{"fcvtns", 0x4e21a800}
	FRINTN     = Op{"frintn", 0x4e218800}
	FABS       = Op{"fabs", 0x4ea0f800}
	FNEG       = Op{"fneg", 0x6ea0f800}
	FSQRT      = Op{"fsqrt", 0x6ea1f800}
	REV64      = Op{"rev64", 0x4ea00800}
	ADDV       = Op{"addv", 0x4eb1b800}
	SMAXV      = Op{"smaxv", 0x4eb0a800}
	FMAXV      = Op{"fmaxv", 0x6e30f800}
	FCVTL      = Op{"fcvtl", 0x0e217800}   // from halves
	FCVTN      = Op{"fcvtn", 0x0e216800}   // to halves
	BFCVTN     = Op{"bfcvtn", 0x0ea16800}  // to bfloat16
	SHLL       = Op{"shll.4s", 0x2e613800} // from bfloat16
	SXTLBytes  = Op{"sxtl.8h", 0x0f08a400}
	SXTLInt16  = Op{"sxtl.4s", 0x0f10a400}
	UXTLBytes  = Op{"uxtl.8h", 0x2f08a400}
	SQXTNBytes = Op{"sqxtn.8b", 0x0e214800}
	SQXTNInt16 = Op{"sqxtn.4h", 0x0e614800}
)

// For ByLane.
var (
	FMLALane  = Op{"fmla", 0x4f801000}
	FMLSLane  = Op{"fmls", 0x4f805000}
	FMULLane  = Op{"fmul", 0x4f809000}
	MLALane   = Op{"mla", 0x6f800000}
	SDOTLane  = Op{"sdot", 0x4f80e000}
	BFDOTLane = Op{"bfdot", 0x4f40f000}
)

// High returns the form of an instruction that widens or narrows for the high half.
func (op Op) High() Op { return Op{op.name + ".high", op.code | 1<<30} }

// Do writes an instruction.
func (k *Kernel) Do(op Op, dst V, sources ...V) {
	code := op.code | uint32(dst) | uint32(sources[0])<<5
	if len(sources) > 1 {
		code |= uint32(sources[1]) << 16
	}
	k.Line("WORD $0x%08x // %s %d %d", code, op.name, dst, sources)
}

// ByLane writes an instruction whose second source is one 32-bit lane of b.
func (k *Kernel) ByLane(op Op, dst, a, b V, lane int) {
	k.Do(Op{op.name + ".lane" + string(rune('0'+lane)), op.code | uint32(lane&1)<<21 | uint32(lane>>1)<<11}, dst, a, b)
}

// Shift moves each lane of the given number of bits left, or right if by is negative.
func (k *Kernel) Shift(dst, src V, bits, by int) {
	switch {
	case by > 0:
		k.Do(Op{"shl", 0x4f005400 | uint32(bits+by)<<16}, dst, src)
	case by < 0:
		k.Do(Op{"ushr", 0x6f000400 | uint32(2*bits+by)<<16}, dst, src)
	case dst != src:
		k.Move(dst, src)
	}
}

// Insert puts each 32-bit lane of src, moved left by some bits, over that of dst, whose lower bits stay.
func (k *Kernel) Insert(dst, src V, by int) {
	k.Do(Op{"sli", 0x6f005400 | uint32(32+by)<<16}, dst, src)
}

// Rotate moves the bytes of v down by some places.
func (k *Kernel) Rotate(v V, bytes int) { k.Do(Op{"ext", 0x6e000000 | uint32(bytes)<<11}, v, v, v) }

// Move copies a register.
func (k *Kernel) Move(dst, src V) { k.Do(ORR, dst, src, src) }

// Spread fills dst with the lowest 32-bit lane of src.
func (k *Kernel) Spread(dst, src V) { k.Line("VDUP V%d.S[0], V%d.S4", src, dst) }

// Zero clears registers.
func (k *Kernel) Zero(vectors ...V) {
	for _, v := range vectors {
		k.Line("VMOVI $0, V%d.B16", v)
	}
}
