// Package kld measures models on a text: their perplexity, and their KL divergence
// from a base. All run side by side, so no logits are stored.
package kld

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"slices"

	"github.com/zenlm/zq/internal/compute/gpu"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/job"
)

// sliceTokens bounds the logits held at once, whatever the context.
const sliceTokens = 96

// Options says what to measure. Prepare must have seen the models.
type Options struct {
	Models []*engine.Model
	// Base may be nil, and so may Saved, which stands in its place.
	Base  *engine.Model
	Saved Reference
	// Keep, if not nil, is given the base's final states at the scored positions of each sample.
	Keep    func(states []float32) error
	Samples *Samples
	// Worst is how many tokens to keep of those that moved most.
	Worst int
	// ByPosition also scores the positions that do not count, for Summary.Positions.
	ByPosition bool
	Progress   job.Progress
}

// Summary is one model's measurements. Those that need a base are 0 without one.
type Summary struct {
	Chunks, Tokens               int
	Loss, BaseLoss, KLD, SameTop Mean
	KLD99, MaxKLD                float64
	// Rise is Loss less the base's. The leads are less the first model's. All go chunk by chunk.
	Rise, LossLead, KLDLead Mean
	// Positions[i] is the divergence at those of i bits.
	Positions []Mean
	Worst     []Moved
	// Pooled stands in place of the rest for a model that embeds or ranks.
	Pooled *Pooled

	divergences histogram
}

// Moved is a token at which a model parts from its base.
type Moved struct {
	KLD                  float64
	Chunk                int
	Before               []int32
	Target, Top, BaseTop int32
}

// Reference predicts the scored tokens of some samples.
type Reference interface {
	// prepare is given each group of samples, in order.
	prepare(ctx context.Context, group []Sample, step func() error) error
	// logits fills out with the rows from first on of one sample in the group.
	logits(sample, first int, out []float32) error
}

type run struct {
	Options
	models             []*live
	base               Reference
	summaries          []Summary
	logits, baseLogits []float32
	gpuBase            gpu.Buffer
	scorers            []scorer
	step               func() error
}

// Run returns a Summary for each model.
func Run(ctx context.Context, o Options) ([]Summary, error) {
	r := &run{Options: o, base: o.Saved, summaries: make([]Summary, len(o.Models))}
	perSample, done := 1, int64(0) // scoring one counts as a step, like taking it through a block
	for i, m := range o.Models {
		r.models = append(r.models, &live{Model: m})
		perSample += m.Spec.Layers
		r.summaries[i].divergences = histogram{}
		r.scorers = make([]scorer, m.Pool().Threads())
		if m.HeadName() == "" {
			r.summaries[i].Pooled = &Pooled{Ranks: m.Spec.Pooling == arch.Rank, LeastCosine: 1}
		}
	}
	if o.Base != nil {
		r.base, perSample = &live{Model: o.Base}, perSample+o.Base.Spec.Layers
	}
	r.step = func() error {
		done++
		o.Progress.Steps("evaluating", done, int64(perSample*o.Samples.Count))
		return ctx.Err()
	}
	for {
		group, err := o.Samples.next()
		if err == nil && len(group) > 0 {
			err = r.group(ctx, group)
		}
		if err != nil {
			return nil, err
		}
		if len(group) == 0 {
			break
		}
	}
	for i := range r.summaries {
		s := &r.summaries[i]
		s.KLD99 = s.divergences.quantile(0.99, s.Tokens)
		if s.Pooled != nil {
			s.Pooled.finish()
		}
	}
	return r.summaries, nil
}

func (r *run) group(ctx context.Context, group []Sample) error {
	for i := 0; r.ByPosition && i < len(group); i++ {
		group[i] = group[i].everywhere()
	}
	for _, m := range r.models {
		if err := m.prepare(ctx, group, r.step); err != nil {
			return err
		}
	}
	if r.base != nil {
		if err := r.base.prepare(ctx, group, r.step); err != nil {
			return err
		}
	}
	for i, s := range group {
		if r.Keep != nil {
			if err := r.Keep(r.base.(*live).states[i]); err != nil {
				return err
			}
		}
		if len(r.models) > 0 && r.summaries[0].Pooled != nil {
			r.pooledSample(i, s)
		} else if len(r.models) > 0 {
			if err := r.sample(ctx, i, s); err != nil {
				return err
			}
		}
		if err := r.step(); err != nil {
			return err
		}
	}
	return nil
}

// sample scores the one at an index in the group.
func (r *run) sample(ctx context.Context, index int, s Sample) error {
	scores, targets := make([][]tokenScore, len(r.models)), make([]int32, len(s.Scored))
	for i := range scores {
		scores[i] = make([]tokenScore, len(s.Scored))
	}
	for row, position := range s.Scored {
		targets[row] = s.Tokens[position+1]
	}
	for first := 0; first < len(targets); first += sliceTokens {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := r.slice(index, first, targets[first:min(len(targets), first+sliceTokens)], scores); err != nil {
			return err
		}
	}
	var lead tokenScore
	for i, own := range scores {
		summary, count := &r.summaries[i], float64(len(own)-s.uncounted)
		mean, same := r.tally(summary, s, own)
		if sum := mean.loss + mean.baseLoss + mean.divergence; sum-sum != 0 {
			broken, head := r.Models[i].Source.Name, r.Models[i].HeadName()
			if mean.loss-mean.loss == 0 {
				broken, head = "the base", "its head"
			}
			return fmt.Errorf("the logits of %s are not finite in chunk %d: "+
				"%s or the final norm is damaged, so fetch or convert it again", broken, summary.Chunks+1, head)
		}
		if i == 0 {
			lead = mean
		}
		for sum, value := range map[*Mean]float64{
			&summary.Loss: mean.loss, &summary.BaseLoss: mean.baseLoss,
			&summary.KLD: mean.divergence, &summary.SameTop: same,
			&summary.Rise:     mean.loss - mean.baseLoss,
			&summary.LossLead: mean.loss - lead.loss, &summary.KLDLead: mean.divergence - lead.divergence,
		} {
			sum.addWeighted(value, count)
		}
		summary.Chunks, summary.Tokens = summary.Chunks+1, summary.Tokens+int(count)
	}
	return nil
}

// slice sets each model's scores for some targets of a sample, from its row first on.
func (r *run) slice(index, first int, targets []int32, scores [][]tokenScore) error {
	if q := r.sharedQueue(); q != nil {
		return r.sliceOnGPU(q, index, first, targets, scores)
	}
	vocabulary := r.models[0].Spec.Vocabulary
	r.logits = matmul.Grow(r.logits, len(targets)*vocabulary)
	if r.base != nil {
		r.baseLogits = matmul.Grow(r.baseLogits, len(r.logits))
		if err := r.base.logits(index, first, r.baseLogits); err != nil {
			return err
		}
	}
	for i, m := range r.models {
		if err := m.logits(index, first, r.logits); err != nil {
			return err
		}
		m.Pool().Run(len(targets), func(worker, row int) {
			var base []float32
			if r.base != nil {
				base = r.baseLogits[row*vocabulary:][:vocabulary]
			}
			scores[i][first+row] = r.scorers[worker].score(r.logits[row*vocabulary:][:vocabulary], base, targets[row])
		})
	}
	return nil
}

// tally takes in one sample's tokens, and returns their means.
func (r *run) tally(summary *Summary, s Sample, scores []tokenScore) (mean tokenScore, same float64) {
	const shown = 16
	var sums, counts [32]float64
	count := float64(len(scores) - s.uncounted)
	for row, t := range scores {
		position := int(s.Scored[row])
		sums[bits.Len(uint(position))] += t.divergence
		counts[bits.Len(uint(position))]++
		if row < s.uncounted {
			continue
		}
		mean.loss += t.loss
		mean.baseLoss += t.baseLoss
		mean.divergence += t.divergence
		if t.sameTop {
			same++
		}
		summary.divergences.add(t.divergence)
		summary.MaxKLD = max(summary.MaxKLD, t.divergence)
		place, _ := slices.BinarySearchFunc(summary.Worst, t.divergence, func(m Moved, v float64) int {
			return cmp.Compare(v, m.KLD)
		})
		if place < r.Worst {
			moved := Moved{
				t.divergence, summary.Chunks + 1, s.Tokens[max(0, position+1-shown) : position+1],
				s.Tokens[position+1], int32(t.top), int32(t.baseTop),
			}
			summary.Worst = slices.Insert(summary.Worst, place, moved)[:min(r.Worst, len(summary.Worst)+1)]
		}
	}
	for i := 0; r.ByPosition && i < len(sums) && counts[i] > 0; i++ {
		if i == len(summary.Positions) {
			summary.Positions = append(summary.Positions, Mean{})
		}
		summary.Positions[i].addWeighted(sums[i]/counts[i], counts[i])
	}
	mean = tokenScore{loss: mean.loss / count, baseLoss: mean.baseLoss / count, divergence: mean.divergence / count}
	return mean, same / count
}
