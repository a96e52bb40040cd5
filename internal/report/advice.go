package report

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/quant/damage"
	web "github.com/zenlm/zq/internal/report/htmlpage"
)

// These are the bounds within which a file is worth shipping, where no gate says otherwise.
const (
	shipKLD       = 0.05
	shipAgreement = 0.99 // an embedder's mean cosine, or a ranker's rank correlation
)

// Advice says which file to ship.
type Advice struct {
	// Model is a row's, or "" if no file is fit. Reason is then a sentence, and otherwise the rest of one.
	Model, Reason string
}

// candidate is one model's worst figures over all texts.
type candidate struct {
	model string
	bytes int64
	// loss is 0 for a perfect copy. It is within the bound for shipping up to 1.
	loss     float64
	figure   string
	bound    string
	problems []string
	gated    bool
}

// sizeOf is what MB stands for in every table and plot. A stored row may have only the tensors' size.
func sizeOf(row eval.Row) int64 { return cmp.Or(row.FileBytes, row.Bytes) }

func megabytes(bytes int64) string { return fmt.Sprintf("%.1f", float64(bytes)/1e6) }

func (c *candidate) add(row eval.Row) {
	c.bytes = sizeOf(row)
	if problem := (damage.Figures{KLD: row.KLDMean, RankCorrelation: row.RankCorrelation}).Problem(); problem != "" {
		c.problems = append(c.problems, "badly damaged: "+problem)
	}
	var loss float64
	var figure string
	switch agreement := cmp.Or(row.CosineMean, row.RankCorrelation); {
	case row.KLDMean != nil:
		loss, figure = *row.KLDMean/shipKLD, fmt.Sprintf("a mean KLD of %.4f", *row.KLDMean)
		c.bound = fmt.Sprint("a mean KLD of ", shipKLD)
	case agreement != nil:
		name := "a rank correlation of "
		if row.CosineMean != nil {
			name = "a mean cosine of "
		}
		loss, figure = (1-*agreement)/(1-shipAgreement), fmt.Sprintf("%s%.4f", name, *agreement)
		c.bound = fmt.Sprint(name, shipAgreement)
	}
	if c.figure == "" || loss > c.loss {
		c.loss, c.figure = loss, figure
	}
}

// candidates returns the models that are no rivals, in their order. One that could not be scored has only problems.
func candidates(r eval.Result, rivals []string) (all []*candidate) {
	of := func(model string) *candidate {
		i := slices.IndexFunc(all, func(c *candidate) bool { return c.model == model })
		if i < 0 {
			i, all = len(all), append(all, &candidate{model: model})
		}
		return all[i]
	}
	for _, row := range r.Results {
		of(row.Model).add(row)
	}
	for _, f := range r.Gates {
		c := of(f.Model)
		c.gated = true
		if f.Problem != "" {
			c.problems = append(c.problems, f.Problem)
		}
	}
	for _, f := range r.Checks {
		i := slices.IndexFunc(all, func(c *candidate) bool { return c.model == f.Model })
		isGate := func(gate eval.Finding) bool { return gate.Model == f.Model && gate.Name == f.Name }
		if i >= 0 && f.Problem != "" && !slices.ContainsFunc(r.Gates, isGate) {
			all[i].problems = append(all[i].problems, f.Problem)
		}
	}
	return slices.DeleteFunc(all, func(c *candidate) bool { return slices.Contains(rivals, c.model) && !c.gated })
}

// Advise picks the smallest file that has no fault and loses little, or else the one that loses least.
// gated says that the user has set the limits of loss, so that any file which passes is good enough.
func Advise(r eval.Result, rivals []string, gated bool) Advice {
	all := candidates(r, rivals)
	fit := slices.DeleteFunc(slices.Clone(all), func(c *candidate) bool { return c.problems != nil })
	switch {
	case len(all) == 0:
		return Advice{}
	case len(fit) == 0:
		return Advice{Reason: "Each file fails a gate or a check, or is badly damaged."}
	case fit[0].figure == "":
		return Advice{} // there is no base
	}
	describe := func(c *candidate, why string) Advice {
		return Advice{c.model, fmt.Sprintf("%s MB, with %s. %s", megabytes(c.bytes), c.figure, why)}
	}
	closest := slices.MinFunc(fit, func(a, b *candidate) int { return cmp.Compare(a.loss, b.loss) })
	good, why := fit, "It is the smallest that passes the gates."
	if !gated {
		good = slices.DeleteFunc(fit, func(c *candidate) bool { return c.loss > 1 })
		why = "It is the smallest without a fault that is within " + closest.bound + "."
	}
	if len(good) == 0 {
		return describe(closest, "It loses least, but no file without a fault is within "+closest.bound+".")
	}
	return describe(slices.MinFunc(good, func(a, b *candidate) int {
		return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.loss, b.loss))
	}), why)
}

// String returns the advice as sentences, or "" if there is none.
func (a Advice) String() string {
	switch {
	case a.Model != "":
		return fmt.Sprintf("Ship %s: %s", a.Model, a.Reason)
	case a.Reason != "":
		return "Ship none. " + a.Reason
	}
	return ""
}

// verdicts returns a row for each model, or nil if no gate was set and nothing is wrong.
func verdicts(all []*candidate) *web.Table {
	if !slices.ContainsFunc(all, func(c *candidate) bool { return c.gated || c.problems != nil }) {
		return nil
	}
	var rows [][]string
	var tones []web.Tone
	for _, c := range all {
		verdict, tone := "pass", web.Good
		if c.problems != nil {
			verdict, tone = "fail", web.Bad
		}
		rows = append(rows, []string{c.model, verdict, strings.Join(c.problems, "; ")})
		tones = append(tones, tone)
	}
	t := trimmed(3, []string{"model", "verdict", "why"}, rows)
	t.Tones = tones
	return t
}

// Labels gives each path the shortest of its endings that no other has, without ".gguf".
func Labels(paths []string) map[string]string {
	ending := func(path string, parts int) string {
		all := strings.Split(strings.TrimSuffix(filepath.ToSlash(filepath.Clean(path)), ".gguf"), "/")
		return strings.Join(all[max(len(all)-parts, 0):], "/")
	}
	labels := map[string]string{}
	for _, path := range paths {
		labels[path] = path
		for parts := 1; parts <= strings.Count(filepath.ToSlash(path), "/")+1; parts++ {
			own := ending(path, parts)
			clashes := func(other string) bool { return other != path && ending(other, parts) == own }
			if !slices.ContainsFunc(paths, clashes) {
				labels[path] = own
				break
			}
		}
	}
	return labels
}
