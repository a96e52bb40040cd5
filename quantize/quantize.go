// Package quantize turns a model into a smaller stock GGUF file: it plans each
// tensor's type, calibrates, rounds, and checks the result against the original.
package quantize

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/measure/forecast"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/quant/damage"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// Result is the plan, and unless the run was dry, what came of it.
type Result struct {
	Plan
	// Output is the first of the Shards, and Bytes their size. Both numbers are 0 in a dry run.
	Output string `json:"output"`
	Shards int    `json:"shards"`
	Bytes  int64  `json:"bytes"`
	// MMProj is the file with a checkpoint's vision tower, under WriteMMProj.
	MMProj string `json:"mmproj,omitempty"`
	// Check is nil if the closing check was not run.
	Check *Check `json:"eval"`
	// Distillation is nil if there was none.
	Distillation *Distillation `json:"distillation,omitempty"`
	// Tries are the files that a search for TargetKLD made, in order.
	Tries []Try `json:"tries,omitempty"`
	// Estimate is what the run would take. Only a dry run has it.
	Estimate *job.Estimate `json:"estimate,omitempty"`

	largest int64 // the size of the largest file that a measured mix could choose
}

// run is one call of Run.
type run struct {
	settled
	source  *source.Model
	engine  engine.Choice
	tensors []write.Tensor // in the source's order
	split   write.Split
	budget  *budget // of a measured mix
	// storedTokens says that the text to calibrate on is the one in the imatrix.
	storedTokens bool
	chunks       [][]int32 // of that text, unless rtn needs none
	// see gives what reads that text's images, and holds them.
	see func() corpus.See
	// rotationBytes is what rotation adds to the file.
	rotationBytes int64
	Result
}

// ErrDamaged is wrapped by the error for a file that its closing check finds badly damaged.
var ErrDamaged = damage.Err

// Run quantizes a model. The file gets its name only once it is whole and has passed the
// closing check. Until then an older file survives any error or cancellation. With an error
// that wraps ErrDamaged, the Result has the figures.
func Run(ctx context.Context, o Options) (Result, error) {
	r := &run{}
	err := engine.CheckSettings(o.Settings)
	if err != nil {
		return Result{}, err
	}
	o.Settings = engine.OwnFirst(o.Settings)
	r.settled, err = o.settle()
	if err != nil {
		return Result{}, err
	}
	// Bad paths should not cost a download.
	ctx, err = o.declareFiles(ctx)
	if err != nil {
		return Result{}, err
	}
	given, err := r.readImportance()
	if err != nil {
		return Result{}, err
	}
	headersOnly := o.DryRun || o.TargetKLD > 0
	r.source, err = source.Open(ctx, o.Model, source.Options{Settings: o.Settings, HeadersOnly: headersOnly})
	if err != nil {
		return Result{}, err
	}
	defer func() { _ = r.source.Close() }() // it was only read
	ctx, err = outputs.Declare(ctx, r.source.Inputs())
	if err != nil {
		return Result{}, err
	}
	if o.TargetKLD > 0 {
		tries := o
		tries.WriteMMProj = false
		r.Result, err = search(ctx, tries)
		if err == nil {
			err = r.writeTower(ctx, o)
		}
		return r.Result, err
	}
	r.see = sync.OnceValue(func() corpus.See { return vision.ForTexts(ctx, r.source, r.engine.Spec.Width, o.Settings) })

	if err := r.plan(given); err != nil {
		return Result{}, fmt.Errorf("%s: %w", o.Model, err)
	}
	r.Output = cmp.Or(o.Output, r.defaultOutput())
	if o.DryRun {
		r.Estimate = new(r.estimate(given))
		r.warnOfMemory(*r.Estimate)
		return r.Result, r.savePlan()
	}
	if o.Progress != nil {
		estimate := r.estimate(given)
		r.warnOfMemory(estimate)
		r.options.Progress = forecast.Track(estimate, o.Progress).For("")
	}
	if err := r.writing("").Check(ctx); err != nil {
		return Result{}, err
	}
	switch {
	case r.Method == methodRTN:
		err = r.roundToNearest(ctx)
	case arch.IsTower(r.source.Meta):
		err = r.roundTower(ctx)
	default:
		err = r.roundWithGPTQ(ctx, given)
	}
	if err == nil {
		err = r.writeTower(ctx, o)
	}
	if err != nil && !errors.Is(err, ErrDamaged) {
		return Result{}, err
	}
	return r.Result, err
}

func (o Options) declareFiles(ctx context.Context) (context.Context, error) {
	written := []outputs.Output{{Flag: "--save-plan", Path: o.SavePlan}}
	if !o.DryRun {
		written = append(written, outputs.Main(o.Output)...)
	}
	inputs := append(corpus.Inputs(o.Calibration), o.Model, o.Imatrix, o.PlanFile, o.TensorTypeFile, o.Keys.File)
	return outputs.Declare(ctx, inputs, written...)
}

func (r *run) roundToNearest(ctx context.Context) error {
	if err := atomicfile.Check(r.MaxBytes, r.Output); err != nil {
		return err
	}
	if err := r.savePlan(); err != nil {
		return err
	}
	if r.chunks != nil {
		if err := r.calibrate(ctx, r.chunks); err != nil {
			return err
		}
	}
	if r.Folded {
		if _, err := r.fold(ctx); err != nil {
			return err
		}
	}
	return r.write(ctx, "quantizing")
}

func (r *run) writing(stage string) write.Options {
	return write.Options{
		Path: r.Output, Meta: r.keys(), Tensors: r.tensors, Split: r.split,
		Threads: r.options.Threads, Stage: stage, Progress: r.options.Progress,
	}
}

func (r *run) write(ctx context.Context, stage string) error {
	task := r.writing(stage)
	if !r.options.NoEval {
		task.Accept = func(path string) error {
			if err := r.check(ctx, path); err != nil {
				return fmt.Errorf("%s is not written, since its closing check did not finish: %w", r.Output, err)
			}
			return r.Check.judge(r.Output, r.options.Settings)
		}
	}
	written, err := write.Write(ctx, task)
	if err == nil {
		r.Output, r.Shards, r.Bytes = written.Paths[0], len(written.Paths), written.Bytes
	}
	return err
}
