package layerwise

import (
	"context"
	"crypto/sha256"
	"fmt"
	"regexp"
	"runtime"
	"slices"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
)

// This file is for a model that llama.cpp runs. That cannot take in rounded weights on the way, so
// each matrix is rounded for the original's inputs, and mends no error but its own.

// sinkTensors matches the tensors that make the first token's keys and values, or its huge activations.
var sinkTensors = regexp.MustCompile(`\.(attn_q|attn_k|attn_v|attn_qkv|ffn_down)\.weight$`)

// unit is the covariance of one expert or head of some tensors, or of whole ones.
type unit struct {
	names []string
	index int
}

func (q *quantizer) unitBytes(u unit) int64 {
	columns := int64(q.original.Source.Tensor(u.names[0]).Columns())
	return 4 * columns * (columns + pendingRows + HeldOutTokens)
}

// fitting cuts units into runs that the memory has room for, each of at least one.
func (q *quantizer) fitting(units []unit) (runs [][]unit) {
	var used int64
	for _, u := range units {
		used += q.unitBytes(u)
		if runs == nil || used > q.Memory {
			runs, used = append(runs, nil), q.unitBytes(u)
		}
		runs[len(runs)-1] = append(runs[len(runs)-1], u)
	}
	return runs
}

// watched takes the text through the model once for each run of units. The bytes do not depend on their number.
func (q *quantizer) watched(ctx context.Context) error {
	sets, err := q.original.SharedInputs(ctx)
	if err != nil {
		return err
	}
	var units []unit
	for _, set := range sets {
		if names := q.withFeedback(set); len(names) > 0 && !q.restore(names) {
			t := q.original.Source.Tensor(names[0])
			for index := range t.Rows() / t.Shape[1] {
				units = append(units, unit{names, index})
			}
		}
	}
	runs, rounded := q.fitting(units), map[string][]byte{}
	q.progress = progress{total: float64(len(runs)*len(q.Chunks) + len(units)), current: effort{1, 1}}
	for _, run := range runs {
		sums, err := q.watch(ctx, run)
		for i := 0; err == nil && i < len(run); i++ {
			err = q.roundUnit(ctx, run[i], sums[i], rounded)
			sums[i] = nil
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func partTitle(names []string) string {
	return fmt.Sprintf("matrix-%.12x", sha256.Sum256([]byte(names[0])))
}

// restore takes some tensors from the journal, if they are there.
func (q *quantizer) restore(names []string) bool {
	return q.journal.load(partTitle(names)) != nil && q.part(partTitle(names), names, nil, nil) == nil
}

// watch returns the sums of each unit.
func (q *quantizer) watch(ctx context.Context, run []unit) (sums []*group, err error) {
	runtime.GC() // of the last run's
	var sets [][]string
	byName := map[string][]int{}
	for i, u := range run {
		byName[u.names[0]] = append(byName[u.names[0]], i)
		if len(byName[u.names[0]]) == 1 {
			sets = append(sets, u.names)
		}
		sums = append(sums, q.newGroup(u.names, 0))
	}
	for chunk, tokens := range q.Chunks {
		err := q.original.Watch(ctx, tokens, sets, func(names []string, inputs []engine.Input) {
			own := byName[names[0]]
			if first := sums[own[0]]; first.limit == 0 {
				limit := inputLimit(inputs, first.columns)
				for _, i := range own {
					sums[i].limit = limit
				}
			}
			for _, i := range own {
				if in := inputs[run[i].index]; len(inputs) == 1 && len(in.X) == q.length*sums[i].columns {
					q.take(sums[i].statistics, chunk, in.X, nil, nil)
				} else {
					q.addTo(sums[i], chunk >= q.fitted, in, nil, nil)
				}
			}
		})
		if err != nil {
			return nil, err
		}
		q.step(1)
	}
	return sums, nil
}

// roundUnit adds to rounded, and moves to the journal what that makes whole.
func (q *quantizer) roundUnit(ctx context.Context, u unit, g *group, rounded map[string][]byte) error {
	switch {
	case g.apart:
		q.finishGroup(g, nil, 0)
	case slices.Contains(u.names, arch.Embedding):
		g.allowForLookups()
		q.finish(g.statistics, 0)
	case sinkTensors.MatchString(u.names[0]) && !q.original.Spec.Encoder:
		q.finish(g.statistics, g.sink.weight*float64(q.length))
	default:
		q.finish(g.statistics, 0)
	}
	if err := q.roundGroup(ctx, g.statistics, u.index, settings{}, rounded); err != nil {
		return err
	}
	q.stepRounding(1)
	if t := q.original.Source.Tensor(u.names[0]); (u.index+1)*t.Shape[1] < t.Rows() {
		return nil
	}
	defer clear(rounded)
	return q.part(partTitle(u.names), u.names, func() error { return q.replace(ctx, u.names, rounded) }, nil)
}
