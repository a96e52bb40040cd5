package release

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/quant/damage"
	"github.com/zenlm/zq/internal/report"
	"github.com/zenlm/zq/internal/text/corpus"
)

// originalName stands for the model itself among the files that steps work on.
const originalName = "the original"

// describeFiles names some files by their content.
func describeFiles(paths ...string) (described []File, err error) {
	for _, path := range paths {
		if path == "" {
			continue
		}
		file := File{Name: filepath.Base(path)}
		file.SHA256, err = corpus.SHA256(path)
		if err != nil {
			return nil, err
		}
		described = append(described, file)
	}
	return described, nil
}

// textsKey covers all that the base's pass depends on.
func (r *run) textsKey() (string, error) {
	e := r.Evaluation
	texts, err := describeFiles(append([]string{e.Text}, e.Texts...)...)
	if r.images != "" {
		texts = append(texts, File{SHA256: r.images})
	}
	return digest(r.manifest.inputs, texts, e.Context, e.Chunks, e.ChunkChats), err
}

// evaluationKey covers the rest of the evaluation's options but the gates, and the content of its files.
func (r *run) evaluationKey(textsKey string) (string, error) {
	e := r.Evaluation
	trials, err := describeFiles(append([]string{e.ToolCalls}, e.Tasks...)...)
	return digest(textsKey, trials, len(e.Tasks), e.Items, e.KVType, e.ByLayer, e.ByPosition, e.Worst,
		e.CrossCheck, r.AllowDamaged), err
}

func (r *run) basePath(textsKey string) string {
	return filepath.Join(r.work, "base-"+textsKey[:16]+".gguf")
}

// savesBase is false where the base itself is needed: for tasks, tool calls, images, pooled models and llama.cpp.
func (r *run) savesBase() bool {
	e := r.Evaluation
	return e.Tasks == nil && e.ToolCalls == "" && !e.ByLayer && !e.ByPosition && r.images == "" &&
		e.Engine != engine.Llama && r.spec.Pooling == arch.NoPooling
}

// measure evaluates some files against the base's saved pass, which it makes if need be.
func (r *run) measure(ctx context.Context, textsKey string, gates Gates, models, rivals []string) (eval.Result, error) {
	e := gates.over(r.Evaluation)
	e.Rivals, e.Calibration = nil, r.matrixPath()
	if !r.computesMatrix() {
		e.Calibration = cmp.Or(r.Calibration, r.Imatrix)
	}
	if r.savesBase() {
		path := r.basePath(textsKey)
		if _, err := os.Stat(path); err != nil {
			save := eval.Options{
				Settings: e.Settings, Base: e.Base, BaseAdapters: e.BaseAdapters, SaveBase: path,
				Text: e.Text, Texts: e.Texts, Context: e.Context, Chunks: e.Chunks, ChunkChats: e.ChunkChats,
			}
			save.Progress = r.tracker.For(originalName)
			if _, err := eval.Run(ctx, save); err != nil {
				return eval.Result{}, err
			}
			if err := r.inputs.Check(); err != nil {
				return eval.Result{}, errors.Join(err, os.Remove(path))
			}
		}
		e.Base, e.BaseAdapters, e.Text, e.Texts = path, nil, "", nil
	}
	e.Models, e.Rivals, e.Progress = models, rivals, r.tracker.For("")
	return eval.Run(ctx, e)
}

// evaluate fills in the figures that are missing or out of date, in one pass for the files with the same gates.
func (r *run) evaluate(ctx context.Context, parts []*part) error {
	textsKey, err := r.textsKey()
	if err != nil {
		return err
	}
	shared, err := r.evaluationKey(textsKey)
	if err != nil {
		return err
	}
	keyOf := func(p *part) string { return digest(shared, GatesOf(p.gates.over(r.Evaluation))) }
	for _, first := range parts {
		key := keyOf(first)
		if first.Evaluated == key {
			continue
		}
		isOutside := func(p *part) bool { return keyOf(p) != key || p.Evaluated == key }
		group := slices.DeleteFunc(slices.Clone(parts), isOutside)
		var models []string
		for _, p := range group {
			models = append(models, p.paths()[0])
		}
		result, err := r.measure(ctx, textsKey, first.gates, models, nil)
		if err != nil {
			return err
		}
		for i, p := range group {
			p.Evaluation, p.Evaluated = r.shareOf(result, models[i], p.Files[0].Name), key
			r.gateOnDamage(p)
			if err := r.saveRecord(p); err != nil {
				return err
			}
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
func (r *run) shareOf(all eval.Result, path, name string) (own eval.Result) {
	var texts []string
	for _, row := range all.Results {
		texts = append(texts, row.Text)
	}
	labels := report.Labels(texts)
	for _, row := range all.Results {
		if row.Model == path {
			row.Model, row.Base, row.Text = name, r.manifest.Source.Name, labels[row.Text]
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
	textsKey, err := r.textsKey()
	if err != nil || r.Evaluation.Rivals == nil {
		return nil, err
	}
	all, err := r.measure(ctx, textsKey, Gates{}, nil, r.Evaluation.Rivals)
	labels := report.Labels(r.Evaluation.Rivals)
	for _, path := range r.Evaluation.Rivals {
		each = append(each, r.shareOf(all, path, labels[path]))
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
		add(e, e.Model+rivalMark)
	}
	return all
}
