package calibrate

import (
	"context"
	"crypto/sha256"
	"fmt"

	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/base/version"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/vision"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/text/corpus"
	"github.com/zenlm/zq/job"
)

// MaxShards is the most parts that a calibration may be shared out in.
const MaxShards = 4096

// Identity is what a calibration's sums depend on, by content and not by name.
type Identity struct {
	Device, Kernels string
	// Weights is the model's fingerprint. Keys and Text are SHA-256 digests.
	Weights, Keys, Text string
	// Images is as from vision.Digest.
	Images string

	stamps filestamp.Set
}

// Identify reads all of a model and a text, in which "" stands for the built-in one.
func Identify(ctx context.Context, src *source.Model, text string, settings job.Settings) (id *Identity, err error) {
	id = &Identity{Keys: src.KeysDigest(), Text: corpus.Calibration().Digest()}
	id.Device, id.Kernels, err = engine.Kernels(settings)
	if err != nil {
		return nil, err
	}
	id.stamps, err = filestamp.Take(append(corpus.Inputs(text), src.Paths...)...)
	if err != nil {
		return nil, err
	}
	if text != "" {
		id.Text, err = corpus.SHA256(text)
		if err != nil {
			return nil, err
		}
	}
	id.Images, err = vision.Digest(ctx, src, settings, text)
	if err != nil {
		return nil, err
	}
	id.Weights, err = src.Fingerprint(ctx, settings.Threads)
	return id, err
}

// Unchanged returns an error if a file has changed since Identify read it. A nil Identity has no files.
func (id *Identity) Unchanged() error {
	if id == nil {
		return nil
	}
	return id.stamps.Check()
}

// OfShard returns the digest that one shard stores, or "" for a nil Identity.
func (id *Identity) OfShard(context, chunks, shard, shards int) string {
	if id == nil {
		return ""
	}
	all := fmt.Appendln(nil, version.String(), id.Kernels, id.Weights, id.Keys, id.Text+id.Images,
		context, chunks, shard, shards)
	return fmt.Sprintf("sha256:%x", sha256.Sum256(all))
}
