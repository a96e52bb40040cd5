package schema

import (
	"slices"

	"github.com/zenlm/zq/internal/decode/grammar/internal/work"
)

// applied returns a schema and those that apply to the same value: always, or only for some values.
func (d *document) applied(schema *location) (always, sometimes []*location) {
	type use struct {
		*location
		always bool
	}
	seen := map[use]bool{}
	for open := []use{{schema, true}}; len(open) > 0; open = open[1:] {
		u := open[0]
		if seen[u] {
			continue
		}
		seen[u] = true
		if u.always {
			always = append(always, u.location)
		} else {
			sometimes = append(sometimes, u.location)
		}
		for _, at := range d.children(u.location) {
			d.meter.Spend(2)
			switch at.step {
			case "$ref":
				open = append(open, use{d.resolve(at), u.always})
			case "if", "then", "else":
				open = append(open, use{at, false})
			case "allOf", "anyOf", "oneOf", "dependentSchemas":
				for _, item := range d.children(at) {
					open = append(open, use{item, u.always && at.step == "allOf"})
				}
			}
		}
	}
	return always, sometimes
}

// anyHas reports whether any of some schemas has any of some keywords.
func (d *document) anyHas(schemas []*location, keywords ...string) bool {
	return slices.ContainsFunc(schemas, func(schema *location) bool {
		return slices.ContainsFunc(keywords, func(keyword string) bool { return d.child(schema, keyword) != nil })
	})
}

func refuseUnevaluated(at *location) {
	work.Fail("the keyword %s is not supported where what is evaluated depends on the value, at %.200s: "+
		"close each alternative by itself", at.step, at.parent.pointer)
}

func (d *document) unevaluatedProperties(at *location) *formula {
	always, sometimes := d.applied(at.parent)
	if at.value == true || d.anyHas(always, "additionalProperties") || d.anyHas(always[1:], at.step) {
		return nil
	}
	if d.anyHas(sometimes, "properties", "patternProperties", "additionalProperties", at.step) {
		refuseUnevaluated(at)
	}
	return d.membersIn(d.complementOf(d.coveredNames(always...)), d.schema(at))
}

func (d *document) unevaluatedItems(at *location) *formula {
	always, sometimes := d.applied(at.parent)
	if at.value == true || d.anyHas(always[1:], at.step) {
		return nil
	}
	first := 0
	for _, schema := range always {
		items := d.child(schema, "items")
		if items != nil && (listLength(items) == 0 || d.child(schema, "additionalItems") != nil) {
			return nil
		}
		first = max(first, listLength(items), listLength(d.child(schema, "prefixItems")))
	}
	if d.anyHas(always, "contains") || d.anyHas(sometimes, "prefixItems", "items", "contains", at.step) {
		refuseUnevaluated(at)
	}
	return d.itemsFrom(first, d.schema(at))
}
