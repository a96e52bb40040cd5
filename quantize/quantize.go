// Package quantize turns a model into a smaller stock GGUF file: it plans each
// tensor's type, calibrates, rounds, and checks the result against the original.
// It imports gguf, job and the internal packages.
package quantize

import (
	"cmp"
	"context"
	"fmt"

	"github.com/zenlm/zq/internal/atomicfile"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/importance"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/internal/transcode"
)

// Result is the plan, and unless the run was dry, what came of it.
type Result struct {
	Plan
	// Output is the first of the Shards, and Bytes their size. Both numbers are 0 in a dry run.
	Output string `json:"output"`
	Shards int    `json:"shards"`
	Bytes  int64  `json:"bytes"`
	// Check is nil if the closing check was not run.
	Check *Check `json:"eval"`
	// Tries are the files that a search for TargetKLD made, in order.
	Tries []Try `json:"tries,omitempty"`
}

// run is one call of Run.
type run struct {
	settled
	source  *source.Model
	engine  engine.Choice
	tensors []transcode.Tensor // in the source's order
	budget  *budget            // of a measured mix
	// storedTokens says that the text to calibrate on is the one in the imatrix.
	storedTokens bool
	Result
}

// Run quantizes a model. On an error or cancellation before the file is whole,
// nothing is left behind and an older file survives.
func Run(ctx context.Context, o Options) (Result, error) {
	r := &run{}
	_, err := engine.RouteOf(o.Settings)
	if err != nil {
		return Result{}, err
	}
	o.Settings = engine.OwnFirst(o.Settings)
	if r.settled, err = o.settle(); err != nil {
		return Result{}, err
	}
	if o.TargetKLD > 0 {
		return search(ctx, o)
	}
	// Bad paths should not cost a download.
	if o.Output != "" && !o.DryRun {
		if err := r.checkOutput(o.Output, 0, o.Model); err != nil {
			return Result{}, err
		}
	}
	if o.SavePlan != "" {
		if err := r.checkOutput(o.SavePlan, 0, o.Model); err != nil {
			return Result{}, err
		}
	}
	given, err := r.readImportance()
	if err != nil {
		return Result{}, err
	}
	if r.source, err = source.Open(ctx, o.Model, source.Options{Settings: o.Settings, HeadersOnly: o.DryRun}); err != nil {
		return Result{}, err
	}
	defer func() { _ = r.source.Close() }() // it was only read

	r.Output = cmp.Or(o.Output, r.source.Name+"-"+r.mix.Name+".gguf")
	if err := r.plan(given); err != nil {
		return Result{}, fmt.Errorf("%s: %w", o.Model, err)
	}
	if o.DryRun {
		return r.Result, r.savePlan()
	}
	if err := r.writing("").Check(); err != nil {
		return Result{}, err
	}
	if r.Method == nearest {
		err = r.roundToNearest(ctx, given)
	} else {
		err = r.roundWithFeedback(ctx, given)
	}
	if err != nil {
		return Result{}, err
	}
	if !o.NoEval {
		if err := r.check(ctx); err != nil {
			return r.Result, fmt.Errorf("%s is written whole, but its closing check did not finish: %w", r.Output, err)
		}
	}
	return r.Result, nil
}

func (r *run) roundToNearest(ctx context.Context, given *importance.Matrix) error {
	if err := cmp.Or(r.checkOutput(r.Output, r.MaxBytes, r.source.Paths...), r.savePlan()); err != nil {
		return err
	}
	if given == nil && r.Importance != "" {
		chunks, err := r.calibrationChunks(nil)
		if err == nil {
			err = r.calibrate(ctx, chunks)
		}
		if err != nil {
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

func (r *run) writing(stage string) transcode.Options {
	return transcode.Options{
		Path: r.Output, Meta: r.source.Meta, Tensors: r.tensors, Split: transcode.Split{MaxBytes: r.options.ShardBytes}, Inputs: r.source.Paths,
		Threads: r.options.Threads, Stage: stage, Progress: r.options.Progress,
	}
}

func (r *run) write(ctx context.Context, stage string) error {
	written, err := transcode.Write(ctx, r.writing(stage))
	if err == nil {
		r.Output, r.Shards, r.Bytes = written.Paths[0], len(written.Paths), written.Bytes
	}
	return err
}

func (r *run) checkOutput(path string, size int64, inputs ...string) error {
	return atomicfile.Check(path, size, append([]string{r.options.Imatrix, r.options.Calibration, r.options.PlanFile}, inputs...))
}
