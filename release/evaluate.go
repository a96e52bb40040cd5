package release

import (
	"cmp"
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model"
)

// evaluationKey covers the evaluation's options and the content of its files.
func (r *run) evaluationKey() (texts, all string, err error) {
	e := r.Evaluation
	files := func(paths ...string) (described []File) {
		for _, path := range paths {
			if path != "" && err == nil {
				var file File
				file, err = describeFile(path)
				described = append(described, file)
			}
		}
		return described
	}
	texts = digest(r.manifest.inputs, files(e.Text), files(e.Texts...), e.Context, e.Chunks, e.ChunkChats)
	all = digest(texts, files(e.Tasks...), files(e.ToolCalls), e.Items, e.KVType, e.ByLayer, e.ByPosition, e.Worst,
		e.MaxKLD, e.MaxPPLIncrease, e.MinTop1, e.MaxAccuracyDrop, e.MinToolAgreement, e.MinCosine, e.MinRankCorrelation)
	if e.CrossCheck {
		all = digest(all, "cross-check")
	}
	return texts, all, err
}

// measure evaluates some files against the base's saved pass, which it makes if need be.
// Tasks, tool calls, pooled models and llama.cpp need the base itself.
func (r *run) measure(ctx context.Context, textsKey string, models, rivals []string) (eval.Result, error) {
	e := r.Evaluation
	e.Rivals, e.Calibration = nil, r.matrixPath()
	if e.Tasks == nil && e.ToolCalls == "" && !e.ByLayer && !e.ByPosition && e.Engine != engine.Llama && model.PoolingOf(r.source.Meta) == model.NoPooling {
		path := filepath.Join(r.work, "base-"+textsKey[:16]+".gguf")
		if _, err := os.Stat(path); err != nil {
			save := eval.Options{Settings: e.Settings, Base: e.Base, BaseAdapters: e.BaseAdapters, SaveBase: path, Text: e.Text, Texts: e.Texts, Context: e.Context, Chunks: e.Chunks, ChunkChats: e.ChunkChats}
			if _, err := eval.Run(ctx, save); err != nil {
				return eval.Result{}, err
			}
		}
		e.Base, e.BaseAdapters, e.Text, e.Texts = path, nil, "", nil
	}
	e.Models, e.Rivals = models, rivals
	return eval.Run(ctx, e)
}

// evaluate fills in the figures that are missing or out of date, in one pass.
func (r *run) evaluate(ctx context.Context, parts []*part) error {
	textsKey, key, err := r.evaluationKey()
	parts = slices.DeleteFunc(slices.Clone(parts), func(p *part) bool { return p.Evaluated == key })
	if err != nil || len(parts) == 0 {
		return err
	}
	var models []string
	for _, p := range parts {
		models = append(models, p.paths[0])
	}
	result, err := r.measure(ctx, textsKey, models, nil)
	for i := 0; err == nil && i < len(parts); i++ {
		parts[i].Evaluation, parts[i].Evaluated = r.shareOf(result, models[i]), key
		err = writeJSON(r.recordPath(parts[i].Type), parts[i].record)
	}
	return err
}

// shareOf returns one model's figures, as they would be had it been evaluated alone, and without paths.
func (r *run) shareOf(all eval.Result, path string) (own eval.Result) {
	name := filepath.Base(path)
	for _, row := range all.Results {
		if row.Model == path {
			row.Model, row.Base, row.Text, row.KLDDifference, row.PPLDifference = name, r.manifest.Source.Name, filepath.Base(row.Text), nil, nil
			own.Results = append(own.Results, row)
			own.Row = own.Results[0]
		}
	}
	for _, t := range all.Tasks {
		if t.Model == path {
			t.Model, t.Task = name, filepath.Base(t.Task)
			own.Tasks = append(own.Tasks, t)
		}
	}
	for _, t := range all.Tools {
		if t.Model == path {
			t.Model = name
			own.Tools = append(own.Tools, t)
		}
	}
	for _, c := range all.CrossChecks {
		if c.Model == path {
			c.Model = name
			own.CrossChecks = append(own.CrossChecks, c)
		}
	}
	findings := func(all []eval.Finding) (kept []eval.Finding) {
		for _, f := range all {
			if f.Model == path {
				kept = append(kept, eval.Finding{Model: name, Name: r.withoutPaths(f.Name), Problem: r.withoutPaths(f.Problem)})
			}
		}
		return kept
	}
	own.Checks, own.Gates = findings(all.Checks), findings(all.Gates)
	for _, f := range own.Gates {
		if own.Verdict = cmp.Or(own.Verdict, "pass"); f.Problem != "" {
			own.Verdict, own.Failures = "fail", append(own.Failures, f.Problem)
		}
	}
	return own
}
