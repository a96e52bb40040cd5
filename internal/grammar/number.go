package grammar

import (
	"errors"
	"math"
	"strconv"
	"strings"
)

// largest bounds whole numbers, to those that every reader of JSON holds exactly.
const largest = 1<<53 - 1

const maxDecimals = 16

func (b *Builder) number(next Place) Place {
	exponent := b.Repeat(1, 2, b.digit, next)
	next = b.Either(next, b.oneOf("eE", b.Either(exponent, b.oneOf("+-", exponent))))
	whole := b.naturals(0, largest, b.Either(next, b.Text(".", b.Repeat(1, maxDecimals, b.digit, next))))
	return b.Either(whole, b.Text("-", whole))
}

// interval is a schema's bounds on a number.
type interval struct {
	low, high         float64
	openLow, openHigh bool
}

// within takes a whole number of the interval, and with fractions also any other that lies
// between two whole numbers of its closure.
func (b *Builder) within(i interval, fractions bool, next Place) Place {
	if fractions && math.IsInf(i.low, -1) && math.IsInf(i.high, 1) {
		return b.number(next)
	}
	low, high := int64(min(max(math.Ceil(i.low), -largest), largest+1)), int64(max(min(math.Floor(i.high), largest), -largest-1))
	var choices []Place
	add := func(low, high, negativeLow, negativeHigh int64, next Place) {
		if low = max(low, 0); low <= high {
			choices = append(choices, b.naturals(low, high, next))
		}
		if negativeLow <= negativeHigh {
			choices = append(choices, b.Text("-", b.naturals(negativeLow, negativeHigh, next)))
		}
	}
	whole := next
	if fractions {
		// With fewer digits than a float has, none is rounded onto an open bound.
		add(low, high-1, max(-high, 0), -low-1, b.Text(".", b.Repeat(0, 5, b.digit, b.between('1', '9', next))))
		whole = b.Either(next, b.Text(".0", next))
	}
	if i.openLow && float64(low) == i.low {
		low++
	}
	if i.openHigh && float64(high) == i.high {
		high--
	}
	if add(low, high, max(-high, 1), -low, whole); choices == nil {
		b.fail(errors.New("minimum and maximum must have a whole number between them"))
	}
	return b.Either(choices...)
}

func (b *Builder) naturals(low, high int64, next Place) Place {
	from, to := strconv.FormatInt(low, 10), strconv.FormatInt(high, 10)
	var choices []Place
	for ; len(from) < len(to); from = "1" + strings.Repeat("0", len(from)) {
		choices = append(choices, b.digits(from, strings.Repeat("9", len(from)), next))
	}
	return b.Either(append(choices, b.digits(from, to, next))...)
}

// digits takes those from one run to another of the same length.
func (b *Builder) digits(from, to string, next Place) Place {
	if from == "" {
		return next
	}
	rest := len(from) - 1
	zeros, nines := strings.Repeat("0", rest), strings.Repeat("9", rest)
	switch {
	case from[1:] == zeros && to[1:] == nines:
		return b.between(from[0], to[0], b.Repeat(rest, rest, b.digit, next))
	case from[0] == to[0]:
		return b.Text(from[:1], b.digits(from[1:], to[1:], next))
	}
	return b.Either(
		b.Text(from[:1], b.digits(from[1:], nines, next)),
		b.between(from[0]+1, to[0]-1, b.Repeat(rest, rest, b.digit, next)),
		b.Text(to[:1], b.digits(zeros, to[1:], next)),
	)
}
