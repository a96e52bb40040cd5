package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/zenlm/zq/eval"
	web "github.com/zenlm/zq/internal/report/htmlpage"
)

// Eval reports an evaluation.
func Eval(r eval.Result) string {
	var p page
	sections := EvalSections(r)
	if len(r.Results) == 1 {
		p.field("model", "%s", r.Model)
		if r.Chats {
			p.field("text", "%s, %d conversations, %s tokens of the assistant scored",
				r.Text, r.Chunks, grouped(r.Tokens))
		} else {
			p.field("text", "%s, %d x %d tokens, %s scored", r.Text, r.Chunks, r.Context, grouped(r.Tokens))
		}
		sections = sections[1:]
		if !p.pooled(r.Pooled) {
			p.field("perplexity", "%s", estimate(r.PPL, r.PPLStderr, 4))
		}
		if r.KLDMean != nil {
			p.field("base", "%s", r.Base)
			p.field("base perplexity", "%.4f", *r.BasePPL)
			p.divergence(*r.KLDMean, r.KLDStderr, *r.KLDP99, *r.Top1Agreement)
		}
	}
	for _, s := range sections {
		p.linef("%s:", s.Title)
		if s.Note != "" {
			p.linef("%s", s.Note)
		}
		p.table(s.Table.Alignment, s.Table.Header, s.Table.Rows)
	}
	if r.Verdict != "" {
		p.field("verdict", "%s", r.Verdict)
	}
	return p.String()
}

func figure(value *float64, format string, scale float64) string {
	if value == nil {
		return ""
	}
	return fmt.Sprintf(format, scale**value)
}

func percent(value *float64) string { return figure(value, "%.2f%%", 100) }

func interval(e *eval.Estimate, format string, scale float64) string {
	if e == nil {
		return ""
	} else if e.Low == nil {
		return figure(&e.Value, format, scale)
	}
	return fmt.Sprintf("%s (%s to %s)",
		figure(&e.Value, format, scale), figure(e.Low, format, scale), figure(e.High, format, scale))
}

func withError(value, standardError *float64, decimals int) string {
	if value == nil {
		return ""
	}
	return estimate(*value, standardError, decimals)
}

// trimmed returns a table without its empty columns. All but the first ones are figures.
func trimmed(names int, header []string, rows [][]string) *web.Table {
	t := &web.Table{Rows: make([][]string, len(rows))}
	for column, title := range header {
		if slices.ContainsFunc(rows, func(row []string) bool { return row[column] != "" }) {
			alignment := "r"
			if column < names {
				alignment = "l"
			}
			t.Header = append(t.Header, title)
			t.Alignment += alignment
			for i, row := range rows {
				t.Rows[i] = append(t.Rows[i], row[column])
			}
		}
	}
	return t
}

// EvalSections returns the tables of an evaluation: one for each text, and then the rest.
func EvalSections(r eval.Result) (sections []web.Section) {
	add := func(title string, names int, header []string, rows [][]string) {
		if rows != nil {
			sections = append(sections, web.Section{Title: title, Table: trimmed(names, header, rows)})
		}
	}
	for _, rows := range byText(r) {
		var cells, paired [][]string
		for _, row := range rows {
			perplexity := ""
			if row.PPL > 0 {
				perplexity = fmt.Sprintf("%.3f", row.PPL)
			}
			cells = append(cells, []string{
				row.Model, megabytes(sizeOf(row)), withError(row.KLDMean, row.KLDStderr, 5),
				figure(row.KLDP99, "%.3f", 1), percent(row.Top1Agreement), perplexity,
				interval(row.PPLIncrease, "%+.1f%%", 100),
				withError(row.CosineMean, row.CosineStderr, 6), withError(row.ScoreError, row.ScoreErrorStderr, 4),
				figure(row.RankCorrelation, "%.4f", 1),
			})
			if row.PPLDifference != nil {
				paired = append(paired, []string{
					row.Model, interval(row.KLDDifference, "%+.4f", 1), interval(row.PPLDifference, "%+.1f%%", 100),
				})
			}
		}
		add(fmt.Sprintf("%s, %s tokens", rows[0].Text, grouped(rows[0].Tokens)), 1, []string{
			"model", "MB", "KLD", "99th percentile", "top-1", "perplexity", "over the base",
			"cosine", "score error", "rank correlation",
		}, cells)
		add(fmt.Sprintf("Over %s, on %s", rows[0].Model, rows[0].Text), 1,
			[]string{"model", "KLD", "perplexity"}, paired)
	}
	var tasks, tools, engines, failed [][]string
	for _, t := range r.Tasks {
		tasks = append(tasks, []string{
			t.Model, t.Task, grouped(t.Items), interval(&t.Accuracy, "%.1f%%", 100),
			figure(t.BaseAccuracy, "%.1f%%", 100), figure(t.Flips, "%.1f%%", 100),
		})
	}
	for _, t := range r.Tools {
		tools = append(tools, []string{t.Model, grouped(t.Turns), grouped(t.BaseCalls), percent(t.Agreement)})
	}
	for _, c := range r.CrossChecks {
		engines = append(engines, []string{
			c.Model, c.Figure, fmt.Sprintf("%.3g", c.Value), fmt.Sprintf("%.3g", c.Limit),
		})
	}
	for _, f := range r.Checks {
		if f.Problem != "" {
			failed = append(failed, []string{f.Model, f.Name, f.Problem})
		}
	}
	add("Tasks", 2, []string{"model", "task", "items", "accuracy", "the base's", "flips"}, tasks)
	add("Tool calls", 1, []string{"model", "turns", "the base's calls", "the same"}, tools)
	add("Between the engines", 2, []string{"model", "figure", "value", "limit"}, engines)
	add("Failed checks", 3, []string{"model", "check", "problem"}, failed)
	largest := largestErrors(r)
	for _, row := range r.Results {
		var positions, worst [][]string
		d, of := cmp.Or(row.Detail, &eval.Detail{}), " of "+row.Model+" on "+row.Text
		if d.Layers != nil {
			sections = append(sections, layerSection(row, largest))
		}
		for _, p := range d.Positions {
			span := fmt.Sprintf("%d to %d", p.First, p.Last)
			positions = append(positions, []string{span, interval(&p.KLD, "%.4f", 1)})
		}
		for _, m := range d.Worst {
			worst = append(worst, []string{
				strconv.Quote(m.Before), strconv.Quote(m.Token), strconv.Quote(m.BaseTop), strconv.Quote(m.Top),
				fmt.Sprintf("%.3f", m.KLD),
			})
		}
		add("KLD by position"+of, 1, []string{"positions", "KLD"}, positions)
		add("The worst tokens"+of, 4, []string{"after", "came", "the base's top", "its top", "KLD"}, worst)
	}
	return sections
}

func byText(r eval.Result) (groups [][]eval.Row) {
	for _, row := range r.Results {
		if i := slices.IndexFunc(groups, func(rows []eval.Row) bool { return rows[0].Text == row.Text }); i >= 0 {
			groups[i] = append(groups[i], row)
		} else {
			groups = append(groups, []eval.Row{row})
		}
	}
	return groups
}

// LossPlot returns size against loss on the first text, or nil. label says whether a model is a rival.
func LossPlot(r eval.Result, label func(model string) (text string, rival bool)) *web.Plot {
	if len(r.Results) == 0 || r.Results[0].Base == "" {
		return nil
	}
	plot := &web.Plot{XLabel: "MB"}
	for _, row := range byText(r)[0] {
		point := web.Point{X: float64(sizeOf(row)) / 1e6}
		point.Label, point.Rival = label(row.Model)
		switch {
		case row.KLDMean != nil:
			plot.YLabel, point.Y = "mean KL divergence", *row.KLDMean
		case row.CosineMean != nil:
			plot.YLabel, point.Y = "1 - cosine", 1-*row.CosineMean
		default:
			plot.YLabel, point.Y = "score error", *row.ScoreError
		}
		plot.Points = append(plot.Points, point)
	}
	return plot
}

// EvalPage says which file to ship, and then has the verdicts, the plot and the tables. rivals are among
// the models, and gated is as in Advise.
func EvalPage(r eval.Result, rivals []string, gated bool) web.Page {
	advice := Advise(r, rivals, gated)
	p := web.Page{Title: "zq eval"}
	if advice.Model != "" {
		p.Headlines = []web.Headline{{Text: advice.String(), Tone: web.Good}}
	} else if advice.Reason != "" {
		p.Headlines = []web.Headline{{Text: advice.String(), Tone: web.Bad}}
	}
	switch r.Verdict {
	case "pass":
		p.Headlines = append(p.Headlines, web.Headline{Text: "Verdict: pass", Tone: web.Good})
	case "fail":
		p.Headlines = append(p.Headlines, web.Headline{Text: "Verdict: fail", Tone: web.Bad})
	}
	if t := verdicts(candidates(r, rivals)); t != nil {
		p.Sections = append(p.Sections, web.Section{Title: "Gates and checks", Table: t})
	}
	var models []string
	for _, row := range r.Results {
		models = append(models, row.Model)
	}
	labels := Labels(models)
	plot := LossPlot(r, func(model string) (string, bool) { return labels[model], slices.Contains(rivals, model) })
	if plot != nil {
		p.Sections = append(p.Sections, web.Section{
			Title: "Size against loss",
			Note: "From the base " + r.Base + ". Lower and further left is better. " +
				"MB is a million bytes of a model's files.",
			Plot: plot,
		})
	}
	p.Sections = append(p.Sections, EvalSections(r)...)
	return p
}

// EvalJUnit has a case for each gate, or without any for each check.
func EvalJUnit(r eval.Result) string {
	findings := r.Gates
	if findings == nil {
		findings = r.Checks
	}
	suite := junitSuite{Name: "zq eval", Tests: len(findings)}
	for _, f := range findings {
		c := junitCase{Class: Printable(f.Model), Name: Printable(f.Name)}
		if f.Problem != "" {
			c.Failure, suite.Failures = &junitMessage{Printable(f.Problem)}, suite.Failures+1
		}
		suite.Cases = append(suite.Cases, c)
	}
	return suite.text()
}
