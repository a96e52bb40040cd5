package rekey

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/job"
)

var valueTypes = map[string]any{
	"string": "", "bool": false, "f32": float32(0), "f64": float64(0),
	"u8": uint8(0), "u16": uint16(0), "u32": uint32(0), "u64": uint64(0),
	"i8": int8(0), "i16": int16(0), "i32": int32(0), "i64": int64(0),
}

// usualValues has the types that runtimes expect of keys which a model may lack, and which are no strings.
var usualValues = map[string]any{
	"general.tags": []string{}, "general.languages": []string{},
	"general.sampling.top_k": int32(0), "general.sampling.penalty_last_n": int32(0),
	"general.sampling.mirostat": int32(0), "general.sampling.temp": float32(0),
	"general.sampling.top_p": float32(0), "general.sampling.min_p": float32(0),
	"general.sampling.xtc_probability": float32(0), "general.sampling.xtc_threshold": float32(0),
	"general.sampling.penalty_repeat": float32(0), "general.sampling.mirostat_tau": float32(0),
	"general.sampling.mirostat_eta": float32(0), "general.version": "",
}

// knownType returns the type that a key has or should have, or nil.
func knownType(meta *gguf.Metadata, key string) reflect.Type {
	if old, known := meta.Get(key); known {
		return reflect.TypeOf(old)
	}
	return reflect.TypeOf(usualValues[key])
}

// set applies KEY=VALUE or KEY:TYPE=VALUE.
func set(meta *gguf.Metadata, assignment string, progress job.Progress) error {
	key, text, ok := strings.Cut(assignment, "=")
	key, typeName, typed := strings.Cut(strings.TrimSpace(key), ":")
	if !ok || key == "" {
		return errors.New("write KEY=VALUE or KEY:TYPE=VALUE")
	}
	kind := knownType(meta, key)
	if typed {
		item, list := strings.CutSuffix(strings.ToLower(typeName), "[]")
		if valueTypes[item] == nil {
			names := strings.Join(slices.Sorted(maps.Keys(valueTypes)), ", ")
			return fmt.Errorf("the type must be one of %s, with [] after it for a list", names)
		}
		kind = reflect.TypeOf(valueTypes[item])
		if list {
			kind = reflect.SliceOf(kind)
		}
	}
	if kind == nil {
		kind = reflect.TypeFor[string]()
		if !strings.HasPrefix(key, "general.") {
			progress.Notef("%s is a new key, and is stored as a string: write %[1]s:u32= or the like for another type",
				key)
		}
	}
	return setText(meta, key, kind, text)
}

// override applies llama.cpp's KEY=TYPE:VALUE. A key that has a type of that kind keeps its width.
func override(meta *gguf.Metadata, assignment string) error {
	key, rest, _ := strings.Cut(assignment, "=")
	typeName, text, typed := strings.Cut(rest, ":")
	value := map[string]any{"int": uint32(0), "float": float32(0), "bool": false, "str": ""}[typeName]
	if key == "" || !typed || value == nil {
		return errors.New("write KEY=TYPE:VALUE, with a TYPE of int, float, bool or str")
	}
	if typeName == "int" && strings.HasPrefix(text, "-") {
		value = int32(0)
	}
	kind := reflect.TypeOf(value)
	if old := knownType(meta, key); old != nil {
		zero := reflect.Zero(old)
		if typeName == "int" && (zero.CanInt() || zero.CanUint()) || typeName == "float" && zero.CanFloat() {
			kind = old
		}
	}
	return setText(meta, key, kind, text)
}

// setText takes a string as it is, and any other value as JSON.
func setText(meta *gguf.Metadata, key string, kind reflect.Type, text string) error {
	if strings.HasPrefix(key, "split.") {
		return errors.New("that key describes the files: use \"zq split\" or \"zq merge\"")
	}
	if kind.Kind() == reflect.String {
		meta.Set(key, text)
		return nil
	}
	if kind.Kind() == reflect.Bool {
		text = strings.ToLower(text)
	}
	value := reflect.New(kind)
	if err := json.Unmarshal([]byte(text), value.Interface()); err != nil || strings.TrimSpace(text) == "null" {
		return fmt.Errorf("the value is no %v, as JSON would write it", kind)
	}
	meta.Set(key, value.Elem().Interface())
	return nil
}
