package release

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

const (
	maxRecipes   = 256
	maxNameBytes = 64
	// repositoryKey is llama.cpp's for the hub id of a file's source.
	repositoryKey = "general.source.huggingface.repository"
)

// Recipe is one file of a release.
type Recipe struct {
	// Name ends the file's name; "" means the type.
	Name string
	// Quantization says how it is made. The settings, the model, the output and the calibration are the release's,
	// and must be left out, but NoCalibration may be set.
	Quantization quantize.Options
	// Fit, if not 0, chooses the type and the size: it is the memory in which the file must run.
	Fit int64
	// Gates replace those of the release, one by one.
	Gates Gates
}

// Gates are as in package eval.
type Gates struct {
	MaxKLD, MaxKLDP99, MaxPPLIncrease, MinTop1, MaxAccuracyDrop, MinToolAgreement *float64
	MinCosine, MinRankCorrelation                                                 *float64
}

// GatesOf returns those of an evaluation.
func GatesOf(e eval.Options) Gates {
	return Gates{
		e.MaxKLD, e.MaxKLDP99, e.MaxPPLIncrease, e.MinTop1, e.MaxAccuracyDrop, e.MinToolAgreement,
		e.MinCosine, e.MinRankCorrelation,
	}
}

func (g Gates) over(e eval.Options) eval.Options {
	e.MaxKLD, e.MaxKLDP99 = cmp.Or(g.MaxKLD, e.MaxKLD), cmp.Or(g.MaxKLDP99, e.MaxKLDP99)
	e.MaxPPLIncrease, e.MinTop1 = cmp.Or(g.MaxPPLIncrease, e.MaxPPLIncrease), cmp.Or(g.MinTop1, e.MinTop1)
	e.MaxAccuracyDrop = cmp.Or(g.MaxAccuracyDrop, e.MaxAccuracyDrop)
	e.MinToolAgreement = cmp.Or(g.MinToolAgreement, e.MinToolAgreement)
	e.MinCosine = cmp.Or(g.MinCosine, e.MinCosine)
	e.MinRankCorrelation = cmp.Or(g.MinRankCorrelation, e.MinRankCorrelation)
	return e
}

// recipe is a Recipe whose name is settled.
type recipe struct {
	Recipe
	// plan is its dry run, or nil if its files are there already or are another worker's.
	plan *quantize.Result
}

// listRecipes gathers those of Types, Recipes and Fit, in that order, and checks all that needs no model.
func (r *run) listRecipes() error {
	shared := r.Quantization
	shared.Method, shared.Effort = cmp.Or(r.Method, shared.Method), cmp.Or(r.Effort, shared.Effort)
	shared.Rotate, shared.ShardBytes = shared.Rotate || r.Rotate, cmp.Or(r.ShardBytes, shared.ShardBytes)
	if r.Types == nil && r.Recipes == nil && r.Fit == nil {
		r.Types = []string{"Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M"}
	}
	var all []Recipe
	for _, name := range r.Types {
		own := Recipe{Quantization: shared}
		own.Quantization.Type = name
		all = append(all, own)
	}
	all = append(all, r.Recipes...)
	for _, memory := range r.Fit {
		if memory <= 0 {
			return usageerr.Errorf("--fit is %d, but must be a size of memory, such as 8G", memory)
		}
		all = append(all, Recipe{Quantization: shared, Fit: memory})
	}
	if len(all) > maxRecipes {
		return usageerr.Errorf("there are %d recipes, and a release may have %d", len(all), maxRecipes)
	}
	for i, own := range all {
		if err := r.settleRecipe(&own); err != nil {
			if i < len(r.Types) {
				return err
			}
			return fmt.Errorf("recipe %s: %w", cmp.Or(own.Name, fmt.Sprint(i-len(r.Types)+1)), err)
		}
		r.recipes = append(r.recipes, &recipe{Recipe: own})
	}
	return nil
}

func (r *run) settleRecipe(own *Recipe) (err error) {
	q := &own.Quantization
	switch {
	case q.Model+q.Output+q.Imatrix+q.Calibration+q.SharedWork != "" || q.Chunks != 0 || q.DryRun || q.NoEval:
		return usageerr.Errorf("the model, the output, the calibration and the evaluation are the whole release's")
	case unsafeInName.MatchString(own.Name) || len(own.Name) > maxNameBytes || isReserved(own.Name):
		return usageerr.Errorf("its name may have up to %d letters, digits and . _ + -, and may not be %s",
			maxNameBytes, strings.Join(reservedNames, " or "))
	case own.Fit < 0 || own.Fit > 0 && (q.Type+q.PlanFile != "" || q.MaxBytes != 0 || q.BitsPerWeight+q.TargetKLD != 0):
		return usageerr.Errorf("--fit chooses the type and the size: leave out type, --size, --bpw, --plan " +
			"and --target-kld, or give them in recipes of their own")
	case own.Fit == 0 && q.Type == "" && own.Name == "":
		return usageerr.Errorf("give it a type, a fit or a name")
	case own.Fit == 0 && q.Type == "" && q.PlanFile == "" && q.TargetKLD == 0:
		q.Type, err = quantize.ParseType(own.Name)
		if err != nil {
			return usageerr.Errorf("give it a type, since its name is none")
		}
	case q.Type != "":
		q.Type, err = quantize.ParseType(q.Type)
	}
	if err != nil {
		return err
	}
	if own.Name == "" || strings.EqualFold(own.Name, q.Type) {
		own.Name = q.Type
	}
	if err := own.Gates.over(r.Evaluation).Validate(); err != nil {
		return err
	}
	return r.trial(*own).Validate()
}

// reservedNames are those of the other JSON files among the work.
var reservedNames = []string{"manifest", "publishing"}

func isReserved(name string) bool { return slices.Contains(reservedNames, strings.ToLower(name)) }

// nameRecipes settles what depends on the model.
func (r *run) nameRecipes(ctx context.Context) error {
	if err := r.chooseFits(ctx); err != nil {
		return err
	}
	if err := r.dropRepeats(); err != nil {
		return err
	}
	return r.findOnly()
}

// dropRepeats keeps one of the recipes that are the same, and refuses two others of one name.
func (r *run) dropRepeats() error {
	var kept []*recipe
	for _, own := range r.recipes {
		i := slices.IndexFunc(kept, func(other *recipe) bool { return strings.EqualFold(other.Name, own.Name) })
		if i < 0 {
			kept = append(kept, own)
			continue
		}
		// What is wanted of a file for some memory is also met by the same file under gates of its own.
		sameGates := own.Fit > 0 && own.Gates == Gates{} || digest(kept[i].Gates) == digest(own.Gates)
		if !sameGates || spell(kept[i].Quantization) != spell(own.Quantization) {
			return usageerr.Errorf("two different recipes are named %s: give one another name", own.Name)
		}
	}
	r.recipes = kept
	return nil
}

// spell writes out the options that are set, and that a file's bytes depend on.
func spell(o quantize.Options) (text string) {
	o.Settings, o.Model, o.Output, o.SharedWork, o.SavePlan, o.Memory = job.Settings{}, "", "", "", "", 0
	for _, choice := range []*string{&o.Method, &o.Mix, &o.Effort} {
		*choice = strings.TrimSuffix(strings.ToLower(*choice), "auto")
	}
	for field, value := range reflect.ValueOf(o).Fields() {
		if !value.IsZero() && (value.Kind() != reflect.Slice || value.Len() > 0) {
			text += fmt.Sprintf("%s=%#v\n", field.Name, value)
		}
	}
	return text
}

// filesOf returns the paths of those that a recipe reads, in some options.
func filesOf(o *quantize.Options) []*string {
	return []*string{&o.PlanFile, &o.TensorTypeFile, &o.Keys.File}
}

// askedOf is a digest of all that a recipe's files depend on, but for the importance matrix.
func (r *run) askedOf(own *recipe) (string, error) {
	o := r.quantization(own.Recipe)
	o.Imatrix, o.Calibration = "", "" // they are among the inputs
	for _, path := range filesOf(&o) {
		if *path == "" {
			continue
		}
		sum, err := corpus.SHA256(*path)
		if err != nil {
			return "", err
		}
		*path = sum
	}
	return digest(r.manifest.inputs, r.Name, own.Name, spell(o)), nil
}

// trial returns a recipe's options without the release's own importance matrix, which may not be there yet.
func (r *run) trial(own Recipe) quantize.Options {
	o := own.Quantization
	o.Settings, o.Model, o.SavePlan = r.Settings, r.Model, ""
	o.NoCalibration = o.NoCalibration || r.NoCalibration
	if !o.NoCalibration {
		o.Imatrix, o.Calibration, o.Chunks = r.Imatrix, r.Calibration, r.Chunks
	}
	if o.TargetKLD == 0 { // a search checks its own files, each in one piece
		o.NoEval = true
		if !o.KeepSplit {
			o.ShardBytes = cmp.Or(o.ShardBytes, hubLimit)
		}
	}
	var known []string
	if r.origin.Repository != "" {
		known = append(known, repositoryKey+"="+r.origin.Repository)
	}
	if r.License != "" {
		known = append(known, "general.license="+r.License)
	}
	o.Keys.Set = slices.Concat(known, o.Keys.Set)
	return o
}

// quantization returns the options that make a recipe's files.
func (r *run) quantization(own Recipe) quantize.Options {
	o := r.trial(own)
	o.Output, o.SharedWork = filepath.Join(r.work, r.stem(own)+".gguf"), filepath.Join(r.work, "measurements")
	if r.computesMatrix() && !o.NoCalibration {
		o.Imatrix, o.Calibration = r.matrixPath(), ""
		if strings.EqualFold(o.Method, "rtn") || strings.EqualFold(o.Method, "awq") {
			o.Chunks = 0 // under the others it bounds the text that the model writes, too
		} else if r.manifest.Calibration.Images != "" { // the matrix stores no tokens
			o.Imatrix, o.Calibration = "", r.Calibration
		}
	}
	return o
}

// computesMatrix reports whether the release makes an importance matrix of its own.
func (r *run) computesMatrix() bool { return r.Imatrix == "" && !r.NoCalibration }

// stem is what the names of a recipe's files begin with.
func (r *run) stem(own Recipe) string {
	rotation, _ := arch.ReadRotation(r.source.Meta, r.source.Infos()) // choosing the engine has checked it
	if own.Quantization.Rotate || rotation != nil {
		return strings.TrimSuffix(r.Name, quantize.RotatedMark) + "-" + own.Name + quantize.RotatedMark
	}
	return r.Name + "-" + own.Name
}

// findOnly gives Only its recipe's spelling.
func (r *run) findOnly() error {
	if r.Only == "" {
		return nil
	}
	typ, _ := quantize.ParseType(r.Only) // it may be a name, and no type
	var names []string
	for _, wanted := range []string{r.Only, typ} {
		names = nil
		for _, own := range r.recipes {
			if strings.EqualFold(own.Name, wanted) {
				r.Only = own.Name
				return nil
			}
			names = append(names, own.Name)
		}
	}
	return usageerr.Errorf("--only %s must be one of --types or the recipes: %s", r.Only, strings.Join(names, ", "))
}

// ownRecipes returns those that this run has to see to.
func (r *run) ownRecipes() []*recipe {
	isAnothers := func(own *recipe) bool { return r.Only != "" && r.Only != own.Name }
	return slices.DeleteFunc(slices.Clone(r.recipes), isAnothers)
}
