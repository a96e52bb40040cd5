package main

import (
	"slices"

	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/release"
)

type reportFlag struct {
	Report string `placeholder:"FILE" help:"Also write the results as one HTML page."`
}

// declareReport comes before the work, whose jobs then check their own files against it.
func (f reportFlag) declareReport(in *invocation) (err error) {
	in.ctx, err = outputs.Declare(in.ctx, nil, outputs.Output{Flag: "--report", Path: f.Report})
	return err
}

// writeReport adds a map of each model's tensors against the base's, if that is a model.
func (f reportFlag) writeReport(
	in *invocation, p func() htmlpage.Page, base string, adapters []job.Adapter, models ...string,
) error {
	if f.Report == "" {
		return nil
	}
	whole, settings := p(), in.settings
	settings.Adapters = adapters
	var comparisons []report.Comparison
	for i := 0; base != "" && i < len(models); i++ {
		settings.Progress = func(e job.Event) { // one stage covers all the models
			if e.Stage == "comparing" {
				e.Done, e.Total = int64(i)*e.Total+e.Done, int64(len(models))*e.Total
			}
			in.settings.Progress(e)
		}
		difference, err := inspect.Compare(in.ctx, base, models[i], source.Options{Settings: settings})
		if err == nil { // a saved base has no weights
			comparisons = append(comparisons, report.Comparison{Model: models[i], Difference: difference})
		}
	}
	whole.Sections = append(whole.Sections, report.TensorMaps(comparisons)...)
	if err := in.ctx.Err(); err != nil {
		return err
	}
	return atomicfile.Write(f.Report, []byte(whole.HTML()))
}

// releasePage names each file by its type, as the release's figures do.
func releasePage(model string, r release.Result) htmlpage.Page {
	figures := r.Evaluation
	figures.Verdict, figures.Gates = r.Verdict, nil
	for _, q := range r.Quants {
		for _, gate := range q.Evaluation.Gates {
			gate.Model = q.Type
			figures.Gates = append(figures.Gates, gate)
		}
	}
	var rivals []string
	for _, row := range figures.Results {
		if !slices.ContainsFunc(r.Quants, func(q release.Quant) bool { return q.Type == row.Model }) {
			rivals = append(rivals, row.Model)
		}
	}
	// The gates of a ladder let its smallest file through, so they do not say which one is good enough.
	p := report.EvalPage(figures, rivals, false)
	p.Title = "zq release of " + model
	switch {
	case r.Verdict != "fail":
	case r.Published:
		p.Notes = append(p.Notes, "The files that fail are kept out of "+r.Folder+".")
	default:
		p.Notes = append(p.Notes, r.Folder+" is left as it was.")
	}
	return p
}
