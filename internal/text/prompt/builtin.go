package prompt

import (
	_ "embed"
	"slices"

	"github.com/zenlm/zq/gguf"
)

//go:embed deepseek4.jinja
var deepSeek4Template string

// addBuiltInTemplate gives DeepSeek V4 its chat format, unless its checkpoint has a template or another vocabulary.
func addBuiltInTemplate(meta *gguf.Metadata) {
	const key = "tokenizer.chat_template"
	architecture, _ := meta.String("general.architecture")
	tokens, _ := meta.Strings("tokenizer.ggml.tokens")
	if _, has := meta.Get(key); !has && architecture == "deepseek4" && slices.Contains(tokens, "｜DSML｜") {
		meta.Set(key, deepSeek4Template)
	}
}
