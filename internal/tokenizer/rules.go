package tokenizer

import (
	"slices"
	"strings"
)

// rule is how a byte-level vocabulary cuts text into words before merging.
type rule struct {
	// names are the rule's values of keyPre. Import writes the first.
	names []string
	// patterns apply in turn, each cutting every piece into its matches and the gaps
	// between them. They must keep the promises that canCut lists.
	patterns []string
	// nfc normalizes the text first, wholeWords takes a word that is a token without
	// merging, and addBOS is the default of keyAddBOS.
	nfc, wholeWords, addBOS bool
}

const (
	contractions  = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	blanks        = `\s*[\r\n]+|\s+(?!\S)|\s+`
	upperFirst    = `[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`
	lower         = `[\p{Ll}\p{Lm}\p{Lo}\p{M}]`
	marksAndSigns = `[\p{P}\$\+<=>\^~\|` + "`]+"

	patternGPT2   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`
	patternQwen2  = contractions + `|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + blanks
	patternQwen35 = contractions + `|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|` + blanks
	patternLlama3 = contractions + `|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|` + blanks
	patternSeed   = contractions + `|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}\r\n]+|` + blanks
	patternTekken = upperFirst + `*` + lower + `+|` + upperFirst + `+` + lower + `*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|` + blanks
	patternGPT4o  = upperFirst + `*` + lower + `+` + contractions + `?|` + upperFirst + `+` + lower + `*` + contractions +
		`?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|` + blanks
	patternDeepSeek3 = `[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_` + "`" + `{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|` + blanks
)

// rules lists the split rules by their llama.cpp names. Of those that fit a
// checkpoint equally, Import takes the first.
var rules = []rule{
	{names: []string{"gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "exaone4", "gigachat", "granite-docling", "roberta-bpe"}, patterns: []string{patternGPT2}},
	{names: []string{"smollm"}, patterns: []string{`\p{N}`, patternGPT2}},
	{names: []string{"starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}, patterns: []string{`\p{N}`, patternGPT2}},
	{names: []string{"qwen2", "deepseek-r1-qwen"}, patterns: []string{patternQwen2}, nfc: true},
	{names: []string{"stablelm2", "hunyuan", "megrez"}, patterns: []string{patternQwen2}},
	{names: []string{"qwen35"}, patterns: []string{patternQwen35}, nfc: true},
	{names: []string{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"}, patterns: []string{patternLlama3}, wholeWords: true, addBOS: true},
	{names: []string{"dbrx", "smaug-bpe", "chatglm-bpe"}, patterns: []string{patternLlama3}},
	{names: []string{"glm4"}, patterns: []string{patternLlama3}, wholeWords: true},
	{names: []string{"tekken", "pixtral"}, patterns: []string{patternTekken}, wholeWords: true, addBOS: true},
	{names: []string{"gpt-4o", "llama4", "minimax-m2"}, patterns: []string{patternGPT4o}},
	{names: []string{"seed-coder"}, patterns: []string{patternSeed}, nfc: true},
	{names: []string{"falcon"}, patterns: []string{marksAndSigns, patternGPT2, `[0-9][0-9][0-9]`}},
	{names: []string{"deepseek-coder"}, patterns: []string{`[\r\n]`, `\s?\p{L}+`, `\s?\p{P}+`, "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", `\p{N}`}},
	{names: []string{"deepseek-v3", "hunyuan-dense"}, patterns: []string{`\p{N}{1,3}`, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", patternDeepSeek3}},
	// What llama.cpp does with a file that names no rule.
	{names: []string{"default"}, patterns: []string{`[\p{P}\$\+<=>\^~\|]+`, patternGPT2, `\p{N}+`, `[0-9][0-9][0-9]`}},
}

func ruleNamed(name string) *rule {
	for i := range rules {
		if slices.Contains(rules[i].names, name) {
			return &rules[i]
		}
	}
	return nil
}

// ruleNames lists the first name of each rule, for messages.
func ruleNames() string {
	names := make([]string, len(rules))
	for i, r := range rules {
		names[i] = r.names[0]
	}
	return strings.Join(names, ", ")
}
