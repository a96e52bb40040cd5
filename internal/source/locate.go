package source

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/zenlm/zq/internal/checkpoint"
	"github.com/zenlm/zq/internal/hub"
	"github.com/zenlm/zq/internal/tokenizer"
	"github.com/zenlm/zq/job"
)

// locate finds what a user named: a folder, or else the path of a GGUF file, which it
// downloads if it is on the hub.
func locate(ctx context.Context, ref string, o Options) (f *folder, file string, err error) {
	if err := ctx.Err(); err != nil {
		return nil, "", err
	}
	if ref == "" {
		return nil, "", errors.New("no model is named: give a GGUF file, a checkpoint folder or a hub id")
	}
	info, err := os.Stat(ref)
	for _, ending := range []string{"", ".gguf"} {
		if errors.Is(err, fs.ErrNotExist) && o.ModelsDir != "" && filepath.IsLocal(ref) {
			if info, err = os.Stat(filepath.Join(o.ModelsDir, ref+ending)); err == nil {
				ref = filepath.Join(o.ModelsDir, ref+ending)
			}
		}
	}
	id, _ := hub.CutTag(ref)
	switch {
	case err == nil && info.IsDir():
		f, err = listFolder(ref)
	case err == nil && checkpoint.IsPickle(ref) && !isGGUF(ref):
		if f, err = listFolder(filepath.Dir(ref)); err == nil {
			f.weights = filepath.Base(ref)
		}
	case err == nil:
		file = ref
	case hub.IsID(id) && !errors.Is(err, fs.ErrPermission) && !strings.EqualFold(filepath.Ext(id), ".gguf"):
		if f, file, err = locateOnHub(ctx, ref, o); err != nil && ctx.Err() == nil {
			err = fmt.Errorf("%s is no file or folder, and as a hub id: %w", ref, err)
		}
	case errors.Is(err, fs.ErrNotExist):
		err = fmt.Errorf("model %s: %w: give a GGUF file, a checkpoint folder or a hub id such as OWNER/NAME", ref, fs.ErrNotExist)
	}
	return f, file, err
}

func isGGUF(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = file.Close() }() // it was only read
	magic := make([]byte, 4)
	_, _ = file.Read(magic) // too short a file is none
	return string(magic) == "GGUF"
}

func locateOnHub(ctx context.Context, ref string, o Options) (*folder, string, error) {
	id, tag := hub.CutTag(ref)
	repo, err := hub.Open(ctx, id, o.Hub, o.Progress)
	if err != nil {
		return nil, "", err
	}
	f := &folder{label: id, dir: repo.Dir(), names: repo.Files(), repo: repo}
	if tag == "" && (len(hub.Tags(f.names)) == 0 || f.has(configName) && checkpoint.HasWeights(f.names) || f.isAdapter()) {
		return f, "", nil
	}
	shards, err := hub.SelectGGUF(id, f.names, tag)
	if err != nil {
		return nil, "", err
	}
	return nil, f.path(shards[0]), repo.Fetch(ctx, shards...)
}

// Pull downloads all that opening a hub id would, whatever the model's architecture, and
// returns the path of its folder or its GGUF file.
func Pull(ctx context.Context, ref string, o Options) (string, error) {
	f, file, err := locateOnHub(ctx, ref, o)
	if err != nil || f == nil {
		return file, err
	}
	err = f.fetch(ctx, func(name string) bool {
		return tokenizer.SourceFiles(name) || isAdapterFile(name) || name == checkpoint.IndexOf(f.names) || isSettings(name)
	})
	if err != nil || f.isAdapter() {
		return f.dir, err
	}
	layout, err := checkpoint.Locate(f.dir, f.names)
	if err != nil {
		return "", err
	}
	return f.dir, f.repo.Fetch(ctx, layout.Files...)
}

// List returns the downloaded models, and then the GGUF files and checkpoints in ModelsDir.
func List(settings job.Settings) ([]hub.Stored, error) {
	models, err := hub.List(settings.Hub)
	entries, _ := os.ReadDir(settings.ModelsDir) // it may be "", or not made yet
	for _, entry := range entries {
		path := filepath.Join(settings.ModelsDir, entry.Name())
		if _, err := os.Stat(filepath.Join(path, configName)); err == nil || strings.EqualFold(filepath.Ext(path), ".gguf") {
			models = append(models, hub.Stored{Name: entry.Name(), Path: path, Bytes: hub.Size(path), Tags: []string{}})
		}
	}
	return append([]hub.Stored{}, models...), err
}
