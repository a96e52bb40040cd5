package verify

import (
	"cmp"
	"slices"

	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/prompt"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

var conversations = [][]chat.Message{
	{{Role: "user", Content: "Who are you?"}},
	{
		{Role: "user", Content: " 2 < 3 & \"é\"\n"},
		{Role: "assistant", Content: "Yes."},
		{Role: "user", Content: "Why?"},
	},
	{{Role: "system", Content: "Be brief."}, {Role: "user", Content: "Hi"}},
}

// compareText checks the tokenizer and the template, if the source has any that zq reads.
func (r *Report) compareText(want, got *source.Model) {
	original, err := prompt.Load(want.Meta)
	if err != nil {
		return
	}
	written, err := prompt.Load(got.Meta)
	if err == nil && want.TokenizerFolder != "" {
		original.Tokenizer, err = r.compareWithFolder(want.TokenizerFolder, original.Tokenizer, written.Tokenizer)
	}
	if err != nil {
		r.addf("the tokenizers cannot be compared: %v", err)
		return
	}
	compare := func(what string, tokens func(*prompt.Language) ([]int32, error)) (compared int) {
		a, originalErr := tokens(original)
		b, writtenErr := tokens(written)
		switch x, y := original.Tokenizer.Decode(a), written.Tokenizer.Decode(b); {
		case (originalErr == nil) != (writtenErr == nil):
			r.addf("%q fails on one side alone: %v", what, cmp.Or(originalErr, writtenErr))
		case !slices.Equal(a, b):
			r.addf("%q gives the tokens %v, and %v in the source", what, b, a)
		case x != y:
			r.addf("%q decodes to %q, and to %q in the source", what, y, x)
		}
		if originalErr != nil { // a template may refuse a system message
			return 0
		}
		return 1
	}
	for _, text := range tokenizer.HardTexts {
		r.Texts += compare(text, func(l *prompt.Language) ([]int32, error) { return l.Prompt(text, true) })
	}
	if template, _ := original.Template(); template == nil {
		return
	}
	for _, messages := range conversations {
		what := "the chat that starts with " + messages[0].Content
		r.Chats += compare(what, func(l *prompt.Language) ([]int32, error) {
			template, err := l.Template()
			if template == nil {
				return nil, cmp.Or(err, chat.ErrNoTemplate)
			}
			return template.Tokens(chat.Request{Messages: messages, AddGenerationPrompt: true})
		})
	}
}

// compareWithFolder checks that every token of the written file decodes as in the checkpoint, both in zq and
// in llama.cpp. It returns the original with the checkpoint's own split patterns.
func (r *Report) compareWithFolder(dir string, original, written *tokenizer.Tokenizer) (*tokenizer.Tokenizer, error) {
	file, err := tokenizer.ReadOriginal(dir)
	if err != nil {
		return nil, err
	}
	if err := file.CheckPieces(written); err != nil {
		r.addf("%v", err)
	}
	if err := written.CheckPrinting(); err != nil {
		r.addf("%v", err)
	}
	return file.Splitting(original)
}
