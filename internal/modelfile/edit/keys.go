package edit

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/job"
)

const (
	templateKey      = "tokenizer.chat_template"
	maxTemplateBytes = 1 << 20
)

// Edits are changes to a model's keys.
type Edits struct {
	// Set has KEY=VALUE, which keeps the key's type, or KEY:TYPE=VALUE. A new key is a string unless it says otherwise.
	Set    []string
	Delete []string
	// Template is a file with a chat template.
	Template string
}

var valueTypes = map[string]any{
	"string": "", "bool": false, "f32": float32(0), "f64": float64(0),
	"u8": uint8(0), "u16": uint16(0), "u32": uint32(0), "u64": uint64(0),
	"i8": int8(0), "i16": int16(0), "i32": int32(0), "i64": int64(0),
}

// apply makes the edits, unless they break what worked.
func (e Edits) apply(m *source.Model, progress job.Progress) error {
	if e.Set == nil && e.Delete == nil && e.Template == "" {
		return nil
	}
	before := faults(m)
	for _, key := range e.Delete {
		if _, ok := m.Meta.Get(key); !ok {
			return fmt.Errorf("--delete %s: the model has no such key: see \"zq info\"", key)
		}
		m.Meta.Delete(key)
	}
	for _, assignment := range e.Set {
		if err := set(m, assignment, progress); err != nil {
			return usageerr.Errorf("--set %.200s: %w", assignment, err)
		}
	}
	if e.Template != "" {
		template, err := pyjson.ReadText(e.Template, maxTemplateBytes)
		if err != nil {
			return fmt.Errorf("--chat-template: %w", err)
		}
		if strings.TrimSpace(template) == "" {
			return fmt.Errorf("--chat-template %s is empty: to remove the template, use --delete %s",
				e.Template, templateKey)
		}
		m.Meta.Set(templateKey, template)
	}
	for i, fault := range faults(m) {
		if fault != nil && before[i] == nil {
			return fmt.Errorf("the edit would break the model, so nothing is written: %w", fault)
		}
	}
	return nil
}

// checkTokenIDs holds for any tokenizer, also one that zq cannot read.
func checkTokenIDs(meta *gguf.Metadata) error {
	tokens, known := meta.Strings("tokenizer.ggml.tokens")
	for _, key := range meta.Keys() {
		if !known || !strings.HasPrefix(key, "tokenizer.") {
			continue
		}
		if strings.HasSuffix(key, "_token_ids") {
			ids, isList := meta.Ints(key)
			if !isList || slices.ContainsFunc(ids, func(id int32) bool { return id < 0 || int(id) >= len(tokens) }) {
				return fmt.Errorf("%s must list numbers from 0 to %d: write KEY:i32[]=[ID,...]", key, len(tokens)-1)
			}
		}
		if !strings.HasSuffix(key, "_token_id") {
			continue
		}
		if id, isNumber := meta.Int(key); !isNumber || id < 0 || id >= len(tokens) {
			value, _ := meta.Get(key)
			return fmt.Errorf("%s is %.40s, but must be a number from 0 to %d: write KEY:u32=ID",
				key, fmt.Sprint(value), len(tokens)-1)
		}
	}
	return nil
}

// faults returns why the model's shape, its tokenizer, its template and its special tokens cannot be read,
// with nil for each that can.
func faults(m *source.Model) (errs [4]error) {
	errs[3] = checkTokenIDs(m.Meta)
	_, errs[0] = engine.Check(m)
	lang, err := prompt.Load(m.Meta)
	errs[1], errs[2] = err, err
	if err == nil {
		_, errs[2] = lang.Template()
	}
	return errs
}

func set(m *source.Model, assignment string, progress job.Progress) error {
	key, text, ok := strings.Cut(assignment, "=")
	key, typeName, typed := strings.Cut(strings.TrimSpace(key), ":")
	if !ok || key == "" {
		return fmt.Errorf("write KEY=VALUE or KEY:TYPE=VALUE")
	}
	if strings.HasPrefix(key, "split.") {
		return fmt.Errorf("that key describes the files: use \"zq split\" or \"zq merge\"")
	}
	old, known := m.Meta.Get(key)
	kind := reflect.TypeFor[string]()
	if known {
		kind = reflect.TypeOf(old)
	} else if !typed {
		progress.Notef("%s is a new key, and is stored as a string: write %[1]s:u32= or the like for another type", key)
	}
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
	if kind.Kind() == reflect.String {
		m.Meta.Set(key, text)
		return nil
	}
	if kind.Kind() == reflect.Bool {
		text = strings.ToLower(text)
	}
	value := reflect.New(kind)
	if err := json.Unmarshal([]byte(text), value.Interface()); err != nil || strings.TrimSpace(text) == "null" {
		return fmt.Errorf("the value is no %v, as JSON would write it", kind)
	}
	m.Meta.Set(key, value.Elem().Interface())
	return nil
}
