package eval

import (
	"math"

	"github.com/zenlm/zq/internal/measure/kld"
)

// Row is one model's figures on one text. Standard errors are over chunks, and
// nil for a single chunk. What needs a base is nil without one.
type Row struct {
	Model string `json:"model"`
	// Bytes is the size of its tensors, and FileBytes that of the files that it is read from.
	Bytes     int64  `json:"bytes"`
	FileBytes int64  `json:"file_bytes,omitempty"`
	Base      string `json:"base,omitempty"`
	Text      string `json:"text"`
	Context   int    `json:"ctx"`
	Chunks    int    `json:"chunks"`
	// Tokens is the number scored: the second half of each chunk, or with Chats the assistant's turns.
	Chats     bool     `json:"chats"`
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
	// PPLIncrease is the share by which perplexity is above the base's.
	PPLIncrease *Estimate `json:"ppl_increase"`
	// The differences are from the first candidate, chunk by chunk: of the divergence, and of perplexity as a share.
	KLDDifference *Estimate `json:"kld_difference,omitempty"`
	PPLDifference *Estimate `json:"ppl_difference,omitempty"`
	Detail        *Detail   `json:"detail,omitempty"`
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
	Results     []Row           `json:"results"`
	Tasks       []Task          `json:"tasks,omitempty"`
	Tools       []ToolAgreement `json:"tool_calls,omitempty"`
	CrossChecks []CrossCheck    `json:"cross_checks,omitempty"`
	// Checks are always made. Gates are those that were asked for.
	Checks []Finding `json:"checks"`
	Gates  []Finding `json:"gates,omitempty"`
	// Verdict is "pass" or "fail", or "" if no gate was set. A failed gate is not an error.
	Verdict string `json:"verdict,omitempty"`
	// Failures has a sentence for each figure that failed its gate.
	Failures []string `json:"failures,omitempty"`
}

// Estimate is a figure with its 95% interval, which one chunk cannot tell.
type Estimate struct {
	Value float64  `json:"value"`
	Low   *float64 `json:"low"`
	High  *float64 `json:"high"`
}

// Detail says where a model's error is.
type Detail struct {
	// Layers has the embedding first.
	Layers    []Layer    `json:"layers,omitempty"`
	Positions []Position `json:"positions,omitempty"`
	Worst     []Moved    `json:"worst,omitempty"`
}

// Layer has root mean squares of the residual stream's error, as a share of its length: what
// each half of a block adds to the base's own stream, and the Total after the block.
type Layer struct {
	Name        string  `json:"name"`
	Attention   float64 `json:"attention"`
	FeedForward float64 `json:"feed_forward"`
	Total       float64 `json:"total"`
}

// Position is the divergence at the positions from First to Last.
type Position struct {
	First int      `json:"first"`
	Last  int      `json:"last"`
	KLD   Estimate `json:"kld"`
}

// Moved is a place in a text, with the Token that came and those that the two models favoured.
type Moved struct {
	KLD     float64 `json:"kld"`
	Chunk   int     `json:"chunk"`
	Before  string  `json:"before"`
	Token   string  `json:"token"`
	Top     string  `json:"top"`
	BaseTop string  `json:"base_top"`
}

// Task is one model on one multiple-choice file. What needs a base's model is nil without one.
type Task struct {
	Model string `json:"model"`
	Task  string `json:"task"`
	Items int    `json:"items"`
	// Accuracy has Wilson's interval.
	Accuracy     Estimate `json:"accuracy"`
	BaseAccuracy *float64 `json:"base_accuracy"`
	// Flips is the share of items that one of the two got right, and the other wrong.
	Flips *float64 `json:"flips"`
}

// ToolAgreement is how often a model makes the base's calls, at the turns where the base makes any.
type ToolAgreement struct {
	Model     string   `json:"model"`
	Turns     int      `json:"turns"`
	BaseCalls int      `json:"base_calls"`
	Agreement *float64 `json:"agreement"`
}

// Finding is one check or gate on one model. Problem is "" if it passes.
type Finding struct {
	Model   string `json:"model"`
	Name    string `json:"name"`
	Problem string `json:"problem"`
}

func estimate(m kld.Mean, shown func(float64) float64) *Estimate {
	e := &Estimate{Value: shown(m.Value)}
	if margin := m.Margin(); margin != nil {
		e.Low, e.High = new(shown(m.Value-*margin)), new(shown(m.Value+*margin))
	}
	return e
}

func plain(v float64) float64 { return v }

// rise turns a difference of losses into the share by which perplexity rises.
func rise(loss float64) float64 { return min(math.Expm1(loss), math.MaxFloat64) }

func (r *Row) fill(s kld.Summary, first bool) {
	r.Chunks, r.Tokens = s.Chunks, s.Tokens
	if p := s.Pooled; p != nil {
		r.RankCorrelation = p.RankCorrelation
		if p.Ranks {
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
		r.PPLIncrease = estimate(s.Rise, rise)
		if !first {
			r.KLDDifference = estimate(s.KLDLead, plain)
		}
	}
	if !first {
		r.PPLDifference = estimate(s.LossLead, rise)
	}
}

// perplexity stays finite, and so fit for JSON, however broken the model.
func perplexity(loss kld.Mean) float64 { return min(math.Exp(loss.Value), math.MaxFloat64) }
