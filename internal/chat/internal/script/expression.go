package script

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Each method here reads one part of Jinja's grammar and returns its translation,
// which needs no further brackets to be an operand.

func (t *translator) fail(format string, args ...any) {
	if t.err == nil {
		t.err = fmt.Errorf(format, args...)
	}
	t.tokens = nil
}

func (t *translator) unexpected(want string) {
	if len(t.tokens) == 0 {
		t.fail("the tag ends where %s is expected", want)
	} else {
		t.fail("%.40q stands where %s is expected", t.tokens[0].text, want)
	}
}

func (t *translator) peek(ahead int) token {
	if ahead < len(t.tokens) {
		return t.tokens[ahead]
	}
	return token{}
}

func (t *translator) next() string {
	text := t.tokens[0].text
	t.tokens = t.tokens[1:]
	return text
}

// sees reports whether the next token is one of some words or signs.
func (t *translator) sees(words ...string) bool {
	next := t.peek(0)
	return (next.kind == tokenName || next.kind == tokenSign) && slices.Contains(words, next.text)
}

func (t *translator) accept(word string) bool {
	seen := t.sees(word)
	if seen {
		t.next()
	}
	return seen
}

func (t *translator) expect(word string) {
	if !t.accept(word) {
		t.unexpected(strconv.Quote(word))
	}
}

func (t *translator) name() string {
	if t.peek(0).kind != tokenName {
		t.unexpected("a name")
		return ""
	}
	return t.next()
}

// list reads items with commas between them, and the closing bracket.
func (t *translator) list(closer string, item func() string) []string {
	var items []string
	for t.err == nil && !t.accept(closer) {
		items = append(items, item())
		if !t.sees(closer) {
			t.expect(",")
		}
	}
	return items
}

func (t *translator) arguments() []string {
	t.expect("(")
	return t.list(")", func() string {
		if t.peek(0).kind == tokenName && t.peek(1) == (token{tokenSign, "="}) {
			return t.next() + t.next() + t.expression()
		}
		return t.expression()
	})
}

func call(function string, args ...string) string {
	return function + "(" + strings.Join(args, ", ") + ")"
}

// tuple is an expression, or several with commas between them.
func (t *translator) tuple() string {
	items := []string{t.expression()}
	if !t.sees(",") {
		return items[0]
	}
	for t.accept(",") && len(t.tokens) > 0 && !t.sees(")") {
		items = append(items, t.expression())
	}
	return "zq_made([" + strings.Join(items, ", ") + "])"
}

func (t *translator) expression() string {
	if t.depth++; t.depth > maxDepth {
		t.fail("an expression is nested more than %d deep", maxDepth)
	}
	value := t.binary(0)
	for t.accept("if") {
		value += " if " + t.binary(0)
		if t.accept("else") {
			value += " else " + t.expression()
		}
		value = "(" + value + ")"
	}
	t.depth--
	return value
}

// levels lists the operators from the loosest to the tightest.
var levels = [][]string{{"or"}, {"and"}, {"==", "!=", "<", ">", "<=", ">=", "in", "not"}, {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}

const comparisons = 2 // their index in levels

// operatorHooks names the hook of each operator that the engine is not left with.
var operatorHooks = map[string]string{"+": "add", "~": "concat", "*": "multiply", "%": "remainder", "//": "quotient"}

func (t *translator) binary(level int) string {
	if level == len(levels) {
		return t.unary(true)
	}
	if level == comparisons && t.accept("not") {
		return "(not " + t.binary(level) + ")"
	}
	value := t.binary(level + 1)
	for previous := ""; t.sees(levels[level]...); {
		operator := t.next()
		if operator == "not" {
			t.expect("in")
			operator = "not in"
		}
		right := t.binary(level + 1)
		if hook, ok := operatorHooks[operator]; ok {
			value = call(reserved+hook, value, right)
		} else if level != comparisons || previous == "" {
			value = "(" + value + " " + operator + " " + right + ")"
		} else if len(previous) < maxTagTokens {
			// a < b < c is a < b and b < c.
			value = "(" + value + " and " + previous + " " + operator + " " + right + ")"
		} else {
			t.fail("the middle of a chained comparison is too long")
		}
		if previous = right; level == comparisons {
			// Comparing large values is slow, and the clock is read only in hooks.
			value = call("zq_made", value)
		}
	}
	return value
}

func (t *translator) unary(filtered bool) string {
	if t.sees("-", "+") {
		return t.postfix("("+t.next()+t.unary(false)+")", filtered)
	}
	return t.postfix(t.primary(), filtered)
}

func (t *translator) primary() string {
	switch next := t.peek(0); {
	case next.kind == tokenString:
		// Adjacent literals join.
		text := ""
		for t.peek(0).kind == tokenString {
			text += t.next()
		}
		return t.literal(text)
	case next.kind == tokenNumber:
		if digits, exponent, ok := strings.Cut(strings.ToLower(t.next()), "e"); ok && !strings.Contains(digits, ".") {
			return digits + ".0e" + exponent
		}
		return next.text
	case next.kind == tokenName:
		if alias, ok := t.aliases[t.next()]; ok {
			return alias
		}
		return next.text
	case t.accept("("):
		if t.accept(")") {
			return "[]"
		}
		value := t.tuple()
		t.expect(")")
		return value
	case t.accept("["):
		return "zq_made([" + strings.Join(t.list("]", t.expression), ", ") + "])"
	case t.accept("{"):
		pairs := t.list("}", func() string {
			key := t.expression()
			t.expect(":")
			return key + ": " + t.expression()
		})
		return "zq_made({" + strings.Join(pairs, ", ") + "})"
	}
	t.unexpected("a value")
	return ""
}

// postfix reads the lookups and calls after a value and, if filtered, its filters and tests.
func (t *translator) postfix(value string, filtered bool) string {
	for {
		switch {
		case t.accept("."):
			if t.peek(0).kind == tokenNumber {
				for index := range strings.SplitSeq(t.next(), ".") {
					value = call("zq_get", value, index)
				}
			} else if name := t.literal(t.name()); t.sees("(") {
				value = call("zq_method", append([]string{value, name}, t.arguments()...)...)
			} else {
				value = call("zq_attribute", value, name)
			}
		case t.accept("["):
			value = t.subscript(value)
		case t.sees("("):
			value = call("zq_made", call(value, t.arguments()...))
		case filtered && t.accept("|"):
			value = t.filter(value)
		case filtered && t.accept("is"):
			value = t.test(value)
		default:
			return value
		}
	}
}

func (t *translator) subscript(value string) string {
	args := []string{value}
	for more := true; more && len(args) <= 3; more = t.accept(":") {
		bound := "none"
		if !t.sees(":", "]") {
			bound = t.expression()
		}
		args = append(args, bound)
	}
	t.expect("]")
	if len(args) == 2 {
		return call("zq_get", args...)
	}
	return call("zq_slice", args...)
}

func (t *translator) filter(value string) string {
	name := t.name()
	var args []string
	if t.sees("(") {
		args = t.arguments()
	}
	if filters[name] != nil {
		return call("zq_filter_"+name, append([]string{value}, args...)...)
	}
	input, ok := engineFilters[name]
	if !ok {
		// As in Jinja, a branch that is not taken may name anything.
		return call("raise_exception", t.literal(fmt.Sprintf("the filter %q is not supported", name)))
	}
	// The engine needs the name of a test, where Jinja lets it be left out.
	switch {
	case len(args) == 0 && (name == "select" || name == "reject"):
		args = append(args, "''")
	case len(args) == 1 && (name == "selectattr" || name == "rejectattr"):
		args = append(args, "'truthy'")
	}
	return call("zq_made", call(input, value)+"|"+call(name, args...))
}

func (t *translator) test(value string) string {
	negated := t.accept("not")
	name := t.name()
	var args []string
	switch next := t.peek(0); {
	case t.sees("("):
		args = t.arguments()
	case t.sees("else", "or", "and", "if", "is", "in", "not"):
	case next.kind != tokenEnd && next.kind != tokenSign || t.sees("[", "{"):
		args = []string{t.unary(false)}
	}
	switch name {
	case "iterable", "sequence":
		value = call("zq_iterable", value)
	case "divisibleby":
		value = "(" + call("zq_remainder", append([]string{value}, args...)...) + " == 0)"
	default:
		value = call("zq_made", value+" is "+call(name, args...))
	}
	if negated {
		return "(not " + value + ")"
	}
	return value
}
