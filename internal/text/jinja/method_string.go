package jinja

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

type stringMethod = func(r *run, s string, a arguments) any

func newStringMethods() methods[string] {
	return methods[string]{
		"strip": stripping(true, true), "lstrip": stripping(true, false), "rstrip": stripping(false, true),
		"startswith": affix(strings.HasPrefix), "endswith": affix(strings.HasSuffix),
		"removeprefix": removing(strings.TrimPrefix), "removesuffix": removing(strings.TrimSuffix),
		"split": splitting(false), "rsplit": splitting(true),
		"partition": partition(false), "rpartition": partition(true),
		"find": finding(strings.Index), "rfind": finding(strings.LastIndex),
		"upper": changing(strings.ToUpper), "lower": changing(strings.ToLower), "capitalize": changing(capitalize),
		"title":   changing(func(s string) string { return title(s, unicode.IsLetter) }),
		"isdigit": allAre(unicode.IsDigit), "isalpha": allAre(unicode.IsLetter), "isspace": allAre(isSpace),
		"isalnum": allAre(func(c rune) bool { return unicode.In(c, unicode.L, unicode.N) }),
		"islower": func(_ *run, s string, _ arguments) any { return isLower(s) },
		"isupper": func(_ *run, s string, _ arguments) any { return isUpper(s) },
		"format":  (*run).braceFormat, "replace": (*run).replace,
		"count": func(r *run, s string, a arguments) any { return int64(strings.Count(s, r.str(a.get(0, "")))) },
		"join":  func(r *run, s string, a arguments) any { return join(r, a.get(0, ""), arguments{list: []any{s}}) },
		"splitlines": func(r *run, s string, a arguments) any {
			return &list{items: anyOf(r.lines(s, truth(a.get(0, "keepends"))))}
		},
	}
}

func stripping(left, right bool) stringMethod {
	return func(_ *run, s string, a arguments) any { return strip(s, a.get(0, ""), left, right) }
}

func strip(s string, characters any, left, right bool) string {
	drops := isSpace
	if text, ok := asString(characters); ok {
		set := map[rune]bool{}
		for _, r := range text {
			set[r] = true
		}
		drops = func(r rune) bool { return set[r] }
	}
	if left {
		s = strings.TrimLeftFunc(s, drops)
	}
	if right {
		s = strings.TrimRightFunc(s, drops)
	}
	return s
}

// between returns the part of a string that the arguments after the first mark out, and the characters before it.
func (r *run) between(s string, a arguments) (part string, skipped int) {
	if len(a.list) < 2 {
		return s, 0
	}
	runes := []rune(s)
	skipped = len(runes) - len(cut(runes, a.list[1], nil, 1))
	return r.text(string(cut(runes, a.list[1], a.get(2, ""), 1))), skipped
}

func affix(has func(s, affix string) bool) stringMethod {
	return func(r *run, s string, a arguments) any {
		s, _ = r.between(s, a)
		options := []any{a.get(0, "")}
		if l, ok := options[0].(*list); ok {
			options = l.items
		}
		return slices.ContainsFunc(options, func(option any) bool {
			r.tick()
			return has(s, r.str(option))
		})
	}
}

func finding(index func(s, part string) int) stringMethod {
	return func(r *run, s string, a arguments) any {
		s, skipped := r.between(s, a)
		at := index(s, r.str(a.get(0, "")))
		if at < 0 {
			return int64(-1)
		}
		return int64(skipped + utf8.RuneCountInString(s[:at]))
	}
}

func removing(trim func(s, affix string) string) stringMethod {
	return func(r *run, s string, a arguments) any { return trim(s, r.str(a.get(0, ""))) }
}

func changing(change func(string) string) stringMethod {
	return func(r *run, s string, _ arguments) any { return r.text(change(s)) }
}

func allAre(class func(rune) bool) stringMethod {
	return func(_ *run, s string, _ arguments) any { return s != "" && strings.TrimLeftFunc(s, class) == "" }
}

func (r *run) replace(s string, a arguments) any {
	old, replacement := r.str(a.get(0, "old")), r.str(a.get(1, "new"))
	r.reserve(strings.Count(s, old), len(replacement))
	return r.text(strings.Replace(s, old, replacement, integer(a.get(2, "count"), -1)))
}

func splitting(fromRight bool) stringMethod {
	return func(r *run, s string, a arguments) any {
		return r.sequence(plainList, r.split(s, a.get(0, "sep"), integer(a.get(1, "maxsplit"), -1), fromRight))
	}
}

func partition(fromRight bool) stringMethod {
	return func(r *run, s string, a arguments) any {
		separator := r.str(a.get(0, ""))
		switch parts := r.split(s, separator, 1, fromRight); {
		case len(parts) == 2:
			return r.sequence(tuple, []any{parts[0], separator, parts[1]})
		case fromRight:
			return r.sequence(tuple, []any{"", "", s})
		}
		return r.sequence(tuple, []any{s, "", ""})
	}
}

// split makes at most limit cuts, if that is not negative.
func (r *run) split(s string, separator any, limit int, fromRight bool) (parts []any) {
	for sep, _ := asString(separator); ; limit-- {
		if len(parts) > maxValueBytes/itemBytes {
			panic(tooLarge)
		}
		if absent(separator) {
			s = strip(s, nil, !fromRight, fromRight)
		} else if sep == "" {
			panic(fault("it splits at an empty separator"))
		}
		at, width := findSeparator(s, sep, fromRight)
		if at < 0 || limit == 0 {
			break
		}
		if fromRight {
			parts, s = append(parts, s[at+width:]), s[:at]
		} else {
			parts, s = append(parts, s[:at]), s[at+width:]
		}
	}
	if s != "" || !absent(separator) {
		parts = append(parts, s)
	}
	if fromRight {
		slices.Reverse(parts)
	}
	return parts
}

// findSeparator takes an empty separator for any white space.
func findSeparator(s, separator string, fromRight bool) (at, width int) {
	switch {
	case separator != "" && fromRight:
		return strings.LastIndex(s, separator), len(separator)
	case separator != "":
		return strings.Index(s, separator), len(separator)
	case fromRight:
		at = strings.LastIndexFunc(s, isSpace)
	default:
		at = strings.IndexFunc(s, isSpace)
	}
	_, width = utf8.DecodeRuneInString(s[max(at, 0):])
	return at, width
}

// lines is Python's str.splitlines.
func (r *run) lines(s string, keepEnds bool) (lines []string) {
	for s != "" {
		if len(lines) > maxValueBytes/itemBytes {
			panic(tooLarge)
		}
		at := strings.IndexAny(s, "\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029")
		if at < 0 {
			at = len(s)
		}
		_, width := utf8.DecodeRuneInString(s[at:])
		if strings.HasPrefix(s[at:], "\r\n") {
			width = 2
		}
		if keepEnds {
			at, width = at+width, 0
		}
		lines, s = append(lines, s[:at]), s[at+width:]
	}
	r.reserve(len(lines), itemBytes)
	return lines
}
