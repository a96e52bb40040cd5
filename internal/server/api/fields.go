package api

import (
	"fmt"
	"iter"
	"math"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/server/host"
)

// The limits of one request. A tiny JSON value costs far more in memory than in the body, so its size alone
// would not bound that.
const (
	// maxEntries counts the objects, such as messages and their parts, and the items of lists of strings.
	maxEntries = 1 << 15
	// maxValues counts the JSON values in schemas, in calls' arguments and in logit_bias.
	maxValues = 1 << 17
	// maxKeys is for any one object but those.
	maxKeys = 256

	// Each entry and value is charged as so many more bytes of body.
	entryBytes, valueBytes = 64, 16
)

// reading is the state of one request's readers. They go on after a fault, with zero values, and the first is kept.
type reading struct {
	err             error
	objects         []*fields
	entries, values int
	images          []*picture.File // by the index in their marks
	// ignorable is the operator's list of fields to pass over, which may have "*" for any that is unknown.
	// ignored names all that were passed over.
	ignorable, ignored []string
}

// fields is an object of a request. It notes which keys are read, so that settle can account for the others.
// Values stay as slices of the body until they are asked for.
type fields struct {
	*reading
	self    field
	members []member
	// past is set within a turn that the client sends back.
	past bool
}

type member struct {
	key, raw string
	read     bool
}

// field is a value of a request. A null is as good as absent.
type field struct {
	raw   string
	owner *fields
	key   string
	// place counts from 1 for an item of the list at key.
	place int
}

// parseBody checks a body, and returns its object.
func parseBody(data []byte, ignorable []string) (*fields, error) {
	data, err := pyjson.Text(data)
	if err == nil {
		err = pyjson.Unmarshal(data, &struct{}{})
	}
	if err != nil {
		return nil, host.Invalid("", "the body must be a JSON object: %v", err)
	}
	body := field{raw: strings.TrimSpace(string(data)), owner: &fields{reading: &reading{ignorable: ignorable}}}
	if !body.isObject() {
		return nil, host.Invalid("", "the body must be a JSON object, and is null")
	}
	return body.object(), nil
}

// get returns a key's value. Any further keys are other names for it, which must agree.
func (f *fields) get(keys ...string) field {
	found := field{owner: f, key: keys[0]}
	for _, key := range keys {
		m := f.member(key)
		if m == nil {
			continue
		}
		m.read = true
		switch other := (field{raw: m.raw, owner: f, key: key}); {
		case !found.given() || found.raw == `""`:
			found = other
		case other.raw != found.raw && other.raw != `""`:
			other.fail("is another name for %s, and has another value: send one of them", found.name())
		}
	}
	return found
}

// has reports whether a key is present. It does not count as reading the key.
func (f *fields) has(key string) bool { return f.member(key) != nil }

func (f *fields) member(key string) *member {
	for i := range f.members {
		if m := &f.members[i]; m.key == key && m.raw != "null" {
			return m
		}
	}
	return nil
}

// add follows Python, for which a repeated key takes its last value.
func (f *fields) add(v field) {
	for key, raw := range v.pairs() {
		if own := (field{raw: raw, owner: f, key: key}); f.ignorable != nil && match(f.ignorable, own.path()) != "" {
			own.ignore()
			continue
		}
		if m := f.member(key); m != nil {
			m.raw = raw
			continue
		}
		if len(f.members) == maxKeys {
			v.fail("has more than %d keys", maxKeys)
			return
		}
		f.members = append(f.members, member{key: key, raw: raw})
	}
}

// name is the path to the value, such as messages[0].role.
func (v field) name() string {
	name := v.key
	if v.owner.self.key != "" {
		name = v.owner.self.name() + "." + name
	}
	if v.place > 0 {
		name += "[" + strconv.Itoa(v.place-1) + "]"
	}
	return name
}

func (v field) fail(format string, args ...any) {
	if v.owner.err != nil {
		return
	}
	name := fmt.Sprintf("%.200s", v.name())
	subject := name
	if name == "" {
		subject = "the body"
	}
	v.owner.err = host.Invalid(name, "%s %s", subject, fmt.Sprintf(format, args...))
}

func (v field) given() bool    { return v.raw != "" && v.raw != "null" }
func (v field) isText() bool   { return strings.HasPrefix(v.raw, `"`) }
func (v field) isList() bool   { return strings.HasPrefix(v.raw, "[") }
func (v field) isObject() bool { return strings.HasPrefix(v.raw, "{") }
func (v field) isNumber() bool { return v.given() && strings.ContainsAny(v.raw[:1], "-0123456789IN") }

// empty reports whether the value is absent, or a string, list or object with nothing in it.
func (v field) empty() bool {
	if v.isList() || v.isObject() {
		return strings.TrimSpace(v.raw[1:len(v.raw)-1]) == ""
	}
	return !v.given() || v.raw == `""`
}

// must returns ok, and fails if that is false for a value that is given.
func (v field) must(ok bool, kind string) bool {
	if !ok && v.given() {
		v.fail("must be %s", kind)
	}
	return ok
}

// text returns a copy of a string, so that nothing keeps the whole body alive.
func (v field) text() string {
	if !v.must(v.isText(), "a string") {
		return ""
	}
	if !strings.Contains(v.raw, `\`) {
		return strings.Clone(v.raw[1 : len(v.raw)-1])
	}
	return gjson.Parse(v.raw).Str
}

func (v field) needed() string {
	text := v.text()
	if text == "" {
		v.fail("is missing")
	}
	return text
}

// oneOf returns one of some words, or "" if the value is absent.
func (v field) oneOf(words ...string) string {
	text := v.text()
	for _, word := range words {
		if text == word {
			return word
		}
	}
	if text != "" {
		v.fail("is %.40q, and this server takes only %s", text, strings.Join(words, ", "))
	}
	return ""
}

func (v field) flag() *bool {
	if !v.must(v.raw == "true" || v.raw == "false", "true or false") {
		return nil
	}
	return new(v.raw == "true")
}

func (v field) is(absent bool) bool {
	if value := v.flag(); value != nil {
		return *value
	}
	return absent
}

// unbounded stands for no limit of a number.
const unbounded = math.MaxInt32

func (v field) number(least, most float64) *float64 {
	if !v.given() {
		return nil
	}
	value, err := strconv.ParseFloat(v.raw, 64)
	if err == nil && value >= least && value <= most {
		return &value
	}
	v.fail("must be a number from %.10g to %.10g", least, most)
	return nil
}

func (v field) integer(least, most int) *int {
	value := v.number(float64(least), float64(most))
	if value == nil || !v.must(*value == math.Trunc(*value), "a whole number") {
		return nil
	}
	return new(int(*value))
}

func orZero[T any](value *T) (zero T) {
	if value == nil {
		return zero
	}
	return *value
}

// enter counts an entry, and reports whether reading is to go on.
func (v field) enter() bool {
	v.owner.entries++
	if v.owner.entries > maxEntries {
		v.fail("is past the limit of %d messages, parts, tools and other entries in a request", maxEntries)
	}
	return v.owner.err == nil
}

// object must be called only once for a value, since each result keeps its own account of what was read.
// It has no keys if the value is absent.
func (v field) object() *fields {
	f := &fields{reading: v.owner.reading, self: v, past: v.owner.past}
	if v.must(v.isObject(), "an object") && v.enter() {
		f.add(v)
		f.objects = append(f.objects, f)
	}
	return f
}

// pairs gives the keys and values of an object whose keys are data.
func (v field) pairs() iter.Seq2[string, string] {
	return func(yield func(key, raw string) bool) {
		if !v.must(v.isObject(), "an object") {
			return
		}
		gjson.Parse(v.raw).ForEach(func(key, value gjson.Result) bool {
			return v.owner.err == nil && yield(key.Str, value.Raw)
		})
	}
}

// items yields the items of a list, until the first fault.
func (v field) items() iter.Seq[field] {
	return func(yield func(field) bool) {
		if !v.must(v.isList(), "a list") {
			return
		}
		item := field{owner: v.owner, key: v.key}
		gjson.Parse(v.raw).ForEach(func(_, value gjson.Result) bool {
			item.raw = value.Raw
			item.place++
			if !item.given() {
				item.fail("must not be null")
			}
			return v.owner.err == nil && yield(item)
		})
	}
}

// each gives the items of a list, or else the value alone.
func (v field) each() iter.Seq[field] {
	if v.isList() || !v.given() {
		return v.items()
	}
	return func(yield func(field) bool) { yield(v) }
}

func (v field) objects() iter.Seq[*fields] {
	return func(yield func(*fields) bool) {
		for item := range v.items() {
			if !yield(item.object()) {
				return
			}
		}
	}
}

// texts reads a string, or a list of them. It is nil only if the value is absent.
func (v field) texts() []string {
	if !v.given() {
		return nil
	}
	texts := []string{}
	for item := range v.each() {
		if item.enter() {
			texts = append(texts, item.text())
		}
	}
	return texts
}

// countValues returns about how many values a JSON document has, without parsing it.
func countValues(document string) (values int) {
	quoted := false
	for i := 0; i < len(document); i++ {
		switch c := document[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case !quoted && (c == ',' || c == '[' || c == '{'):
			values++
		}
	}
	return values
}

// count adds the values of a JSON document to the request's, and reports whether reading is to go on.
func (v field) count(document string) bool { return v.charge(countValues(document)) }

func (v field) charge(values int) bool {
	v.owner.values += values
	if v.owner.values > maxValues {
		v.fail("is past the limit of %d JSON values in a request's schemas, arguments and biases", maxValues)
	}
	return v.owner.err == nil
}

// json returns the value as JSON. A string is taken to be that already.
func (v field) json() string {
	if !v.isText() {
		return dump(v.parsed())
	}
	text := v.text()
	v.count(text)
	return text
}

// parsed returns the whole value, in the types of pyjson.
func (v field) parsed() any {
	if !v.given() || !v.count(v.raw) {
		return nil
	}
	value, err := pyjson.Parse([]byte(v.raw))
	if err != nil {
		v.fail("is not JSON: %v", err)
	}
	return value
}

func dump(parsed any) string {
	if parsed == nil {
		return ""
	}
	text, _ := pyjson.Dump(parsed, pyjson.Style{}) // It was parsed, so it can be written.
	return text
}
