package host

import (
	"context"
	"slices"
)

// Encode tokenizes a text. With addSpecial it begins as the model's prompts do.
func (h *Host) Encode(ctx context.Context, name, text string, addSpecial, parseSpecial bool) (tokens []int32, err error) {
	err = h.use(ctx, name, func(m *loaded) (err error) {
		if addSpecial {
			tokens, err = m.language.Prompt(text, parseSpecial)
		} else {
			tokens, err = m.language.Tokenizer.Encode(text, parseSpecial)
		}
		if err != nil {
			return Invalid("content", "%v", err)
		}
		return nil
	})
	return tokens, err
}

// Pieces returns the bytes of each token, which need not be UTF-8.
func (h *Host) Pieces(ctx context.Context, name string, tokens []int32) (pieces []string, err error) {
	err = h.useTokens(ctx, name, tokens, func(m *loaded) {
		pieces = make([]string, len(tokens))
		for i, token := range tokens {
			pieces[i] = string(m.language.Tokenizer.Piece(token))
		}
	})
	return pieces, err
}

// Detokenize returns the text of some tokens, with control tokens spelled out.
func (h *Host) Detokenize(ctx context.Context, name string, tokens []int32) (text string, err error) {
	err = h.useTokens(ctx, name, tokens, func(m *loaded) { text = m.language.Tokenizer.Decode(tokens) })
	return text, err
}

// maxSpelledBytes bounds the text of a client's tokens, which can be a hundred times the size of the request.
const maxSpelledBytes = 64 << 20

func (h *Host) useTokens(ctx context.Context, name string, tokens []int32, work func(*loaded)) error {
	return h.use(ctx, name, func(m *loaded) error {
		t, bytes := m.language.Tokenizer, 0
		if len(tokens) > 0 && (slices.Min(tokens) < 0 || int(slices.Max(tokens)) >= t.Size()) {
			return Invalid("tokens", "there is a token outside the vocabulary of %d", t.Size())
		}
		for _, token := range tokens {
			bytes += len(t.Piece(token))
		}
		if bytes > maxSpelledBytes {
			return Invalid("tokens", "they spell %d bytes, past the limit of %d: send fewer", bytes, maxSpelledBytes)
		}
		work(m)
		return nil
	})
}

// ApplyTemplate returns the prompt of a chat as text.
func (h *Host) ApplyTemplate(ctx context.Context, r Request) (text string, err error) {
	tokens, _, err := h.Tokenize(ctx, r, true)
	if err != nil {
		return "", err
	}
	return h.Detokenize(ctx, r.Model, tokens)
}
