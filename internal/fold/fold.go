// Package fold scales the input channels of matrices, and divides the scales out of
// the norm or matrix before them, so that the model computes the same function with
// weights and activations that round better (AWQ: Lin et al. 2023). It imports engine,
// source, model and the kernels.
package fold

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/parallel"
	"github.com/zenlm/zq/internal/source"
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

// site is matrices that share an input, and the tensor that makes it.
type site struct {
	matrices []string
	// maker is a norm or a matrix, without ".weight"; its outputs from offset on are the input.
	maker  string
	offset int
	// output gives the maker's output that feeds each column. Query heads share values.
	output func(column int) int
}

// Run returns a view of src with the scales folded in.
func Run(ctx context.Context, src *source.Model, o Options) (*source.Model, error) {
	spec, err := engine.Check(src)
	if err != nil {
		return nil, err
	}
	pool := parallel.NewPool(o.Threads)
	defer pool.Close()
	view, all := src.Overlay(), sites(src, spec)
	for i, s := range all {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if o.Importance[s.matrices[0]] != nil && slices.ContainsFunc(s.matrices, func(name string) bool { return block.Calibrated(o.Types[name]) }) {
			var scales []float32
			if o.Feedback {
				scales = s.tamed(o.Importance[s.matrices[0]])
			} else if scales, err = search(pool, view, s, o); err != nil {
				return nil, err
			}
			s.apply(view, scales, o.Importance)
		}
		o.Progress.Steps("searching scales", int64(i+1), int64(len(all)))
	}
	return view, nil
}

// sites lists a site before any that scales the columns of its maker, so that each
// search sees the rows as they will be.
func sites(src *source.Model, spec *model.Spec) []site {
	same := func(column int) int { return column }
	var all []site
	for layer := range spec.Layers {
		prefix := fmt.Sprintf("blk.%d.", layer)
		values := site{matrices: engine.AttentionOut.Tensors(src, layer), maker: prefix + "attn_v", output: func(column int) int {
			return column/spec.HeadWidth/(spec.Heads/spec.KVHeads)*spec.HeadWidth + column%spec.HeadWidth
		}}
		if src.Tensor(prefix+"attn_v.weight") == nil {
			values.maker, values.offset = prefix+"attn_qkv", (spec.Heads+spec.KVHeads)*spec.HeadWidth
		}
		attention := site{engine.AttentionIn.Tensors(src, layer), prefix + "attn_norm", 0, same}
		activations := site{engine.FeedForwardOut.Tensors(src, layer), prefix + "ffn_up", 0, same}
		all = append(all, values, attention)
		switch up := src.Tensor(prefix + "ffn_up.weight"); {
		case up == nil: // a router reads the norm too, and experts have no scales in common
			continue
		case up.Rows() == 2*spec.FeedForward: // the gate comes first
			activations.offset = spec.FeedForward
			all = append(all, activations)
		case src.Tensor(prefix+"ffn_gate.weight") != nil: // else the activation is in between
			all = append(all, activations)
		}
		all = append(all, site{engine.FeedForwardIn.Tensors(src, layer), prefix + "ffn_norm", 0, same})
	}
	if src.Tensor(model.Output) != nil && spec.Pooling == model.NoPooling { // a tied head must stay the embedding
		all = append(all, site{[]string{model.Output}, "output_norm", 0, same})
	}
	// An encoder's norms feed the stream as well, and latent attention has no matrix of values.
	all = slices.DeleteFunc(all, func(s site) bool { return src.Tensor(s.maker+".weight") == nil })
	return all
}

func (s site) apply(view *source.Model, scales []float32, importance map[string][]float32) {
	maker := view.Tensor(s.maker + ".weight")
	isNorm, outputs := strings.HasSuffix(s.maker, "_norm"), maker.Rows()
	if isNorm {
		outputs = maker.Columns()
	}
	inverses := slices.Repeat([]float32{1}, outputs)
	for column, scale := range scales {
		inverses[s.offset+s.output(column)] = 1 / scale
	}
	if isNorm {
		maker.Scale(nil, inverses)
	} else {
		maker.Scale(inverses, nil)
	}
	if bias := view.Tensor(s.maker + ".bias"); bias != nil {
		bias.Scale(nil, inverses)
	}
	squares := scaledSquares(importance[s.matrices[0]], scales)
	for _, name := range s.matrices {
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
