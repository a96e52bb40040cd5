package jinja

import (
	"encoding/json"
	"strings"
)

var comparisonTests = map[string]string{
	"eq": "==", "equalto": "==", "==": "==", "ne": "!=", "!=": "!=", "in": "in", "lt": "<", "lessthan": "<", "<": "<",
	"gt": ">", "greaterthan": ">", ">": ">", "le": "<=", "<=": "<=", "ge": ">=", ">=": ">=",
}

func isString(v any) bool { return is[string](v) || is[markup](v) }

func isIterable(v any) bool { return isString(v) || is[*list](v) || is[*dict](v) || is[undefined](v) }

var typeTests = map[string]func(v any) bool{
	"undefined": is[undefined], "boolean": is[bool], "float": is[float64], "number": isNumber, "string": isString,
	"mapping": is[*dict], "escaped": is[markup], "iterable": isIterable,
	"defined":  func(v any) bool { return !is[undefined](v) },
	"none":     func(v any) bool { return v == nil },
	"true":     func(v any) bool { return v == true },
	"false":    func(v any) bool { return v == false },
	"integer":  func(v any) bool { return is[int64](v) || is[json.Number](v) },
	"callable": func(v any) bool { return is[*function](v) || is[*loop](v) || is[undefined](v) },
	"sequence": func(v any) bool {
		l, isList := v.(*list)
		return isIterable(v) && (!isList || l.kind != generator)
	},
}

// test is "v is name(a)".
func (r *run) test(name string, v any, a arguments) bool {
	if test := typeTests[name]; test != nil {
		return test(v)
	}
	other := a.get(0, "")
	if operator := comparisonTests[name]; operator != "" {
		return r.holds(operator, v, other)
	}
	switch name {
	case "sameas":
		return v == other
	case "odd":
		return float(r.operate("%", v, int64(2))) == 1
	case "even":
		return r.equal(r.operate("%", v, int64(2)), int64(0), 0)
	case "divisibleby":
		return r.equal(r.operate("%", v, other), int64(0), 0)
	case "lower":
		return isLower(r.str(v))
	case "upper":
		return isUpper(r.str(v))
	}
	panic(fault("the test %.40q is not supported", name))
}

func isLower(s string) bool { return s == strings.ToLower(s) && s != strings.ToUpper(s) }
func isUpper(s string) bool { return s == strings.ToUpper(s) && s != strings.ToLower(s) }
