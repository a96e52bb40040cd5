package decode

import (
	"sync"

	"github.com/zenlm/zq/internal/decode/grammar"
)

// vocabulary is what a model's tokens mean in one kind of answer: a turn of a chat, or plain text.
type vocabulary struct {
	// pieces has each token's text. It is "" for a token that ends the answer, and for a control token that is part
	// of no marker.
	pieces []string
	// ends has the tokens that end the answer.
	ends map[int32]bool
	// forMasks is made for the first request that has a grammar.
	forMasks func() *grammar.Vocabulary
}

// newVocabulary is told which tokens end an answer, and which control tokens the parser must see.
func (d *Decoder) newVocabulary(ends, sees func(token int32) bool) *vocabulary {
	t := d.Language.Tokenizer
	v := &vocabulary{pieces: make([]string, d.size), ends: map[int32]bool{}}
	for id := range int32(d.size) {
		if ends(id) {
			v.ends[id] = true
		} else if !t.IsControl(id) || sees(id) {
			v.pieces[id] = string(t.Piece(id))
		}
	}
	v.forMasks = sync.OnceValue(func() *grammar.Vocabulary {
		controls := map[string]int32{}
		for id := range int32(d.size) {
			if v.pieces[id] == "" {
				controls[string(t.Piece(id))] = id
			}
		}
		return grammar.NewVocabulary(v.pieces, func(text string) (int32, bool) {
			id, ok := controls[text]
			return id, ok
		})
	})
	return v
}
