package kld

import (
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/text/tokenizer"
)

// Prepare checks that some models can be compared with each other and with a base, which may
// be nil. It lets bfloat16 weights take bfloat16 inputs, which is twice as fast, unless two
// float models are compared: the rounding could be all that is measured.
func Prepare(models []*engine.Model, base *engine.Model) error {
	precision, all := weights.BF16Inputs, models
	if base != nil {
		all = append([]*engine.Model{base}, models...)
		if !base.Quantized() && slices.ContainsFunc(models, func(m *engine.Model) bool { return !m.Quantized() }) {
			precision = weights.Exact
		}
	}
	for _, m := range all {
		first := all[0]
		m.Precision = precision
		switch {
		case base == nil && m.HeadName() == "":
			return usageerr.Errorf("%s embeds or ranks texts, so it has no perplexity: "+
				"give --base, the model to compare it with", m.Source.Name)
		case m.Spec.Pooling != first.Spec.Pooling || m.HeadName() == "" && m.Spec.Width != first.Spec.Width:
			return fmt.Errorf("%s and %s do not give the same kind of result: "+
				"give the model that it was made from as --base", m.Source.Name, first.Source.Name)
		case m != first:
			if err := sameVocabulary(m, first.Source.Name, first.Source.Meta, first.Spec.Vocabulary); err != nil {
				return err
			}
		}
	}
	return nil
}

// sameVocabulary compares a model's with that of some keys, which may be nil.
func sameVocabulary(m *engine.Model, name string, meta *gguf.Metadata, rows int) error {
	own, err := tokenizer.Load(m.Source.Meta)
	if err != nil {
		return err
	}
	if meta != nil {
		other, loadErr := tokenizer.Load(meta)
		if loadErr != nil {
			return loadErr
		}
		err = tokenizer.SameVocabulary(own, other)
	}
	if err == nil && m.Spec.Vocabulary != rows {
		err = fmt.Errorf("they predict %d and %d tokens", m.Spec.Vocabulary, rows)
	}
	if err != nil {
		return fmt.Errorf("%s and its base %s have different vocabularies, "+
			"so give the model that it was made from as --base: %w", m.Source.Name, name, err)
	}
	return nil
}
