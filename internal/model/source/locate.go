package source

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/internal/text/tokenizer"
	"github.com/zenlm/zq/job"
)

// locate finds what a user named: a folder, or else the path of a GGUF file. It downloads one
// that is on the hub, and then returns its repository too.
func locate(ctx context.Context, ref string, o Options) (f *folder, file string, err error) {
	if err := ctx.Err(); err != nil {
		return nil, "", err
	}
	if ref == "" {
		return nil, "", errors.New("no model is named: give a GGUF file, a checkpoint folder or a hub id")
	}
	path, info, err := findOnDisk(ref, o.ModelsDir)
	switch {
	case err == nil && info.IsDir():
		f, err = listFolder(path)
		return f, "", err
	case err == nil && checkpoint.IsPickle(path) && !isGGUF(path):
		f, err = listFolder(filepath.Dir(path))
		if err != nil {
			return nil, "", err
		}
		f.weights = filepath.Base(path)
		return f, "", nil
	case err == nil:
		return nil, path, nil
	case hub.IsAddress(ref, o.Hub):
		return locateOnHub(ctx, ref, o)
	case !errors.Is(err, fs.ErrPermission) && mayBeHubID(ref, o):
		f, file, err = locateOnHub(ctx, ref, o)
		if err != nil && ctx.Err() == nil {
			err = fmt.Errorf("%s is no file or folder, and as a hub id: %w", ref, err)
		}
		return f, file, err
	case errors.Is(err, fs.ErrNotExist):
		const advice = "give a GGUF file, a checkpoint folder or a hub id such as OWNER/NAME"
		return nil, "", fmt.Errorf("model %s: %w: %s", ref, fs.ErrNotExist, advice)
	}
	return nil, "", err
}

// findOnDisk tries ref as a path, and then as a name in the folder of models, with and without .gguf.
func findOnDisk(ref, modelsDir string) (string, fs.FileInfo, error) {
	paths := []string{ref}
	if modelsDir != "" && filepath.IsLocal(ref) {
		paths = append(paths, filepath.Join(modelsDir, ref), filepath.Join(modelsDir, ref+".gguf"))
	}
	for _, path := range paths {
		info, err := os.Stat(path)
		if !errors.Is(err, fs.ErrNotExist) {
			return path, info, err
		}
	}
	return ref, nil, fs.ErrNotExist
}

// mayBeHubID is false for what is far likelier a mistyped path, whose name is then not sent anywhere:
// a GGUF file, or a name with an extension in a folder that exists.
func mayBeHubID(name string, o Options) bool {
	ref, err := hub.ParseRef(name, o.Hub)
	if err != nil || strings.EqualFold(filepath.Ext(ref.ID), ".gguf") {
		return false
	}
	info, err := os.Stat(filepath.Dir(ref.ID))
	inFolder := err == nil && info.IsDir()
	return !inFolder || name != ref.ID || strings.Contains(name, "@") || !hub.LooksLikeFile(name)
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

func locateOnHub(ctx context.Context, name string, o Options) (*folder, string, error) {
	ref, err := hub.ParseRef(name, o.Hub)
	if err != nil {
		return nil, "", err
	}
	repo, err := hub.Open(ctx, ref.ID, o.Hub, o.Progress)
	if err != nil {
		return nil, "", err
	}
	f := &folder{label: ref.ID, dir: repo.Dir(), names: repo.Files(), repo: repo}
	isCheckpoint := len(hub.Tags(f.names)) == 0 || f.has(configName) && checkpoint.HasWeights(f.names) || f.isAdapter()
	if isCheckpoint && (ref.Tag == "" || ref.Tag == hub.DefaultTag) {
		return f, "", nil
	}
	shards, err := hub.SelectGGUF(ref.ID, f.names, ref.Tag)
	if err != nil {
		return nil, "", err
	}
	return f, f.path(shards[0]), repo.Fetch(ctx, shards...)
}

// Pull downloads all that opening a hub id would, whatever the model's architecture, and
// returns the path of its folder or its GGUF file.
func Pull(ctx context.Context, ref string, o Options) (string, error) {
	f, file, err := locateOnHub(ctx, ref, o)
	if err != nil {
		return "", err
	}
	if file != "" {
		return file, f.fetch(ctx, func(name string) bool { return name == f.towerOnHub() && !o.NoMMProj })
	}
	err = f.fetch(ctx, func(name string) bool {
		return tokenizer.SourceFiles(name) || isAdapterFile(name) ||
			name == checkpoint.IndexOf(f.names) || isSettings(name) || isCard(name) ||
			name == processorName || name == imageProcessorName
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
		_, err := os.Stat(filepath.Join(path, configName))
		if err == nil || strings.EqualFold(filepath.Ext(path), ".gguf") {
			models = append(models, hub.Stored{Name: entry.Name(), Path: path, Bytes: hub.Size(path), Tags: []string{}})
		}
	}
	return append([]hub.Stored{}, models...), err
}
