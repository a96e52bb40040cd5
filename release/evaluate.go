package release

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/quant/damage"
	"github.com/zenlm/zq/internal/text/corpus"
)

// evaluationKey covers the evaluation's options and the content of its files.
func (r *run) evaluationKey() (texts, all string, err error) {
	e := r.Evaluation
	files := func(paths ...string) (described []File) {
		for _, path := range paths {
			if path != "" && err == nil {
				file := File{Name: filepath.Base(path)}
				file.SHA256, err = corpus.SHA256(path)
				described = append(described, file)
			}
		}
		return described
	}
	texts = digest(r.manifest.inputs, files(e.Text), files(e.Texts...), e.Context, e.Chunks, e.ChunkChats)
	all = digest(texts, files(e.Tasks...), files(e.ToolCalls), e.Items, e.KVType, e.ByLayer, e.ByPosition, e.Worst,
		e.MaxKLD, e.MaxPPLIncrease, e.MinTop1, e.MaxAccuracyDrop, e.MinToolAgreement, e.MinCosine, e.MinRankCorrelation,
		r.AllowDamaged)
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
	if e.Tasks == nil && e.ToolCalls == "" && !e.ByLayer && !e.ByPosition &&
		e.Engine != engine.Llama && arch.PoolingOf(r.source.Meta) == arch.NoPooling {
		path := filepath.Join(r.work, "base-"+textsKey[:16]+".gguf")
		if _, err := os.Stat(path); err != nil {
			save := eval.Options{
				Settings: e.Settings, Base: e.Base, BaseAdapters: e.BaseAdapters, SaveBase: path,
				Text: e.Text, Texts: e.Texts, Context: e.Context, Chunks: e.Chunks, ChunkChats: e.ChunkChats,
			}
			if _, err := eval.Run(ctx, save); err != nil {
				return eval.Result{}, err
			}
			if err := r.inputs.Check(); err != nil {
				return eval.Result{}, errors.Join(err, os.Remove(path))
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
		models = append(models, p.paths()[0])
	}
	result, err := r.measure(ctx, textsKey, models, nil)
	if err != nil {
		return err
	}
	for i, p := range parts {
		p.Evaluation, p.Evaluated = r.shareOf(result, models[i]), key
		r.gateOnDamage(p)
		if err := r.saveRecord(p); err != nil {
			return err
		}
	}
	return nil
}

// worstFigures returns those of the first text on which a type is damaged, if there is one.
func (p *part) worstFigures() damage.Figures {
	for _, row := range p.Evaluation.Results {
		figures := damage.Figures{KLD: row.KLDMean, RankCorrelation: row.RankCorrelation}
		if figures.Problem() != "" {
			return figures
		}
	}
	return damage.Figures{}
}

func (r *run) gateOnDamage(p *part) {
	e, name := &p.Evaluation, p.Files[0].Name
	gate := eval.Finding{Model: name, Name: "not badly damaged"}
	if err := damage.Judge(name, p.worstFigures(), r.Settings); err != nil {
		gate.Problem = err.Error()
		e.Verdict, e.Failures = "fail", append(e.Failures, gate.Problem)
	}
	if !r.AllowDamaged {
		e.Gates = append(e.Gates, gate)
	}
}

// shareOf returns one model's figures, as they would be had it been evaluated alone, and without paths.
func (r *run) shareOf(all eval.Result, path string) (own eval.Result) {
	name := filepath.Base(path)
	for _, row := range all.Results {
		if row.Model == path {
			row.Model, row.Base, row.Text = name, r.manifest.Source.Name, filepath.Base(row.Text)
			row.KLDDifference, row.PPLDifference = nil, nil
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
				kept = append(kept, eval.Finding{
					Model: name, Name: r.withoutPaths(f.Name), Problem: r.withoutPaths(f.Problem),
				})
			}
		}
		return kept
	}
	own.Checks, own.Gates = findings(all.Checks), findings(all.Gates)
	for _, f := range own.Gates {
		own.Verdict = cmp.Or(own.Verdict, "pass")
		if f.Problem != "" {
			own.Verdict, own.Failures = "fail", append(own.Failures, f.Problem)
		}
	}
	return own
}

// rivals evaluates the rival files, and returns the figures of each.
func (r *run) rivals(ctx context.Context) (each []eval.Result, err error) {
	textsKey, _, err := r.evaluationKey()
	if err != nil || r.Evaluation.Rivals == nil {
		return nil, err
	}
	all, err := r.measure(ctx, textsKey, nil, r.Evaluation.Rivals)
	for _, path := range r.Evaluation.Rivals {
		each = append(each, r.shareOf(all, path))
	}
	return each, err
}

// rivalMark follows a rival's name among the figures.
const rivalMark = " (rival)"

func joinFigures(parts []*part, rivals []eval.Result) (all eval.Result) {
	add := func(e eval.Result, name string) {
		for _, row := range e.Results {
			row.Model = name
			all.Results = append(all.Results, row)
			all.Row = all.Results[0]
		}
		for _, t := range e.Tasks {
			t.Model = name
			all.Tasks = append(all.Tasks, t)
		}
		for _, t := range e.Tools {
			t.Model = name
			all.Tools = append(all.Tools, t)
		}
		for _, c := range e.CrossChecks {
			c.Model = name
			all.CrossChecks = append(all.CrossChecks, c)
		}
		all.Checks, all.Failures = append(all.Checks, e.Checks...), append(all.Failures, e.Failures...)
	}
	for _, p := range parts {
		add(p.Evaluation, p.Type)
	}
	for _, e := range rivals {
		add(e, strings.TrimSuffix(e.Model, ".gguf")+rivalMark)
	}
	return all
}
