package eval

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/kld"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/text/corpus"
)

const (
	// Texts overlap if they share more than overlapShare of their runs of gramTokens.
	gramTokens   = 24
	overlapShare = 0.05
	// Only so many chunks of each are compared.
	comparedChunks = 128
)

type gram [gramTokens]int32

// calibrationTokens returns what the candidates were calibrated on, as far as that is known.
func (r *evaluation) calibrationTokens(ctx context.Context) (tokens []int32, name string, err error) {
	text, known := corpus.File(r.Calibration), r.Calibration != ""
	if matrix, err := imatrixfile.Read(r.Calibration); known && err == nil {
		return matrix.Tokens[:min(len(matrix.Tokens), 512*comparedChunks)], r.Calibration, nil
	}
	for i := 0; !known && i < len(r.models); i++ {
		recorded, _ := r.models[i].Source.Meta.String("quantize.imatrix.dataset")
		text, known = corpus.Calibration(), recorded == corpus.Calibration().Name()
	}
	if !known {
		return nil, "", nil
	}
	// Conversations about images share their openings, and are too few words to compare.
	samples, err := kld.Open(r.models[0], text, kld.Reading{
		See:     r.models[0].Vision.ForTexts(ctx),
		Context: min(128, r.models[0].Spec.Context), MaxChunks: 4 * comparedChunks, ChunkChats: true,
	})
	if errors.Is(err, kld.ErrImagesInChunks) {
		return nil, "", nil
	} else if err != nil {
		return nil, "", err
	}
	defer samples.Close()
	all, err := samples.Peek(samples.Count)
	for _, s := range all {
		tokens = append(tokens, s.Tokens...)
	}
	return tokens, text.Name(), err
}

func (r *evaluation) warnOfOverlap(ctx context.Context, texts []*kld.Samples) error {
	if len(r.models) == 0 {
		return nil
	}
	tokens, name, err := r.calibrationTokens(ctx)
	seen := map[gram]bool{}
	for ; len(tokens) >= gramTokens; tokens = tokens[1:] {
		seen[gram(tokens)] = true
	}
	for i := 0; err == nil && i < len(texts); i++ {
		var shared, all float64
		var samples []kld.Sample
		if len(seen) > 0 {
			samples, err = texts[i].Peek(comparedChunks)
		}
		for _, s := range samples {
			for _, position := range s.Scored {
				all++
				if position >= gramTokens && seen[gram(s.Tokens[position-gramTokens:])] {
					shared++
				}
			}
		}
		const flatters = "so its figures flatter the model: evaluate on other text"
		if shared > overlapShare*all {
			r.Progress.Warnf("%.0f%% of %s is also in %s, %s", 100*shared/all, texts[i].Name, name, flatters)
		} else if len(seen) == 0 && slices.ContainsFunc(r.models, func(m *engine.Model) bool {
			recorded, _ := m.Source.Meta.String("quantize.imatrix.dataset")
			return filepath.Base(recorded) == filepath.Base(texts[i].Name)
		}) {
			r.Progress.Warnf("%s has the name of the text that a model was calibrated on, %s", texts[i].Name, flatters)
		}
	}
	return err
}
