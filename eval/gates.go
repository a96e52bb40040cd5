package eval

import (
	"fmt"
	"math"
	"strings"

	"github.com/zenlm/zq/internal/base/usageerr"
)

// gate is a limit on one kind of figure.
type gate struct {
	flag, figure string
	limit        *float64
	of           func(Result) []figure
}

type figure struct {
	model, on string
	value     *float64
}

func ofRows(of func(Row) *float64) func(Result) []figure {
	return func(r Result) (all []figure) {
		for _, row := range r.Results {
			all = append(all, figure{row.Model, row.Text, of(row)})
		}
		return all
	}
}

func (o Options) gates() (set []gate) {
	for _, g := range []gate{
		{"--max-kld", "mean KL divergence", o.MaxKLD, ofRows(func(r Row) *float64 { return r.KLDMean })},
		{"--max-kld-p99", "99th percentile of the KL divergence", o.MaxKLDP99,
			ofRows(func(r Row) *float64 { return r.KLDP99 })},
		{"--max-ppl-increase", "rise in perplexity", o.MaxPPLIncrease, ofRows(func(r Row) *float64 {
			if r.PPLIncrease == nil {
				return nil
			}
			return &r.PPLIncrease.Value
		})},
		{"--min-top1", "top-1 agreement", o.MinTop1, ofRows(func(r Row) *float64 { return r.Top1Agreement })},
		{"--min-cosine", "mean cosine", o.MinCosine, ofRows(func(r Row) *float64 { return r.CosineMean })},
		{"--min-rank-correlation", "rank correlation", o.MinRankCorrelation,
			ofRows(func(r Row) *float64 { return r.RankCorrelation })},
		{"--max-accuracy-drop", "drop in accuracy", o.MaxAccuracyDrop, func(r Result) (all []figure) {
			for _, t := range r.Tasks {
				drop := math.Round(1e12*(*t.BaseAccuracy-t.Accuracy.Value)) / 1e12
				all = append(all, figure{t.Model, t.Task, new(drop)})
			}
			return all
		}},
		{"--min-tool-agreement", "agreement with the base's tool calls", o.MinToolAgreement,
			func(r Result) (all []figure) {
				for _, t := range r.Tools {
					all = append(all, figure{t.Model, o.ToolCalls, t.Agreement})
				}
				return all
			}},
	} {
		if g.limit != nil {
			set = append(set, g)
		}
	}
	return set
}

// HasLimits reports whether a gate limits one of the figures.
func (o Options) HasLimits() bool { return o.gates() != nil }

func (g gate) isMaximum() bool { return strings.HasPrefix(g.flag, "--max") }

func (o Options) validateGates() error {
	for _, g := range o.gates() {
		switch {
		case o.Base == "":
			return usageerr.Errorf("%s needs a model to compare with: give --base", g.flag)
		case !(*g.limit >= 0):
			return usageerr.Errorf("%s is %v, but must be 0 or more", g.flag, *g.limit)
		case !g.isMaximum() && *g.limit > 1:
			return usageerr.Errorf("%s is %v, but must be from 0 to 1", g.flag, *g.limit)
		}
	}
	return nil
}

func (r *evaluation) judge() error {
	result := &r.result
	for _, f := range result.Checks {
		if f.Problem != "" {
			f.Problem = fmt.Sprintf("%s fails --check: %s", f.Model, f.Problem)
		}
		if r.Check {
			result.Gates = append(result.Gates, f)
		}
	}
	for _, g := range r.gates() {
		for _, f := range g.of(*result) {
			if r.isRival(f.model) {
				continue
			}
			if f.value == nil {
				return usageerr.Errorf("%s has no %s on %s, so %s cannot gate it: leave that out",
					f.model, g.figure, f.on, g.flag)
			}
			finding := Finding{Model: f.model, Name: g.figure + " on " + f.on}
			side, failed := "below", *f.value < *g.limit
			if g.isMaximum() {
				side, failed = "above", *f.value > *g.limit
			}
			if failed {
				finding.Problem = fmt.Sprintf("the %s of %s is %.6g, %s %s %g, on %s",
					g.figure, f.model, *f.value, side, g.flag, *g.limit, f.on)
			}
			result.Gates = append(result.Gates, finding)
		}
	}
	for _, f := range result.Gates {
		if f.Problem != "" {
			result.Failures = append(result.Failures, f.Problem)
		}
	}
	switch {
	case len(result.Failures) > 0:
		result.Verdict = "fail"
	case len(result.Gates) > 0:
		result.Verdict = "pass"
	}
	return nil
}
