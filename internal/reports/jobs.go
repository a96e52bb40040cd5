package reports

import (
	"fmt"
	"strings"

	"github.com/zenlm/zq/convert"
	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/describe"
	"github.com/zenlm/zq/quantize"
)

// Convert reports a conversion.
func Convert(r convert.Result) string {
	var p page
	p.field("wrote", "%s", r.Output)
	p.field("model", "%s, %s, %s parameters in %d tensors", r.Architecture, r.Type, grouped(r.Parameters), r.Tensors)
	p.field("size", "%s", size(r.Bytes))
	return p.String()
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
	var tensors []describe.Tensor
	for _, t := range r.Tensors {
		rows = append(rows, []string{t.Name, shape(t.Shape), t.SourceType, t.Type, grouped(t.Bytes), t.FallbackFrom})
		tensors = append(tensors, describe.Tensor{Type: t.Type, Bytes: t.Bytes})
	}
	verb, bytes := "wrote", r.Bytes
	if r.Bytes == 0 {
		verb, bytes = "would write", r.MaxBytes
		p.table("llllrl", []string{"tensor", "shape", "source", "type", "bytes", "fallback from"}, rows)
	}
	p.field(verb, "%s", r.Output)
	method := r.Method
	if r.Folded {
		method += " with folded scales"
	}
	p.field("type", "%s (method %s, mix %s)", r.Type, method, r.Mix)
	p.field("tensors", "%s", shares(describe.Shares(tensors)))
	if r.Importance != "" {
		p.field("importance", "%s", r.Importance)
	}
	for _, note := range r.Notes {
		p.field("note", "%s", note)
	}
	if r.Exact {
		p.field("size", "%s, %.3f bits per weight", size(bytes), r.BitsPerWeight)
	} else {
		p.field("size", "at most %s", size(bytes))
	}
	if c := r.Check; c != nil {
		p.field("checked on", "%s, %s tokens", c.Text, grouped(c.Tokens))
		p.divergence(c.KLDMean, c.KLDStderr, c.KLDP99, c.Top1Agreement)
	}
	return p.String()
}

func shares(types []describe.TypeShare) string {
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

// Eval reports an evaluation.
func Eval(r eval.Result) string {
	var p page
	p.field("model", "%s", r.Model)
	p.field("text", "%s, %d x %d tokens, %s scored", r.Text, r.Chunks, r.Context, grouped(r.Tokens))
	p.field("perplexity", "%s", estimate(r.PPL, r.PPLStderr, 4))
	if r.KLDMean != nil {
		p.field("base", "%s", r.Base)
		p.field("base perplexity", "%.4f", *r.BasePPL)
		p.divergence(*r.KLDMean, r.KLDStderr, *r.KLDP99, *r.Top1Agreement)
	}
	if r.Verdict != "" {
		p.field("verdict", "%s", r.Verdict)
	}
	return p.String()
}

// Info reports a model's headers, with a row for each tensor if asked.
func Info(m describe.Model, withTensors bool) string {
	var p page
	var rows [][]string
	for _, key := range m.Keys {
		text := fmt.Sprint(m.Metadata[key])
		if long, ok := m.Metadata[key].(describe.Long); ok {
			text = fmt.Sprintf("[%s items]", grouped(long.Length))
		}
		rows = append(rows, []string{shortened(key), shortened(text)})
	}
	p.table("ll", []string{"key", "value"}, rows)
	if withTensors {
		rows = nil
		for _, t := range m.Tensors {
			rows = append(rows, []string{t.Name, shape(t.Shape), t.Type, grouped(t.Bytes)})
		}
		p.table("lllr", []string{"tensor", "shape", "type", "bytes"}, rows)
	}
	p.field("model", "%s (%s, %s)", m.Name, m.Architecture, m.Format)
	p.field("type", "%s", m.Type)
	p.field("tensors", "%s", shares(m.Types))
	p.field("parameters", "%s", grouped(m.Parameters))
	p.field("tensor data", "%s, %.3f bits per weight", size(m.TensorBytes), m.BitsPerWeight)
	return p.String()
}

func shortened(text string) string {
	if short := fmt.Sprintf("%.70s", text); len(short) < len(text) {
		return short + "..."
	}
	return text
}
