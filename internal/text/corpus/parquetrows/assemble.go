package parquetrows

import (
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"

	"github.com/zenlm/zq/internal/base/pyjson"
)

const (
	maxDepth   = 64
	maxColumns = 4096
	// valueBytes is about what a value takes in memory, beside its text.
	valueBytes = 32
)

// node is a field of the schema. The library can assemble rows too, but only into maps, which
// lose the order of keys that a chat template prints, and with no bound on a row.
type node struct {
	name     string
	repeated bool
	// definition and repetition are the field's levels: a value below the first is absent,
	// and one at the second goes on with the field's list.
	definition, repetition, depth int
	// kind is the field's annotation, such as *format.ListType, or nil.
	kind     format.LogicalTypeValue
	children []*node
	// columns are those of all leaves at and below the field.
	columns []*cursor
}

// newNode takes a nil parent for the root.
func newNode(column *parquet.Column, parent *node) (*node, error) {
	n := &node{name: column.Name()}
	if parent != nil {
		n.definition, n.repetition, n.depth = parent.definition, parent.repetition, parent.depth+1
		n.repeated = column.Repeated()
		if n.repeated {
			n.repetition++
		}
		if n.repeated || column.Optional() {
			n.definition++
		}
	}
	if n.depth > maxDepth {
		return nil, refuse("its columns are nested more than %d deep", maxDepth)
	}
	if logical := column.Type().LogicalType(); logical != nil {
		n.kind = logical.Value
	}
	if column.Leaf() {
		n.columns = []*cursor{{index: column.Index()}}
		return n, nil
	}
	for _, child := range column.Columns() {
		below, err := newNode(child, n)
		if err != nil {
			return nil, err
		}
		n.children = append(n.children, below)
		n.columns = append(n.columns, below.columns...)
		if len(n.columns) > maxColumns {
			return nil, refuse("it has more than %d columns", maxColumns)
		}
	}
	if len(n.columns) == 0 {
		return nil, fmt.Errorf("the field %q has no columns", n.name)
	}
	return n, nil
}

// read returns a field's value: nil if it is absent, and a list if it is repeated.
func (r *Reader) read(n *node) (any, error) {
	first, err := n.columns[0].need()
	if err != nil {
		return nil, err
	}
	if first.DefinitionLevel() < n.definition {
		return r.skip(n)
	}
	if !n.repeated {
		return r.readOne(n)
	}
	var list []any
	for {
		item, err := r.readOne(n)
		if err != nil {
			return nil, err
		}
		list = append(list, item)
		next, more, err := n.columns[0].peek()
		if err != nil {
			return nil, err
		}
		if !more || next.RepetitionLevel() < n.repetition {
			return list, nil
		}
	}
}

// skip passes the one value with which each column says that a field is null or empty.
func (r *Reader) skip(n *node) (any, error) {
	for _, column := range n.columns {
		if _, err := r.take(column); err != nil {
			return nil, err
		}
	}
	if n.repeated {
		return []any{}, nil
	}
	return nil, nil
}

func (r *Reader) take(column *cursor) (parquet.Value, error) {
	value, err := column.take()
	r.budget -= valueBytes
	if !value.IsNull() && value.Kind() == parquet.ByteArray {
		r.budget -= len(value.ByteArray())
	}
	if r.budget < 0 {
		return value, refuse("row %d is larger than %d MiB: drop the columns that hold no text",
			r.row, r.limits.RowBytes>>20)
	}
	return value, err
}

// readOne returns one occurrence of a field that is present.
func (r *Reader) readOne(n *node) (any, error) {
	if n.children == nil {
		value, err := r.take(n.columns[0])
		if err != nil {
			return nil, err
		}
		return r.scalar(n, value)
	}
	object := make(pyjson.Object, len(n.children))
	for i, child := range n.children {
		value, err := r.read(child)
		if err != nil {
			return nil, err
		}
		object[i] = pyjson.Member{Key: child.name, Value: value}
	}
	items, isList := object[0].Value.([]any)
	if len(object) == 1 && isList {
		switch n.kind.(type) {
		case *format.ListType:
			return unwrap(n.children[0], items), nil
		case *format.MapType:
			return mapOf(items), nil
		}
	}
	if n.depth == 0 {
		return object, nil
	}
	// A struct has every key that any row's object had, with null where this one had none.
	return slices.DeleteFunc(object, func(m pyjson.Member) bool { return m.Value == nil }), nil
}

// unwrap takes each element of a list out of its group. Old writers have no such group, and
// the format tells them by these names.
func unwrap(repeated *node, items []any) []any {
	if len(repeated.children) != 1 || repeated.name == "array" || strings.HasSuffix(repeated.name, "_tuple") {
		return items
	}
	for i, item := range items {
		group, _ := item.(pyjson.Object)
		items[i] = group.Get(repeated.children[0].name)
	}
	return items
}

// mapOf keeps the last value of a key, as JSON does.
func mapOf(entries []any) pyjson.Object {
	object, places := pyjson.Object{}, map[string]int{}
	for _, item := range entries {
		entry, _ := item.(pyjson.Object)
		key := fmt.Sprint(entry.Get("key"))
		place, seen := places[key]
		if !seen {
			place = len(object)
			places[key] = place
			object = append(object, pyjson.Member{Key: key})
		}
		object[place].Value = entry.Get("value")
	}
	return object
}

// scalar returns nil for what is neither text nor a plain number, such as an image or a decimal.
func (r *Reader) scalar(n *node, value parquet.Value) (any, error) {
	if _, scaled := n.kind.(*format.DecimalType); scaled || value.IsNull() {
		return nil, nil
	}
	switch value.Kind() {
	case parquet.Boolean:
		return value.Boolean(), nil
	case parquet.Int32:
		return int64(value.Int32()), nil
	case parquet.Int64:
		return value.Int64(), nil
	case parquet.Float:
		return float64(value.Float()), nil
	case parquet.Double:
		return value.Double(), nil
	case parquet.ByteArray:
		return r.text(n, value.ByteArray())
	}
	return nil, nil
}

func (r *Reader) text(n *node, data []byte) (any, error) {
	_, isJSON := n.kind.(*format.JsonType)
	switch {
	case isJSON:
		value, err := pyjson.Parse(data)
		if err != nil {
			return nil, refuse("row %d: %q does not hold the JSON that its type says: %v", r.row, n.name, err)
		}
		return value, nil
	case utf8.Valid(data):
		return string(data), nil
	case n.kind != nil:
		return nil, refuse("row %d: the string %q is not UTF-8: write the file again", r.row, n.name)
	}
	return nil, nil
}
