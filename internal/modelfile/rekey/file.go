package rekey

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/model/authorship"
)

// sourceLists are the two entries of a metadata file that stand for many keys.
var sourceLists = map[string]authorship.Sources{
	"general.base_models": authorship.BaseModels,
	"general.datasets":    authorship.Datasets,
}

// readFile reads the JSON that llama.cpp's converter takes as --metadata: an object of keys and their values.
func readFile(path string) (pyjson.Object, error) {
	data, err := pyjson.ReadBytes(path, maxFileBytes)
	if err != nil {
		return nil, err
	}
	value, err := pyjson.Parse(data)
	if err != nil {
		return nil, err
	}
	entries, ok := value.(pyjson.Object)
	if !ok {
		return nil, errors.New(`it is no JSON object, such as {"general.author": "NAME"}`)
	}
	for _, entry := range entries {
		if !strings.Contains(entry.Key, ".") {
			return nil, fmt.Errorf("%.80q is no GGUF key: write the whole of it, such as general.author", entry.Key)
		}
	}
	return entries, nil
}

// setEntry applies one of the file's entries. A null removes the key.
func setEntry(meta *gguf.Metadata, entry pyjson.Member) error {
	if prefix, isList := sourceLists[entry.Key]; isList {
		list, err := readSources(entry.Value)
		prefix.Write(meta, list)
		return err
	}
	if entry.Value == nil {
		meta.Delete(entry.Key)
		return nil
	}
	kind := knownType(meta, entry.Key)
	if kind == nil {
		kind = typeOfJSON(entry.Value)
	}
	text, isText := entry.Value.(string)
	if kind == nil || isText != (kind.Kind() == reflect.String) {
		return fmt.Errorf("its value must be %s", describeType(kind))
	}
	if !isText {
		text, _ = pyjson.Dump(entry.Value, pyjson.Style{}) // it has just been parsed
	}
	return setText(meta, entry.Key, kind, text)
}

func describeType(kind reflect.Type) string {
	if kind == nil {
		return "a text, a number, true or false, or a list of one of those"
	}
	return fmt.Sprintf("of the type %v", kind)
}

// typeOfJSON returns the type for a new key, or nil if GGUF has none.
func typeOfJSON(value any) reflect.Type {
	switch value := value.(type) {
	case string, bool:
		return reflect.TypeOf(value)
	case float64:
		return reflect.TypeFor[float32]()
	case int64:
		if value < 0 || value > math.MaxUint32 {
			return reflect.TypeFor[int64]()
		}
		return reflect.TypeFor[uint32]()
	case []any:
		if len(value) == 0 {
			return reflect.TypeFor[[]string]()
		}
		if item := typeOfJSON(value[0]); item != nil && item.Kind() != reflect.Slice {
			return reflect.SliceOf(item)
		}
	}
	return nil
}

func readSources(value any) (list []authorship.Source, err error) {
	misfit := fmt.Errorf("its value must be a list of objects with texts under %s",
		strings.Join(authorship.SourceFields, ", "))
	items, isList := value.([]any)
	if !isList && value != nil {
		return nil, misfit
	}
	for _, item := range items {
		fields, isObject := item.(pyjson.Object)
		if !isObject {
			return nil, misfit
		}
		source := authorship.Source{}
		for _, field := range fields {
			text, isText := field.Value.(string)
			if !isText || !slices.Contains(authorship.SourceFields, field.Key) {
				return nil, misfit
			}
			source[field.Key] = text
		}
		list = append(list, source)
	}
	return list, nil
}
