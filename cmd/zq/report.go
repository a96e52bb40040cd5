package main

import (
	"github.com/zenlm/zq/internal/atomicfile"
	"github.com/zenlm/zq/internal/describe"
	"github.com/zenlm/zq/internal/outputs"
	"github.com/zenlm/zq/internal/page"
	"github.com/zenlm/zq/internal/reports"
	"github.com/zenlm/zq/internal/source"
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
func (f reportFlag) writeReport(in *invocation, p func() page.Page, base string, adapters []job.Adapter, models ...string) error {
	if f.Report == "" {
		return nil
	}
	whole, settings := p(), in.settings
	settings.Adapters = adapters
	for i := 0; base != "" && i < len(models); i++ {
		difference, err := describe.Compare(in.ctx, base, models[i], source.Options{Settings: settings})
		if section := reports.TensorMap(models[i], difference); err == nil && section.Map.Rows != nil { // a saved base has no weights
			whole.Sections = append(whole.Sections, section)
		}
	}
	if err := in.ctx.Err(); err != nil {
		return err
	}
	return atomicfile.Write(f.Report, []byte(whole.HTML()))
}
