package sample

import (
	"math"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
)

// codeVocabulary has the end of the text first.
type codeVocabulary struct{ byteVocabulary }

func (codeVocabulary) Piece(token int32) []byte {
	return []byte([]string{"<end>", "re", "return", "if", "for", "x", "y", "z"}[token])
}
func (codeVocabulary) IsStop(token int32) bool { return token == 0 }
func (codeVocabulary) EOS() (int32, bool)      { return 0, false }

func TestInfillGoesOnOnlyWhereTheModelIsSure(t *testing.T) {
	for name, c := range map[string]struct {
		chances []float64
		wanted  int32
	}{
		"a fair chance of the end":      {[]float64{0.2, 0, 0.8, 0, 0, 0, 0}, 0},
		"one likely token":              {[]float64{0, 0, 0, 0.1, 0.8, 0.1, 0}, 4},
		"no likely token":               {[]float64{0.02, 0, 0.196, 0.196, 0.196, 0.196, 0.196}, 0},
		"the same, with the end banned": {[]float64{0, 0.17, 0, 0.18, 0.17, 0.16, 0.16, 0.16}, 3},
		"a token that begins another":   {[]float64{0, 0.12, 0.16, 0.18, 0.18, 0.18, 0.18}, 2},
	} {
		chain, err := NewChain(Settings{Samplers: []string{"infill"}}, codeVocabulary{}, len(c.chances))
		testenv.Must(t, err)
		logits := make([]float32, len(c.chances))
		for i, chance := range c.chances {
			logits[i] = float32(math.Log(chance))
		}
		sampler := chain.NewSampler(0)
		token, err := sampler.Draw(logits, nil)
		testenv.Must(t, err)
		if token != c.wanted || sampler.Probability(token) < 0.99 {
			t.Errorf("with %s, it draws %d with the chance %v", name, token, sampler.Probability(token))
		}
	}
}
