package protocol

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/zenlm/zq/internal/host"
	"github.com/zenlm/zq/internal/pyjson"
)

// fields reads an object of a request. A null is as good as absent, unknown keys are passed
// over, and the first fault is kept.
type fields struct {
	values pyjson.Object
	path   string
	err    *error
}

func (f fields) get(key string) any { return f.values.Get(key) }

func (f fields) fail(key, format string, args ...any) {
	if *f.err == nil {
		*f.err = host.Invalid(f.path+key, "%s %s", f.path+key, fmt.Sprintf(format, args...))
	}
}

func typed[T any](f fields, key, kind string) (value T, given bool) {
	if value, given = f.get(key).(T); !given && f.get(key) != nil {
		f.fail(key, "must be %s", kind)
	}
	return value, given
}

func (f fields) text(key string) string {
	text, _ := typed[string](f, key, "a string")
	return text
}

func (f fields) needed(key string) string {
	if f.text(key) == "" {
		f.fail(key, "is missing")
	}
	return f.text(key)
}

func (f fields) flag(key string) *bool {
	if value, given := typed[bool](f, key, "true or false"); given {
		return &value
	}
	return nil
}

func (f fields) is(key string, absent bool) bool {
	if value := f.flag(key); value != nil {
		return *value
	}
	return absent
}

func (f fields) number(key string, least, most float64) *float64 {
	value, ok := f.get(key).(float64)
	if whole, isWhole := f.get(key).(int64); isWhole {
		value, ok = float64(whole), true
	}
	if ok && value >= least && value <= most {
		return &value
	}
	if f.get(key) != nil {
		f.fail(key, "must be a number from %g to %g", least, most)
	}
	return nil
}

const unbounded = math.MaxInt32

func (f fields) integer(key string, least, most int) *int {
	value := f.number(key, float64(least), float64(most))
	if value == nil {
		return nil
	}
	if *value != math.Trunc(*value) {
		f.fail(key, "must be a whole number")
	}
	return new(int(*value))
}

func orZero[T any](value *T) (zero T) {
	if value == nil {
		return zero
	}
	return *value
}

func (f fields) object(key string) fields {
	values, _ := typed[pyjson.Object](f, key, "an object")
	return fields{values, f.path + key + ".", f.err}
}

func (f fields) objects(key string) (all []fields) {
	items, _ := typed[[]any](f, key, "a list")
	for i, item := range items {
		place := fmt.Sprintf("%s[%d]", key, i)
		values, ok := item.(pyjson.Object)
		if !ok {
			f.fail(place, "must be an object")
		}
		all = append(all, fields{values, f.path + place + ".", f.err})
	}
	return all
}

// prompts reads a string, a list of tokens, or a list of either.
func (f fields) prompts(key string) (prompts []host.Prompt) {
	items, isList := f.get(key).([]any)
	if !isList {
		items = []any{f.get(key)}
	} else if len(items) > 0 {
		if _, isToken := items[0].(int64); isToken {
			items = []any{items}
		}
	}
	for _, item := range items {
		text, ok := item.(string)
		prompt := host.Prompt{Text: text}
		if tokens, isList := item.([]any); isList {
			prompt.Tokens, ok = make([]int32, len(tokens)), true
			for i, token := range tokens {
				id, whole := token.(int64)
				prompt.Tokens[i], ok = int32(id), ok && whole && id == int64(int32(id))
			}
		}
		if prompts = append(prompts, prompt); !ok {
			f.fail(key, "must be a string, a list of tokens, or a list of either")
		}
	}
	if prompts == nil {
		f.fail(key, "is empty")
	}
	return prompts
}

// texts reads a string, or a list of them.
func (f fields) texts(key string) (texts []string) {
	items, isList := f.get(key).([]any)
	if !isList && f.get(key) != nil {
		items = []any{f.get(key)}
	}
	for _, item := range items {
		text, ok := item.(string)
		if texts = append(texts, text); !ok {
			f.fail(key, "must be a string, or a list of strings")
		}
	}
	return texts
}

// content reads a string, or a list of parts that are text.
func (f fields) content(key, separator string) string {
	if text, ok := f.get(key).(string); ok {
		return text
	}
	var texts []string
	for _, part := range f.objects(key) {
		texts = append(texts, part.part())
	}
	return strings.Join(texts, separator)
}

func (f fields) part() string {
	if kind := f.text("type"); f.get("text") == nil && kind != "refusal" {
		f.fail("type", "is %.40q, and this server reads only text", kind)
	}
	return f.text("text") + f.text("refusal")
}

// json returns a value as JSON. A string is taken to be that already.
func (f fields) json(key string) string {
	text, isText := f.get(key).(string)
	if !isText && f.get(key) != nil {
		text, _ = pyjson.Dump(f.get(key), pyjson.Style{}) // it was parsed
	}
	return text
}

// sampling reads the settings whose names all protocols share.
func (f fields) sampling() host.Sampling {
	s := host.Sampling{
		Temperature: f.number("temperature", 0, 100), TopP: f.number("top_p", 0, 1), MinP: f.number("min_p", 0, 1), TopK: f.integer("top_k", -1, unbounded),
		RepeatPenalty: cmp.Or(f.number("repeat_penalty", 0, 100), f.number("repetition_penalty", 0, 100)), RepeatLastN: f.integer("repeat_last_n", -1, unbounded),
		Presence: f.number("presence_penalty", -2, 2), Frequency: f.number("frequency_penalty", -2, 2),
	}
	if seed, given := typed[int64](f, "seed", "a whole number of 64 bits"); given && seed != -1 {
		s.Seed = &seed
	}
	return s
}

// tool reads a function's name and schema.
func (f fields) tool(schemaKey string) host.Tool {
	parameters, given := typed[pyjson.Object](f, schemaKey, "a JSON Schema")
	if !given {
		parameters = pyjson.Object{{Key: "type", Value: "object"}, {Key: "properties", Value: pyjson.Object{}}}
	}
	tool := host.NewTool(f.needed("name"), f.text("description"), parameters)
	tool.Strict = f.is("strict", false)
	return tool
}

var anyObject = pyjson.Object{{Key: "type", Value: "object"}}
