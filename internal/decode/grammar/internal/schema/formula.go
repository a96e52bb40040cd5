// Package schema turns a JSON Schema into a term, in three steps. The keywords are read into a boolean formula. A
// formula is expanded into its values: for each type, a list of plain shapes. The shapes are then written as terms,
// without those that no value has.
package schema

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

type operator uint8

const (
	opLeaf operator = iota
	opAnd
	opOr
	opNot
	// opSchema stands for its one operand, which may come to refer to it.
	opSchema
	// opNames is propertyNames.
	opNames
)

// formula is a set of JSON values.
type formula struct {
	id       uint32
	op       operator
	operands []*formula

	// A leaf has its values, and a way to say which are not among them.
	values     *values
	complement func() *formula

	// names is what the keys of opNames match.
	names *formula

	// A schema has its place in the document and its keywords, for messages.
	pointer  string
	keywords []string
}

type formulaKey struct {
	op       operator
	operands string
}

// Compiler holds the schemas of one grammar.
type Compiler struct {
	t        *term.Table
	r        *regular.Table
	meter    *work.Meter
	notation Notation

	anything, nothing *formula
	lastID            uint32
	formulas          map[formulaKey]*formula
	expansions        map[expansion]*values
	formats           map[format]language
	writer
}

// NewCompiler returns a compiler that makes its terms in a table.
func NewCompiler(t *term.Table, notation Notation) *Compiler {
	c := &Compiler{
		t: t, r: t.Regular, meter: t.Meter, formulas: map[formulaKey]*formula{}, expansions: map[expansion]*values{},
		formats: map[format]language{}, writer: newWriter(), notation: notation,
	}
	c.anything = &formula{id: 1, op: opAnd}
	c.nothing = &formula{id: 2, op: opOr}
	c.lastID = c.nothing.id
	return c
}

func (c *Compiler) add(f formula) *formula {
	c.meter.Spend(work.Node/2 + len(f.operands))
	c.lastID++
	f.id = c.lastID
	return &f
}

func (c *Compiler) leaf(v *values, complement func() *formula) *formula {
	c.meter.Spend(work.Node)
	return c.add(formula{op: opLeaf, values: v, complement: complement})
}

func (c *Compiler) and(operands ...*formula) *formula { return c.join(c.anything, c.nothing, operands) }

func (c *Compiler) or(operands ...*formula) *formula { return c.join(c.nothing, c.anything, operands) }

// join gives equal sets of operands the same formula. So a recursive schema has only so many formulas.
func (c *Compiler) join(neutral, absorbing *formula, operands []*formula) *formula {
	var flat []*formula
	for _, f := range operands {
		switch {
		case f == absorbing:
			return f
		case f.op == neutral.op:
			flat = append(flat, f.operands...)
		default:
			flat = append(flat, f)
		}
	}
	slices.SortFunc(flat, func(a, b *formula) int { return cmp.Compare(a.id, b.id) })
	flat = slices.Compact(flat)
	switch len(flat) {
	case 0:
		return neutral
	case 1:
		return flat[0]
	}
	return c.intern(neutral.op, flat)
}

func (c *Compiler) not(f *formula) *formula {
	switch {
	case f == c.anything:
		return c.nothing
	case f == c.nothing:
		return c.anything
	case f.op == opNot:
		return f.operands[0]
	}
	return c.intern(opNot, []*formula{f})
}

func (c *Compiler) intern(op operator, operands []*formula) *formula {
	c.meter.Spend(1 + len(operands))
	var ids []byte
	for _, f := range operands {
		ids = binary.LittleEndian.AppendUint32(ids, f.id)
	}
	key := formulaKey{op, string(ids)}
	if c.formulas[key] == nil {
		c.formulas[key] = c.add(formula{op: op, operands: operands})
	}
	return c.formulas[key]
}

// exactlyOne is oneOf.
func (c *Compiler) exactlyOne(branches []*formula) *formula {
	negated := c.negateEach(branches)
	choices := make([]*formula, len(branches))
	for i, branch := range branches {
		operands := slices.Clone(negated)
		operands[i] = branch
		choices[i] = c.and(operands...)
	}
	return c.or(choices...)
}

func (c *Compiler) negateEach(formulas []*formula) []*formula {
	negated := make([]*formula, len(formulas))
	for i, f := range formulas {
		negated[i] = c.not(f)
	}
	return negated
}

// implies holds where the condition does not, or the consequence does. The two cases do not overlap.
func (c *Compiler) implies(condition, consequence, otherwise *formula) *formula {
	return c.or(c.and(condition, consequence), c.and(c.not(condition), otherwise))
}

// expansion is a formula to be expanded. A shallow one is exact for scalars, and of arrays and objects says only
// whether there may be some. It never looks at items or properties, so it is safe within a recursive schema.
type expansion struct {
	*formula
	shallow bool
}

func (c *Compiler) expand(f *formula, shallow bool) *values {
	v := c.expansions[expansion{f, shallow}]
	if v == nil {
		c.meter.Enter()
		v = c.expandParts(f, shallow)
		c.meter.Leave()
		c.expansions[expansion{f, shallow}] = v
	}
	return v
}

func (c *Compiler) expandParts(f *formula, shallow bool) *values {
	switch f.op {
	case opLeaf:
		if shallow {
			return f.values.outline()
		}
		return f.values
	case opSchema:
		return c.expand(f.operands[0], shallow)
	case opNames:
		if shallow {
			return valuesOf(allTypes)
		}
		return c.expand(c.onlyNames(f.names), shallow)
	case opNot:
		if shallow && f.operands[0].op == opNames {
			return valuesOf(typeObject)
		}
		return c.expand(c.negation(f.operands[0]), shallow)
	case opOr:
		parts := make([]*values, len(f.operands))
		for i, operand := range f.operands {
			parts[i] = c.expand(operand, shallow)
		}
		return c.union(parts)
	}
	v := valuesOf(allTypes)
	for _, operand := range f.operands {
		if operand.op != opNot || shallow {
			v = c.intersect(v, c.expand(operand, shallow))
		}
	}
	for _, operand := range f.operands {
		if operand.op == opNot && !shallow {
			v = c.subtract(v, operand.operands[0])
		}
	}
	return v
}

// negation returns the complement of a formula, with the negation moved one level down.
func (c *Compiler) negation(f *formula) *formula {
	switch f.op {
	case opLeaf:
		return f.complement()
	case opNames:
		return c.not(c.onlyNames(f.names))
	case opAnd:
		return c.or(c.negateEach(f.operands)...)
	case opOr:
		return c.and(c.negateEach(f.operands)...)
	}
	return c.not(f.operands[0])
}

// subtract takes a formula's values away. A shape that plainly has none of them stays whole. The complement would
// cut it into a piece for each way to differ, and do so again for each further branch of a oneOf.
func (c *Compiler) subtract(v *values, f *formula) *values {
	taken := c.expand(f, false)
	touched := *v
	var arrays []*array
	var objects []*object
	arrays, touched.arrays = apart(v.arrays, taken.arrays, c.intersectArrays)
	objects, touched.objects = apart(v.objects, taken.objects, c.intersectObjects)
	left := c.intersect(&touched, c.expand(c.not(f), touched.arrays == nil && touched.objects == nil))
	left.arrays = append(arrays, left.arrays...)
	left.objects = append(objects, left.objects...)
	return left
}

// apart divides shapes into those that meet none of the others, and those that may.
func apart[S any](shapes, others []*S, intersect func(a, b *S) *S) (disjoint, meeting []*S) {
	for _, shape := range shapes {
		if slices.ContainsFunc(others, func(other *S) bool { return intersect(shape, other) != nil }) {
			meeting = append(meeting, shape)
		} else {
			disjoint = append(disjoint, shape)
		}
	}
	return disjoint, meeting
}

// plainlyEmpty reports whether a formula has no value, as far as that shows without its items and properties.
func (c *Compiler) plainlyEmpty(f *formula) bool {
	v := c.expand(f, true)
	return v.types()&^typeString == 0 && !c.r.Live(regular.Start(v.strings.wide))
}
