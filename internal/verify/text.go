package verify

import (
	"cmp"
	"slices"

	"github.com/zenlm/zq/internal/chat"
	"github.com/zenlm/zq/internal/language"
	"github.com/zenlm/zq/internal/source"
)

// hardTexts are where split rules, normalizers and byte fallbacks part ways.
var hardTexts = []string{
	"Hello, world!", " leading and trailing  ", "tabs\tand\r\nline ends\n\n\n", "      indented(x)  # note\n\t\treturn", "I'm sure THEY'LL say it's 'fine'",
	"1 22 333 4444 55555 3.14159 1,000,000 2026-01-31", "x86_64 a1b2c3 v2.10", "camelCaseHTTPServer snake_case kebab-case", "https://example.com/a?b=c&d=%20#e",
	"$5.00 <=> ~^|`+ ...!!! ?!", "naïve café Ærø straße İstanbul", "e\u0301 a\u030a \ufb01 \u2460", "你好，世界。こんにちは 안녕하세요", "Привет мир مرحبا שלום नमस्ते ไทย",
	"👩‍👩‍👧 🇫🇷 🙂🙂", "\u00a0\u2009\u200b\u3000\ufeff", "\x00\x01\x7f",
}

var conversations = [][]chat.Message{
	{{Role: "user", Content: "Who are you?"}},
	{{Role: "user", Content: " 2 < 3 & \"é\"\n"}, {Role: "assistant", Content: "Yes."}, {Role: "user", Content: "Why?"}},
	{{Role: "system", Content: "Be brief."}, {Role: "user", Content: "Hi"}},
}

// compareText checks the tokenizer and the template, if the source has any that zq reads.
func (r *Report) compareText(want, got *source.Model) {
	original, err := language.Load(want.Meta)
	if err != nil {
		return
	}
	written, err := language.Load(got.Meta)
	if err == nil && want.TokenizerFolder != "" {
		original.Tokenizer, err = original.Tokenizer.AsInFolder(want.TokenizerFolder)
	}
	if err != nil {
		r.addf("the tokenizers cannot be compared: %v", err)
		return
	}
	compare := func(what string, tokens func(*language.Language) ([]int32, error)) (compared int) {
		a, originalErr := tokens(original)
		b, writtenErr := tokens(written)
		if (originalErr == nil) != (writtenErr == nil) {
			r.addf("%q fails on one side alone: %v", what, cmp.Or(originalErr, writtenErr))
		} else if !slices.Equal(a, b) {
			r.addf("%q gives the tokens %v, and %v in the source", what, b, a)
		}
		if originalErr != nil { // a template may refuse a system message
			return 0
		}
		return 1
	}
	for _, text := range hardTexts {
		r.Texts += compare(text, func(l *language.Language) ([]int32, error) { return l.Prompt(text, true) })
	}
	if template, _ := original.Template(); template == nil {
		return
	}
	for _, messages := range conversations {
		r.Chats += compare("the chat that starts with "+messages[0].Content, func(l *language.Language) ([]int32, error) {
			template, err := l.Template()
			if template == nil {
				return nil, cmp.Or(err, chat.ErrNoTemplate)
			}
			return template.Tokens(chat.Request{Messages: messages, AddGenerationPrompt: true})
		})
	}
}
