// Package release takes a checkpoint to a folder that is ready to upload: a ladder of quantized
// files that have passed their gates, with a model card and all that it takes to make them
// again.
package release

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/llamacpp"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/measure/forecast"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/authorship"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/calibrate"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// hubLimit is the largest file that Hugging Face's hub takes.
const hubLimit = 50e9

// Options says what to release.
type Options struct {
	job.Settings
	// Model is a GGUF file, a checkpoint folder or a hub id.
	Model string
	// Folder gets the release. The work is kept beside it, in FOLDER.zq-work.
	Folder string
	// Name begins the files' names; "" means the model's. License replaces the source's.
	Name, License string
	// Types are named mixes. Without any, and without Recipes and Fit, they are Q8_0, Q6_K, Q5_K_M, Q4_K_M and Q3_K_M.
	Types []string
	// Fit has sizes of memory. Each gets the best file that runs in it with a context of FitContext, for
	// which 0 means 8,192 or the model's, if that is less.
	Fit        []int64
	FitContext int
	// Quantization says how the files of Types and Fit are made, as in a Recipe. Method, Effort, Rotate and
	// ShardBytes replace its own, if they are set.
	Quantization   quantize.Options
	Method, Effort string
	Rotate         bool
	// Recipes are more files, each with options of its own.
	Recipes []Recipe

	// Imatrix, Calibration, NoCalibration and Chunks are as in package quantize, for all files.
	Imatrix, Calibration string
	NoCalibration        bool
	Chunks               int
	// PublishCalibration leaves the calibration tokens in the importance matrix.
	PublishCalibration bool
	// ShardBytes is the most in one file; 0 means the hub's limit.
	ShardBytes int64
	// CardTemplate is a Markdown file with the user's own parts of the model card.
	CardTemplate string
	// Repository is the hub id that the release will have, for the card's commands.
	Repository string

	// Evaluation has the texts, tasks, rivals and gates. Its models, base and settings are filled
	// in, its checks always gate, and its Chunks of 0 mean 16.
	Evaluation eval.Options

	// Shards is the number of parts that the importance matrix is computed in; 0 means 1.
	Shards int
	// Prepare only fixes the inputs and the kernels, for workers. Only does one type's
	// work, and leaves the folder alone.
	Prepare bool
	Only    string
	// DryRun only plans, and writes nothing.
	DryRun bool
}

// Result has a Quant for each type that was done.
type Result struct {
	Folder string  `json:"folder"`
	Quants []Quant `json:"quants"`
	// Verdict is "fail" if any quant is, and "" for Prepare.
	Verdict string `json:"verdict,omitempty"`
	// Published says that the folder now holds this release. A failed run leaves an earlier
	// release as it was. Without one, it publishes the types that passed, if there are any.
	Published bool `json:"published"`
	// Work is what Prepare leaves to do.
	Work *Work `json:"work,omitempty"`
	// Estimate is what the run would take. Only a dry run has it.
	Estimate *job.Estimate `json:"estimate,omitempty"`
	// Evaluation has the figures of all, and of the rivals.
	Evaluation eval.Result `json:"-"`
}

// Quant is one recipe.
type Quant struct {
	// Type is the recipe's name.
	Type  string `json:"type"`
	Files []File `json:"files"`
	// Path is its first file: in the folder if it was published, and else among the work.
	Path string `json:"path"`
	// Reused says that an earlier run had made it.
	Reused     bool        `json:"reused"`
	Evaluation eval.Result `json:"evaluation"`
	// Rotated says that it runs only in what quantize.RotationNeeds names.
	Rotated bool `json:"rotated,omitempty"`
	// Plan is set by a dry run, which has no Files and no Evaluation.
	Plan *quantize.Plan `json:"plan,omitempty"`
}

// File is one file of a release.
type File struct {
	Name   string `json:"name"`
	Bytes  int64  `json:"bytes"`
	SHA256 string `json:"sha256"`
}

// Work lists units that may run on any machines that share the folders: first the shards, in
// any order, and then the types.
type Work struct {
	// Shards has the arguments of a zq command for each.
	Shards [][]string `json:"shards"`
	Types  []string   `json:"types"`
}

// run is one call of Run.
type run struct {
	Options
	recipes  []*recipe
	fittings []fitting
	template authorship.Card
	// dir is Folder as an absolute path without links, and work lies beside it.
	dir, work string
	source    *source.Model
	spec      *arch.Spec
	model     *forecast.Model
	tracker   *forecast.Tracker
	origin    source.Origin
	identity  *calibrate.Identity
	manifest  manifest
	// inputs are the files that the run reads, as they were at its start.
	inputs    filestamp.Set
	checksums checksums
	// matrix is the digest of the importance matrix, once that is whole.
	matrix string
	// images is the digest of those in the texts to evaluate on, or "".
	images string
	// see lets the plan count the tokens of images.
	see corpus.See
}

// Run does what is missing or out of date. It changes the folder in one last step, and
// touches no file there that an earlier release did not write, or that has changed since.
func Run(ctx context.Context, o Options) (Result, error) {
	o.Settings = engine.OwnFirst(o.Settings)
	r := &run{Options: o, checksums: checksums{}}
	if err := r.settle(); err != nil {
		return Result{}, err
	}
	var err error
	r.source, err = source.Open(ctx, o.Model, source.Options{Settings: o.Settings, HeadersOnly: o.DryRun})
	if err != nil {
		return Result{}, err
	}
	defer func() { _ = r.source.Close() }() // it was only read
	if err := r.chooseEngine(); err != nil {
		return Result{}, fmt.Errorf("%s cannot be evaluated, so no release of it can be proven: %w", o.Model, err)
	}
	r.see = vision.ForTexts(ctx, r.source, r.spec.Width, r.Settings)
	r.Name = cmp.Or(r.Name, unsafeInName.ReplaceAllString(r.source.Name, "-"))
	ctx, err = r.declareInputs(ctx)
	if err != nil {
		return Result{}, err
	}
	if err := r.nameRecipes(ctx); err != nil {
		return Result{}, err
	}
	if r.DryRun {
		return r.describePlan(ctx)
	}
	unlock, err := r.lock()
	if err != nil {
		return Result{}, err
	}
	defer unlock()
	if err := r.prepare(ctx); err != nil {
		return Result{}, err
	}
	if r.Prepare {
		return Result{Folder: r.Folder, Quants: []Quant{}, Work: r.units()}, nil
	}
	parts, err := r.makeAll(ctx)
	if err != nil {
		return Result{}, err
	}
	return r.finish(ctx, parts)
}

// makeAll returns the files of each type, with their figures.
func (r *run) makeAll(ctx context.Context) (parts []*part, err error) {
	if err := r.calibrate(ctx); err != nil {
		return nil, err
	}
	for _, own := range r.ownRecipes() {
		p, err := r.make(ctx, own)
		if path := own.Quantization.SavePlan; err == nil && path != "" {
			err = p.Plan.Save(path)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", own.Name, err)
		}
		p.gates = own.Gates
		parts = append(parts, p)
	}
	return parts, r.evaluate(ctx, parts)
}

func (r *run) finish(ctx context.Context, parts []*part) (Result, error) {
	result := Result{Folder: r.Folder, Verdict: "pass"}
	passed := slices.DeleteFunc(slices.Clone(parts), func(p *part) bool { return !p.passed() })
	if len(passed) < len(parts) {
		result.Verdict = "fail"
	}
	if r.Only == "" {
		rivals, err := r.rivals(ctx)
		if err != nil {
			return Result{}, err
		}
		result.Evaluation = joinFigures(parts, rivals)
		held, err := r.findHoldings()
		if err != nil {
			return Result{}, err
		}
		result.Published = result.Verdict == "pass" || len(passed) > 0 && held.manifest == nil
		if result.Published {
			if err := r.publish(ctx, held, passed, rivals); err != nil {
				return Result{}, err
			}
		}
	}
	for _, p := range parts {
		result.Quants = append(result.Quants, Quant{
			Type: p.Type, Files: p.Files, Path: p.paths()[0], Reused: p.reused, Evaluation: p.Evaluation,
			Rotated: p.Plan.Rotation != nil,
		})
	}
	return result, nil
}

// chooseEngine fixes one for all steps, and has the other check it if that can.
func (r *run) chooseEngine() error {
	choice, err := engine.Choose(r.source, r.Settings)
	if err != nil {
		return err
	}
	r.spec, r.model = choice.Spec, forecast.New(r.source, choice.Spec, r.Threads)
	if choice.Engine == engine.Llama {
		r.Engine, r.Evaluation.Engine = engine.Llama, engine.Llama
	}
	if !llamacpp.Linked && r.LlamaLibrary == "" { // what happens to be installed must not gate a release
		return nil
	}
	_, ownErr := engine.Check(r.source)
	_, otherErr := engine.Choose(r.source, job.Settings{Engine: engine.Llama})
	r.Evaluation.CrossCheck = r.Evaluation.CrossCheck || ownErr == nil && otherErr == nil
	return nil
}

var (
	unsafeInName = regexp.MustCompile(`[^\w.+-]+|^[.-]`)
	licenseName  = regexp.MustCompile(`^[\w.+-]*$`)
)

func (r *run) settle() (err error) {
	switch {
	case r.Folder == "":
		return usageerr.Errorf("give the release's folder with -o")
	case r.Prepare && (r.Only != "" || r.DryRun):
		return usageerr.Errorf("--prepare does not go with --only or --dry-run: give one")
	case unsafeInName.MatchString(r.Name) || !licenseName.MatchString(r.License):
		return usageerr.Errorf("--name and --license may have only letters, digits and . _ + -")
	case r.Repository != "" && !repositoryName.MatchString(r.Repository):
		return usageerr.Errorf("--repo %q is not of the form OWNER/NAME", r.Repository)
	case r.Shards < 0 || r.Shards > calibrate.MaxShards:
		return usageerr.Errorf("--shards is %d, but must be from 1 to %d", r.Shards, calibrate.MaxShards)
	case r.NoCalibration && r.Imatrix+r.Calibration != "":
		return usageerr.Errorf("--no-calibration contradicts --imatrix and --calibration: leave one out")
	case r.Shards > 1 && !r.computesMatrix():
		return usageerr.Errorf("--shards computes an importance matrix: leave it out, " +
			"or --imatrix and --no-calibration")
	}
	r.Shards = max(r.Shards, 1)
	e := &r.Evaluation
	e.Settings, e.Base, e.BaseAdapters = r.Settings, r.Model, r.Adapters
	e.Check, e.Chunks = true, cmp.Or(e.Chunks, 16)
	e.Model, e.Models, e.SaveBase, e.Adapters = "", nil, "", nil
	chunksErr := usageerr.NotNegative("--chunks", r.Chunks)
	contextErr := usageerr.NotNegative("--fit-context", r.FitContext)
	if err := cmp.Or(chunksErr, contextErr, corpus.Check(r.Calibration), e.Validate()); err != nil {
		return err
	}
	if err := r.listRecipes(); err != nil {
		return err
	}
	if r.recipes == nil {
		return usageerr.Errorf("give at least one type, recipe or --fit")
	}
	r.template, err = readTemplate(r.CardTemplate)
	if err != nil {
		return err
	}
	return r.findFolders()
}
