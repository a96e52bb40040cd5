package source

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"path"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
)

// sentenceConfigNames are where sentence-transformers looks for its Transformer module's settings, in order.
var sentenceConfigNames = []string{
	"sentence_bert_config.json", "sentence_roberta_config.json", "sentence_distilbert_config.json",
	"sentence_camembert_config.json", "sentence_albert_config.json", "sentence_xlm-roberta_config.json",
	"sentence_xlnet_config.json",
}

// tokenizerLengths are the arguments of a tokenizer that bear on length. Lengths are floats,
// because transformers writes 1e30 for a tokenizer that has no limit.
type tokenizerLengths struct {
	ModelMaxLength float64 `json:"model_max_length"`
	MaxLen         float64 `json:"max_len"`
	Side           string  `json:"truncation_side"`
}

// callLengths are the arguments of a call to a tokenizer. Truncation is a boolean or a strategy's name.
type callLengths struct {
	MaxLength  float64 `json:"max_length"`
	Truncation any     `json:"truncation"`
}

type sentenceConfig struct {
	MaxSeqLength  float64                            `json:"max_seq_length"`
	Processor     tokenizerLengths                   `json:"processor_kwargs"`
	TokenizerArgs tokenizerLengths                   `json:"tokenizer_args"`
	Processing    struct{ Text, Common callLengths } `json:"processing_kwargs"`
}

// writeLengthRules stores how sentence-transformers would limit and cut the inputs of a model that embeds or ranks.
func writeLengthRules(ctx context.Context, f *folder, spec *arch.Spec, meta *gguf.Metadata) error {
	if spec.Pooling == arch.NoPooling {
		return nil
	}
	sentence, err := readSentenceConfig(ctx, f)
	if err != nil {
		return err
	}
	own, err := readTokenizerLengths(ctx, f)
	if err != nil {
		return err
	}
	text, common := sentence.Processing.Text, sentence.Processing.Common
	length := cmp.Or(common.MaxLength, text.MaxLength, sentence.TokenizerArgs.ModelMaxLength,
		sentence.Processor.ModelMaxLength, sentence.MaxSeqLength, own.ModelMaxLength, own.MaxLen)
	if length < 0 || length != math.Trunc(length) {
		return fmt.Errorf("%s limits its inputs to %g tokens: "+
			"set max_seq_length or model_max_length to a whole number above 0",
			f.label, length)
	}
	rules := arch.LengthRules{
		MaxLength: int(min(length, float64(spec.Context))),
		Side:      cmp.Or(sentence.TokenizerArgs.Side, sentence.Processor.Side, own.Side),
		Strategy:  cmp.Or(common.strategy(), text.strategy()),
	}
	if err := rules.Check(); err != nil {
		return fmt.Errorf("%s: %w", f.label, err)
	}
	rules.WriteKeys(meta, spec.Context)
	return nil
}

// strategy is "" where the settings only turn truncation on or off, since a request decides that.
func (c callLengths) strategy() string {
	if name, _ := c.Truncation.(string); name != "do_not_truncate" {
		return name
	}
	return ""
}

// readSentenceConfig returns the zero value for a folder without modules.json, where
// sentence-transformers does not read these settings either.
func readSentenceConfig(ctx context.Context, f *folder) (config sentenceConfig, err error) {
	modules, err := readModules(ctx, f)
	if err != nil || len(modules) == 0 {
		return config, err
	}
	for _, name := range sentenceConfigNames {
		name = path.Join(modules[0].Path, name)
		if f.has(name) {
			err := f.readJSON(ctx, name, &config)
			return config, err
		}
	}
	return config, nil
}

func readTokenizerLengths(ctx context.Context, f *folder) (lengths tokenizerLengths, err error) {
	const settingsName, tokenizerName = "tokenizer_config.json", "tokenizer.json"
	if f.has(settingsName) {
		if err := f.readJSON(ctx, settingsName, &lengths); err != nil {
			return lengths, err
		}
	}
	if lengths.Side != "" || !f.has(tokenizerName) {
		return lengths, nil
	}
	// Of the truncation that tokenizer.json was saved with, transformers keeps only the direction.
	var saved struct{ Truncation struct{ Direction string } }
	if err := f.readJSON(ctx, tokenizerName, &saved); err != nil {
		return lengths, err
	}
	if saved.Truncation.Direction == "Left" {
		lengths.Side = arch.CutLeft
	}
	return lengths, nil
}
