package quantize

import (
	"context"

	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/awq"
)

// foldChunks is enough text for the mean squares that a fold needs, when nothing else uses them.
const foldChunks = 8

func (r *run) planFold() {
	r.source.Meta.Set(source.TransformVersionKey, uint32(1))
	r.source.Meta.Set(source.TransformKindKey, "channel-scales")
	r.options.Progress.Warnf("folded scales change the weights' basis: " +
		"LoRA adapters made for the original will not fit this file")
}

// fold makes the tensors, with their importance, those of the folded model, and returns it.
func (r *run) fold(ctx context.Context) (*source.Model, error) {
	importance := r.importanceByName()
	view, err := awq.Run(ctx, r.source, awq.Options{
		Types: r.types(), Importance: importance, Feedback: r.Method != methodRTN,
		Threads: r.options.Threads, Progress: r.options.Progress,
	})
	if err != nil {
		return nil, err
	}
	for i, t := range view.Tensors {
		r.tensors[i].Source = t
		if importance[t.Name] != nil {
			r.tensors[i].Importance = func(int) []float32 { return importance[t.Name] }
		}
	}
	return view, nil
}
