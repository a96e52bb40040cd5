package report

import (
	"fmt"
	"strings"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/quantize"
)

// Convert reports a conversion.
func Convert(r convert.Result) string {
	var p page
	if r.Verdict != "fail" {
		p.field("wrote", "%s", r.Output+moreShards(r.Shards))
		p.field("model", "%s, %s, %s parameters in %d tensors",
			r.Architecture, r.Type, grouped(r.Parameters), r.Tensors)
		p.field("size", "%s", size(r.Bytes))
	}
	if r.MMProj != "" {
		p.field("vision tower", "%s", r.MMProj)
	}
	if v := r.Verification; v != nil {
		p.field("compared", "%d tensors, %d hard texts and %d chats", v.Tensors, v.Texts, v.Chats)
		for _, difference := range v.Differences {
			p.field("difference", "%s", difference)
		}
		p.field("verdict", "%s", r.Verdict)
	}
	return p.String()
}

func moreShards(count int) string {
	if count > 1 {
		return fmt.Sprintf(", the first of %d shards", count)
	}
	return ""
}

// Imatrix reports an importance matrix.
func Imatrix(r imatrix.Result) string {
	var p page
	p.field("wrote", "%s (%s, %d entries)", r.Output, r.Format, r.Entries)
	p.field("text", "%s", strings.Join(r.Datasets, ", "))
	p.field("chunks", "%d", r.Chunks)
	p.field("stored tokens", "%s", grouped(r.StoredTokens))
	return p.String()
}

// Quantize reports a file written, or for a dry run the whole plan.
func Quantize(r quantize.Result) string {
	var p page
	var rows [][]string
	var tensors []inspect.Tensor
	for _, t := range r.Tensors {
		rows = append(rows, []string{t.Name, shape(t.Shape), t.SourceType, t.Type, grouped(t.Bytes), t.FallbackFrom})
		tensors = append(tensors, inspect.Tensor{Type: t.Type, Bytes: t.Bytes})
	}
	verb, bytes := "wrote", r.Bytes
	if r.Bytes == 0 {
		verb, bytes = "would write", r.MaxBytes
		p.table("llllrl", []string{"tensor", "shape", "source", "type", "bytes", "fallback from"}, rows)
	}
	p.field(verb, "%s", r.Output+moreShards(r.Shards))
	method := r.Method
	if r.Folded {
		method += " with folded scales"
	}
	if r.Effort != "" {
		method += ", effort " + r.Effort
	}
	p.field("type", "%s (method %s, mix %s)", r.Type, method, r.Mix)
	if r.Rotation != nil {
		p.field("rotated", "%d tensors, in blocks of %d", r.Rotation.Tensors, r.Rotation.Block)
	}
	p.field("tensors", "%s", shares(inspect.Shares(tensors)))
	if r.Importance != "" {
		p.field("importance", "%s", r.Importance)
	}
	p.text(r)
	for _, note := range r.Notes {
		p.field("note", "%s", note)
	}
	for _, t := range r.Tries {
		p.field("tried", "%s in %s: KL divergence %.6f", t.Type, size(t.Bytes), t.KLD)
	}
	if r.Exact {
		p.field("size", "%s, %.3f bits per weight", size(bytes), r.BitsPerWeight)
	} else {
		p.field("size", "at most %s", size(bytes))
	}
	if r.MMProj != "" {
		p.field("vision tower", "%s", r.MMProj)
	}
	if c := r.Check; c != nil {
		p.field("checked on", "%s, %s tokens", c.Text, grouped(c.Tokens))
		pooled := eval.Pooled{CosineMean: c.CosineMean, ScoreError: c.ScoreError, RankCorrelation: c.RankCorrelation}
		if !p.pooled(pooled) {
			p.divergence(c.KLDMean, c.KLDStderr, c.KLDP99, c.Top1Agreement)
		}
	}
	return p.String()
}

// text shows how much a run reads, and what distillation made of it.
func (p *page) text(r quantize.Result) {
	if r.Text == nil {
		return
	}
	amount := grouped(r.Text.Given) + " tokens"
	if r.Text.Written > 0 {
		amount += ", and " + grouped(r.Text.Written) + " that the model writes"
	}
	p.field("calibration", "%s", amount)
	switch d := r.Distillation; {
	case d != nil && d.After < d.Before:
		p.field("distillation", "%s tokens: held-out KL divergence from %.6f to %.6f",
			grouped(r.Text.Distilled), d.Before, d.After)
	case d != nil:
		p.field("distillation", "left out, since it did not lower the held-out KL divergence of %.6f", d.Before)
	case r.Bytes == 0 && r.Text.Distilled > 0:
		p.field("distillation", "%s tokens", grouped(r.Text.Distilled))
	}
}

func shares(types []inspect.TypeShare) string {
	var parts []string
	for _, share := range types {
		parts = append(parts, fmt.Sprintf("%d %s", share.Tensors, share.Type))
	}
	return strings.Join(parts, ", ")
}

func (p *page) divergence(mean float64, standardError *float64, percentile, agreement float64) {
	p.field("KL divergence", "%s (99th percentile %.4f)", estimate(mean, standardError, 6), percentile)
	p.field("top-1 agreement", "%.2f%%", 100*agreement)
}

// pooled reports whether there were such figures to show.
func (p *page) pooled(r eval.Pooled) bool {
	if r.CosineMean != nil {
		p.field("cosine", "%s", estimate(*r.CosineMean, r.CosineStderr, 6))
	}
	if r.ScoreError != nil {
		p.field("score error", "%s", estimate(*r.ScoreError, r.ScoreErrorStderr, 4))
	}
	if r.RankCorrelation != nil {
		p.field("rank correlation", "%.4f", *r.RankCorrelation)
	}
	return r != eval.Pooled{}
}
