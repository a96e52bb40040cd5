// Package delta stores a fine-tune as its difference from a base: in one or two bits a weight,
// after BitDelta (Liu et al. 2024), or exactly. Any job takes the result as a job.Adapter, so
// convert and quantize write the fine-tune out again.
package delta

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/storage/deltafile"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// checkChunks is the length of the closing check.
const checkChunks = 8

// Options says what to store.
type Options struct {
	// The Adapters are merged into Fine.
	job.Settings
	// Base and Fine are GGUF files, checkpoint folders or hub ids. Base may be quantized.
	Base, Fine string
	// Output is the file to write; "" means NAME.delta in the current folder.
	Output string
	// Bits is 1 (also 0) or 2. Lossless keeps every bit instead, and needs no calibration.
	Bits     int
	Lossless bool
	// Calibration, Chunks, Memory and NoEval are as in package quantize.
	Calibration string
	Chunks      int
	Memory      int64
	NoEval      bool
}

// Result describes the file.
type Result struct {
	Output string `json:"output"`
	// Bits is 0 for a lossless delta.
	Bits  int   `json:"bits"`
	Bytes int64 `json:"bytes"`
	// FineBytes is the size of the fine-tune's tensors.
	FineBytes int64 `json:"fine_bytes"`
	// KLDMean is that of base and delta from the fine-tune, on the built-in held-out text, if it was measured.
	KLDMean *float64 `json:"kld_mean"`
}

// run is one call of Run.
type run struct {
	Options
	base, fine *source.Model
	file       deltafile.File
	stage      *atomicfile.Stage
	// release frees what the file's entries lie in. keep says that the work is worth going on with.
	release func(keep bool)
}

// Run writes a delta, and reads it back over the base before it gets its name.
func Run(ctx context.Context, o Options) (result Result, err error) {
	switch {
	case o.Base == "" || o.Fine == "":
		return result, usageerr.Errorf("a delta needs a base and a fine-tune: give both")
	case o.Bits < 0 || o.Bits > 2 || o.Chunks < 0 || o.Memory < 0:
		return result, usageerr.Errorf("--bits must be 1 or 2, and --chunks and --memory cannot be negative")
	case o.Lossless && (o.Bits != 0 || o.Calibration != "" || o.Chunks != 0):
		return result, usageerr.Errorf("--lossless rounds nothing: leave out --bits, --calibration and --chunks")
	}
	r := &run{Options: o, release: func(bool) {}}
	plain := source.Options{Settings: o.Settings}
	plain.Adapters = nil
	r.base, err = source.Open(ctx, o.Base, plain)
	if err != nil {
		return result, err
	}
	defer func() { _ = r.base.Close() }() // it was only read
	r.fine, err = source.Open(ctx, o.Fine, source.Options{Settings: o.Settings})
	if err != nil {
		return result, err
	}
	defer func() { _ = r.fine.Close() }() // likewise
	if err := r.prepare(ctx); err != nil {
		return result, err
	}
	defer r.stage.Close()
	fill := r.round
	if o.Lossless {
		fill = r.pack
	}
	err = fill(ctx)
	if err == nil {
		err = r.file.Write(r.stage.Path(r.Output))
	}
	r.release(ctx.Err() != nil)
	if err != nil {
		return result, err
	}
	return r.finish(ctx)
}

func (r *run) prepare(ctx context.Context) (err error) {
	own, _ := r.fine.Meta.String("general.architecture")
	if other, _ := r.base.Meta.String("general.architecture"); own != other {
		return fmt.Errorf("%s is a %.40q model and %s a %.40q one, so it is no fine-tune of that: give its base",
			r.fine.Name, own, r.base.Name, other)
	}
	r.Output = cmp.Or(r.Output, r.fine.Name+".delta")
	r.file = deltafile.File{Name: r.fine.Name, BaseName: r.base.Name}
	r.file.SetKeys(r.fine.Meta, r.base.Meta)
	var room int64
	for _, t := range r.fine.Tensors {
		r.file.Entries = append(r.file.Entries, deltafile.Entry{TensorInfo: t.TensorInfo})
		room += 2 * t.Bytes()
	}
	if !r.Lossless {
		r.file.Bits = max(r.Bits, 1)
		room /= 6
	}
	inputs := slices.Concat(r.base.Inputs(), r.fine.Inputs(), corpus.Inputs(r.Calibration))
	if _, err := outputs.Declare(ctx, inputs, outputs.Main(r.Output)...); err != nil {
		return err
	}
	if err := atomicfile.Check(room, r.Output); err != nil {
		return err
	}
	r.file.Base, err = r.base.Fingerprint(ctx, r.Threads)
	if err != nil {
		return err
	}
	r.stage, err = atomicfile.NewStage(r.Output, room)
	return err
}

func (r *run) finish(ctx context.Context) (Result, error) {
	result := Result{Output: r.Output, Bits: r.file.Bits, FineBytes: r.file.Summary().FineBytes}
	settings := r.Settings
	settings.Adapters = []job.Adapter{{Path: r.stage.Path(r.Output), Delta: true}}
	if err := r.readBack(ctx, settings); err != nil {
		return result, fmt.Errorf("%s is not written, since it does not read back: %w", r.Output, err)
	}
	info, err := os.Stat(r.stage.Path(r.Output))
	if err != nil {
		return result, err
	}
	if err := r.stage.Commit([]string{r.Output}); err != nil {
		return result, err
	}
	result.Bytes = info.Size()
	if r.Lossless || r.NoEval {
		return result, nil
	}
	settings.Adapters[0].Path = r.Output
	check, err := eval.Run(ctx, eval.Options{
		Settings: settings, Model: r.Base, Base: r.Fine, BaseAdapters: r.Adapters, Chunks: checkChunks,
	})
	result.KLDMean = check.KLDMean
	return result, err
}

func (r *run) readBack(ctx context.Context, settings job.Settings) error {
	applied, err := source.Open(ctx, r.Base, source.Options{Settings: settings})
	if err != nil {
		return err
	}
	defer func() { _ = applied.Close() }() // it was only read
	if !r.Lossless {
		return nil
	}
	got, gotErr := applied.Fingerprint(ctx, r.Threads)
	wanted, err := r.fine.Fingerprint(ctx, r.Threads)
	err = cmp.Or(err, gotErr)
	if err == nil && got != wanted {
		err = errors.New("its weights differ from the fine-tune's: check the disk")
	}
	return err
}
