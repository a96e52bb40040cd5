package schema

import (
	"encoding/json"
	"math"
	"math/big"
	"slices"
	"strconv"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/grammar/internal/regular"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// keywords returns the formula in which all of a schema's keywords hold together.
func (d *document) keywords(schema *location) *formula {
	var parts []*formula
	for _, at := range d.children(schema) {
		// Clients write null for a keyword that they leave out.
		if at.value == nil && at.step != "const" {
			continue
		}
		var part *formula
		err := d.meter.Guard(func() { part = d.keyword(at) })
		if err != nil && d.strict {
			work.Fail("%w", err)
		}
		if part != nil {
			parts = append(parts, part)
			schema.formula.keywords = append(schema.formula.keywords, at.step)
		}
	}
	return d.and(parts...)
}

// sibling returns another keyword of the same schema, or nil.
func (d *document) sibling(at *location, keyword string) *location {
	other := d.child(at.parent, keyword)
	if other == nil || other.value == nil {
		return nil
	}
	return other
}

// keyword returns nil for one that restricts nothing, or that is read with a sibling.
func (d *document) keyword(at *location) *formula {
	switch at.step {
	case "$ref":
		return d.schema(d.resolve(at))
	case "$dynamicRef", "$recursiveRef":
		work.Fail("the keyword %s is not supported, at %.200s: use $ref", at.step, at.parent.pointer)
	case "allOf":
		return d.and(d.schemas(at)...)
	case "anyOf":
		return d.or(d.schemas(at)...)
	case "oneOf":
		return d.exactlyOne(d.schemas(at))
	case "not":
		return d.not(d.schema(at))
	case "if":
		return d.implies(d.schema(at), d.optional(d.sibling(at, "then")), d.optional(d.sibling(at, "else")))
	case "type":
		return d.typed(at)
	case "const":
		return d.among([]*location{at})
	case "enum":
		as[[]any](at, "a list")
		return d.among(d.children(at))
	case "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum":
		return d.bound(at)
	case "multipleOf":
		step := at.rational()
		if step.Sign() <= 0 {
			at.mustBe("above 0")
		}
		return d.numbersIn(&number{step: step}, &number{notSteps: []*big.Rat{step}})
	case "minLength", "maxLength":
		length := at.counts()
		return d.stringsIn(exactly(d.r.Repeat(regular.Any, length.least, length.most)))
	case "pattern":
		return d.stringsIn(d.pattern(as[string](at, "a string")))
	case "format":
		return d.format(at)
	}
	if f := d.arrayKeyword(at); f != nil {
		return f
	}
	return d.objectKeyword(at)
}

func (d *document) optional(at *location) *formula {
	if at == nil {
		return d.anything
	}
	return d.schema(at)
}

func (d *document) schemas(at *location) []*formula {
	as[[]any](at, "a list of schemas")
	var list []*formula
	for _, item := range d.children(at) {
		list = append(list, d.schema(item))
	}
	return list
}

// pattern matches anywhere in a string, unless it has anchors.
func (d *document) pattern(pattern string) language {
	return language{
		d.r.Containing(d.r.Parse(pattern, regular.Narrow)),
		d.r.Containing(d.r.Parse(pattern, regular.Wide)),
	}
}

var typeNames = map[string]types{
	"null": typeNull, "boolean": typeTrue | typeFalse, "number": typeNumber, "integer": typeNumber,
	"string": typeString, "array": typeArray, "object": typeObject,
}

func (d *document) typed(at *location) *formula {
	names, ok := at.value.([]any)
	if !ok {
		names = []any{at.value}
	}
	var all types
	for _, item := range names {
		name, _ := item.(string)
		if typeNames[name] == 0 {
			work.Fail("%.40v is not a type of JSON Schema, at %.200s", item, at.parent.pointer)
		}
		all |= typeNames[name]
	}
	if all&typeNumber == 0 || slices.Contains(names, "number") {
		return d.ofTypes(all)
	}
	one := big.NewRat(1, 1)
	return d.and(d.ofTypes(all), d.numbersIn(&number{step: one, integer: true}, &number{notSteps: []*big.Rat{one}}))
}

// maxDigits limits a number in a schema, a little above the largest float.
const maxDigits = 400

// rational returns a number as the decimal that was written, so that 0.1 is a tenth.
func (at *location) rational() *big.Rat {
	var text string
	switch value := at.value.(type) {
	case int64:
		return big.NewRat(value, 1)
	case float64:
		text = strconv.FormatFloat(min(max(value, -math.MaxFloat64), math.MaxFloat64), 'g', -1, 64)
	case json.Number:
		text = string(value)
	}
	if len(text) > maxDigits {
		at.mustBe("a number of at most " + strconv.Itoa(maxDigits) + " digits")
	}
	r, ok := new(big.Rat).SetString(text)
	if !ok {
		at.mustBe("a number")
	}
	return r
}

// count returns the value of a keyword that counts. No answer comes near the largest that is told apart.
func (at *location) count() int {
	r := at.rational()
	if !r.IsInt() || r.Sign() < 0 {
		at.mustBe("a whole number from 0")
	}
	if r.Cmp(big.NewRat(regular.Unbounded-2, 1)) > 0 {
		return regular.Unbounded - 2
	}
	return int(r.Num().Int64())
}

// counts returns the lengths that a keyword such as minItems or maxItems allows.
func (at *location) counts() counts {
	if at.step[:3] == "min" {
		return counts{at.count(), regular.Unbounded}
	}
	return counts{0, at.count()}
}

func (d *document) bound(at *location) *formula {
	if _, isFlag := at.value.(bool); isFlag && at.step[0] == 'e' {
		return nil
	}
	edge := bound{value: at.rational(), open: at.step[0] == 'e'}
	lower := at.step == "minimum" || at.step == "exclusiveMinimum"
	// Draft 4 and OpenAPI 3.0 make a bound exclusive with a flag beside it.
	flag := d.sibling(at, "exclusiveMaximum")
	if lower {
		flag = d.sibling(at, "exclusiveMinimum")
	}
	if flag != nil && flag.value == true {
		edge.open = true
	}
	opposite := bound{value: edge.value, open: !edge.open}
	if lower {
		return d.numbersIn(&number{low: edge}, &number{high: opposite})
	}
	return d.numbersIn(&number{high: edge}, &number{low: opposite})
}

// among is enum. Its values are formulas like any other, so that they combine with their siblings.
func (d *document) among(list []*location) *formula {
	var choices []*formula
	var texts []string
	for _, at := range list {
		if text, ok := at.value.(string); ok {
			texts = append(texts, text)
		} else {
			choices = append(choices, d.constant(at))
		}
	}
	if texts != nil {
		choices = append(choices, d.and(d.ofTypes(typeString), d.stringsIn(exactly(d.r.Literals(texts)))))
	}
	return d.or(choices...)
}

// constant is one value that is no string.
func (d *document) constant(at *location) *formula {
	d.meter.Enter()
	defer d.meter.Leave()
	var parts []*formula
	var names []string
	for _, child := range d.children(at) {
		parts, names = append(parts, d.among([]*location{child})), append(names, child.step)
	}
	size := counts{len(parts), len(parts)}
	switch value := at.value.(type) {
	case nil:
		return d.ofTypes(typeNull)
	case bool:
		if value {
			return d.ofTypes(typeTrue)
		}
		return d.ofTypes(typeFalse)
	case []any:
		return d.and(d.ofTypes(typeArray), d.itemCount(size), d.tuple(parts))
	case pyjson.Object:
		return d.and(d.ofTypes(typeObject), d.memberCount(size), d.properties(names, parts), d.requiring(names))
	}
	point := bound{value: at.rational()}
	beside := bound{value: point.value, open: true}
	n := &number{low: point, high: point}
	if float, ok := at.value.(float64); ok && !math.IsInf(float, 0) {
		n.spelling = pyjson.Float(float)
	}
	return d.and(d.ofTypes(typeNumber), d.numbersIn(n, &number{high: beside}, &number{low: beside}))
}

func (d *document) arrayKeyword(at *location) *formula {
	_, isList := at.value.([]any)
	switch at.step {
	case "minItems", "maxItems":
		return d.itemCount(at.counts())
	case "prefixItems":
		return d.tuple(d.schemas(at))
	case "items":
		if isList {
			return d.tuple(d.schemas(at))
		}
		return d.itemsFrom(listLength(d.sibling(at, "prefixItems")), d.schema(at))
	case "additionalItems":
		if first := listLength(d.sibling(at, "items")); first > 0 {
			return d.itemsFrom(first, d.schema(at))
		}
	case "unevaluatedItems":
		return d.unevaluatedItems(at)
	case "contains":
		matches := counts{1, regular.Unbounded}
		if least := d.sibling(at, "minContains"); least != nil {
			matches.least = least.count()
		}
		if most := d.sibling(at, "maxContains"); most != nil {
			matches.most = most.count()
		}
		return d.containing(d.schema(at), matches)
	case "uniqueItems":
		if as[bool](at, "true or false") {
			return d.uniqueItems()
		}
	}
	return nil
}

func listLength(at *location) int {
	if at == nil {
		return 0
	}
	list, _ := at.value.([]any)
	return len(list)
}

func (d *document) objectKeyword(at *location) *formula {
	switch at.step {
	case "minProperties", "maxProperties":
		return d.memberCount(at.counts())
	case "required":
		// Draft 3 put a flag on the property itself.
		if at.value == false {
			return nil
		}
		return d.requiring(at.names())
	case "properties":
		var names []string
		var parts []*formula
		for _, property := range d.entries(at) {
			names, parts = append(names, property.step), append(parts, d.schema(property))
		}
		return d.properties(names, parts)
	case "patternProperties":
		var parts []*formula
		for _, property := range d.entries(at) {
			parts = append(parts, d.membersIn(d.pattern(property.step), d.schema(property)))
		}
		return d.and(parts...)
	case "additionalProperties":
		return d.membersIn(d.complementOf(d.coveredNames(at.parent)), d.schema(at))
	case "unevaluatedProperties":
		return d.unevaluatedProperties(at)
	case "propertyNames":
		return d.propertyNames(d.schema(at))
	case "dependencies", "dependentRequired", "dependentSchemas":
		var parts []*formula
		for _, entry := range d.entries(at) {
			present := d.and(d.ofTypes(typeObject), d.requiring([]string{entry.step}))
			parts = append(parts, d.implies(present, d.dependency(entry), d.anything))
		}
		return d.and(parts...)
	}
	return nil
}

func (d *document) dependency(at *location) *formula {
	if _, isList := at.value.([]any); isList {
		return d.requiring(at.names())
	}
	return d.schema(at)
}

// entries returns the members of a keyword that may be absent.
func (d *document) entries(at *location) []*location {
	if at == nil || at.value == nil {
		return nil
	}
	as[pyjson.Object](at, "an object")
	return d.children(at)
}

func (at *location) names() []string {
	var names []string
	for _, item := range as[[]any](at, "a list of names") {
		name, ok := item.(string)
		if !ok {
			at.mustBe("a list of names")
		}
		names = append(names, name)
	}
	return names
}

// coveredNames returns those that the properties and patternProperties of some schemas speak of.
func (d *document) coveredNames(schemas ...*location) language {
	var names []string
	var narrow, wide []*regular.Expr
	for _, schema := range schemas {
		for _, property := range d.entries(d.child(schema, "properties")) {
			names = append(names, property.step)
		}
		for _, property := range d.entries(d.child(schema, "patternProperties")) {
			l := d.pattern(property.step)
			narrow, wide = append(narrow, l.narrow), append(wide, l.wide)
		}
	}
	listed := d.r.Literals(names)
	return language{d.r.Or(append(narrow, listed)...), d.r.Or(append(wide, listed)...)}
}
