// Package eval measures a model's perplexity, and how far its predictions are
// from a base's. It imports job and the internal packages.
package eval

import (
	"cmp"
	"context"
	"math"

	"github.com/zenlm/zq/internal/corpus"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/score"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/job"
)

// Options says what to measure. A model is a GGUF file, a checkpoint folder or a hub id.
type Options struct {
	job.Settings
	Model string
	// Base is the model to compare with. Without one only perplexity is measured.
	Base string
	// BaseAdapters are merged into it, as Adapters are into Model.
	BaseAdapters []job.Adapter
	// Text is a file of plain text or JSONL; "" means the built-in held-out text.
	Text string
	// Context is the length of a chunk; 0 means 512, or the model's if that is less.
	Context int
	// Chunks is the most chunks to score; 0 means all.
	Chunks int
	// KVType is that of the model's keys and values, but not the base's: "f32", "f16" or
	// "q8_0". "" and "auto" mean f16 for a quantized model, and else f32.
	KVType string
	// MaxKLD, if not nil, is a gate on the mean KL divergence.
	MaxKLD *float64
	// MinCosine and MinRankCorrelation are gates for models that embed or rank.
	MinCosine, MinRankCorrelation *float64
}

// Row is one model's figures on one text. Standard errors are over chunks, and
// nil for a single chunk. What needs a base is nil without one.
type Row struct {
	Model   string `json:"model"`
	Base    string `json:"base,omitempty"`
	Text    string `json:"text"`
	Context int    `json:"ctx"`
	Chunks  int    `json:"chunks"`
	// Tokens is the number scored: the second half of each chunk.
	Tokens    int      `json:"tokens"`
	PPL       float64  `json:"ppl"`
	PPLStderr *float64 `json:"ppl_stderr"`
	BasePPL   *float64 `json:"base_ppl"`
	// The divergences are KL(base ‖ model), in nats.
	KLDMean   *float64 `json:"kld_mean"`
	KLDStderr *float64 `json:"kld_stderr"`
	KLDP99    *float64 `json:"kld_p99"`
	KLDMax    *float64 `json:"kld_max"`
	// Top1Agreement is the share of tokens, from 0 to 1, where both favour the same one.
	Top1Agreement *float64 `json:"top1_agreement"`
	// Pooled stands in place of perplexity and divergence for a model that embeds or ranks.
	Pooled
}

// Pooled compares a model that embeds or ranks with its base. Each chunk is one text.
type Pooled struct {
	// The cosines are between an embedder's two results for a text.
	CosineMean   *float64 `json:"cosine_mean,omitempty"`
	CosineStderr *float64 `json:"cosine_stderr,omitempty"`
	CosineMin    *float64 `json:"cosine_min,omitempty"`
	// ScoreError is the mean distance between a ranker's two logits.
	ScoreError       *float64 `json:"score_error,omitempty"`
	ScoreErrorStderr *float64 `json:"score_error_stderr,omitempty"`
	// RankCorrelation is Spearman's, of the scores or of the similarities among the first 256 texts.
	RankCorrelation *float64 `json:"rank_correlation,omitempty"`
}

// Result has a row for each model and text, and repeats the first.
type Result struct {
	Row
	Results []Row `json:"results"`
	// Verdict is "pass" or "fail", or "" if no gate was set. A failed gate is not an error.
	Verdict string `json:"verdict,omitempty"`
	// Failures has a sentence for each figure that failed its gate.
	Failures []string `json:"failures,omitempty"`
}

// Run evaluates a model, in memory that does not grow with the text.
func Run(ctx context.Context, o Options) (Result, error) {
	cache, err := engine.ParseCacheType(o.KVType)
	if err := cmp.Or(err, o.validate()); err != nil {
		return Result{}, err
	}
	task := score.Options{Text: corpus.HeldOut(), Context: o.Context, MaxChunks: o.Chunks, Progress: o.Progress}
	if o.Text != "" {
		task.Text = corpus.File(o.Text)
	}
	if task.Model, err = engine.Open(ctx, o.Model, o.Settings); err != nil {
		return Result{}, err
	}
	defer task.Model.Close()
	task.Model.UseCache(cache)
	if o.Base != "" {
		settings := o.Settings
		settings.Adapters = o.BaseAdapters
		if task.Base, err = engine.Open(ctx, o.Base, settings); err != nil {
			return Result{}, err
		}
		defer task.Base.Close()
	}
	s, err := score.Run(ctx, task)
	if err != nil {
		return Result{}, err
	}

	row := Row{Model: o.Model, Base: o.Base, Text: task.Text.Name(), Context: s.Context, Chunks: s.Chunks, Tokens: s.Tokens}
	row.fill(s)
	result := Result{Row: row, Results: []Row{row}}
	return result, result.judge(o)
}

func (r *Row) fill(s score.Summary) {
	if p := s.Pooled; p != nil {
		if r.RankCorrelation = p.RankCorrelation; p.Ranks {
			r.ScoreError, r.ScoreErrorStderr = &p.ScoreError.Value, p.ScoreError.StandardError()
		} else {
			r.CosineMean, r.CosineStderr, r.CosineMin = &p.Cosine.Value, p.Cosine.StandardError(), &p.LeastCosine
		}
		return
	}
	r.PPL = perplexity(s.Loss)
	if relative := s.Loss.StandardError(); relative != nil {
		r.PPLStderr = new(min(r.PPL**relative, math.MaxFloat64))
	}
	if r.Base != "" {
		r.BasePPL, r.Top1Agreement = new(perplexity(s.BaseLoss)), &s.SameTop.Value
		r.KLDMean, r.KLDStderr, r.KLDP99, r.KLDMax = &s.KLD.Value, s.KLD.StandardError(), &s.KLD99, &s.MaxKLD
	}
}

// perplexity stays finite, and so fit for JSON, however broken the model.
func perplexity(loss score.Mean) float64 { return min(math.Exp(loss.Value), math.MaxFloat64) }

func (o Options) validate() error {
	switch {
	case o.Context != 0 && o.Context < score.MinContext:
		return usage.Errorf("--ctx %d leaves no token to score: use %d or more", o.Context, score.MinContext)
	case o.BaseAdapters != nil && o.Base == "":
		return usage.Errorf("--base-lora needs a model to be merged into: give --base")
	}
	return cmp.Or(o.validateGates(), usage.NotNegative("--chunks", o.Chunks), corpus.Check(o.Text))
}
