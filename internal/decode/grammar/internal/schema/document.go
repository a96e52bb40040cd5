package schema

import (
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// location is a value in a document.
type location struct {
	value   any
	parent  *location
	step    string
	pointer string
	// base is the address that its references are relative to.
	base     *url.URL
	children map[string]*location
	formula  *formula
}

// document is one schema on its way into formulas.
type document struct {
	*Compiler
	strict bool
	// addresses are those that $id and $anchor give.
	addresses map[string]*location
	// queue has each schema that is used, in the order in which they are read.
	queue []*location
}

// The keywords whose values are schemas, by how they hold them.
var (
	schemaKeywords = strings.Fields(`additionalItems additionalProperties contains else if items not propertyNames then
		unevaluatedItems unevaluatedProperties`)
	collectionKeywords = strings.Fields(`$defs allOf anyOf definitions dependencies dependentSchemas items oneOf
		patternProperties prefixItems properties`)
)

// read returns the formula of a document, as pyjson.Parse gives one.
func (c *Compiler) read(root any, strict bool) *formula {
	if root == nil {
		return c.anything
	}
	d := &document{Compiler: c, strict: strict, addresses: map[string]*location{}}
	top := &location{value: root, pointer: "#", base: &url.URL{Scheme: "schema", Path: "/"}}
	d.addresses[top.base.String()] = top
	d.index(top)
	f := d.schema(top)
	for i := 0; i < len(d.queue); i++ {
		at := d.queue[i]
		at.formula.operands = []*formula{d.keywords(at)}
	}
	open := map[*formula]bool{}
	for _, at := range d.queue {
		d.checkLoops(at.formula, open)
	}
	return f
}

var pointerEscaper = strings.NewReplacer("~", "~0", "/", "~1")

// child returns a member or an item, or nil.
func (d *document) child(at *location, step string) *location {
	if at.children == nil {
		at.children = map[string]*location{}
		for _, member := range members(at.value) {
			pointer := at.pointer + "/" + pointerEscaper.Replace(member.Key)
			d.meter.Spend(work.Node/2 + len(pointer)/8)
			at.children[member.Key] = &location{
				value: member.Value, parent: at, step: member.Key, pointer: pointer, base: at.base,
			}
		}
	}
	return at.children[step]
}

// members returns those of an object, or the items of an array under their numbers.
func members(value any) pyjson.Object {
	object, _ := value.(pyjson.Object)
	items, _ := value.([]any)
	for i, item := range items {
		object = append(object, pyjson.Member{Key: strconv.Itoa(i), Value: item})
	}
	return object
}

// children returns the members or items in their order.
func (d *document) children(at *location) []*location {
	var list []*location
	for _, member := range members(at.value) {
		list = append(list, d.child(at, member.Key))
	}
	return list
}

// index finds the addresses of a schema and of those within it.
func (d *document) index(at *location) {
	object, ok := at.value.(pyjson.Object)
	if !ok {
		return
	}
	d.meter.Enter()
	defer d.meter.Leave()
	if id, ok := object.Get("$id").(string); ok {
		d.identify(at, id)
	}
	for _, keyword := range []string{"$anchor", "$dynamicAnchor"} {
		if anchor, ok := object.Get(keyword).(string); ok {
			d.identify(at, "#"+anchor)
		}
	}
	for _, member := range d.children(at) {
		_, isList := member.value.([]any)
		switch {
		case !isList && slices.Contains(schemaKeywords, member.step):
			d.index(member)
		case slices.Contains(collectionKeywords, member.step):
			for _, item := range d.children(member) {
				d.index(item)
			}
		}
	}
}

func (d *document) identify(at *location, id string) {
	address, err := at.base.Parse(id)
	if err != nil {
		return // Nothing can refer to it.
	}
	d.meter.Spend(work.Node + len(address.Path))
	d.addresses[address.String()] = at
	if address.Fragment == "" {
		at.base = address
	}
}

var pointerUnescaper = strings.NewReplacer("~1", "/", "~0", "~")

// resolve returns what a $ref refers to. Nothing is ever fetched.
func (d *document) resolve(at *location) *location {
	reference := as[string](at, "a string")
	address, err := at.base.Parse(reference)
	if err != nil {
		// Generators do not escape a percent sign in the name of a definition.
		address, err = at.base.Parse(strings.ReplaceAll(reference, "%", "%25"))
	}
	var target *location
	if err == nil {
		target = d.find(*address)
	}
	if target == nil {
		work.Fail("the $ref %.80q is not within the schema: put what it refers to under $defs", reference)
	}
	return target
}

func (d *document) find(address url.URL) *location {
	d.meter.Spend(work.Node + len(address.Path))
	pointer, isPointer := strings.CutPrefix(address.Fragment, "/")
	if !isPointer {
		return d.addresses[address.String()]
	}
	address.Fragment, address.RawFragment = "", ""
	at := d.addresses[address.String()]
	for step := range strings.SplitSeq(pointer, "/") {
		if at != nil {
			at = d.child(at, pointerUnescaper.Replace(step))
		}
	}
	return at
}

// schema returns the formula of a location. Its keywords are read later, so that it may refer to itself.
func (d *document) schema(at *location) *formula {
	switch value := at.value.(type) {
	case bool:
		if value {
			return d.anything
		}
		return d.nothing
	case pyjson.Object:
		if len(value) == 0 {
			return d.anything
		}
	default:
		work.Fail("the schema at %.200s must be an object, true or false", at.pointer)
	}
	if at.formula == nil {
		at.formula = d.add(formula{op: opSchema, pointer: at.pointer})
		d.queue = append(d.queue, at)
	}
	return at.formula
}

// checkLoops refuses a schema that is its own condition. open is false for the formulas that have been checked.
func (d *document) checkLoops(f *formula, open map[*formula]bool) {
	isOpen, seen := open[f]
	if isOpen {
		work.Fail("a $ref leads back to itself without any object or array between, at %.200s", f.place())
	}
	if seen {
		return
	}
	d.meter.Enter()
	open[f] = true
	for _, operand := range f.operands {
		d.checkLoops(operand, open)
	}
	open[f] = false
	d.meter.Leave()
}

// place returns the pointer of the first schema in a formula.
func (f *formula) place() string {
	for f.op != opSchema && len(f.operands) > 0 {
		f = f.operands[0]
	}
	if f.op != opSchema {
		return "#"
	}
	return f.pointer
}

// as returns a keyword's value, which must be of a type.
func as[T any](at *location, what string) T {
	value, ok := at.value.(T)
	if !ok {
		at.mustBe(what)
	}
	return value
}

func (at *location) mustBe(what string) {
	work.Fail("%.60s must be %s, at %.200s", at.step, what, at.parent.pointer)
}
