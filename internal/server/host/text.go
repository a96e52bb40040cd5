package host

import (
	"context"
	"slices"
)

// maxCounted limits the tokens of a text that is only counted or listed, unless the model's context is longer.
const maxCounted = 1 << 20

// Encode tokenizes a text. With addSpecial it begins as the model's prompts do.
func (h *Host) Encode(
	ctx context.Context, name, text string, addSpecial, parseSpecial bool,
) (tokens []int32, err error) {
	err = h.use(ctx, name, func(m *loaded) (err error) {
		limit := max(m.context, maxCounted)
		if m.language.Tokenizer.Exceeds(text, limit) {
			return Invalid("content", "the text has more than %d tokens: send it in parts", limit)
		}
		encode := m.language.Tokenizer.Encode
		if addSpecial {
			encode = m.language.Prompt
		}
		tokens, err = encode(text, parseSpecial)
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
