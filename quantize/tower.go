package quantize

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/modelfile/mmproj"
	"github.com/zenlm/zq/internal/modelfile/write"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/quant/tower"
)

const (
	generatedImages = "generated images"
	// The closing check's generated images are others than those to calibrate on.
	calibrationSeed, checkSeed = 1, 2
	checkPatches               = 4 << 10
)

// chooseTowerMethod is chooseMethod for a vision tower.
func (r *run) chooseTowerMethod() error {
	o := r.options
	if o.Method == methodBest || o.Fold || o.wantsMeasuring() || o.Imatrix != "" || o.Chunks != 0 {
		return usageerr.Errorf("a vision tower takes --method gptq or rtn, and images with --calibration: leave out " +
			"--method best or awq, --fold, --imatrix, --chunks and the options of a measured mix")
	}
	_, unknown := r.source.ReadTower()
	switch {
	case unknown != nil && (o.Method == methodGPTQ || o.Calibration != ""):
		return unknown
	case unknown != nil:
		r.notef("the method is rtn, since zq cannot run the tower (%v)", unknown)
	case o.Method == methodRTN && o.Calibration != "":
		return usageerr.Errorf("only gptq calibrates a vision tower: leave out --calibration or --method")
	case o.Method != methodRTN && !o.NoCalibration:
		r.Method, r.Importance = methodGPTQ, cmp.Or(o.Calibration, generatedImages)
	}
	return nil
}

// runsTower reports whether the run takes images through a tower: its own, or that of its language model.
func (r *run) runsTower() bool {
	return arch.IsTower(r.source.Meta) || slices.ContainsFunc(r.chunks, softtoken.Among)
}

// spareProjector keeps 8 bits in the few matrices that every soft token comes straight from.
func (r *run) spareProjector(choices []mix.Choice) {
	for i, t := range r.source.Tensors {
		free := choices[i].Quantized && !r.options.Pure && !r.overridden(t.Name) && r.options.PlanFile == ""
		if free && strings.HasPrefix(t.Name, "mm.") && !quantblock.IsFloat(choices[i].Type) {
			choices[i].Type, choices[i].Wanted = gguf.Q8_0, gguf.Q8_0
		}
	}
}

func (r *run) roundTower(ctx context.Context) error {
	spec, err := r.source.ReadTower()
	if err != nil {
		return err
	}
	var tiles []vision.Tile
	if path := r.options.Calibration; path != "" {
		tiles, err = tower.Read(spec, path, tower.Patches)
	} else {
		tiles, err = tower.Generate(spec, calibrationSeed, tower.Patches/2)
	}
	if err := cmp.Or(err, r.savePlan()); err != nil {
		return err
	}
	rounded, err := tower.Round(ctx, r.source, r.types(), tiles, r.options.Settings)
	if err != nil {
		return err
	}
	for i, t := range r.tensors {
		r.tensors[i].Source = cmp.Or(rounded[t.Source.Name], t.Source)
	}
	return r.write(ctx, "writing")
}

// checkTower compares the soft tokens of a written tower with the original's.
func (r *run) checkTower(ctx context.Context, path string) error {
	spec, err := r.source.ReadTower()
	if err != nil {
		r.options.Progress.Warnf("the quality of %s is not checked, since zq cannot run it: %v", r.Output, err)
		return nil
	}
	written, err := source.Open(ctx, path, source.Options{})
	if err != nil {
		return err
	}
	defer func() { _ = written.Close() }() // it was only read
	tiles, err := tower.Generate(spec, checkSeed, checkPatches)
	if err != nil {
		return err
	}
	cosine, tokens, err := tower.Cosine(ctx, r.source, written, tiles, r.options.Threads)
	r.Check = &Check{Text: generatedImages, Tokens: tokens, CosineMean: &cosine, ofTower: true}
	return err
}

// writeTower puts a checkpoint's tower beside the quantized model, in floats, unless it is there already.
// All of a model's quantized files share it.
func (r *run) writeTower(ctx context.Context, o Options) error {
	if !o.WriteMMProj || !r.source.HasTower() || r.source.Format == "gguf" {
		return nil
	}
	r.MMProj = filepath.Join(filepath.Dir(r.Output), source.TowerPrefix+r.source.Name+"-F16.gguf")
	if _, err := os.Lstat(r.MMProj); !errors.Is(err, fs.ErrNotExist) {
		o.Progress.Notef("%s is there already, so the vision tower is not written again", r.MMProj)
		return err
	}
	quiet := o.Settings
	quiet.Progress = nil
	model, err := source.Open(ctx, o.Model, source.Options{Settings: quiet}) // a search has opened only its headers
	if err != nil {
		return err
	}
	defer func() { _ = model.Close() }() // it was only read
	r.changes.Repeat(model.Meta)
	half, _ := mix.Parse("F16") // it is one
	task, err := mmproj.Task(ctx, model, r.MMProj, &half, o.Settings)
	if err == nil {
		_, err = write.Write(ctx, task)
	}
	return err
}
