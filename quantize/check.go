package quantize

import (
	"context"
	"runtime/debug"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/kld"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/quant/damage"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// checkChunks is how much of the held-out text the closing check reads.
const checkChunks = 16

// Check compares the file, as read back from disk, with the original, on built-in
// text that is never calibrated on. Its fields mean what they do in package eval.
type Check struct {
	Text          string   `json:"text"`
	Tokens        int      `json:"tokens"`
	KLDMean       float64  `json:"kld_mean"`
	KLDStderr     *float64 `json:"kld_stderr"`
	KLDP99        float64  `json:"kld_p99"`
	Top1Agreement float64  `json:"top1_agreement"`
	// A model that embeds or ranks has these in place of the figures above.
	CosineMean      *float64 `json:"cosine_mean,omitempty"`
	ScoreError      *float64 `json:"score_error,omitempty"`
	RankCorrelation *float64 `json:"rank_correlation,omitempty"`

	// ofTower says that the CosineMean is that of a vision tower's soft tokens.
	ofTower bool
}

func (r *run) check(ctx context.Context, path string) error {
	o := r.options
	if arch.IsTower(r.source.Meta) {
		return r.checkTower(ctx, path)
	}
	if err := r.runnable(); err != nil {
		o.Progress.Warnf("the quality of %s is not checked, since zq cannot run it: %v", r.Output, err)
		return nil
	}
	debug.FreeOSMemory() // or the heap that rounding left would lie beside the pages that the check maps
	base, err := r.openEngine(ctx, r.source)
	if err != nil {
		return err
	}
	defer base.Close()
	o.Adapters = nil // the file has them
	written, err := engine.Open(ctx, path, o.Settings)
	if err != nil {
		return err
	}
	defer written.Close()
	written.Within(r.room())
	models := []*engine.Model{written}
	if err := kld.Prepare(models, base); err != nil {
		return err
	}
	text, err := kld.Open(written, corpus.HeldOut(), kld.Reading{MaxChunks: checkChunks, Progress: o.Progress})
	if err != nil {
		return err
	}
	defer text.Close()
	summaries, err := kld.Run(ctx, kld.Options{Models: models, Base: base, Samples: text, Progress: o.Progress})
	if err != nil {
		return err
	}
	s := summaries[0]
	r.Check = &Check{
		Text: text.Name, Tokens: s.Tokens, Top1Agreement: s.SameTop.Value,
		KLDMean: s.KLD.Value, KLDStderr: s.KLD.StandardError(), KLDP99: s.KLD99,
	}
	if p := s.Pooled; p != nil {
		r.Check.RankCorrelation = p.RankCorrelation
		if p.Ranks {
			r.Check.ScoreError = &p.ScoreError.Value
		} else {
			r.Check.CosineMean = &p.Cosine.Value
		}
	}
	return nil
}

// judge returns an error for a file that is to be kept out. A nil Check passes.
func (c *Check) judge(name string, settings job.Settings) error {
	if c == nil {
		return nil
	}
	if c.ofTower {
		return damage.Judge(name, damage.Figures{SoftTokens: c.CosineMean}, settings)
	}
	return damage.Judge(name, damage.Figures{KLD: &c.KLDMean, RankCorrelation: c.RankCorrelation}, settings)
}
