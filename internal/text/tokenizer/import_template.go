package tokenizer

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

const (
	templateFolder   = "additional_chat_templates"
	defaultTemplate  = "default"
	maxTemplateBytes = 1 << 20
)

// readTemplates gathers the chat templates from all their places. Of two with one
// name, a .jinja file beats chat_template.json, which beats tokenizer_config.json.
func (im *importer) readTemplates() error {
	im.templates = map[string]string{}
	origins := map[string]string{}
	add := func(name, source, file string) {
		name = keyPart(name)
		if strings.TrimSpace(source) == "" {
			return
		}
		if old, ok := im.templates[name]; ok && strings.TrimSpace(old) != strings.TrimSpace(source) {
			im.Progress.Warnf("%s and %s hold different %q chat templates: using that of %s",
				origins[name], file, name, file)
		}
		im.templates[name], origins[name] = source, file
	}
	if err := im.inlineTemplates(im.config.tokenizer.Template, "tokenizer_config.json", add); err != nil {
		return err
	}
	var legacy struct {
		Template any `json:"chat_template"`
	}
	if _, err := im.readJSON("chat_template.json", &legacy); err != nil {
		return err
	}
	if err := im.inlineTemplates(legacy.Template, "chat_template.json", add); err != nil {
		return err
	}
	files := [][2]string{{defaultTemplate, "chat_template.jinja"}}
	more, err := os.ReadDir(im.path(templateFolder))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	for _, file := range more {
		if name, ok := strings.CutSuffix(file.Name(), ".jinja"); ok && !strings.HasPrefix(name, ".") {
			files = append(files, [2]string{name, filepath.Join(templateFolder, file.Name())})
		}
	}
	for _, file := range files {
		source, found, err := im.readText(file[1], maxTemplateBytes)
		if err != nil {
			return err
		}
		if found && strings.TrimSpace(source) == "" {
			im.Progress.Warnf("%s is empty, and is left out: fetch it again, or delete it", im.path(file[1]))
		}
		add(file[0], source, file[1])
	}
	return nil
}

// inlineTemplates reads a chat_template value: a string, a list of objects with
// "name" and "template", or an object of templates by name.
func (im *importer) inlineTemplates(value any, file string, add func(name, source, file string)) error {
	var named [][2]any
	switch value := value.(type) {
	case nil:
	case []any:
		for _, item := range value {
			object, _ := item.(map[string]any)
			named = append(named, [2]any{object["name"], object["template"]})
		}
	case map[string]any:
		for _, name := range slices.Sorted(maps.Keys(value)) {
			named = append(named, [2]any{name, value[name]})
		}
	default:
		named = [][2]any{{defaultTemplate, value}}
	}
	for _, pair := range named {
		name, _ := pair[0].(string)
		source, ok := pair[1].(string)
		if name == "" || !ok {
			return fmt.Errorf(`%s: chat_template must be a string, or a list of objects with "name" and "template"`,
				im.path(file))
		}
		add(name, source, file)
	}
	return nil
}

// keyPart makes a template's name fit into a GGUF key.
func keyPart(name string) string {
	return strings.Map(func(r rune) rune {
		if 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' {
			return r
		}
		return '_'
	}, name)
}

func (im *importer) writeTemplates(meta *gguf.Metadata) {
	var names []string
	for _, name := range slices.Sorted(maps.Keys(im.templates)) {
		if name == defaultTemplate {
			meta.Set(keyTemplate, im.templates[name])
		} else {
			meta.Set(keyTemplate+"."+name, im.templates[name])
			names = append(names, name)
		}
	}
	if names != nil {
		meta.Set(keyTemplates, names)
	}
}
