package release

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/forecast"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// searchTries is about how many files a search for a target makes.
const searchTries = 4

func (r *run) dryRun(ctx context.Context, own Recipe) (quantize.Result, error) {
	o := r.trial(own)
	o.DryRun, o.TargetKLD, o.Progress = true, 0, nil
	return quantize.Run(ctx, o)
}

// planRecipes makes a dry run of each recipe that is still to do, which also finds its faults before any work.
func (r *run) planRecipes(ctx context.Context) error {
	for _, own := range r.ownRecipes() {
		if r.seemsMade(own) {
			continue
		}
		plan, err := r.dryRun(ctx, own.Recipe)
		if err != nil {
			return fmt.Errorf("%s: %w", own.Name, err)
		}
		own.plan = &plan
	}
	return nil
}

// seemsMade reads no file's content, so make has the last word.
func (r *run) seemsMade(own *recipe) bool {
	asked, err := r.askedOf(own)
	earlier := r.readRecord(own.Name)
	if err != nil || earlier.Asked != asked {
		return false
	}
	return slices.ContainsFunc(r.places(), func(folder string) bool {
		return !slices.ContainsFunc(earlier.Files, func(file File) bool {
			info, err := os.Stat(filepath.Join(folder, file.Name))
			return err != nil || info.Size() != file.Bytes
		})
	})
}

// estimate lists the steps that are left, and the room that they need.
func (r *run) estimate() (job.Estimate, error) {
	e := job.Estimate{DownloadBytes: r.source.Missing, Steps: []job.Step{}}
	kept, err := r.estimateCalibration(&e) // of the scratch, what stays to the end
	if err != nil {
		return e, err
	}
	var peak int64
	done := map[string]bool{}
	for _, own := range r.recipes {
		if own.plan == nil {
			continue
		}
		tries, planned := 1, own.plan.Estimate
		if own.Quantization.TargetKLD > 0 {
			tries = searchTries
		}
		for _, step := range slices.Repeat(planned.Steps, tries) {
			if !done[step.Shared] && (step.Stage != "calibrating" || !r.computesMatrix() || own.Quantization.Rotate) {
				step.Of = own.Name
				e.Add(step)
			}
			done[step.Shared] = step.Shared != ""
		}
		e.OutputBytes += planned.OutputBytes
		peak = max(peak, e.OutputBytes+planned.ScratchBytes+int64(min(tries-1, 1))*planned.OutputBytes)
		for _, note := range planned.Notes {
			if !slices.Contains(e.Notes, note) {
				e.Notes = append(e.Notes, note)
			}
		}
	}
	base, err := r.estimateEvaluation(&e)
	if len(e.Steps) > 0 { // the source is known again by its checksum, and each file gets one
		seconds := r.model.Hashing(r.model.Bytes(nil) + e.OutputBytes)
		e.Steps[0].Seconds, e.Seconds = e.Steps[0].Seconds+seconds, e.Seconds+seconds
	}
	e.ScratchBytes = kept + max(peak-e.OutputBytes, base)
	return e, err
}

// estimateCalibration returns the bytes of the shards and of their sum.
func (r *run) estimateCalibration(e *job.Estimate) (int64, error) {
	if !r.computesMatrix() {
		return 0, nil
	}
	whole := corpus.Calibration()
	if r.Calibration != "" {
		whole = corpus.File(r.Calibration)
	}
	text, err := r.model.Count(whole, 0, r.Chunks, r.see)
	if err != nil {
		return 0, err
	}
	part := forecast.Text{Chunks: max(1, text.Chunks/r.Shards), Length: text.Length}
	for shard := 1; shard <= r.Shards; shard++ {
		if r.identity == nil || r.readShard(shard) == nil {
			e.Add(r.model.Calibrating(part))
		}
	}
	e.OutputBytes += r.model.ImatrixBytes(forecast.Text{})
	return int64(r.Shards)*r.model.ImatrixBytes(part) + r.model.ImatrixBytes(text), nil
}

// estimateEvaluation returns the bytes of the saved base.
func (r *run) estimateEvaluation(e *job.Estimate) (int64, error) {
	var groups [][]forecast.Types // the files with the same gates are evaluated together
	var gates []string
	for _, own := range r.recipes {
		if own.plan == nil {
			continue
		}
		key := digest(GatesOf(own.Gates.over(r.Evaluation)))
		if !slices.Contains(gates, key) {
			gates, groups = append(gates, key), append(groups, nil)
		}
		i := slices.Index(gates, key)
		groups[i] = append(groups[i], typesOf(own.plan.Plan))
	}
	if groups == nil {
		return 0, nil
	}
	texts := r.countTexts()
	var base int64
	key, err := r.textsKey()
	if err != nil {
		return 0, err
	}
	if _, missing := os.Stat(r.basePath(key)); r.savesBase() && missing != nil {
		base = r.model.SavedBaseBytes(texts)
		for _, text := range texts {
			step := r.model.Evaluating(text, nil, true, false)
			step.Of = originalName
			e.Add(step)
		}
	}
	for _, files := range groups {
		for i, text := range texts {
			e.Add(r.model.Evaluating(text, files, !r.savesBase(), i == len(texts)-1))
		}
	}
	if r.towerName() != "" {
		e.Notes = append(e.Notes, "the vision tower, and running it on any images, is not counted")
	}
	if o := r.Evaluation; o.Tasks != nil || o.ToolCalls != "" || o.Rivals != nil || o.CrossCheck {
		e.Notes = append(e.Notes, "tasks, tool calls, rivals and the check between the engines are not counted")
	}
	return base, nil
}

func (r *run) countTexts() (counts []forecast.Text) {
	var texts []corpus.Text
	for _, path := range append([]string{r.Evaluation.Text}, r.Evaluation.Texts...) {
		if path != "" {
			texts = append(texts, corpus.File(path))
		}
	}
	if texts == nil {
		texts = append(texts, corpus.HeldOut())
	}
	for _, text := range texts {
		count, err := r.model.Count(text, r.Evaluation.Context, r.Evaluation.Chunks, r.see)
		if err != nil { // conversations that are too short for a chunk are still scored
			count = forecast.Text{Chunks: 1, Length: engine.DefaultChunk(r.spec)}
		}
		counts = append(counts, count)
	}
	return counts
}

func typesOf(plan quantize.Plan) forecast.Types {
	types := forecast.Types{}
	for _, t := range plan.Tensors {
		types[t.Name], _ = gguf.ParseType(t.Type) // the plan has written it
	}
	return types
}

// describePlan is the whole of a dry run. It reads the weights only to know earlier work again.
func (r *run) describePlan(ctx context.Context) (Result, error) {
	if err := r.checkFolder(ctx); err != nil {
		return Result{}, err
	}
	begun := slices.ContainsFunc([]string{r.work, r.dir}, func(folder string) bool {
		_, err := os.Stat(filepath.Join(folder, manifestName))
		return err == nil
	})
	if begun && r.source.Missing == 0 {
		var err error
		r.manifest.inputs, err = r.findInputs(ctx)
		if err != nil {
			return Result{}, err
		}
	}
	if err := r.planRecipes(ctx); err != nil {
		return Result{}, err
	}
	estimate, err := r.estimate()
	result := Result{Folder: r.Folder, Quants: []Quant{}, Estimate: &estimate}
	for _, own := range r.ownRecipes() {
		q := Quant{Type: own.Name, Files: []File{}, Reused: own.plan == nil}
		q.Path, q.Plan = filepath.Join(r.Folder, r.stem(own.Recipe)+".gguf"), new(r.readRecord(own.Name).Plan)
		if own.plan != nil {
			q.Plan = &own.plan.Plan
		}
		q.Rotated = q.Plan.Rotation != nil
		result.Quants = append(result.Quants, q)
	}
	return result, err
}
