// Package authorship finds the general.* keys that say whose a model is and where it is from. It reads them
// from the model card and from the model's name, by the conventions of llama.cpp's converter.
package authorship

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// MaxFrontMatterBytes bounds a card's YAML. The largest on the hub, which list benchmark results, have some 300 kB.
const MaxFrontMatterBytes = 1 << 20

var frontMatter = regexp.MustCompile(`(?s)^\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|$)`)

// Card is a model card. The zero value says nothing.
type Card struct {
	// Fields is the front matter's mapping: a key, then its value, and so on.
	Fields []*yaml.Node
	Body   string
}

// ParseCard splits a README.md, with any line ends, into its front matter and the rest.
func ParseCard(text string) (Card, error) {
	text = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text)
	match := frontMatter.FindStringSubmatch(text)
	if match == nil {
		return Card{Body: text}, nil
	}
	if len(match[1]) > MaxFrontMatterBytes {
		return Card{}, fmt.Errorf("its front matter is larger than %d bytes", MaxFrontMatterBytes)
	}
	// The hub takes tabs, which YAML does not. The first line stands for the dashes, so that errors count lines right.
	source := "\n" + strings.NewReplacer("\t", "  ", "\u00a0", " ").Replace(strings.ToValidUTF8(match[1], "\ufffd"))
	var document yaml.Node
	if err := yaml.Unmarshal([]byte(source), &document); err != nil {
		return Card{}, fmt.Errorf("its front matter is broken: %w", err)
	}
	card := Card{Body: text[len(match[0]):]}
	if len(document.Content) == 0 {
		return card, nil
	}
	if document.Content[0].Kind != yaml.MappingNode {
		return Card{}, errors.New("its front matter is not lines of the form KEY: VALUE")
	}
	card.Fields = document.Content[0].Content
	return card, nil
}

// items returns the value of a key in any letter case: each entry of a list, or else the one value.
func (c Card) items(key string) (items []*yaml.Node) {
	for i := 0; i+1 < len(c.Fields); i += 2 {
		if !strings.EqualFold(c.Fields[i].Value, key) {
			continue
		}
		value := resolve(c.Fields[i+1])
		if value.Kind != yaml.SequenceNode {
			return []*yaml.Node{value}
		}
		for _, item := range value.Content {
			items = append(items, resolve(item))
		}
		return items
	}
	return nil
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Alias != nil {
		return node.Alias
	}
	return node
}

// List returns the texts under some keys. They are as written, so Norwegian is "no" and not false.
func (c Card) List(keys ...string) (texts []string) {
	for _, key := range keys {
		for _, item := range c.items(key) {
			if isText(item) {
				texts = append(texts, item.Value)
			}
		}
	}
	return texts
}

func isText(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && node.Tag != "!!null" && node.Value != ""
}

// Text returns the value of the first of some keys that has one. A list is joined by commas.
func (c Card) Text(keys ...string) string {
	for _, key := range keys {
		if texts := c.List(key); texts != nil {
			return strings.Join(texts, ",")
		}
	}
	return ""
}

// Has reports whether the front matter has a key, even without a value.
func (c Card) Has(key string) bool {
	for i := 0; i < len(c.Fields); i += 2 {
		if strings.EqualFold(c.Fields[i].Value, key) {
			return true
		}
	}
	return false
}
