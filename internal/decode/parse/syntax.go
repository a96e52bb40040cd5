package parse

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// syntax describes how calls are written, in patterns. A run of calls is first, arguments, then next and arguments
// for each further call, and then closing.
type syntax struct {
	first, next, closing string
	// afterReasoning, if not empty, stands in place of first directly after a block of reasoning.
	afterReasoning string
	// otherFirsts are further spellings of first that the parser takes.
	otherFirsts []string
	// keyed describes arguments that are written one by one. If it is nil, they are a JSON object.
	keyed *keyed
	// python says that such an object is written as Python prints it.
	python bool
}

// keyed describes arguments that each have their own markers, as in <parameter=KEY>VALUE</parameter> or KEY='VALUE'.
type keyed struct {
	// text holds a string as it is, without escapes. It is the zero form if strings are written as literals.
	text form
	// wrapped, if not the zero form, is what the template uses for a string with markup in it, such as CDATA.
	wrapped form
	// other holds any other value, as a literal. If it equals text, only the tool's schema tells the two apart.
	other form
	// opens gives other.open for each JSON type, since some syntaxes name the type there.
	opens     map[string]string
	separator string
	// quote is the marker around strings within literals, if it is not a quotation mark.
	quote string
	// elements says that lists and objects are written as nested XML elements.
	elements bool
	// python says that the template writes True and None.
	python bool
}

// form is the patterns on either side of one argument's value.
type form struct{ open, close string }

// envelopeKeys matches the start of a JSON object that holds a call, up to its arguments.
var envelopeKeys = regexp.MustCompile(`\{(?:\s*"\w+"\s*:\s*"?[\w\x01-\x04]+"?\s*,)*\s*"(\w+)"\s*:\s*$`)

var nameMember = regexp.MustCompile(`"(\w+)"\s*:\s*"` + holeName + `"`)

// envelope is a JSON object that holds both the name and the arguments of a call. Models order its members freely.
type envelope struct {
	// head is the pattern from its opening brace to the arguments.
	head                  string
	nameKey, argumentsKey string
}

// envelope returns nil if the syntax has none.
func (s *syntax) envelope() *envelope {
	head := envelopeKeys.FindStringSubmatch(s.first)
	if head == nil || s.keyed != nil {
		return nil
	}
	rest, _, closed := strings.Cut(s.closing, "}")
	name := nameMember.FindStringSubmatch(head[0] + rest)
	if name == nil || !closed {
		return nil
	}
	return &envelope{head: head[0], nameKey: name[1], argumentsKey: head[1]}
}

// firsts returns every pattern that may begin a run of calls.
func (s *syntax) firsts() []string {
	all := slices.Concat([]string{s.first, s.afterReasoning}, s.otherFirsts)
	return distinct(all)
}

// distinct returns the patterns that are not blank, each once, without white space at their start.
func distinct(patterns []string) (kept []string) {
	for _, pattern := range patterns {
		pattern = trimLeft(pattern)
		if pattern != "" && !slices.Contains(kept, pattern) {
			kept = append(kept, pattern)
		}
	}
	return kept
}

// isMarked reports whether a first pattern begins with something that ordinary text would not hold. One that does
// not, such as a bare JSON object, is a call only at the start of a message.
func isMarked(first string) bool {
	const shortestMarker = 4
	lead := trimLeft(first)
	if at := strings.IndexAny(lead, "{"+holes); at >= 0 {
		lead = lead[:at]
	}
	return len(trim(lead)) >= shortestMarker || trim(lead) != "" && strings.Trim(lead, ">"+blank) == ""
}

// markers returns all the text of the syntax but its closing.
func (s *syntax) markers() []string {
	all := append(s.firsts(), s.next)
	if k := s.keyed; k != nil {
		all = append(all, k.text.open, k.text.close, k.other.open, k.other.close, k.separator)
	}
	return all
}

// write spells calls as the model would. own is applied to the syntax's own text, as opposed to the calls'.
func (s *syntax) write(calls []Call, own func(string) string) string {
	var text strings.Builder
	fill := func(pattern string, index int) {
		call := calls[index]
		values := strings.NewReplacer(holeName, call.Name, holeID, call.ID, holeCount, strconv.Itoa(index))
		text.WriteString(values.Replace(own(pattern)))
	}
	for i, call := range calls {
		switch {
		case i == 0:
			fill(s.first, i)
		case s.next == "":
			fill(s.closing+"\n", i-1)
			fill(s.first, i)
		default:
			end, start := s.splitNext()
			fill(end, i-1)
			fill(start, i)
		}
		text.WriteString(s.writeArguments(call, own))
	}
	fill(s.closing, len(calls)-1)
	return trim(text.String())
}

// splitNext parts next into the end of one call and the start of another.
func (s *syntax) splitNext() (end, start string) {
	end = commonStart(s.next, s.closing)
	return end, s.next[len(end):]
}

func (s *syntax) writeArguments(call Call, own func(string) string) string {
	members, isObject := call.parsedArguments().(pyjson.Object)
	switch {
	case !isObject:
		return call.Arguments
	case s.keyed == nil:
		return dump(members)
	}
	written := make([]string, len(members))
	for i, member := range members {
		f := s.keyed.text
		value, isText := member.Value.(string)
		if !isText || f == (form{}) {
			value = dump(member.Value)
			f = s.keyed.formFor(typeOfJSON(value))
		}
		written[i] = withKey(own(f.open), member.Key) + value + withKey(own(f.close), member.Key)
	}
	return strings.Join(written, own(s.keyed.separator))
}

// formFor returns the form in which a literal of a JSON type is written.
func (k *keyed) formFor(jsonType string) form {
	if open, ok := k.opens[jsonType]; ok {
		return form{open, k.other.close}
	}
	return k.other
}

func withKey(pattern, key string) string { return strings.ReplaceAll(pattern, holeKey, key) }

// parsedArguments returns them as templates expect: parsed, or as text if they are no JSON.
func (c Call) parsedArguments() any {
	if trim(c.Arguments) == "" {
		return pyjson.Object{}
	}
	parsed, err := pyjson.Parse([]byte(c.Arguments))
	switch {
	case err != nil:
		return c.Arguments
	case parsed == nil:
		return pyjson.Object{}
	}
	return parsed
}
