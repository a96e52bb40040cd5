package main

import (
	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/inspect"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/report/htmlpage"
	"github.com/zenlm/zq/job"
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
	for i := 0; base != "" && i < len(models); i++ {
		difference, err := inspect.Compare(in.ctx, base, models[i], source.Options{Settings: settings})
		section := report.TensorMap(models[i], difference)
		if err == nil && section.Map.Rows != nil { // a saved base has no weights
			whole.Sections = append(whole.Sections, section)
		}
	}
	if err := in.ctx.Err(); err != nil {
		return err
	}
	return atomicfile.Write(f.Report, []byte(whole.HTML()))
}
