package inspect

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/decode/parse"
	"github.com/zenlm/zq/internal/text/prompt"
)

// Chat is what zq learns from a model's chat template.
type Chat struct {
	parse.Summary
	// Problem says why the template cannot be used. Then nothing was learned.
	Problem string `json:"problem,omitempty"`
}

// ChatOf returns nil for a model without a chat template.
func ChatOf(meta *gguf.Metadata) *Chat {
	if _, found := meta.String("tokenizer.chat_template"); !found {
		return nil
	}
	l, err := prompt.Load(meta)
	if err != nil {
		return &Chat{Problem: err.Error()}
	}
	template, err := l.Template()
	if err != nil {
		return &Chat{Problem: err.Error()}
	}
	if template == nil {
		return nil
	}
	return &Chat{Summary: parse.Learn(template).Summary()}
}
