package authorship

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/zenlm/zq/gguf"
)

// HubAddress is what a hub id follows in the address of a model's page.
const HubAddress = "https://huggingface.co/"

// Model is all that tells of a checkpoint's authorship.
type Model struct {
	Card Card
	// TrainedAs is the config's _name_or_path, and Name that of the folder.
	TrainedAs, Name string
	// Active is how many of the Parameters a token uses. It is less only in a mixture of experts.
	Parameters, Active int64
}

// WriteKeys sets those of the keys that are known. The card is believed first, and the folder's name last.
func (m Model) WriteKeys(meta *gguf.Metadata) {
	var trained Name
	if strings.Count(m.TrainedAs, "/") <= 1 { // anything longer is a path on the trainer's machine
		trained = ParseName(m.TrainedAs, m.Parameters)
	}
	own, counted := ParseName(m.Name, m.Parameters), SizeLabel(m.Parameters, m.Active)
	field := func(name string) string { return m.Card.Text(name, "model_"+name) }
	for _, key := range [][2]string{
		{"author", cmp.Or(field("author"), m.Card.Text("model_creator"))},
		{"version", cmp.Or(field("version"), trained.Version, own.Version)},
		{"organization", cmp.Or(field("organization"), title(trained.Owner))},
		{"finetune", cmp.Or(field("finetune"), trained.Finetune, own.Finetune)},
		{"basename", cmp.Or(field("basename"), m.Card.Text("model_type"), trained.Basename, own.Basename)},
		{"description", field("description")},
		{"size_label", cmp.Or(field("size_label"), trained.SizeLabel, own.SizeLabel, counted)},
		{"license", strings.ToLower(m.Card.Text("license"))},
		{"license.name", m.Card.Text("license_name")},
		{"license.link", m.Card.Text("license_link")},
		{"source.url", field("url")},
		{"source.doi", field("doi")},
		{"source.uuid", field("uuid")},
		{"source.repo_url", field("repo_url")},
	} {
		if key[1] != "" {
			meta.Set("general."+key[0], key[1])
		}
	}
	BaseModels.Write(meta, m.sources("base_model", "base_models", "base_model_sources"))
	Datasets.Write(meta, m.sources("datasets", "dataset", "dataset_sources"))
	if tags := m.Card.List("tags", "pipeline_tag"); tags != nil {
		meta.Set("general.tags", tags)
	}
	if languages := m.Card.List("languages", "language"); languages != nil {
		meta.Set("general.languages", languages)
	}
}

// Source is a base model or a data set. Its keys are among SourceFields.
type Source map[string]string

// SourceFields are what a file may say of a Source.
var SourceFields = []string{
	"name", "author", "version", "organization", "description", "url", "doi", "uuid", "repo_url",
}

// Sources is the prefix of a numbered list of keys.
type Sources string

// The two lists.
const (
	BaseModels Sources = "general.base_model."
	Datasets   Sources = "general.dataset."
)

// maxSources keeps a card's list far below GGUF's limit on keys.
const maxSources = 1024

// Write replaces the list.
func (prefix Sources) Write(meta *gguf.Metadata, list []Source) {
	for _, key := range meta.Keys() {
		if strings.HasPrefix(key, string(prefix)) {
			meta.Delete(key)
		}
	}
	if len(list) > 0 {
		meta.Set(string(prefix)+"count", uint32(len(list)))
	}
	for i, source := range list {
		for _, field := range SourceFields {
			if source[field] != "" {
				meta.Set(fmt.Sprintf("%s%d.%s", prefix, i, field), source[field])
			}
		}
	}
}

// sources returns the list under the first of some keys that has one.
func (m Model) sources(keys ...string) (list []Source) {
	for _, key := range keys {
		items := m.Card.items(key)
		for _, item := range items[:min(len(items), maxSources)] {
			if isText(item) {
				list = append(list, m.sourceNamed(item.Value))
			} else if item.Kind == yaml.MappingNode {
				source := Source{}
				for _, field := range SourceFields {
					source[field] = Card{Fields: item.Content}.Text(field)
				}
				list = append(list, source)
			}
		}
		if list != nil {
			break
		}
	}
	return list
}

var hubPage = regexp.MustCompile(`^https?://huggingface\.co/([^/]+/[^/]+)$`)

// sourceNamed describes what a card names by its hub id or by its address.
func (m Model) sourceNamed(id string) Source {
	var address string
	if strings.Contains(id, "://") {
		page := hubPage.FindStringSubmatch(id)
		if page == nil {
			return Source{"repo_url": id}
		}
		address, id = id, page[1]
	}
	if strings.HasPrefix(id, "/") || strings.Count(id, "/") > 1 { // a trainer has written its own path there
		id = id[strings.LastIndex(strings.TrimSuffix(id, "/"), "/")+1:]
		id = strings.Trim(id, "/")
	}
	name := ParseName(id, m.Parameters)
	if name.Owner != "" {
		address = cmp.Or(address, HubAddress+id)
	}
	return Source{
		"name": title(name.Whole), "version": name.Version, "organization": title(name.Owner), "repo_url": address,
	}
}
