package release

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/model/authorship"
)

const maxTemplateBytes = 1 << 20

// sectionNames are the parts of zq's own card, in its order.
var sectionNames = []string{"title", "summary", "choice", "files", "run", "prompt", "measurements", "types", "method"}

// placeholder has a prefix, so that a prompt's own {{ braces }} in the user's text stay as they are.
var placeholder = regexp.MustCompile(`(?i)\{\{[ \x{a0}]*zq\.([^{}\s\x{a0}]*)[ \x{a0}]*\}\}`)

// readTemplate returns the zero Card without a file.
func readTemplate(path string) (template authorship.Card, err error) {
	if path == "" {
		return template, nil
	}
	text, err := pyjson.ReadText(path, maxTemplateBytes)
	if err == nil {
		template, err = authorship.ParseCard(text)
	}
	if err != nil {
		return template, fmt.Errorf("--card-template %s: %w", path, err)
	}
	known := append([]string{"card", "name"}, sectionNames...)
	for _, match := range placeholder.FindAllStringSubmatch(template.Body, -1) {
		if !slices.Contains(known, strings.ToLower(match[1])) {
			return template, fmt.Errorf("--card-template %s has %.60s: after \"zq.\" comes one of %s",
				path, match[0], strings.Join(known, ", "))
		}
	}
	return template, nil
}

// field is an entry of the front matter.
type field struct {
	key    string
	values []string
	isList bool
}

// fillTemplate lays the user's front matter over zq's, and puts the sections in the places that they name.
// A text that names none follows zq's card.
func fillTemplate(template authorship.Card, fields []field, sections map[string]string) string {
	front := &yaml.Node{Kind: yaml.MappingNode}
	for _, f := range fields {
		if template.Has(f.key) || len(f.values) == 0 || f.values[0] == "" {
			continue
		}
		key, value := &yaml.Node{Kind: yaml.ScalarNode, Value: f.key}, &yaml.Node{}
		var content any = f.values
		if !f.isList && len(f.values) == 1 {
			content = f.values[0]
		}
		_ = value.Encode(content) // strings always can be
		front.Content = append(front.Content, key, value)
	}
	front.Content = append(front.Content, template.Fields...)
	head, _ := yaml.Marshal(front) // its nodes have been encoded or parsed

	var whole []string
	for _, name := range sectionNames {
		sections[name] = strings.TrimSpace(sections[name])
		if sections[name] != "" {
			whole = append(whole, sections[name])
		}
	}
	sections["card"] = strings.Join(whole, "\n\n")
	body := strings.Trim(template.Body, "\n")
	namesSection := func(match []string) bool { return !strings.EqualFold(match[1], "name") }
	if !slices.ContainsFunc(placeholder.FindAllStringSubmatch(body, -1), namesSection) {
		body = "{{zq.card}}\n\n" + body
	}
	body = placeholder.ReplaceAllStringFunc(body, func(match string) string {
		return sections[strings.ToLower(placeholder.FindStringSubmatch(match)[1])]
	})
	return "---\n" + string(head) + "---\n\n" + strings.TrimRight(body, "\n") + "\n"
}
