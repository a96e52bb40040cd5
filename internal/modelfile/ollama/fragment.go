package ollama

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// fragment is a part of a Go template, in units: words, tags and single characters of text, and whole actions.
type fragment []unit

type unit struct {
	text     string
	isAction bool
}

var unitSpelling = regexp.MustCompile(`(?s)<[^<>\s]*>|\w+|.`)

func literal(text string) (f fragment) {
	for _, word := range unitSpelling.FindAllString(text, -1) {
		f = append(f, unit{text: word})
	}
	return f
}

// action is code of the template, with its braces.
func action(code string) fragment { return fragment{{code, true}} }

func (f fragment) String() string {
	var code, text strings.Builder
	for _, u := range f {
		if u.isAction {
			code.WriteString(spell(text.String()) + u.text)
			text.Reset()
		} else {
			text.WriteString(u.text)
		}
	}
	return code.String() + spell(text.String())
}

// spell writes text so that it stays text, both in a template and between a Modelfile's triple quotes.
func spell(text string) string {
	isDropped := func(r rune) bool { return r != '\n' && !strconv.IsPrint(r) }
	if strings.Contains(text+"{", "{{") || strings.Contains(text, `"""`) || strings.ContainsFunc(text, isDropped) {
		return "{{ " + strconv.Quote(text) + " }}"
	}
	return text
}

// choose returns yes if a condition holds, and else no. What the two begin and end with is written once.
func choose(condition string, yes, no fragment) fragment {
	shorter, head, tail := min(len(yes), len(no)), 0, 0
	for head < shorter && yes[head] == no[head] {
		head++
	}
	if head == len(yes) && head == len(no) {
		return yes
	}
	for head+tail < shorter && yes[len(yes)-1-tail] == no[len(no)-1-tail] {
		tail++
	}
	code := "{{ if " + condition + " }}" + yes[head:len(yes)-tail].String()
	if otherwise := no[head : len(no)-tail]; len(otherwise) > 0 {
		code += "{{ else }}" + otherwise.String()
	}
	return slices.Concat(yes[:head], action(code+"{{ end }}"), yes[len(yes)-tail:])
}

// blank is a stand-in that a probe has put into a prompt, and the action that takes its place.
type blank struct {
	pattern *regexp.Regexp
	code    string
}

// fill turns a prompt's text into a fragment. Of two blanks that overlap, the earlier in the list counts.
func fill(text string, blanks []blank) (f fragment) {
	if len(blanks) == 0 {
		return literal(text)
	}
	for i, between := range blanks[0].pattern.Split(text, -1) {
		if i > 0 {
			f = append(f, action(blanks[0].code)...)
		}
		f = append(f, fill(between, blanks[1:])...)
	}
	return f
}
