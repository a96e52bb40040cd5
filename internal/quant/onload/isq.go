// Package onload quantizes a model as it is opened, and keeps the result beside the downloads.
package onload

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/mix"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// Recipe says how to quantize. The zero value leaves a model as it is.
type Recipe struct {
	// Mix is a named one.
	Mix string
	// Calibrate takes quantize's default method in place of rtn. Rotate is as there.
	Calibrate, Rotate bool
}

// Check refuses a recipe that no model could follow.
func (r Recipe) Check() error {
	if r.Mix != "" {
		_, err := mix.Parse(r.Mix)
		return usageerr.Mark(err)
	}
	if r.Calibrate || r.Rotate {
		return usageerr.Errorf("--calibrate and --rotate say how to quantize: give --isq too")
	}
	return nil
}

// options returns those of package quantize, and the end of the result's name.
func (r Recipe) options(named mix.Mix) (o quantize.Options, suffix string) {
	o, suffix = quantize.Options{Type: named.Name, Rotate: r.Rotate}, named.Name
	if r.Calibrate {
		suffix += "-calibrated"
	} else {
		o.Method, o.NoCalibration = "rtn", !named.NeedsImportance
	}
	if r.Rotate {
		suffix += quantize.RotatedMark
	}
	return o, suffix + ".gguf"
}

// Open opens a model, in the named mix if there is one and the model is in floats.
// A result that is badly damaged is refused. With AllowDamaged it is not even checked.
func Open(ctx context.Context, ref string, r Recipe, s job.Settings) (*source.Model, error) {
	if err := r.Check(); err != nil {
		return nil, err
	}
	if r.Mix == "" {
		return source.Open(ctx, ref, source.Options{Settings: s})
	}
	named, err := mix.Parse(r.Mix)
	if err != nil {
		return nil, err
	}
	src, err := source.Open(ctx, ref, source.Options{Settings: s})
	if err != nil || !quantblock.IsFloat(src.MainType()) {
		return src, err
	}
	quantized, err := r.openQuantized(ctx, ref, src, named, s)
	if err == nil && src.HasTower() {
		quantized.TakeTower(src)
	} else {
		_ = src.Close() // it was only read
	}
	return quantized, err
}

func (r Recipe) openQuantized(
	ctx context.Context, ref string, src *source.Model, named mix.Mix, s job.Settings,
) (*source.Model, error) {
	folder, err := hub.Folder(s.Hub)
	if err != nil {
		return nil, err
	}
	stamps, err := filestamp.Take(src.Paths...)
	if err != nil {
		return nil, err
	}
	o, suffix := r.options(named)
	path := filepath.Join(folder, "zq-isq", fmt.Sprintf("%s-%s-%s", src.Name, keyOf(stamps, s), suffix))
	if kept, err := source.Open(ctx, path, source.Options{}); err == nil {
		return kept, nil
	}
	s.Progress.Notef("quantizing %s to %s, which is kept as %s", src.Name, named.Name, path)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, fmt.Errorf("--isq cannot keep its result: %w: name another --cache-dir", err)
	}
	o.Settings, o.Model, o.Output, o.NoEval = s, ref, path, s.AllowDamaged
	if _, err := quantize.Run(ctx, o); err != nil {
		return nil, fmt.Errorf("--isq %s: %w", named.Name, err)
	}
	if err := stamps.Check(); err != nil {
		return nil, errors.Join(err, os.Remove(path))
	}
	return source.Open(ctx, path, source.Options{})
}

// keyOf changes with any file of the model, without reading them. A result that was not checked has another key.
func keyOf(stamps filestamp.Set, s job.Settings) string {
	files := slices.SortedFunc(maps.Values(stamps), func(a, b filestamp.Stamp) int {
		return cmp.Or(cmp.Compare(a.Inode, b.Inode), cmp.Compare(a.Altered, b.Altered))
	})
	for i := range files {
		files[i].Device = 0 // it may change at each mount
	}
	digest := sha256.Sum256(fmt.Appendln(nil, s.Adapters, s.TokenizerPre, s.NoMTP, s.AllowDamaged, files))
	return fmt.Sprintf("%x", digest[:8])
}
