// Package rekey makes a user's changes to a model's keys, and refuses those that would break it.
package rekey

import (
	"fmt"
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
	templateKey = "tokenizer.chat_template"
	// maxFileBytes bounds a chat template and a metadata file.
	maxFileBytes = 1 << 20
)

// Edits are changes to a model's keys.
type Edits struct {
	job.Keys
	Delete []string
	// Template is a file with a chat template.
	Template string
}

// Changes are Edits whose files have been read, so that a fault in one need not wait for a download.
type Changes struct {
	Edits
	entries  pyjson.Object
	template string
}

// None reports whether there is nothing to change.
func (e Edits) None() bool {
	return e.File == "" && e.Template == "" && len(e.Set)+len(e.Overrides)+len(e.Delete) == 0
}

// Read reads the files.
func (e Edits) Read() (c Changes, err error) {
	c.Edits = e
	if e.File != "" {
		c.entries, err = readFile(e.File)
		if err != nil {
			return c, fmt.Errorf("--metadata %s: %w", e.File, err)
		}
	}
	if e.Template == "" {
		return c, nil
	}
	c.template, err = pyjson.ReadText(e.Template, maxFileBytes)
	if err != nil {
		return c, fmt.Errorf("--chat-template: %w", err)
	}
	if strings.TrimSpace(c.template) == "" {
		return c, fmt.Errorf("--chat-template %s is empty: to remove the template, use --delete %s",
			e.Template, templateKey)
	}
	return c, nil
}

// Apply makes the changes, unless they break what worked.
func (c Changes) Apply(m *source.Model, progress job.Progress) error {
	if c.None() {
		return nil
	}
	edited := *m
	edited.Meta = m.Meta.Clone()
	for _, key := range c.Delete {
		if _, ok := edited.Meta.Get(key); !ok {
			return fmt.Errorf("--delete %s: the model has no such key: see \"zq info\"", key)
		}
		edited.Meta.Delete(key)
	}
	if err := c.set(edited.Meta, progress); err != nil {
		return err
	}
	if !onlyDescribe(m.Meta, edited.Meta) {
		before := faults(m)
		for i, fault := range faults(&edited) {
			if fault != nil && before[i] == nil {
				return fmt.Errorf("the edit would break the model, so nothing is written: %w", fault)
			}
		}
	}
	m.Meta = edited.Meta
	return nil
}

// Repeat sets the keys again, after Apply has succeeded.
func (c Changes) Repeat(meta *gguf.Metadata) { _ = c.set(meta, nil) }

func (c Changes) set(meta *gguf.Metadata, progress job.Progress) error {
	for _, entry := range c.entries {
		if err := setEntry(meta, entry); err != nil {
			return fmt.Errorf("--metadata %s: %.200s: %w", c.File, entry.Key, err)
		}
	}
	for _, assignment := range c.Overrides {
		if err := override(meta, assignment); err != nil {
			return usageerr.Errorf("--override-kv %.200s: %w", assignment, err)
		}
	}
	for _, assignment := range c.Set {
		if err := set(meta, assignment, progress); err != nil {
			return usageerr.Errorf("--set %.200s: %w", assignment, err)
		}
	}
	if c.Template != "" {
		meta.Set(templateKey, c.template)
	}
	return nil
}

// onlyDescribe reports whether two sets of keys differ in none that running a model reads.
// The tokenizer then need not be loaded twice.
func onlyDescribe(before, after *gguf.Metadata) bool {
	for _, key := range slices.Concat(before.Keys(), after.Keys()) {
		old, _ := before.Get(key)
		now, _ := after.Get(key)
		isRead := !strings.HasPrefix(key, "general.") || key == "general.architecture" || key == "general.name"
		if isRead && !reflect.DeepEqual(old, now) {
			return false
		}
	}
	return true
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
