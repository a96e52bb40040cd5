package eval

import (
	"context"
	"fmt"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/kld"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/text/corpus"
)

const (
	crossChunks = 4
	floatLimit  = 2e-3
	// A quantized model's activations are rounded, and the least change in a sum can flip a rounding. So its limit
	// rises by noiseFactor times the distance of zq's engine from itself with another type of KV cache.
	noiseFactor = 4
)

// CrossCheck is how far llama.cpp is from zq's engine on one file, on the start of the built-in text.
type CrossCheck struct {
	Model string `json:"model"`
	// Figure is "KL divergence", "cosine distance" or "score error".
	Figure string  `json:"figure"`
	Value  float64 `json:"value"`
	Limit  float64 `json:"limit"`
}

func (r *evaluation) crossCheck(ctx context.Context) error {
	for i := 0; r.CrossCheck && i < len(r.models); i++ {
		if r.isRival(r.names[i]) {
			continue
		}
		c, err := r.compareEngines(ctx, r.models[i].Source)
		if err != nil {
			return fmt.Errorf("%s cannot be cross-checked: %w", r.names[i], err)
		}
		finding := Finding{Model: r.names[i], Name: "the engines agree"}
		c.Model = r.names[i]
		if !(c.Value <= c.Limit) {
			finding.Problem = fmt.Sprintf("%s fails --cross-check: "+
				"the %s between llama.cpp and zq's engine is %.3g, above %.3g", c.Model, c.Figure, c.Value, c.Limit)
		}
		r.result.CrossChecks = append(r.result.CrossChecks, c)
		r.result.Gates = append(r.result.Gates, finding)
	}
	return nil
}

func (r *evaluation) compareEngines(ctx context.Context, src *source.Model) (c CrossCheck, err error) {
	var models []*engine.Model
	for _, name := range []string{engine.Own, engine.Llama, engine.Own} {
		settings := engine.Only(name, r.Settings)
		settings.Progress = nil
		m, err := engine.New(ctx, src, settings)
		if err != nil {
			return c, err
		}
		defer m.Close()
		m.IgnoreTokenTypes()
		models = append(models, m)
	}
	models[2].CacheType = gguf.F32
	if !models[0].Quantized() {
		models = models[:2]
	}
	text, err := kld.Open(models[0], corpus.HeldOut(), kld.Reading{MaxChunks: crossChunks})
	if err != nil {
		return c, err
	}
	defer text.Close()
	summaries, err := kld.Run(ctx, kld.Options{
		Base: models[0], Models: models[1:], Samples: text, Progress: r.Progress,
	})
	if err != nil {
		return c, err
	}
	c = distance(summaries[0])
	for _, noise := range summaries[1:] {
		c.Limit += noiseFactor * distance(noise).Value
	}
	return c, nil
}

func distance(s kld.Summary) CrossCheck {
	switch p := s.Pooled; {
	case p == nil:
		return CrossCheck{Figure: "KL divergence", Value: s.KLD.Value, Limit: floatLimit}
	case p.Ranks:
		return CrossCheck{Figure: "score error", Value: p.ScoreError.Value, Limit: 10 * floatLimit}
	}
	return CrossCheck{Figure: "cosine distance", Value: 1 - s.Pooled.Cosine.Value, Limit: floatLimit}
}
