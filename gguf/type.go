package gguf

import (
	"fmt"
	"strings"
)

// Type is the storage format of a tensor. Its values are ggml's type ids.
type Type uint32

// The tensor types, spelled as ggml spells them. The gaps are retired ids.
//
//nolint:revive,staticcheck // the underscores belong to the format's own names
const (
	F32     Type = 0
	F16     Type = 1
	Q4_0    Type = 2
	Q4_1    Type = 3
	Q5_0    Type = 6
	Q5_1    Type = 7
	Q8_0    Type = 8
	Q8_1    Type = 9
	Q2_K    Type = 10
	Q3_K    Type = 11
	Q4_K    Type = 12
	Q5_K    Type = 13
	Q6_K    Type = 14
	Q8_K    Type = 15
	IQ2_XXS Type = 16
	IQ2_XS  Type = 17
	IQ3_XXS Type = 18
	IQ1_S   Type = 19
	IQ4_NL  Type = 20
	IQ3_S   Type = 21
	IQ2_S   Type = 22
	IQ4_XS  Type = 23
	I8      Type = 24
	I16     Type = 25
	I32     Type = 26
	I64     Type = 27
	F64     Type = 28
	IQ1_M   Type = 29
	BF16    Type = 30
	TQ1_0   Type = 34
	TQ2_0   Type = 35
	MXFP4   Type = 39
	NVFP4   Type = 40
	Q1_0    Type = 41
	Q2_0    Type = 42
	F8_E4M3 Type = 43
)

// layout says how many values a block holds, and in how many bytes.
type layout struct {
	name          string
	values, bytes int
}

var layouts = [...]layout{
	F32:     {"F32", 1, 4},
	F16:     {"F16", 1, 2},
	Q4_0:    {"Q4_0", 32, 18},
	Q4_1:    {"Q4_1", 32, 20},
	Q5_0:    {"Q5_0", 32, 22},
	Q5_1:    {"Q5_1", 32, 24},
	Q8_0:    {"Q8_0", 32, 34},
	Q8_1:    {"Q8_1", 32, 36},
	Q2_K:    {"Q2_K", 256, 84},
	Q3_K:    {"Q3_K", 256, 110},
	Q4_K:    {"Q4_K", 256, 144},
	Q5_K:    {"Q5_K", 256, 176},
	Q6_K:    {"Q6_K", 256, 210},
	Q8_K:    {"Q8_K", 256, 292},
	IQ2_XXS: {"IQ2_XXS", 256, 66},
	IQ2_XS:  {"IQ2_XS", 256, 74},
	IQ3_XXS: {"IQ3_XXS", 256, 98},
	IQ1_S:   {"IQ1_S", 256, 50},
	IQ4_NL:  {"IQ4_NL", 32, 18},
	IQ3_S:   {"IQ3_S", 256, 110},
	IQ2_S:   {"IQ2_S", 256, 82},
	IQ4_XS:  {"IQ4_XS", 256, 136},
	I8:      {"I8", 1, 1},
	I16:     {"I16", 1, 2},
	I32:     {"I32", 1, 4},
	I64:     {"I64", 1, 8},
	F64:     {"F64", 1, 8},
	IQ1_M:   {"IQ1_M", 256, 56},
	BF16:    {"BF16", 1, 2},
	TQ1_0:   {"TQ1_0", 256, 54},
	TQ2_0:   {"TQ2_0", 256, 66},
	MXFP4:   {"MXFP4", 32, 17},
	NVFP4:   {"NVFP4", 64, 36},
	Q1_0:    {"Q1_0", 128, 18},
	Q2_0:    {"Q2_0", 64, 18},
	F8_E4M3: {"F8_E4M3", 1, 1},
}

// zq's own types, for deltas, begin at firstOwn. They exist only in memory: no tensor of a file may have one.
const firstOwn Type = 1 << 16

var ownLayouts = [...]layout{{"DELTA1", 32, 5}, {"DELTA2", 32, 9}}

func (t Type) layout() layout {
	if t-firstOwn < Type(len(ownLayouts)) {
		return ownLayouts[t-firstOwn]
	}
	if t >= Type(len(layouts)) {
		return layout{}
	}
	return layouts[t]
}

// String returns the type's name, such as "Q4_K".
func (t Type) String() string {
	if name := t.layout().name; name != "" {
		return name
	}
	return fmt.Sprintf("type %d", uint32(t))
}

// BlockSize returns the number of values in a block: 1 for a plain number
// type, and 0 for an unknown type.
func (t Type) BlockSize() int { return t.layout().values }

// BlockBytes returns the size of a block, or 0 for an unknown type.
func (t Type) BlockBytes() int { return t.layout().bytes }

// RowBytes returns the size of a row whose length is a multiple of BlockSize,
// or 0 for an unknown type.
func (t Type) RowBytes(columns int) int {
	l := t.layout()
	if l.values == 0 {
		return 0
	}
	return columns / l.values * l.bytes
}

// ParseType returns the type of a name in any letter case.
func ParseType(name string) (Type, error) {
	var known []string
	for id, l := range layouts {
		if l.name == "" {
			continue
		}
		if strings.EqualFold(l.name, strings.TrimSpace(name)) {
			return Type(id), nil
		}
		known = append(known, l.name)
	}
	return 0, fmt.Errorf("%q is not a tensor type: use one of %s", name, strings.Join(known, ", "))
}
