package parse

import (
	"regexp"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/grammar"
)

// keyedGrammar spells one tool's arguments in a keyed syntax. It takes only texts that the parser reads as the values
// that they were meant for, so that the tool's schema holds for what the client gets.
type keyedGrammar struct {
	keyed *keyed
	// finishes are the patterns that show that there are no more arguments.
	finishes []string
	b        *grammar.Builder
	tool     Tool
	// named says that some argument has been spelled, and lost that the syntax cannot hold the name of one.
	named, lost bool
}

// deepestElement is the nesting from which lists and objects are written as JSON, where they could be elements.
const deepestElement = 3

// keyedArguments takes a tool's arguments. ok is false if the syntax cannot spell them.
func keyedArguments(b *grammar.Builder, r *callReader, tool Tool) (arguments grammar.Place, ok bool) {
	k := r.keyed
	notation := grammar.Notation{
		PythonWords: k.python || k.text != k.other, SingleQuotes: true, Quote: k.quote, Avoid: k.stop(k.other),
	}
	if k.other.close != "" && notation.Avoid == "" {
		return grammar.End, false
	}
	g := &keyedGrammar{keyed: k, finishes: r.finishes, b: b, tool: tool}
	root := schema{tool.Parameters, tool.Parameters}
	values := b.Arguments(tool.Parameters, tool.Strict, notation)
	arguments = b.Members(values, k.separator, g.member(root, 0), grammar.End)
	return arguments, arguments.Possible() && !g.lost && (g.named || !root.hasFreeKeys())
}

// hasFreeKeys reports whether a schema asks for keys that it does not name.
func (s schema) hasFreeKeys() (free bool) {
	s.visit(func(o pyjson.Object) {
		further := o.Get("additionalProperties")
		free = free || further != nil && further != false || o.Get("patternProperties") != nil
	})
	return free
}

// stop returns a text without which a value of some form cannot end, or "" if the form closes with no tag.
func (k *keyed) stop(f form) string {
	if k.elements {
		return k.elementPrefix() + "<"
	}
	before, _, hasKey := strings.Cut(f.close, holeKey)
	if tag := anyTag.FindString(before); tag != "" || !hasKey || !strings.HasSuffix(before, "</") {
		return tag
	}
	return "</"
}

// member returns the way to spell a member of an object, whose schema the parser knows as parent.
func (g *keyedGrammar) member(parent schema, depth int) func(string, grammar.Schema) grammar.Place {
	return func(key string, value grammar.Schema) grammar.Place {
		open := g.keyed.formFor("number").open
		f, s := match(trim(open), trimLeft(withKey(open, key))+" ", []string{g.tool.Name})
		if s != whole || f.key != key {
			g.lost = true
			return g.b.Either()
		}
		g.named = true
		return g.argument(key, value, parent.property(key), depth)
	}
}

// argument takes a value between its markers.
func (g *keyedGrammar) argument(key string, value grammar.Schema, known schema, depth int) grammar.Place {
	b, k := g.b, g.keyed
	var choices []grammar.Place
	add := func(f form, inner part) {
		if rest := inner(fill(b, withKey(f.close, key), g.tool.Name, grammar.End)); rest.Possible() {
			choices = append(choices, fill(b, withKey(f.open, key), g.tool.Name, rest))
		}
	}
	// Where strings and other values have the same markers, the parser goes by the schema's types.
	allowed := anyType
	if k.text == k.other {
		allowed = known.types()
	}
	for _, f := range []form{k.wrapped, k.text} {
		if f != (form{}) {
			add(f, func(next grammar.Place) grammar.Place { return b.Raw(value, g.misread(f, allowed), next) })
		}
	}
	for _, name := range []string{"null", "boolean", "number", "array", "object", "string"} {
		if allowed&typesByName[name] != 0 && (name != "string" || k.text == form{}) {
			add(k.formFor(name), func(next grammar.Place) grammar.Place { return b.ValueOfType(value, name, next) })
		}
	}
	switch {
	case !k.elements || depth == deepestElement || allowed&typeString != 0:
	case allowed&typeArray != 0:
		item := func(value grammar.Schema) grammar.Place {
			return g.nested().argument("item", value, known.item(), depth+1)
		}
		add(k.other, func(next grammar.Place) grammar.Place { return b.Items(value, item, next) })
	case allowed&typeObject != 0:
		member := g.nested().member(known, depth+1)
		add(k.other, func(next grammar.Place) grammar.Place { return b.Members(value, "", member, next) })
	}
	return b.Either(choices...)
}

// nested returns the grammar of the elements within an argument.
func (g *keyedGrammar) nested() *keyedGrammar {
	prefix := g.keyed.elementPrefix()
	element := form{prefix + "<" + holeKey + ">", prefix + "</" + holeKey + ">"}
	return &keyedGrammar{keyed: &keyed{text: element, other: element, elements: true}, b: g.b, tool: g.tool}
}

const (
	anyText  = `[\s\S]*`
	anySpace = `[ \t\r\n]*`
)

// literalForms match at least the texts that the parser takes for a value of each type.
var literalForms = []struct {
	jsonTypes
	pattern string
}{
	{typeNull, `null|None`},
	{typeBoolean, `[Tt]rue|[Ff]alse`},
	{typeNumber, `-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?`},
	{typeArray, `\[` + anyText + `\]`},
	{typeObject, `\{` + anyText + `\}`},
}

// misread returns a regular expression for the strings that the parser would not read back from a form: those that
// end it early, and those that pass for another form or for a value of another type.
func (g *keyedGrammar) misread(f form, allowed jsonTypes) string {
	k := g.keyed
	patterns := []string{anyText + "(?:" + g.endings(f) + ")" + anyText}
	if f == k.text && k.wrapped != (form{}) {
		patterns = append(patterns, anySpace+loosely(strings.TrimPrefix(k.wrapped.open, f.open))+anyText)
	}
	if f != k.other {
		return strings.Join(patterns, "|")
	}
	if allowed&typeString == 0 {
		allowed, patterns = anyType, append(patterns, "")
	}
	for _, literal := range literalForms {
		if allowed&literal.jsonTypes != 0 {
			patterns = append(patterns, anySpace+"(?:"+literal.pattern+")"+anySpace)
		}
	}
	return strings.Join(patterns, "|")
}

// endings returns a regular expression for what may end a value. A bare quotation mark does so only before the next
// argument or the end of the call, so that code keeps its own.
func (g *keyedGrammar) endings(f form) string {
	k := g.keyed
	if stop := k.stop(f); stop != "" {
		return regexp.QuoteMeta(stop)
	}
	followers := append([]string{}, g.finishes...)
	for _, next := range k.forms() {
		followers = append(followers, k.separator+next.open)
	}
	for i, follower := range followers {
		// From its first closing marker on, a follower could be the text that really follows the value.
		follower, _, _ = strings.Cut(follower, firstAtom(f.close))
		followers[i] = loosely(f.close + follower)
	}
	return strings.Join(followers, "|")
}

// loosely returns a regular expression that matches at least what a pattern does.
func loosely(pattern string) string {
	var parts []string
	for _, atom := range atoms(pattern) {
		switch {
		case trim(atom) == "":
		case strings.Contains(holes, atom):
			parts = append(parts, `[^<>"'(){},\n]+`)
		default:
			parts = append(parts, regexp.QuoteMeta(atom))
		}
	}
	return strings.Join(parts, anySpace)
}
