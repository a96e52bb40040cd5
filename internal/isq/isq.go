// Package isq quantizes a model as it is opened, and keeps the result beside the downloads.
// It imports quantize and the packages below that.
package isq

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"github.com/zenlm/zq/internal/block"
	"github.com/zenlm/zq/internal/hub"
	"github.com/zenlm/zq/internal/mix"
	"github.com/zenlm/zq/internal/source"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// Open opens a model, in the named mix if there is one and the model is in floats.
func Open(ctx context.Context, ref, mixName string, s job.Settings) (*source.Model, error) {
	if mixName == "" {
		return source.Open(ctx, ref, source.Options{Settings: s})
	}
	named, err := mix.Parse(mixName)
	if err != nil {
		return nil, err
	}
	src, err := source.Open(ctx, ref, source.Options{Settings: s})
	if err != nil || !block.IsFloat(src.MainType()) {
		return src, err
	}
	defer func() { _ = src.Close() }() // it was only read
	folder, err := hub.Folder(s.Hub)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(folder, "zq-isq", fmt.Sprintf("%s-%s-%s.gguf", src.Name, stampOf(src, s), named.Name))
	if kept, err := source.Open(ctx, path, source.Options{}); err == nil {
		return kept, nil
	}
	s.Progress.Notef("quantizing %s to %s, which is kept as %s", src.Name, named.Name, path)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, fmt.Errorf("--isq cannot keep its result: %w: name another --cache-dir", err)
	}
	_, err = quantize.Run(ctx, quantize.Options{
		Settings: s, Model: ref, Output: path, Type: named.Name, Method: "rtn", NoCalibration: !named.NeedsImportance, NoEval: true,
	})
	if err != nil {
		return nil, err
	}
	return source.Open(ctx, path, source.Options{})
}

// stampOf changes with any file of the model, without reading them.
func stampOf(src *source.Model, s job.Settings) string {
	digest := sha256.New()
	_, _ = fmt.Fprintln(digest, s.Adapters, s.TokenizerPre) // a hash cannot fail
	for _, path := range src.Paths {
		if info, err := os.Stat(path); err == nil {
			whole, _ := filepath.Abs(path)
			_, _ = fmt.Fprintln(digest, whole, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%x", digest.Sum(nil)[:8])
}
