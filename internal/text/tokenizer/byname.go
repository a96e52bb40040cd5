package tokenizer

import (
	"regexp"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// GGUF has no key for the tokens that swallow white space, so llama.cpp goes by a model's names.

var phi3Name = regexp.MustCompile(`(?i)(phi)-?3`)

// phi3Keeps has the added tokens that keep the white space after them in Phi-3. llama.cpp refuses
// a model that is named so and lacks one of them, or "</s>".
var phi3Keeps = []string{"<unk>", "<s>", "<|endoftext|>"}

func hasPhi3Tokens(tokens []string) bool {
	lacks := func(token string) bool { return !slices.Contains(tokens, token) }
	return !lacks("</s>") && !slices.ContainsFunc(phi3Keeps, lacks)
}

// stripByName gives tokens the flags that llama.cpp would, unless the file has keys for them.
// It reports whether it gave any.
func (t *Tokenizer) stripByName(meta *gguf.Metadata) bool {
	for _, flags := range t.flags {
		if flags&(stripLeft|stripRight) != 0 {
			return false
		}
	}
	name, _ := meta.String(keyName)
	pre, _ := meta.String(keyPre)
	architecture, _ := meta.String(keyArchitecture)
	mask := ""
	switch {
	case slices.Contains([]string{"jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert"}, pre),
		slices.Contains([]string{"nomic-bert-moe", "jina-bert-v3"}, architecture):
		mask = "<mask>"
	case phi3Name.MatchString(name) && hasPhi3Tokens(t.tokens):
		for id, token := range t.tokens {
			if (t.IsAdded(int32(id)) || t.isSpecial(int32(id))) && !slices.Contains(phi3Keeps, token) {
				t.flags[int32(id)] |= stripRight
			}
		}
		return true
	case strings.Contains(strings.ToLower(name), "modern-bert"):
		mask = "[MASK]"
	default:
		return false
	}
	id := slices.Index(t.tokens, mask)
	if id >= 0 {
		t.flags[int32(id)] |= stripLeft
	}
	return id >= 0
}

// FitName changes general.name where it would lead llama.cpp to tokenize wrongly: the name says
// "Phi-3" if and only if the tokenizer strips white space as Phi-3's does. meta must come from Import.
func FitName(meta *gguf.Metadata) {
	name, ok := meta.String(keyName)
	if !ok {
		return
	}
	tokens, _ := meta.Strings(keyTokens)
	end := slices.Index(tokens, "<|end|>")
	strips := readFlags(meta).has(int32(end), stripRight) && hasPhi3Tokens(tokens)
	switch named := phi3Name.MatchString(name); {
	case strips && !named:
		meta.Set(keyName, name+"-phi3")
	case named && !strips:
		meta.Set(keyName, phi3Name.ReplaceAllString(name, "${1}_3"))
	}
}
