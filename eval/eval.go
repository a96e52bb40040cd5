// Package eval measures some models against a base: on texts, on tasks and on tool calls. It
// checks them for what breaks a release, and applies gates.
package eval

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/steering"
	"github.com/zenlm/zq/internal/measure/kld"
	"github.com/zenlm/zq/internal/measure/tasks"
	"github.com/zenlm/zq/internal/text/corpus"
)

// evaluation is one call of Run.
type evaluation struct {
	Options
	names  []string
	models []*engine.Model
	base   *engine.Model // or nil
	saved  *kld.Saved    // or nil
	result Result
	opened []func()
}

// Run evaluates, in memory that does not grow with a plain text.
func Run(ctx context.Context, o Options) (Result, error) {
	r := &evaluation{
		Options: o,
		names:   slices.Concat(joined(o.Model, o.Models), o.Rivals),
		result:  Result{Results: []Row{}, Checks: []Finding{}},
	}
	defer func() {
		for _, release := range slices.Backward(r.opened) {
			release()
		}
	}()
	if o.ByLayer || o.SaveBase != "" {
		r.Settings = engine.OwnFirst(o.Settings)
	}
	cache, err := engine.ParseCacheType(o.KVType)
	if err := cmp.Or(err, o.Validate()); err != nil {
		return Result{}, err
	}
	trials, err := r.readTrials()
	if err != nil {
		return Result{}, err
	}
	for _, step := range []func() error{
		func() error { return r.open(ctx, cache) },
		r.inspect,
		func() error { return r.scoreTexts(ctx) },
		func() error { return r.try(ctx, trials) },
		func() error { return r.crossCheck(ctx) },
		r.judge,
	} {
		if err := step(); err != nil {
			return Result{}, err
		}
	}
	if len(r.result.Results) > 0 {
		r.result.Row = r.result.Results[0]
	}
	return r.result, nil
}

func (r *evaluation) open(ctx context.Context, cache *gguf.Type) (err error) {
	if r.names == nil && r.SaveBase == "" {
		return usageerr.Errorf("there is no model: give a GGUF file, a checkpoint folder or a hub id")
	}
	texts := corpus.Inputs(slices.Concat(joined(r.Text, r.Texts), r.Tasks, []string{r.ToolCalls, r.Calibration})...)
	inputs := slices.Concat(r.names, texts, []string{r.Base, r.Steering.Path})
	ctx, err = outputs.Declare(ctx, inputs, outputs.Output{Flag: "--save-base", Path: r.SaveBase})
	if err != nil {
		return err
	}
	var read []string
	for _, name := range r.names {
		m, err := engine.Open(ctx, name, r.Settings)
		if err != nil {
			return err
		}
		r.models = append(r.models, m)
		r.opened = append(r.opened, m.Close)
		read = append(read, m.Source.Inputs()...)
		m.UseCache(cache)
		if err := steering.Apply(m, r.Steering); err != nil {
			return err
		}
	}
	if r.Base != "" && r.models != nil {
		r.saved, err = kld.OpenSaved(r.Base, r.models)
		if err != nil {
			return err
		}
	}
	switch settings := r.Settings; {
	case r.saved != nil:
		r.opened = append(r.opened, func() { _ = r.saved.Close() }) // it was only read
		if r.SaveBase != "" || r.BaseAdapters != nil || r.ByLayer || r.ByPosition ||
			r.ToolCalls != "" || r.MaxAccuracyDrop != nil {
			return usageerr.Errorf("%s is a saved pass over texts, and --save-base, --base-lora, --by-layer, "+
				"--by-position, --tool-calls and --max-accuracy-drop need the base itself", r.Base)
		}
	case r.Base != "":
		settings.Adapters = r.BaseAdapters
		r.base, err = engine.Open(ctx, r.Base, settings)
		if err != nil {
			return err
		}
		r.opened = append(r.opened, r.base.Close)
		read = append(read, r.base.Source.Inputs()...)
	}
	if _, err := outputs.Declare(ctx, read); err != nil {
		return err
	}
	return kld.Prepare(r.models, r.base)
}

// inspect makes the checks that need no pass. Under Check, a model that cannot be scored fails, and the rest go on.
func (r *evaluation) inspect() error {
	var base *gguf.Metadata
	if r.base != nil {
		base = r.base.Source.Meta
	} else if r.saved != nil {
		base = r.saved.Meta
	}
	for i := 0; i < len(r.models); i++ {
		findings, err := tasks.Inspect(r.models[i], base)
		if err != nil {
			return fmt.Errorf("%s: %w", r.names[i], err)
		}
		r.note(r.names[i], findings)
		if r.Check && !r.isRival(r.names[i]) && findings[0].Problem != "" {
			r.names, r.models = slices.Delete(slices.Clone(r.names), i, i+1), slices.Delete(r.models, i, i+1)
			i--
		}
	}
	return nil
}

func (r *evaluation) isRival(model string) bool {
	return slices.Contains(r.Rivals, model) && !slices.Contains(joined(r.Model, r.Models), model)
}

func (r *evaluation) note(model string, findings []tasks.Finding) {
	if r.isRival(model) {
		return
	}
	for _, f := range findings {
		r.result.Checks = append(r.result.Checks, Finding{model, f.Name, f.Problem})
		if f.Problem != "" && !r.Check {
			r.Progress.Warnf("%s would be a broken release: %s (--check makes a gate of that)", model, f.Problem)
		}
	}
}
