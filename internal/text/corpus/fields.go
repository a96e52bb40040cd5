package corpus

import (
	"fmt"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// Fields looks up the members of a row as people spell their keys: "answerKey", "answer_key" and
// "Answer Key" are one key. A null counts as absent, since a table gives every row all its columns.
type Fields struct {
	object pyjson.Object
	folded []string
	taken  []bool
}

// NewFields indexes an object.
func NewFields(object pyjson.Object) *Fields {
	f := &Fields{object: object, folded: make([]string, len(object)), taken: make([]bool, len(object))}
	for i, member := range object {
		// A leading underscore marks a key as the data set's own, as in "_id".
		if !strings.HasPrefix(member.Key, "_") {
			f.folded[i] = fold(member.Key)
		}
	}
	return f
}

// fold returns the letters and digits of a name, in lower case.
func fold(name string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsLetter(r) && !unicode.IsDigit(r) {
			return -1
		}
		return unicode.ToLower(r)
	}, norm.NFKC.String(name))
}

// index prefers the exact spelling. It returns -1 for a key that is absent.
func (f *Fields) index(key string) int {
	if key == "" {
		return -1
	}
	found, folded := -1, strings.ReplaceAll(key, "_", "")
	for i, member := range f.object {
		switch {
		case member.Value == nil:
		case member.Key == key:
			return i
		case found < 0 && f.folded[i] == folded:
			found = i
		}
	}
	return found
}

// Present returns those of the keys, which are in lower case, that the row has.
func (f *Fields) Present(keys ...string) []string {
	var present []string
	for _, key := range keys {
		if f.index(key) >= 0 {
			present = append(present, key)
		}
	}
	return present
}

// First returns the first of the keys that the row has, or "".
func (f *Fields) First(keys ...string) string {
	for _, key := range keys {
		if f.index(key) >= 0 {
			return key
		}
	}
	return ""
}

// Has reports whether the row has all the keys.
func (f *Fields) Has(keys ...string) bool { return len(f.Present(keys...)) == len(keys) }

// Peek returns the value of a key, or nil.
func (f *Fields) Peek(key string) any {
	i := f.index(key)
	if i < 0 {
		return nil
	}
	return f.object[i].Value
}

// Take is Peek, and counts the key as read.
func (f *Fields) Take(key string) any {
	i := f.index(key)
	if i < 0 {
		return nil
	}
	f.taken[i] = true
	return f.object[i].Value
}

// Text takes a string, or a number as it is spelled. It returns "" for a key that is absent.
func (f *Fields) Text(key string) (string, error) {
	value := f.Take(key)
	text, ok := Spell(value)
	if !ok && value != nil {
		return "", fmt.Errorf("%q must be a string", key)
	}
	return text, nil
}

// Rest returns the members that were not taken, without the nulls.
func (f *Fields) Rest() pyjson.Object {
	var rest pyjson.Object
	for i, member := range f.object {
		if !f.taken[i] && member.Value != nil {
			rest = append(rest, member)
		}
	}
	return rest
}

// Keys lists the row's keys for a message.
func (f *Fields) Keys() string { return listKeys(f.object) }

func listKeys(object pyjson.Object) string {
	const most = 12
	if len(object) == 0 {
		return "no keys"
	}
	var keys []string
	for _, member := range object[:min(len(object), most)] {
		key := fmt.Sprintf("%.40q", member.Key)
		if member.Value == nil {
			key += " (null)"
		}
		keys = append(keys, key)
	}
	if len(object) > most {
		keys = append(keys, "...")
	}
	return strings.Join(keys, ", ")
}

// Spell returns a string, or a number or a truth value as JSON has it.
func Spell(value any) (text string, ok bool) {
	switch value := value.(type) {
	case string:
		return value, true
	case nil, []any, pyjson.Object:
		return "", false
	}
	text, err := pyjson.Dump(value, pyjson.Style{})
	return text, err == nil
}

// Unquote returns the list or object that a string holds as JSON, and any other value as it is.
// Tables store nested values in that way.
func Unquote(value any) any {
	text, _ := value.(string)
	text = strings.TrimSpace(text)
	if !strings.HasPrefix(text, "[") && !strings.HasPrefix(text, "{") {
		return value
	}
	parsed, err := pyjson.Parse([]byte(text))
	if err != nil {
		return value
	}
	return parsed
}
