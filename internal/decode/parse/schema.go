package parse

import (
	"encoding/json"
	"net/url"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
)

// jsonTypes is a set of the types of JSON Schema.
type jsonTypes uint8

const (
	typeString jsonTypes = 1 << iota
	typeNumber
	typeBoolean
	typeNull
	typeArray
	typeObject
	anyType = typeObject<<1 - 1
)

var typesByName = map[string]jsonTypes{
	"string": typeString, "integer": typeNumber, "number": typeNumber, "boolean": typeBoolean, "null": typeNull,
	"array": typeArray, "object": typeObject,
}

// typeOfJSON names the type of a valid JSON text.
func typeOfJSON(text string) string {
	switch text[0] {
	case '"':
		return "string"
	case 't', 'f':
		return "boolean"
	case 'n':
		return "null"
	case '[':
		return "array"
	case '{':
		return "object"
	}
	return "number"
}

// schema is a part of a tool's JSON Schema, as far as it tells the types of values.
type schema struct{ root, own any }

// maxVisits bounds the work on one value's schema, whose references may form a cycle.
const maxVisits = 256

// visit calls a function on the schema, and on each that it refers to or is made of.
func (s schema) visit(each func(pyjson.Object)) {
	queue := []any{s.own}
	for i := 0; i < len(queue); i++ {
		o, _ := queue[i].(pyjson.Object)
		each(o)
		more := []any{}
		if reference, ok := o.Get("$ref").(string); ok {
			more = append(more, s.resolve(reference))
		}
		for _, keyword := range []string{"anyOf", "oneOf", "allOf"} {
			parts, _ := o.Get(keyword).([]any)
			more = append(more, parts[:min(len(parts), maxVisits)]...)
		}
		queue = append(queue, more[:min(len(more), maxVisits-len(queue))]...)
	}
}

var pointerEscapes = strings.NewReplacer("~1", "/", "~0", "~")

func (s schema) resolve(reference string) any {
	target := s.root
	reference, _ = url.PathUnescape(reference) // a faulty one leads to the root
	for _, step := range strings.Split(reference, "/")[1:] {
		parent, _ := target.(pyjson.Object)
		target = parent.Get(pointerEscapes.Replace(step))
	}
	return target
}

// types returns those that a value may have.
func (s schema) types() jsonTypes {
	var all jsonTypes
	s.visit(func(o pyjson.Object) {
		names, isList := o.Get("type").([]any)
		if !isList {
			names = []any{o.Get("type")}
		}
		for _, item := range names {
			name, _ := item.(string)
			all |= typesByName[strings.ToLower(name)]
		}
		if o.Get("nullable") == true {
			all |= typeNull
		}
		for _, value := range choicesOf(o) {
			all |= typesByName[typeOfJSON(dump(value))]
		}
	})
	if all == 0 {
		return anyType
	}
	return all
}

// choicesOf returns the values that a schema lists.
func choicesOf(o pyjson.Object) []any {
	if value := o.Get("const"); value != nil {
		return []any{value}
	}
	values, _ := o.Get("enum").([]any)
	return values
}

// inner joins what a function finds in each part of the schema.
func (s schema) inner(find func(pyjson.Object) any) schema {
	var parts []any
	s.visit(func(o pyjson.Object) {
		if part := find(o); part != nil {
			parts = append(parts, part)
		}
	})
	return schema{s.root, object("anyOf", parts)}
}

func (s schema) property(key string) schema {
	return s.inner(func(o pyjson.Object) any {
		properties, _ := o.Get("properties").(pyjson.Object)
		if own := properties.Get(key); own != nil {
			return own
		}
		return o.Get("additionalProperties")
	})
}

func (s schema) item() schema {
	return s.inner(func(o pyjson.Object) any { return o.Get("items") })
}

// typed returns the JSON of a value that was written as text. The schema decides where the text could be either a
// string or a literal. Text that fits no type of the schema is kept, as a literal if it is one.
func (k *keyed) typed(text string, s schema) string {
	if k.elements {
		return k.typedElement(text, s, 0)
	}
	return k.typedLiteral(text, s.types())
}

func (k *keyed) typedLiteral(text string, allowed jsonTypes) string {
	value, ok := literalOf(text, k.quote)
	if !ok {
		return quoted(text)
	}
	own := typesByName[typeOfJSON(value)]
	switch {
	case k.text != k.other:
		// The syntax has said that this is a literal.
		return value
	case own == typeString, allowed&own == 0 && allowed&typeString != 0:
		return quoted(text)
	case allowed == anyType && own&(typeArray|typeObject) == 0 && !json.Valid([]byte(text)) && !k.python:
		// Without a schema, None is a word unless the template itself writes null so.
		return quoted(text)
	}
	return value
}

// typedElement is typed for a syntax in which lists and objects are nested elements.
func (k *keyed) typedElement(text string, s schema, depth int) string {
	allowed := s.types()
	children, ok := k.children(text)
	switch {
	case text == "" && allowed&typeString == 0 && allowed&typeArray != 0:
		return "[]"
	case text == "" && allowed&typeString == 0 && allowed&typeObject != 0:
		return "{}"
	case text == "" && allowed&typeString == 0:
		return "null"
	case !ok || depth == maxDepth:
		return k.typedLiteral(text, allowed)
	}
	isList := children[0].Key == "item" && allowed&typeArray != 0
	written := make([]string, len(children))
	for i, child := range children {
		if isList {
			written[i] = k.typedElement(child.Value.(string), s.item(), depth+1)
		} else {
			written[i] = quoted(child.Key) + ": " + k.typedElement(child.Value.(string), s.property(child.Key), depth+1)
		}
	}
	if isList {
		return "[" + strings.Join(written, ", ") + "]"
	}
	return "{" + strings.Join(written, ", ") + "}"
}

// elementPrefix stands before each tag, and keeps it apart from markup within strings.
func (k *keyed) elementPrefix() string {
	prefix, _, _ := strings.Cut(k.other.close, "</")
	return prefix
}

// children returns the name and the text of each element, if a text is nothing but one or more elements.
func (k *keyed) children(text string) (children pyjson.Object, ok bool) {
	prefix := k.elementPrefix()
	depth, start := 0, 0
	for at := 0; at < len(text); {
		before, after, _ := strings.Cut(text[at:], prefix+"<")
		name, rest, isTag := strings.Cut(after, ">")
		if !isTag || depth == 0 && (trim(before) != "" || strings.HasPrefix(name, "/")) {
			return nil, false
		}
		end := at + len(before)
		at = len(text) - len(rest)
		if !strings.HasPrefix(name, "/") {
			if depth == 0 {
				start = at
			}
			depth++
			continue
		}
		depth--
		if depth == 0 {
			children = append(children, pyjson.Member{Key: name[1:], Value: text[start:end]})
		}
	}
	return children, depth == 0 && children != nil
}
