package schema

import (
	"math"
	"math/big"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/term"
)

const (
	// usualDigits limits the digits before a point, and those after it, unless the bounds need more. A model would
	// otherwise write digits to the end of its answer.
	usualDigits = 20
	// floatDigits is how many digits a float keeps apart.
	floatDigits = 15
	// maxExponent keeps a number that has usualDigits well within a float's range.
	maxExponent = 99
	// tries is how many multiples of a step are tried against notSteps.
	tries = 64
)

func (c *Compiler) writeNumber(n *number, m manner) *term.Term {
	t := c.t
	if point := n.point(); point != nil {
		plain := t.Text(point.FloatString(decimals(point)))
		if n.spelling == "" || n.integer || m == canonical {
			return plain
		}
		return t.Or(plain, t.Text(n.spelling))
	}
	if n == anyNumber && m != canonical {
		return freeNumber(t)
	}
	start := numeralState{numerals: c.numerals(n, m == canonical)}
	if !start.live(t) {
		return term.Nothing
	}
	return t.Lazy(start, false)
}

func freeNumber(t *term.Table) *term.Term {
	digit := t.Char(regular.Class{{Low: '0', High: '9'}})
	whole := t.Or(t.Text("0"), t.Cat(t.Char(regular.Class{{Low: '1', High: '9'}}), t.Repeat(digit, 0, usualDigits-1)))
	fraction := t.Cat(t.Text("."), t.Repeat(digit, 1, usualDigits))
	sign := t.Or(term.Empty, t.Text("+"), t.Text("-"))
	exponent := t.Cat(t.Or(t.Text("e"), t.Text("E")), sign, t.Repeat(digit, 1, 2))
	return t.Cat(t.Optional(t.Text("-")), whole, t.Optional(fraction), t.Optional(exponent))
}

// decimals returns the digits after the point of a number that was written as a decimal.
func decimals(r *big.Rat) int {
	if r == nil {
		return 0
	}
	n, _ := r.FloatPrec()
	return n
}

// numerals is the machine that writes the numbers of a shape, digit by digit. It works in whole units of 10^-scale,
// and allows a digit only if some number of the shape begins so.
type numerals struct {
	scale                int
	low, high            *big.Int
	notSteps             []*big.Int
	canonical, exponents bool
	// widths has an entry for each count of digits before the point, from 1.
	widths []width
	powers []*big.Int
}

// width has the most digits that may follow the point, and the step between the numbers that can be written so.
type width struct {
	decimals int
	step     *big.Int
}

func (c *Compiler) numerals(n *number, canonical bool) *numerals {
	needed, wholeDigits := 0, 0
	for _, r := range append([]*big.Rat{n.low.value, n.high.value, n.step}, n.notSteps...) {
		needed = max(needed, decimals(r))
	}
	// The bound that is nearer to zero may need more digits than usual.
	for sign, r := range map[int]*big.Rat{1: n.low.value, -1: n.high.value} {
		if r != nil && r.Sign() == sign {
			wholeDigits = len(r.FloatString(0)) + 1
		}
	}
	// Numbers that must differ, or must not be multiples, must still do so once they are read as floats.
	short := !n.integer && (canonical || len(n.notSteps) > 0)
	if short {
		wholeDigits = max(wholeDigits, floatDigits)
	} else {
		wholeDigits = max(wholeDigits, usualDigits)
	}
	m := &numerals{scale: max(needed+1, usualDigits), canonical: canonical, exponents: !short && !n.integer}
	c.meter.Spend((m.scale + wholeDigits) * (20 + (m.scale+wholeDigits)/8))
	m.powers = []*big.Int{big.NewInt(1)}
	for i := range m.scale + wholeDigits {
		m.powers = append(m.powers, new(big.Int).Mul(m.powers[i], big.NewInt(10)))
	}

	limit := new(big.Int).Sub(m.powers[m.scale+wholeDigits], m.powers[0])
	m.low = m.innermost(n.low, -1, n.integer, limit)
	m.high = m.innermost(n.high, 1, n.integer, limit)
	for _, step := range n.notSteps {
		m.notSteps = append(m.notSteps, m.floor(step))
	}
	for digits := 1; digits <= wholeDigits; digits++ {
		w := width{decimals: m.scale}
		if n.integer {
			w.decimals = 0
		} else if short {
			w.decimals = max(0, floatDigits-digits)
		}
		w.step = m.powers[m.scale-w.decimals]
		if n.step != nil {
			w.step = lcm(w.step, m.floor(n.step))
		}
		m.widths = append(m.widths, w)
	}
	return m
}

// floor returns a number in units.
func (m *numerals) floor(r *big.Rat) *big.Int {
	units := new(big.Int).Mul(r.Num(), m.powers[m.scale])
	return units.Div(units, r.Denom())
}

// innermost returns the last count of units within an upper bound if sign is 1, or a lower bound if it is -1.
func (m *numerals) innermost(b bound, sign int64, integer bool, limit *big.Int) *big.Int {
	units := new(big.Int).Set(limit)
	if b.value != nil {
		edge := new(big.Rat).Mul(b.value, big.NewRat(sign, 1))
		units = m.floor(edge)
		if b.open {
			units.Sub(units, m.powers[0])
		}
		// A number that is just inside an open bound would be read as the float of the bound itself.
		float, _ := edge.Float64()
		inside := new(big.Rat).SetFloat64(math.Nextafter(float, math.Inf(-1)))
		if b.open && !integer && inside != nil {
			units = m.floor(inside)
		}
	}
	return units.Mul(units, big.NewInt(sign))
}

// has reports whether the shape has a multiple of step whose size is from first to last.
func (m *numerals) has(t *term.Table, negative bool, first, last, step *big.Int) bool {
	t.Meter.Spend(10 + m.scale/4)
	if negative {
		first, last = new(big.Int).Neg(last), new(big.Int).Neg(first)
		if last.Sign() == 0 {
			last.SetInt64(-1)
		}
	}
	if first.Cmp(m.low) < 0 {
		first = m.low
	}
	if last.Cmp(m.high) > 0 {
		last = m.high
	}
	if first.Cmp(last) > 0 {
		return false
	}
	rest := new(big.Int)
	value := new(big.Int).Sub(last, rest.Mod(last, step))
	for try := 0; try < tries && value.Cmp(first) >= 0; try++ {
		t.Meter.Spend(4 * len(m.notSteps))
		if !slices.ContainsFunc(m.notSteps, func(not *big.Int) bool { return rest.Mod(value, not).Sign() == 0 }) {
			return true
		}
		value.Sub(value, step)
	}
	return false
}

// numeralState is the start of a numeral.
type numeralState struct {
	numerals *numerals
	text     string
}

// numeral is a text taken apart.
type numeral struct {
	negative, point bool
	whole, fraction string
	digits          *big.Int
}

func (s numeralState) parts() (n numeral) {
	size, negative := strings.CutPrefix(s.text, "-")
	n.negative = negative
	n.whole, n.fraction, n.point = strings.Cut(size, ".")
	n.digits, _ = new(big.Int).SetString("0"+n.whole+n.fraction, 10) // Only digits were added.
	return n
}

// span returns the first and the last count of units that begin with a numeral's digits and have so many more.
func (m *numerals) span(n numeral, more int) (first, last *big.Int) {
	first = new(big.Int).Mul(n.digits, m.powers[more])
	last = new(big.Int).Add(first, m.powers[more])
	return first, last.Sub(last, m.powers[0])
}

// unfinished reports whether a numeral may not end where it does, whatever its value.
func (m *numerals) unfinished(n numeral) bool {
	return n.whole == "" || n.point && (n.fraction == "" || m.canonical && strings.HasSuffix(n.fraction, "0"))
}

// live reports whether some number of the shape begins so.
func (s numeralState) live(t *term.Table) bool {
	m, n := s.numerals, s.parts()
	switch {
	case n.whole == "":
		return !n.point && slices.ContainsFunc(s.longer(), func(next numeralState) bool { return next.live(t) })
	case len(n.whole) > len(m.widths) || len(n.whole) > 1 && n.whole[0] == '0':
		return false
	case n.point:
		w := m.widths[len(n.whole)-1]
		if max(len(n.fraction), 1) > w.decimals {
			return false
		}
		first, last := m.span(n, m.scale-len(n.fraction))
		if m.canonical && m.unfinished(n) {
			first.Add(first, m.powers[0])
		}
		return m.has(t, n.negative, first, last, w.step)
	}
	for more, w := range m.widths[len(n.whole)-1:] {
		first, last := m.span(n, m.scale+more)
		if m.has(t, n.negative, first, last, w.step) {
			return true
		}
		if n.whole == "0" || first.CmpAbs(m.low) > 0 && first.CmpAbs(m.high) > 0 {
			break
		}
	}
	return false
}

// longer returns the states with one more character that JSON allows.
func (s numeralState) longer() []numeralState {
	chars := "0123456789"
	if s.text == "" {
		chars += "-"
	} else if !strings.Contains(s.text, ".") {
		chars += "."
	}
	states := make([]numeralState, len(chars))
	for i := range states {
		states[i] = numeralState{s.numerals, s.text + chars[i:i+1]}
	}
	return states
}

// validTimes reports whether the text is a number of the shape when it is multiplied by a power of ten.
func (s numeralState) validTimes(t *term.Table, exponent int) bool {
	m, n := s.numerals, s.parts()
	more := m.scale - len(n.fraction) + exponent
	if m.unfinished(n) || more < 0 || more >= len(m.powers) {
		return false
	}
	value, _ := m.span(n, more)
	return (!n.negative || value.Sign() != 0) && m.has(t, n.negative, value, value, m.widths[len(n.whole)-1].step)
}

func (s numeralState) Expand(t *term.Table) *term.Term {
	var choices []*term.Term
	if s.validTimes(t, 0) {
		choices = append(choices, term.Empty)
		// An exponent follows only what is valid without it. Or a model that writes 70 where at most 10 is allowed
		// would be left with 70e-1.
		if n := s.parts(); s.numerals.exponents && len(n.whole) == 1 && n.whole != "0" {
			choices = append(choices, t.Cat(t.Or(t.Text("e"), t.Text("E")), t.Lazy(exponentState(s), false)))
		}
	}
	for _, next := range s.longer() {
		if next.live(t) {
			choices = append(choices, t.Cat(t.Text(next.text[len(s.text):]), t.Lazy(next, next.validTimes(t, 0))))
		}
	}
	return t.Or(choices...)
}

// exponentState is a numeral and an e.
type exponentState numeralState

func (s exponentState) Expand(t *term.Table) *term.Term {
	var choices []*term.Term
	for exponent := -min(s.numerals.scale, maxExponent); exponent <= usualDigits; exponent++ {
		if !numeralState(s).validTimes(t, exponent) {
			continue
		}
		sign, digits := t.Optional(t.Text("+")), t.Text(strconv.Itoa(max(exponent, -exponent)))
		if exponent < 0 {
			sign = t.Text("-")
		}
		if -10 < exponent && exponent < 10 {
			digits = t.Cat(t.Optional(t.Text("0")), digits)
		}
		choices = append(choices, t.Cat(sign, digits))
	}
	return t.Or(choices...)
}
