package source

import (
	"context"
	"errors"
	"os"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/model/arch"
)

// ErrNotModel is Peek's error for a GGUF file that holds an importance matrix, an adapter, a delta or the like.
var ErrNotModel = errors.New("the file holds no model")

// Peek says whether a model on disk predicts, embeds or ranks. It reads only a GGUF's header or a checkpoint's config.
func Peek(ctx context.Context, path string) (arch.Pooling, error) {
	info, err := os.Stat(path)
	if err != nil {
		return 0, err
	}
	if info.IsDir() {
		return peekCheckpoint(ctx, path)
	}
	file, err := gguf.Open(path)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }() // it was only read
	meta := file.Metadata()
	// Older files have no type, and of those an image encoder is known by its architecture.
	kind, _ := meta.String("general.type")
	architecture, _ := meta.String("general.architecture")
	if kind != "" && kind != "model" ||
		architecture == "" || architecture == "clip" || architecture == "controlvector" {
		return 0, ErrNotModel
	}
	return arch.PoolingOf(meta), nil
}

func peekCheckpoint(ctx context.Context, dir string) (arch.Pooling, error) {
	f, err := listFolder(dir)
	if err != nil {
		return 0, err
	}
	conversion, _, err := readConfig(ctx, f)
	if err != nil {
		return 0, err
	}
	return conversion.Spec.Pooling, nil
}

// IsDraftFile reports whether a path is a GGUF with only an MTP head. Whoever opens it next reports any failure.
func IsDraftFile(path string) bool {
	file, err := gguf.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }() // it was only read
	return arch.IsDraftFile(file.Tensors())
}
