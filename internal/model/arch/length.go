package arch

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
)

// These keys are zq's own, and llama.cpp passes over them. The limit cannot be the context_length,
// because llama.cpp requires that to be the number of rows of a BERT's position embeddings.
const (
	keyMaxLength   = "tokenizer.truncation.max_length"
	keyCutSide     = "tokenizer.truncation.side"
	keyCutStrategy = "tokenizer.truncation.strategy"
)

// The sides and the strategies of truncation, as transformers names them.
const (
	CutLeft  = "left"
	CutRight = "right"

	CutLongestFirst = "longest_first"
	CutOnlyFirst    = "only_first"
	CutOnlySecond   = "only_second"
)

// LengthRules say how long the input of a model that embeds or ranks may be, and how a longer
// one is cut. The zero value allows the whole context, and cuts the end of the longer text.
type LengthRules struct {
	MaxLength int
	Side      string
	Strategy  string
}

// Check refuses a side or a strategy that is not known.
func (r LengthRules) Check() error {
	if !slices.Contains([]string{"", CutLeft, CutRight}, r.Side) {
		return fmt.Errorf("the truncation side is %.40q, and must be left or right", r.Side)
	}
	if !slices.Contains([]string{"", CutLongestFirst, CutOnlyFirst, CutOnlySecond}, r.Strategy) {
		return fmt.Errorf("the truncation strategy is %.40q, and must be longest_first, only_first or only_second",
			r.Strategy)
	}
	return nil
}

// WriteKeys sets the keys that differ from the defaults, for a model with the given context.
func (r LengthRules) WriteKeys(meta *gguf.Metadata, context int) {
	if r.MaxLength > 0 && r.MaxLength < context {
		meta.Set(keyMaxLength, uint32(r.MaxLength))
	}
	if r.Side == CutLeft {
		meta.Set(keyCutSide, r.Side)
	}
	if r.Strategy != "" && r.Strategy != CutLongestFirst {
		meta.Set(keyCutStrategy, r.Strategy)
	}
}

// ReadLengthRules is the inverse of WriteKeys.
func ReadLengthRules(meta *gguf.Metadata) (LengthRules, error) {
	var r LengthRules
	r.MaxLength, _ = meta.Int(keyMaxLength)
	if _, stated := meta.Get(keyMaxLength); stated && r.MaxLength <= 0 {
		return r, fmt.Errorf(`%s must be a whole number above 0: set or remove it with "zq edit"`, keyMaxLength)
	}
	r.Side, _ = meta.String(keyCutSide)
	r.Strategy, _ = meta.String(keyCutStrategy)
	if err := r.Check(); err != nil {
		return r, fmt.Errorf(`%w: set %s and %s with "zq edit"`, err, keyCutSide, keyCutStrategy)
	}
	return r, nil
}
