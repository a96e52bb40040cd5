package tokenizer

import (
	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/llamacpp"
)

// borrowed is a vocabulary that only llama.cpp has the rules for.
type borrowed struct {
	rules llamacpp.Vocabulary
	ids   map[string]int32
}

// borrow returns the reason why zq's own rules do not do, unless llama.cpp's will.
func borrow(meta *gguf.Metadata, t *Tokenizer, reason error) (model, error) {
	rules, err := llamacpp.OpenVocabulary(meta)
	if err != nil {
		return nil, reason
	}
	b := &borrowed{rules, make(map[string]int32, len(t.tokens))}
	for id, token := range t.tokens {
		b.ids[token] = int32(id)
	}
	t.addBOS, t.addEOS = rules.AddsBOS(), rules.AddsEOS()
	return b, nil
}

func (b *borrowed) encode(w *work, text string, _ place) (err error) {
	w.ids, err = b.rules.Encode(w.ids, text)
	return err
}

func (b *borrowed) piece(token string) []byte { return b.rules.Piece(b.ids[token]) }

func (*borrowed) normalize(text string) string { return text }

func (*borrowed) addedPiece(token string) []byte { return []byte(token) }

// joins is true because nothing is known of the rules.
func (*borrowed) joins(_, _ byte) bool { return true }
