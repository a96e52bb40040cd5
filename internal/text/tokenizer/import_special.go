package tokenizer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// tokenNames holds the special tokens of tokenizer_config.json or
// special_tokens_map.json. Each is a string, or an object with "content".
type tokenNames struct {
	BOS        any `json:"bos_token"`
	EOS        any `json:"eos_token"`
	Unknown    any `json:"unk_token"`
	Padding    any `json:"pad_token"`
	Separator  any `json:"sep_token"`
	Mask       any `json:"mask_token"`
	Additional any `json:"additional_special_tokens"`
	Extra      any `json:"extra_special_tokens"`
}

func (n *tokenNames) role(name string) string {
	return tokenContent(map[string]any{
		"bos": n.BOS, "eos": n.EOS, "unk": n.Unknown, "pad": n.Padding, "sep": n.Separator, "mask": n.Mask,
	}[name])
}

// others returns the special tokens that have no role, from lists or named in objects.
func (n *tokenNames) others() []string {
	var tokens []string
	for _, group := range []any{n.Additional, n.Extra} {
		items, _ := group.([]any)
		named, _ := group.(map[string]any)
		for _, name := range slices.Sorted(maps.Keys(named)) {
			items = append(items, named[name])
		}
		for _, item := range items {
			tokens = append(tokens, tokenContent(item))
		}
	}
	return tokens
}

func tokenContent(value any) string {
	if object, ok := value.(map[string]any); ok {
		value = object["content"]
	}
	text, _ := value.(string)
	return text
}

// tokenIDs holds the ids of config.json or generation_config.json. Each is a number
// or a list of them.
type tokenIDs struct {
	Type    string    `json:"model_type"`
	BOS     any       `json:"bos_token_id"`
	EOS     any       `json:"eos_token_id"`
	Padding any       `json:"pad_token_id"`
	Text    *tokenIDs `json:"text_config"`
}

// items returns what the file has for a role, as a list.
func (c *tokenIDs) items(name string) []any {
	value := map[string]any{"bos": c.BOS, "eos": c.EOS, "pad": c.Padding}[name]
	if value == nil && c.Text != nil {
		return c.Text.items(name)
	}
	if items, isList := value.([]any); isList {
		return items
	}
	return []any{value}
}

// check refuses an id that is no whole number, since a stop token would be lost with it.
func (c *tokenIDs) check(path string) error {
	for _, name := range list("bos", "eos", "pad") {
		for _, item := range c.items(name) {
			id, isNumber := item.(float64)
			if item != nil && (!isNumber || id != math.Trunc(id)) {
				return fmt.Errorf("%s: %s_token_id has %.40q, which is no id: write a whole number, without quotes",
					path, name, fmt.Sprint(item))
			}
		}
	}
	return nil
}

// role returns a role's ids. Negative ones mean "none" and are left out.
func (c *tokenIDs) role(name string) []int32 {
	var ids []int32
	for _, item := range c.items(name) {
		if id, ok := item.(float64); ok && id >= 0 {
			ids = append(ids, int32(min(id, 1<<31-1)))
		}
	}
	return ids
}

// configs holds the small files beside a vocabulary. Any may be absent.
type configs struct {
	tokenizer struct {
		tokenNames
		Class          string                `json:"tokenizer_class"`
		AddedTokens    map[string]addedToken `json:"added_tokens_decoder"`
		AddBOS         *bool                 `json:"add_bos_token"`
		AddEOS         *bool                 `json:"add_eos_token"`
		AddPrefixSpace *bool                 `json:"add_prefix_space"`
		Legacy         *bool                 `json:"legacy"`
		Lowercase      *bool                 `json:"do_lower_case"`
		StripAccents   *bool                 `json:"strip_accents"`
		Template       any                   `json:"chat_template"`
	}
	specialMap        tokenNames
	addedTokens       map[string]*int
	generation, model tokenIDs
}

func (im *importer) readConfigs() error {
	c := &im.config
	for _, file := range []struct {
		name string
		into any
	}{
		{"tokenizer_config.json", &c.tokenizer}, {"special_tokens_map.json", &c.specialMap},
		{"added_tokens.json", &c.addedTokens}, {"generation_config.json", &c.generation}, {"config.json", &c.model},
	} {
		if _, err := im.readJSON(file.name, file.into); err != nil {
			return err
		}
	}
	if err := c.generation.check(im.path("generation_config.json")); err != nil {
		return err
	}
	return c.model.check(im.path("config.json"))
}

// wrapping returns the tokens that the post-processor puts before and after a text.
// It reports false if no step decides that.
func (file *tokenizerFile) wrapping() (first, last string, decided bool) {
	if file == nil {
		return "", "", false
	}
	for _, s := range file.PostProcessor.flat() {
		if s.Type == "TemplateProcessing" && len(s.Single) > 0 {
			return s.Single[0].SpecialToken.ID, s.Single[len(s.Single)-1].SpecialToken.ID, true
		}
		if len(s.Class) > 0 && len(s.Separator) > 0 &&
			json.Unmarshal(s.Class[0], &first) == nil && json.Unmarshal(s.Separator[0], &last) == nil {
			return first, last, true
		}
	}
	return "", "", false
}

// separatesTwice reports whether two tokens stand between a pair of texts, as in RoBERTa.
func (file *tokenizerFile) separatesTwice() bool {
	return file != nil && slices.ContainsFunc(file.PostProcessor.flat(), func(s *step) bool {
		var shape strings.Builder
		for _, item := range s.Pair {
			if item.SpecialToken.ID == "" {
				shape.WriteString("text ")
			} else {
				shape.WriteString("token ")
			}
		}
		return s.Type == "RobertaProcessing" || strings.Contains(shape.String(), "text token token text")
	})
}

// assignRoles finds BOS, EOS and the like: by name where the tokenizer names them,
// else by the model's ids.
func (im *importer) assignRoles(file *tokenizerFile) error {
	c := &im.config
	first, last, decided := file.wrapping()
	if decided {
		im.addBOS, im.addEOS = first != "", last != ""
	} else {
		im.addBOS = *cmp.Or(c.tokenizer.AddBOS, &im.addBOS)
		im.addEOS = *cmp.Or(c.tokenizer.AddEOS, &im.addEOS)
	}
	for _, entry := range roleKeys {
		role := entry.role
		name := cmp.Or(c.tokenizer.role(role), c.specialMap.role(role))
		switch role {
		case "bos":
			name = cmp.Or(first, name)
		case "eos":
			name = cmp.Or(name, last)
			if im.Pooled {
				name = cmp.Or(last, name)
			}
		}
		ids := append(c.generation.role(role), c.model.role(role)...)
		if name == "" && len(ids) > 0 && int(ids[0]) < len(im.entries) {
			im.roles[role] = ids[0]
			if text := im.entries[ids[0]].text; looksLikeMarker(text) {
				name = text
			}
		} else if usual := usualNames[im.model][role]; name == "" && lookup(im.ids, usual) != none {
			name = usual
		}
		if name != "" {
			if err := im.addSpecial(name); err != nil {
				return err
			}
			im.roles[role] = im.ids[name]
		}
	}
	for _, name := range append(c.tokenizer.others(), c.specialMap.others()...) {
		if err := im.addSpecial(name); err != nil {
			return err
		}
	}
	im.addBOS = im.addBOS && lookup(im.roles, "bos") != none
	im.addEOS = im.addEOS && (last == "" || lookup(im.ids, last) == lookup(im.roles, "eos"))
	im.addSeparator = im.addEOS && im.Pooled && (im.addSeparator || file.separatesTwice())
	if eos, ok := im.roles["eos"]; ok && im.addSeparator && lookup(im.roles, "sep") == none {
		im.roles["sep"] = eos
	}
	im.gatherStops()
	return nil
}

// usualNames are the spellings that transformers' classes assume where no file gives one.
var usualNames = map[string]map[string]string{
	modelSentencePiece: {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
	modelUnigram:       {"bos": "<s>", "eos": "</s>", "pad": "<pad>", "mask": "<mask>"},
	modelGemma4:        {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>"},
	modelByteLevel:     {"eos": "<|endoftext|>"},
	modelWordPiece: {
		"bos": "[CLS]", "eos": "[SEP]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]",
	},
}

func (im *importer) writeRoles(meta *gguf.Metadata) {
	if len(im.stops) > 0 {
		im.roles["eos"] = im.stops[0]
	}
	for _, entry := range roleKeys {
		if id, ok := im.roles[entry.role]; ok {
			meta.Set(entry.key, uint32(id))
		}
	}
	meta.Set(keyAddBOS, im.addBOS)
	meta.Set(keyAddEOS, im.addEOS)
	if im.addSeparator {
		meta.Set(keyAddSeparator, true)
	}
}
