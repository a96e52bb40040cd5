// Package grammartest draws texts from grammars, as a model with random weights would.
package grammartest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"unicode/utf8"

	"github.com/zenlm/zq/internal/decode/grammar"
)

// Writer has a token for each byte, and some longer ones.
type Writer struct {
	Pieces     []string
	Vocabulary *grammar.Vocabulary
}

// NewWriter returns a writer that has some pieces besides the bytes and those that span JSON's punctuation.
func NewWriter(more ...string) *Writer {
	pieces := make([]string, 256)
	for c := range pieces {
		pieces[c] = string([]byte{byte(c)})
	}
	pieces = append(pieces, `",`, `","`, `", "`, `":`, `"}`, `"]`, `{"`, `["`, `],[`)
	pieces = append(pieces, `1,1`, `a","a"`, `":1,"`, "é", "😀")
	pieces = append(pieces, more...)
	return &Writer{pieces, grammar.NewVocabulary(pieces, nil)}
}

// Draw takes random tokens from the masks of a grammar that was built for the writer's vocabulary, until the text is
// complete or has reached a length. It is an error if a mask is empty too early, or has a token that is not accepted.
func (w *Writer) Draw(g *grammar.Grammar, random *rand.Rand, limit int) (text string, complete bool, err error) {
	ctx := context.Background()
	for m := g.Start(); len(text) < limit; {
		if m.Over() || m.Complete() && random.IntN(4) == 0 {
			return text, true, nil
		}
		mask, err := m.Mask(ctx)
		if err != nil {
			return text, false, err
		}
		token := w.pick(mask, random, len(text))
		if token < 0 {
			return text, false, fmt.Errorf("%q is a dead end", text)
		}
		ok, err := m.Accept(ctx, token)
		if err != nil {
			return text, false, err
		}
		if !ok {
			return text, false, fmt.Errorf("%q is in the mask after %q, and is not accepted", w.Pieces[token], text)
		}
		text += w.Pieces[token]
	}
	return text, false, nil
}

// pick prefers ASCII and long pieces, and the longer the text the more what closes something. It returns -1
// for an empty mask.
func (w *Writer) pick(mask grammar.Mask, random *rand.Rand, length int) int32 {
	picked, total := int32(-1), 0
	for id := range int32(len(w.Pieces)) {
		if !mask.Allows(id) {
			continue
		}
		weight := 8
		switch piece := w.Pieces[id]; {
		case piece == `"`:
			weight = 100
		case piece == "]" || piece == "}":
			weight = 4 + length/4
		case strings.Contains(",.@", piece):
			weight = 24
		case len(piece) > utf8.UTFMax:
			weight = 40
		case piece[0] <= ' ' || piece[0] > '~':
			weight = 1
		}
		total += weight
		if random.IntN(total) < weight {
			picked = id
		}
	}
	return picked
}
