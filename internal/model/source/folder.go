package source

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/zenlm/zq/internal/storage/checkpoint"
	"github.com/zenlm/zq/internal/storage/hub"
)

// folder is a checkpoint's files: on disk, or on the hub until they are fetched.
type folder struct {
	label string // what the user called it
	dir   string
	names []string  // slash-separated
	repo  *hub.Repo // nil for a folder on disk
	// within is the folder's path in the repository, with a final slash, or "".
	within string
	used   []string // paths of the files asked for so far
	// weights is the file that the user named, if they named one.
	weights string
	// trainedAs is the config's _name_or_path. missing is the bytes of the weights that are only on the hub.
	trainedAs string
	missing   atomic.Int64
}

func listFolder(dir string) (*folder, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	f := &folder{label: dir, dir: dir}
	for _, entry := range entries {
		f.names = append(f.names, entry.Name())
		// Pooling settings and extra chat templates lie one folder down. For a
		// file, or a folder that is closed to us, there is nothing to list.
		inner, _ := os.ReadDir(filepath.Join(dir, entry.Name()))
		for _, file := range inner {
			f.names = append(f.names, entry.Name()+"/"+file.Name())
		}
	}
	return f, nil
}

func (f *folder) has(name string) bool { return slices.Contains(f.names, name) }

func (f *folder) path(name string) string { return filepath.Join(f.dir, filepath.FromSlash(name)) }

// fetch makes sure that the files for which wanted is true are on disk.
func (f *folder) fetch(ctx context.Context, wanted func(name string) bool) error {
	var names []string
	for _, name := range f.names {
		if wanted(name) {
			names = append(names, name)
			f.used = append(f.used, f.path(name))
		}
	}
	if f.repo == nil || len(names) == 0 {
		return nil
	}
	return f.repo.Fetch(ctx, f.inRepo(names...)...)
}

func among(names ...string) func(string) bool {
	return func(name string) bool { return slices.Contains(names, name) }
}

// openWeights downloads the weights unless headersOnly, and reads their headers.
func (f *folder) openWeights(
	ctx context.Context, layout *checkpoint.Layout, headersOnly bool,
) (*checkpoint.Checkpoint, error) {
	if f.repo == nil {
		return layout.Open(ctx, nil)
	}
	for _, name := range layout.Files {
		if !f.has(name) {
			return nil, fmt.Errorf("%s has no file %q, though its %s names it: use a revision that is complete",
				f.label, name, layout.Index)
		}
	}
	if !headersOnly {
		if err := f.repo.Fetch(ctx, f.inRepo(layout.Files...)...); err != nil {
			return nil, err
		}
	}
	f.missing.Store(0)
	return layout.Open(ctx, func(name string) (io.ReaderAt, int64, error) {
		if f.repo.Cached(f.within + name) {
			return nil, 0, nil
		}
		remote, size, err := f.repo.ReaderAt(ctx, f.within+name)
		f.missing.Add(size)
		return remote, size, err
	})
}

// modelName is the folder's name, or for a snapshot in the hub's cache
// (models--OWNER--NAME/snapshots/COMMIT) the repository's. So a hub id and its
// snapshot give the same bytes.
func (f *folder) modelName() string {
	dir, err := filepath.Abs(f.dir)
	if err != nil {
		dir = f.dir
	}
	parent := filepath.Dir(dir)
	repo := filepath.Base(filepath.Dir(parent))
	if filepath.Base(parent) == "snapshots" && strings.HasPrefix(repo, "models--") {
		return repo[strings.LastIndex(repo, "--")+2:]
	}
	if parent == dir {
		return "model"
	}
	return strings.ToValidUTF8(filepath.Base(dir), "_")
}

// lastInner returns the path of the folder within f that has a file, or "". Of several it takes the one that a
// trainer wrote last, such as checkpoint-1000 over checkpoint-900.
func (f *folder) lastInner(file string) string {
	last := ""
	for _, name := range f.names {
		inner, base := path.Split(name)
		if base == file && cmp.Or(cmp.Compare(len(inner), len(last)), cmp.Compare(inner, last)) > 0 {
			last = inner
		}
	}
	if last == "" || f.repo != nil {
		return ""
	}
	return f.path(last)
}

// notCheckpoint explains a folder that is no whole model by what it holds instead.
func (f *folder) notCheckpoint() error {
	if f.isAdapter() {
		return fmt.Errorf("%s holds an adapter, not a whole model: give its base model, and this with --lora", f.label)
	}
	hint := "give the folder that save_pretrained wrote"
	if inner := f.lastInner(configName); inner != "" {
		hint = fmt.Sprintf("give one of those in it, such as %q", inner)
	}
	isAbsent := func(part string) bool { return !f.has(part + "/" + configName) }
	if parts := slices.DeleteFunc(slices.Clone(pipelineParts), isAbsent); len(parts) > 0 {
		hint = "take one of its parts with --subfolder: " + strings.Join(parts, ", ")
	}
	for _, name := range f.names {
		switch {
		case strings.EqualFold(path.Ext(name), ".gguf"):
			hint = fmt.Sprintf("to use a GGUF in it, give the file itself, such as %q", f.path(name))
		case strings.HasPrefix(name, "snapshots/") && f.repo == nil:
			hint = fmt.Sprintf("give one of its snapshots, such as %q", f.path(name))
		}
	}
	return fmt.Errorf("%s has no %s, so it is not a checkpoint: %s", f.label, configName, hint)
}
