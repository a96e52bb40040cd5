// Package score measures a model's perplexity on a text, and its KL divergence
// from a base, by llama-perplexity's protocol: the second half of each chunk is
// predicted. Both models run side by side, so no logits are stored. It imports
// engine, corpus and language.
package score

import (
	"context"
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/corpus"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/language"
	"github.com/zenlm/zq/internal/matrix"
	"github.com/zenlm/zq/internal/model"
	"github.com/zenlm/zq/internal/tokenizer"
	"github.com/zenlm/zq/internal/usage"
	"github.com/zenlm/zq/job"
)

// MinContext is the shortest chunk in which a token is scored.
const MinContext = 3

// sliceTokens bounds the logits held at once, whatever the context.
const sliceTokens = 96

// Options says what to measure.
type Options struct {
	Model, Base *engine.Model // Base may be nil
	Text        corpus.Text
	Context     int // 0 is the default
	MaxChunks   int // 0 is all
	Progress    job.Progress
}

// Summary is the measurements. Those that need a base are 0 without one.
type Summary struct {
	Context, Chunks, Tokens      int
	Loss, BaseLoss, KLD, SameTop Mean
	KLD99, MaxKLD                float64
	// Pooled stands in place of the rest for a model that embeds or ranks.
	Pooled *Pooled
}

type run struct {
	Options
	Summary
	divergences        histogram
	logits, baseLogits []float32
	scorers            []scorer
}

// Run measures.
func Run(ctx context.Context, o Options) (Summary, error) {
	r := &run{Options: o, divergences: histogram{}, scorers: make([]scorer, o.Model.Pool().Threads())}
	o.choosePrecision()
	text, err := r.open()
	if err != nil {
		return Summary{}, err
	}
	defer func() { _ = text.Close() }() // it was only read

	// Scoring a chunk counts as one step, like taking it through a block.
	perChunk, done := o.Model.Spec.Layers+1, int64(0)
	if o.Base != nil {
		perChunk += o.Base.Spec.Layers
	}
	sweep := engine.SweepOptions{From: r.Summary.Context / 2, Step: func() error {
		done++
		o.Progress.Steps("evaluating", done, int64(perChunk*text.Chunks()))
		return ctx.Err()
	}}
	group := r.group
	if o.Model.HeadName() == "" {
		r.Pooled, sweep.From, group = &Pooled{Ranks: o.Model.Spec.Pooling == model.Rank, LeastCosine: 1}, 0, r.pooledGroup
	}
	for {
		chunks, err := text.Next(engine.SweepChunks(r.Summary.Context))
		if err != nil {
			return Summary{}, err
		}
		if len(chunks) == 0 {
			r.KLD99 = r.divergences.quantile(0.99, r.Tokens)
			if r.Pooled != nil {
				r.Pooled.finish()
			}
			return r.Summary, nil
		}
		if err := group(ctx, chunks, sweep); err != nil {
			return Summary{}, err
		}
	}
}

// choosePrecision lets bfloat16 weights take bfloat16 inputs, which is twice as fast,
// unless two float models are compared: the rounding could be all that is measured.
func (o Options) choosePrecision() {
	brevity := engine.AsStored
	if o.Base != nil {
		if !o.Model.Quantized() && !o.Base.Quantized() {
			brevity = engine.Exact
		}
		o.Base.Brief = brevity
	}
	o.Model.Brief = brevity
}

// open checks that the models can be compared, and opens the text.
func (r *run) open() (*corpus.Reader, error) {
	lang, err := language.Load(r.Model.Source.Meta)
	if err != nil {
		return nil, err
	}
	length, err := r.Model.ChunkLength(r.Options.Context, r.Progress)
	if err != nil {
		return nil, err
	}
	if length < MinContext {
		return nil, fmt.Errorf("a context of %d tokens leaves none to score: use --ctx %d or more", length, MinContext)
	}
	r.Summary.Context = length
	switch m, base := r.Model, r.Base; {
	case base == nil && m.HeadName() == "":
		return nil, usage.Errorf("%s embeds or ranks texts, so it has no perplexity: give --base, the model to compare it with", m.Source.Name)
	case base != nil && (m.Spec.Pooling != base.Spec.Pooling || m.HeadName() == "" && m.Spec.Width != base.Spec.Width):
		return nil, fmt.Errorf("%s and its base %s do not give the same kind of result: give the model that it was made from as --base", m.Source.Name, base.Source.Name)
	}
	if r.Base != nil {
		base, err := tokenizer.Load(r.Base.Source.Meta)
		if err != nil {
			return nil, err
		}
		err = tokenizer.SameVocabulary(lang.Tokenizer, base)
		if rows, baseRows := r.Model.Spec.Vocabulary, r.Base.Spec.Vocabulary; err == nil && rows != baseRows {
			err = fmt.Errorf("they predict %d and %d tokens", rows, baseRows)
		}
		if err != nil {
			return nil, fmt.Errorf("%s and its base %s have different vocabularies, so give the model that it was made from as --base: %w", r.Model.Source.Name, r.Base.Source.Name, err)
		}
	}
	return lang.Chunks(r.Text, length, r.MaxChunks, r.Progress)
}

func (r *run) group(ctx context.Context, chunks [][]int32, sweep engine.SweepOptions) error {
	states, err := r.Model.Sweep(ctx, chunks, sweep)
	if err != nil {
		return err
	}
	baseStates := make([][]float32, len(chunks))
	if r.Base != nil {
		if baseStates, err = r.Base.Sweep(ctx, chunks, sweep); err != nil {
			return err
		}
	}
	for i, tokens := range chunks {
		if err := r.chunk(ctx, states[i], baseStates[i], tokens[sweep.From+1:]); err != nil {
			return err
		}
		if err := sweep.Step(); err != nil {
			return err
		}
	}
	return nil
}

// chunk scores the states that predict targets.
func (r *run) chunk(ctx context.Context, states, baseStates []float32, targets []int32) error {
	var loss, baseLoss, divergence, sameTop float64
	for first := 0; first < len(targets); first += sliceTokens {
		if err := ctx.Err(); err != nil {
			return err
		}
		scores, err := r.slice(states, baseStates, first, targets[first:min(len(targets), first+sliceTokens)])
		if err != nil {
			return err
		}
		for _, s := range scores {
			loss, baseLoss, divergence = loss+s.loss, baseLoss+s.baseLoss, divergence+s.divergence
			if s.sameTop {
				sameTop++
			}
			r.divergences.add(s.divergence)
			r.MaxKLD = max(r.MaxKLD, s.divergence)
		}
	}
	if sum := loss + baseLoss + divergence; math.IsNaN(sum) || math.IsInf(sum, 0) {
		broken := r.Model
		if loss-loss == 0 {
			broken = r.Base
		}
		return fmt.Errorf("the logits of %s are not finite in chunk %d: %s or the final norm is damaged, so fetch or convert it again", broken.Source.Name, r.Chunks+1, broken.HeadName())
	}
	count := float64(len(targets))
	r.Loss.add(loss / count)
	r.BaseLoss.add(baseLoss / count)
	r.KLD.add(divergence / count)
	r.SameTop.add(sameTop / count)
	r.Chunks++
	r.Tokens += len(targets)
	return nil
}

func (r *run) slice(states, baseStates []float32, first int, targets []int32) ([]tokenScore, error) {
	vocabulary := r.Model.Spec.Vocabulary
	predict := func(m *engine.Model, states []float32, logits *[]float32) error {
		*logits = matrix.Grow(*logits, len(targets)*vocabulary)
		return m.Logits(states[first*m.Spec.Width:][:len(targets)*m.Spec.Width], *logits)
	}
	if r.Base != nil {
		if err := predict(r.Base, baseStates, &r.baseLogits); err != nil {
			return nil, err
		}
	}
	if err := predict(r.Model, states, &r.logits); err != nil {
		return nil, err
	}
	scores := make([]tokenScore, len(targets))
	r.Model.Pool().Run(len(targets), func(worker, token int) {
		var base []float32
		if r.Base != nil {
			base = r.baseLogits[token*vocabulary:][:vocabulary]
		}
		scores[token] = r.scorers[worker].score(r.logits[token*vocabulary:][:vocabulary], base, targets[token])
	})
	return scores, nil
}
