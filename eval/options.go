package eval

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/measure/kld"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// Options says what to measure. A model is a GGUF file, a checkpoint folder or a hub id.
type Options struct {
	job.Settings
	// Model is the first candidate, and Models are any more. Without any, SaveBase is all that is done.
	Model  string
	Models []string
	// Rivals are measured after them, and pass no gate or check.
	Rivals []string
	// Base is the model to compare with, or a file from SaveBase or from llama-perplexity.
	// Without one only perplexity and accuracy are measured.
	Base string
	// BaseAdapters are merged into it, as Adapters are into the candidates.
	BaseAdapters []job.Adapter
	// SaveBase is a file to keep the base's pass over the texts in.
	SaveBase string

	// Text is the first file or folder of text or rows, and Texts are any more. With none, the
	// texts are those of a saved base, or else the built-in held-out one.
	Text  string
	Texts []string
	// Context is the length of a chunk; 0 means 512, or the model's if that is less.
	Context int
	// Chunks is the most chunks or conversations of each text to score; 0 means all.
	Chunks int
	// ChunkChats cuts a file of conversations into chunks, in place of scoring the assistant's turns.
	ChunkChats bool
	// Calibration is the text or the importance matrix that the candidates were calibrated on.
	// A text that overlaps it is warned of.
	Calibration string
	// KVType is the type of the candidates' KV cache, but not of the base's: "f32", "f16" or
	// "q8_0". "" and "auto" mean f16 for a quantized model, and else f32.
	KVType string
	// Steering is for the candidates.
	Steering job.Steering

	// Tasks are multiple-choice files, and ToolCalls one of conversations with tools. Items
	// limits each; 0 means all.
	Tasks     []string
	ToolCalls string
	Items     int

	// ByLayer, ByPosition and Worst, a number of tokens, fill in each row's Detail.
	ByLayer, ByPosition bool
	Worst               int

	// Check also sees that a model stops, and makes a gate of all checks.
	Check bool
	// CrossCheck runs each candidate on both engines, and makes a gate of their agreement.
	CrossCheck bool
	// The other gates are off if nil. MaxPPLIncrease and MaxAccuracyDrop are shares: 0.01 is 1%, or 1 point.
	MaxKLD, MaxPPLIncrease, MinTop1, MaxAccuracyDrop, MinToolAgreement *float64
	// MaxKLDP99 limits the 99th percentile of the tokens' KL divergences, which a mean can hide.
	MaxKLDP99 *float64
	// MinCosine and MinRankCorrelation are for models that embed or rank.
	MinCosine, MinRankCorrelation *float64
}

func joined(first string, more []string) []string {
	if first == "" {
		return more
	}
	return append([]string{first}, more...)
}

// Validate returns what Run would find wrong before it opens a model.
func (o Options) Validate() error {
	if o.CrossCheck {
		if err := llamacpp.Load(o.LlamaLibrary); err != nil {
			return fmt.Errorf("--cross-check cannot be used: %w", err)
		}
	}
	switch {
	case o.Context != 0 && o.Context < kld.MinContext:
		return usageerr.Errorf("--ctx %d leaves no token to score: use %d or more", o.Context, kld.MinContext)
	case o.BaseAdapters != nil && o.Base == "":
		return usageerr.Errorf("--base-lora needs a model to be merged into: give --base")
	case o.Base == "" && (o.SaveBase != "" || o.ToolCalls != "" || o.ByLayer || o.ByPosition || o.Worst > 0):
		return usageerr.Errorf("--save-base, --tool-calls, --by-layer, --by-position and --worst " +
			"need a model to compare with: give --base")
	case o.SaveBase != "" && o.ByPosition:
		return usageerr.Errorf("a saved base has only the scored positions: give either --save-base or --by-position")
	case o.MaxAccuracyDrop != nil && o.Tasks == nil || o.MinToolAgreement != nil && o.ToolCalls == "":
		return usageerr.Errorf("--max-accuracy-drop needs a --task, and --min-tool-agreement needs --tool-calls")
	}
	err := cmp.Or(o.validateGates(), usageerr.NotNegative("--chunks", o.Chunks),
		usageerr.NotNegative("--items", o.Items), usageerr.NotNegative("--worst", o.Worst))
	for _, path := range slices.Concat(joined(o.Text, o.Texts), o.Tasks, []string{o.ToolCalls, o.Calibration}) {
		err = cmp.Or(err, corpus.Check(path))
	}
	return err
}
