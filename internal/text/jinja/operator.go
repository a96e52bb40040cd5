package jinja

import (
	"cmp"
	"encoding/json"
	"math"
	"math/big"
	"slices"
	"strings"
)

func (r *run) operate(operator string, x, y any) any {
	s, xIsString := asString(x)
	t, yIsString := asString(y)
	a, xIsList := x.(*list)
	b, yIsList := y.(*list)
	switch {
	case operator == "~":
		return r.concat(r.str(x), r.str(y))
	case operator == "+" && xIsString && yIsString && (is[markup](x) || is[markup](y)):
		return markup(r.concat(string(r.escape(x)), string(r.escape(y))))
	case operator == "+" && xIsString && yIsString:
		return r.concat(s, t)
	case operator == "+" && xIsList && yIsList:
		return r.sequence(a.kind, slices.Concat(a.items, b.items))
	case operator == "*" && isWhole(x) && (yIsString || yIsList):
		return r.operate(operator, y, x)
	case operator == "*" && xIsString && isWhole(y):
		r.reserve(integer(y, 0), len(s))
		return strings.Repeat(s, max(0, integer(y, 0)))
	case operator == "*" && xIsList && isWhole(y):
		r.reserve(integer(y, 0), (1+len(a.items))*itemBytes)
		return &list{a.kind, slices.Repeat(a.items, max(0, integer(y, 0)))}
	case operator == "%" && xIsString && yIsList && b.kind == tuple:
		return r.percentFormat(s, arguments{list: b.items})
	case operator == "%" && xIsString:
		named, _ := y.(*dict)
		return r.percentFormat(s, arguments{[]any{y}, named})
	}
	return arithmetic(operator, x, y)
}

func (r *run) concat(a, b string) string {
	r.reserve(len(a)+len(b), 1)
	return a + b
}

func arithmetic(operator string, x, y any) any {
	switch {
	case operator == "+" && (!isNumeric(x) || !isNumeric(y)):
		panic(fault("it adds %s to %s", kind(y), kind(x)))
	case !isNumeric(x) || !isNumeric(y):
		panic(fault("it applies %s to %s and %s", operator, kind(x), kind(y)))
	case float(y) == 0 && (operator == "/" || operator == "//" || operator == "%"):
		panic(fault("it divides by 0"))
	case isWhole(x) && isWhole(y) && operator != "/" && (operator != "**" || whole(y) >= 0):
		return wholeArithmetic(operator, whole(x), whole(y))
	}
	a, b := float(x), float(y)
	switch operator {
	case "+":
		return a + b
	case "-":
		return a - b
	case "*":
		return a * b
	case "/":
		return a / b
	case "**":
		return math.Pow(a, b)
	}
	remainder := math.Mod(a, b)
	quotient := math.Round((a - remainder) / b)
	if remainder != 0 && (remainder < 0) != (b < 0) {
		remainder, quotient = remainder+b, quotient-1
	}
	if operator == "%" {
		return math.Copysign(remainder, b)
	}
	return math.Copysign(quotient, a/b)
}

var overflow = fault("it computes an integer beyond 64 bits")

func wholeArithmetic(operator string, a, b int64) int64 {
	var x, y big.Int
	x.SetInt64(a)
	y.SetInt64(b)
	switch operator {
	case "+":
		x.Add(&x, &y)
	case "-":
		x.Sub(&x, &y)
	case "*":
		x.Mul(&x, &y)
	case "**":
		if b >= 64 && (a > 1 || a < -1) {
			panic(overflow)
		}
		x.Exp(&x, &y, nil)
	default:
		// Python rounds a quotient down, and Go towards zero.
		remainder := a % b
		x.Quo(&x, &y)
		if remainder != 0 && (remainder < 0) != (b < 0) {
			remainder += b
			x.Sub(&x, big.NewInt(1))
		}
		if operator == "%" {
			return remainder
		}
	}
	if !x.IsInt64() {
		panic(overflow)
	}
	return x.Int64()
}

// holds is a comparison.
func (r *run) holds(operator string, x, y any) bool {
	switch operator {
	case "==", "!=":
		return r.equal(x, y, 0) == (operator == "==")
	case "in", "not in":
		return r.contains(y, x) == (operator == "in")
	}
	order := r.compare(x, y, 0)
	switch {
	case math.IsNaN(float(x)) || math.IsNaN(float(y)):
		return false
	case order == 0:
		return len(operator) == 2
	}
	return (order < 0) == (operator[0] == '<')
}

func (r *run) equal(x, y any, depth int) bool {
	r.descend(depth)
	same := func(x, y any) bool { return r.equal(x, y, depth+1) }
	switch a := x.(type) {
	case *list:
		b, ok := y.(*list)
		return ok && (a == b || a.kind == b.kind && slices.EqualFunc(a.items, b.items, same))
	case *dict:
		b, ok := y.(*dict)
		if !ok || a == b || len(a.keys) != len(b.keys) {
			return a == b
		}
		for i, key := range a.keys {
			if other, ok := b.get(key); !ok || !same(a.values[i], other) {
				return false
			}
		}
		return true
	}
	return hashable(x) == hashable(y)
}

func (r *run) compare(x, y any, depth int) int {
	r.descend(depth)
	s, xIsString := asString(x)
	t, yIsString := asString(y)
	a, xIsList := x.(*list)
	b, yIsList := y.(*list)
	switch {
	case isWhole(x) && isWhole(y):
		return cmp.Compare(whole(x), whole(y))
	case isNumber(x) && isNumber(y):
		return cmp.Compare(float(x), float(y))
	case xIsString && yIsString:
		return strings.Compare(s, t)
	case xIsList && yIsList:
		return slices.CompareFunc(a.items, b.items, func(x, y any) int {
			if r.equal(x, y, depth+1) {
				return 0
			}
			return r.compare(x, y, depth+1)
		})
	}
	panic(fault("it compares %s with %s", kind(x), kind(y)))
}

func isNumber(v any) bool { return isNumeric(v) || is[json.Number](v) }

func (r *run) contains(container, item any) bool {
	if d, ok := container.(*dict); ok {
		return d.find(item) >= 0
	}
	s, ok := asString(container)
	if !ok {
		return slices.ContainsFunc(r.items(container), func(own any) bool { return r.equal(own, item, 0) })
	}
	part, ok := asString(item)
	if !ok {
		panic(fault("it looks for %s in a string", kind(item)))
	}
	return strings.Contains(s, part)
}
