package grammar

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/pyjson"
)

// maxDepth limits how deep a schema nests, its references included.
const maxDepth = 100

// unsupported are the keywords that restrict a value and that cannot be held.
var unsupported = strings.Fields(`not if then else contains minContains maxContains uniqueItems multipleOf minProperties maxProperties
	patternProperties propertyNames dependencies dependentRequired dependentSchemas unevaluatedItems $dynamicRef $recursiveRef`)

// schema is one document on its way into a grammar.
type schema struct {
	*Builder
	root   any
	strict bool
	refs   map[string]Place
	depth  int
}

// Value takes JSON that satisfies a schema, as pyjson.Parse returns one. What cannot be held
// is an error if strict, and otherwise passed over.
func (b *Builder) Value(root any, strict bool, next Place) Place {
	return (&schema{Builder: b, root: root, strict: strict, refs: map[string]Place{}}).value(root, next)
}

func (s *schema) refuse(format string, args ...any) {
	if s.strict {
		s.fail(fmt.Errorf(format, args...))
	}
}

func (s *schema) value(document any, next Place) Place {
	o, isObject := document.(pyjson.Object)
	if s.depth++; s.depth > maxDepth {
		s.fail(fmt.Errorf("the schema nests more than %d deep", maxDepth))
	} else if !isObject && document != true && document != nil {
		s.fail(errors.New("a schema must be an object, or true"))
	}
	defer func() { s.depth-- }()
	if s.err != nil {
		return next
	}
	for _, member := range o {
		if slices.Contains(unsupported, member.Key) && member.Value != false {
			s.refuse("the keyword %s is not supported", member.Key)
		}
	}
	if start, ok := s.combination(o, next); ok {
		return start
	}
	kinds, listed := o.Get("type").([]any)
	if !listed {
		kinds = []any{o.Get("type")}
	}
	var choices []Place
	for _, kind := range kinds {
		choices = append(choices, s.typed(o, kind, next))
	}
	return s.Either(choices...)
}

// combination handles the keywords that stand in place of a type.
func (s *schema) combination(o pyjson.Object, next Place) (start Place, ok bool) {
	var choices []Place
	for _, keyword := range []string{"const", "enum", "$ref", "anyOf", "oneOf", "allOf"} {
		at := slices.IndexFunc(o, func(m pyjson.Member) bool { return m.Key == keyword })
		if at < 0 {
			continue
		}
		value, others := o[at].Value, slices.Delete(slices.Clone(o), at, at+1)
		items, _ := value.([]any)
		switch keyword {
		case "const":
			items = []any{value}
			fallthrough
		case "enum":
			for _, item := range items {
				text, _ := pyjson.Dump(item, pyjson.Style{}) // it was parsed
				choices = append(choices, s.Text(text, next))
			}
		case "$ref":
			name, _ := value.(string)
			return s.rule(s.refs, name, func() Place { return s.value(s.resolve(name), End) }, next), true
		case "allOf":
			if len(items) > 1 {
				s.refuse("the keyword allOf is supported only with one schema")
				items = items[:1]
			}
			fallthrough
		default:
			for _, item := range items {
				own, _ := item.(pyjson.Object)
				choices = append(choices, s.value(slices.Concat(own, others), next)) // Get finds the first of a key
			}
		}
		if choices == nil {
			s.fail(fmt.Errorf("%s must be a list that is not empty", keyword))
		}
		return s.Either(choices...), true
	}
	return End, false
}

func (s *schema) resolve(reference string) any {
	steps, target := strings.Split(reference, "/"), s.root
	for _, step := range steps[1:] {
		switch parent := target.(type) {
		case pyjson.Object:
			target = parent.Get(strings.NewReplacer("~1", "/", "~0", "~").Replace(step))
		case []any:
			if index, err := strconv.Atoi(step); err == nil && index >= 0 && index < len(parent) {
				target = parent[index]
			}
		}
	}
	if steps[0] != "#" || target == nil {
		s.fail(fmt.Errorf("the $ref %.80q is not within the schema", reference))
	}
	return target
}

func numeric(value any, absent float64) float64 {
	switch value := value.(type) {
	case int64:
		return float64(value)
	case float64:
		if !math.IsNaN(value) {
			return value
		}
	}
	return absent
}

func (s *schema) counts(o pyjson.Object, of string) (least, most int) {
	least, most = int(min(max(numeric(o.Get("min"+of), 0), 0), maxNodes)), int(min(max(numeric(o.Get("max"+of), -1), -1), maxNodes))
	if most >= 0 && most < least {
		s.fail(fmt.Errorf("min%s is above max%[1]s", of))
	}
	return least, most
}

// implied gives the type that a keyword stands for in a schema without one.
var implied = map[string]any{
	"properties": "object", "required": "object", "additionalProperties": "object", "items": "array", "prefixItems": "array", "minItems": "array", "maxItems": "array",
	"pattern": "string", "format": "string", "minLength": "string", "maxLength": "string",
	"minimum": "number", "maximum": "number", "exclusiveMinimum": "number", "exclusiveMaximum": "number",
}

func (s *schema) typed(o pyjson.Object, kind any, next Place) Place {
	for i := 0; kind == nil && i < len(o); i++ {
		kind = implied[o[i].Key]
	}
	switch name, _ := kind.(string); {
	case kind == nil:
		return s.anything(next)
	case name == "null":
		return s.Text("null", next)
	case name == "boolean":
		return s.Either(s.Text("true", next), s.Text("false", next))
	case name == "integer" || name == "number":
		low, above := numeric(o.Get("minimum"), math.Inf(-1)), numeric(o.Get("exclusiveMinimum"), math.Inf(-1))
		high, below := numeric(o.Get("maximum"), math.Inf(1)), numeric(o.Get("exclusiveMaximum"), math.Inf(1))
		return s.within(interval{max(low, above), min(high, below), above >= low, below <= high}, name == "number", next)
	case name == "string":
		return s.string(o, next)
	case name == "array":
		return s.array(o, next)
	case name == "object":
		return s.object(o, next)
	}
	s.fail(fmt.Errorf("%.40v is not a type of JSON Schema", kind))
	return next
}

func (s *schema) string(o pyjson.Object, next Place) Place {
	least, most := s.counts(o, "Length")
	format, _ := o.Get("format").(string)
	pattern, given := o.Get("pattern").(string)
	if !given {
		pattern = formats[format]
	}
	if pattern == "" {
		return s.text(least, most, next)
	}
	if least > 0 || most >= 0 {
		s.refuse("minLength and maxLength are not supported together with a pattern or a format")
	}
	start, err := s.matching(pattern, next)
	if err != nil {
		s.refuse("%w", err)
		return s.text(least, most, next)
	}
	return start
}

// nested returns a way to take a schema's value at any number of places.
func (s *schema) nested(document any) func(next Place) Place {
	return s.Once(func(next Place) Place { return s.value(document, next) })
}

func (s *schema) array(o pyjson.Object, next Place) Place {
	least, most := s.counts(o, "Items")
	first, _ := o.Get("prefixItems").([]any)
	rest := o.Get("items")
	if tuple, older := rest.([]any); older {
		first, rest = tuple, nil
	}
	if (rest == false || rest == nil && first != nil) && least <= len(first) && (most < 0 || most > len(first)) {
		most = len(first)
	}
	others := s.nested(rest)
	return s.list("[]", least, most, len(first), func(index int, next Place) Place {
		if index < len(first) {
			return s.value(first[index], next)
		}
		return others(next)
	}, next)
}

// object takes the properties in the schema's order, and no others unless it names none.
func (s *schema) object(o pyjson.Object, next Place) Place {
	properties, named := o.Get("properties").(pyjson.Object)
	required, _ := o.Get("required").([]any)
	others, needed := o.Get("additionalProperties"), map[string]bool{}
	for _, item := range required {
		name, _ := item.(string)
		needed[name] = true
	}
	absent := maps.Clone(needed)
	for _, property := range properties {
		delete(absent, property.Key)
	}
	for _, name := range slices.Sorted(maps.Keys(absent)) {
		properties = append(slices.Clip(properties), pyjson.Member{Key: name, Value: others})
	}
	if len(properties) == 0 && others != false && (!named || others != nil) {
		return s.mapping(s.nested(others), next)
	}
	// The two paths are before any property, and after one.
	first := s.Space(s.Text("}", next))
	later := first
	for _, property := range slices.Backward(properties) {
		if property.Value == false {
			continue
		}
		own := s.Space(s.Text(`"`+escaped(property.Key)+`":`, s.Space(s.value(property.Value, later))))
		if needed[property.Key] {
			first, later = own, s.Text(",", own)
		} else {
			first, later = s.Either(own, first), s.Either(s.Text(",", own), later)
		}
	}
	return s.Text("{", first)
}
