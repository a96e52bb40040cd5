package eval

import (
	"fmt"
	"strings"

	"github.com/zenlm/zq/internal/usage"
)

// gate is a limit on one figure of each row.
type gate struct {
	flag, figure string
	limit        *float64
	of           func(Row) *float64
}

func (o Options) gates() (set []gate) {
	for _, g := range []gate{
		{"--max-kld", "mean KL divergence", o.MaxKLD, func(r Row) *float64 { return r.KLDMean }},
		{"--min-cosine", "mean cosine", o.MinCosine, func(r Row) *float64 { return r.CosineMean }},
		{"--min-rank-correlation", "rank correlation", o.MinRankCorrelation, func(r Row) *float64 { return r.RankCorrelation }},
	} {
		if g.limit != nil {
			set = append(set, g)
		}
	}
	return set
}

func (g gate) isMaximum() bool { return strings.HasPrefix(g.flag, "--max") }

func (o Options) validateGates() error {
	for _, g := range o.gates() {
		switch {
		case o.Base == "":
			return usage.Errorf("%s needs a model to compare with: give --base", g.flag)
		case !(*g.limit >= 0):
			return usage.Errorf("%s is %v, but must be 0 or more", g.flag, *g.limit)
		case !g.isMaximum() && *g.limit > 1:
			return usage.Errorf("%s is %v, but must be from 0 to 1", g.flag, *g.limit)
		}
	}
	return nil
}

func (r *Result) judge(o Options) error {
	for _, g := range o.gates() {
		for _, row := range r.Results {
			switch value := g.of(row); {
			case value == nil:
				return usage.Errorf("%s has no %s on this text, so %s cannot gate it: leave that out", row.Model, g.figure, g.flag)
			case g.isMaximum() && *value > *g.limit:
				r.Failures = append(r.Failures, fmt.Sprintf("the %s of %s is %.6g, above %s %g", g.figure, row.Model, *value, g.flag, *g.limit))
			case !g.isMaximum() && *value < *g.limit:
				r.Failures = append(r.Failures, fmt.Sprintf("the %s of %s is %.6g, below %s %g", g.figure, row.Model, *value, g.flag, *g.limit))
			}
		}
		if r.Verdict = "pass"; r.Failures != nil {
			r.Verdict = "fail"
		}
	}
	return nil
}
