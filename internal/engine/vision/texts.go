package vision

import (
	"context"
	"crypto/sha256"
	"fmt"

	"github.com/zenlm/zq/internal/model/picture"
	"github.com/zenlm/zq/internal/model/softtoken"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/text/chat"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// ForTexts returns what reads a data set's images for a language model of some width, or nil if that has no tower.
// It holds them all, with their rows.
func ForTexts(ctx context.Context, model *source.Model, width int, settings job.Settings) corpus.See {
	if !model.HasTower() {
		return nil
	}
	e := NewEncoder(model, width, false, settings)
	e.all = map[*softtoken.Image]bool{}
	return func(files []*picture.File) (*chat.Images, error) {
		seen, err := e.See(ctx, files)
		if err != nil {
			return nil, err
		}
		return &seen.Images, nil
	}
}

// Digest covers all that the images of some texts add to what a model computes from them. It is "" if they add nothing.
func Digest(ctx context.Context, model *source.Model, settings job.Settings, texts ...string) (string, error) {
	digest, images := sha256.New(), 0
	for _, text := range texts {
		if text == "" || !model.HasTower() {
			continue
		}
		err := corpus.Images(text, func(file *picture.File) error {
			images++
			digest.Write(file.Data)
			return ctx.Err()
		})
		if err != nil {
			return "", err
		}
	}
	if images == 0 {
		return "", nil
	}
	tower, err := model.Tower(ctx)
	if err != nil {
		return "", err
	}
	fingerprint, err := tower.Fingerprint(ctx, settings.Threads)
	digest.Write(fmt.Appendln(nil, fingerprint, settings.ImageMaxTokens))
	return fmt.Sprintf("%x", digest.Sum(nil)), err
}
