package schema

import (
	"math/big"
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// number is a shape of numbers.
type number struct {
	low, high bound
	// The number is a multiple of step, unless that is nil, and of none of notSteps.
	step     *big.Rat
	notSteps []*big.Rat
	// integer says that it is written without a point.
	integer bool
	// spelling is how the schema wrote a constant that is a float.
	spelling string
}

// bound is an end of an interval. Its value is nil where there is none.
type bound struct {
	value *big.Rat
	open  bool
}

var anyNumber = &number{}

// tighter returns the higher of two lower bounds if sign is 1, and the lower of two upper bounds if it is -1.
func tighter(a, b bound, sign int) bound {
	if a.value == nil {
		return b
	}
	if b.value == nil {
		return a
	}
	if order := a.value.Cmp(b.value) * sign; order > 0 || order == 0 && a.open {
		return a
	}
	return b
}

func (c *Compiler) intersectNumbers(a, b *number) *number {
	c.meter.Spend(1)
	if a == anyNumber {
		return b
	}
	if b == anyNumber {
		return a
	}
	c.meter.Spend(6)
	both := number{low: tighter(a.low, b.low, 1), high: tighter(a.high, b.high, -1)}
	if low, high := both.low, both.high; low.value != nil && high.value != nil {
		if order := low.value.Cmp(high.value); order > 0 || order == 0 && (low.open || high.open) {
			return nil
		}
	}
	c.meter.Spend(work.Node + len(a.notSteps) + len(b.notSteps))
	both.step, both.notSteps = a.step, once(slices.Concat(a.notSteps, b.notSteps))
	both.integer, both.spelling = a.integer || b.integer, max(a.spelling, b.spelling)
	if a.step == nil {
		both.step = b.step
	} else if b.step != nil {
		denominator := new(big.Int).GCD(nil, nil, a.step.Denom(), b.step.Denom())
		both.step = new(big.Rat).SetFrac(lcm(a.step.Num(), b.step.Num()), denominator)
		c.meter.Spend(both.step.Num().BitLen())
	}
	if both.step != nil && both.excludes(both.step) {
		return nil
	}
	if point := both.point(); point != nil && (both.excludes(point) || both.step != nil && !divides(both.step, point)) {
		return nil
	}
	return &both
}

// point returns the shape's one number, or nil if its bounds differ.
func (n *number) point() *big.Rat {
	if n.low.value == nil || n.high.value == nil || n.low.value.Cmp(n.high.value) != 0 {
		return nil
	}
	return n.low.value
}

func (n *number) excludes(value *big.Rat) bool {
	return slices.ContainsFunc(n.notSteps, func(step *big.Rat) bool { return divides(step, value) })
}

func divides(step, value *big.Rat) bool { return new(big.Rat).Quo(value, step).IsInt() }

func lcm(a, b *big.Int) *big.Int {
	multiple := new(big.Int).Mul(a, b)
	return multiple.Quo(multiple, new(big.Int).GCD(nil, nil, a, b))
}
