// Package awq scales the input channels of matrices, and divides the scales out of
// the norm or matrix before them, so that the model computes the same function with
// weights and activations that round better (AWQ: Lin et al. 2023).
package awq

import (
	"context"
	"slices"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/parallel"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/graph"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

// Options says what to fold for.
type Options struct {
	// Types has each matrix's type in the file.
	Types map[string]gguf.Type
	// Importance has the mean square of each input of the matrices; one without an
	// entry is left alone. Run replaces the entries with those of the folded model.
	Importance map[string][]float32
	// Feedback says that the matrices will be rounded with error feedback. That gains
	// little from scales, so only the largest inputs are brought down, and Types may change.
	Feedback bool
	Threads  int
	Progress job.Progress
}

// site is a place where scales can be folded.
type site struct{ graph.Fold }

// Run returns a view of src with the scales folded in.
func Run(ctx context.Context, src *source.Model, o Options) (*source.Model, error) {
	spec, err := engine.Check(src)
	if err != nil {
		return nil, err
	}
	pool := parallel.NewPool(o.Threads)
	defer pool.Close()
	view, all := src.Overlay(), spec.Graph.Folds()
	for i, fold := range all {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if err := (site{fold}).scale(pool, view, o); err != nil {
			return nil, err
		}
		o.Progress.Steps("searching scales", int64(i+1), int64(len(all)))
	}
	return view, nil
}

func (s site) scale(pool *parallel.Pool, view *source.Model, o Options) error {
	squares := o.Importance[s.Matrices[0]]
	calibrated := func(name string) bool { return quantblock.Calibrated(o.Types[name]) }
	if squares == nil || !slices.ContainsFunc(s.Matrices, calibrated) {
		return nil
	}
	if o.Feedback {
		s.apply(view, s.tamed(squares), o.Importance)
		return nil
	}
	scales, err := search(pool, view, s, o)
	if err == nil {
		s.apply(view, scales, o.Importance)
	}
	return err
}

func (s site) apply(view *source.Model, scales []float32, importance map[string][]float32) {
	inverses := func(outputs, first int) []float32 {
		all := slices.Repeat([]float32{1}, outputs)
		for column, scale := range scales {
			all[first+s.Output(column)] = 1 / scale
		}
		return all
	}
	var onOutputs []float32
	var bias string
	switch maker := s.Maker.(type) {
	case graph.Norm:
		onOutputs, bias = inverses(maker.Width, 0), maker.Bias
		view.Tensor(maker.Weight).Scale(nil, onOutputs)
	case graph.Linear:
		onOutputs, bias = inverses(view.Tensor(maker.Weight).Rows(), maker.First), maker.Bias
		view.Tensor(maker.Weight).Scale(onOutputs, nil)
	}
	if bias != "" {
		view.Tensor(bias).Scale(nil, onOutputs)
	}
	squares := scaledSquares(importance[s.Matrices[0]], scales)
	for _, name := range s.Matrices {
		view.Tensor(name).Scale(nil, scales)
		importance[name] = squares
	}
}

// scaledSquares returns the mean squares of inputs that are divided by scales.
func scaledSquares(squares, scales []float32) []float32 {
	scaled := make([]float32, len(squares))
	for column, v := range squares {
		scaled[column] = min(v/(scales[column]*scales[column]), 1e38)
	}
	return scaled
}
