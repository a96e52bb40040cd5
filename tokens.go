package zq

import (
	"fmt"

	"github.com/zenlm/zq/internal/base/usageerr"
)

// TokenizeOptions says how a text is read. The zero value gives its own tokens, and takes it as plain.
type TokenizeOptions struct {
	// Prompt adds what the model expects around a text: its BOS, and for an embedder its EOS too.
	Prompt bool
	// Special turns the spellings of control tokens into those tokens. Leave it off for a text of strangers'.
	Special bool
}

// Tokenize returns a text's token ids. It does not wait for other calls, and works after Close.
func (m *Model) Tokenize(text string, o TokenizeOptions) ([]int32, error) {
	encode := m.language.Tokenizer.Encode
	if o.Prompt {
		encode = m.language.Prompt
	}
	tokens, err := encode(text, o.Special)
	if err != nil {
		return nil, fmt.Errorf("the text: %w", err)
	}
	return tokens, nil
}

// Detokenize returns the text of some token ids, with the control tokens spelled out.
func (m *Model) Detokenize(tokens []int32) (string, error) {
	size := m.language.Tokenizer.Size()
	for _, token := range tokens {
		if token < 0 || int(token) >= size {
			return "", usageerr.Errorf("%d is no token id: give numbers from 0 to %d", token, size-1)
		}
	}
	return m.language.Tokenizer.DecodeText(tokens), nil
}
