package release

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/measure/forecast"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/text/corpus"
)

// findFolders follows links, so that all names of a folder lead to one lock and one store of work.
func (r *run) findFolders() (err error) {
	if info, err := os.Stat(r.Folder); err == nil && !info.IsDir() {
		return fmt.Errorf("%s is a file: name a folder", r.Folder)
	}
	r.dir, err = filepath.Abs(r.Folder)
	if err != nil {
		return err
	}
	if target, err := filepath.EvalSymlinks(r.dir); err == nil {
		r.dir = target
	}
	r.work = r.dir + ".zq-work"
	return nil
}

// declareInputs finds all that the run reads, and fixes a hub id's revision.
func (r *run) declareInputs(ctx context.Context) (_ context.Context, err error) {
	quiet := r.Settings
	quiet.Progress = nil
	r.origin, err = source.OriginOf(ctx, r.Model, source.Options{Settings: quiet})
	if err != nil {
		return ctx, err
	}
	if r.origin.Repository != "" {
		r.Model = r.origin.Repository + "@" + r.origin.Revision
		r.Evaluation.Base = r.Model
	}
	if sameFile(r.source.Folder, r.dir) {
		return ctx, fmt.Errorf("%s is the model's own folder: choose another", r.Folder)
	}
	e := r.Evaluation
	texts := corpus.Inputs(slices.Concat(e.Texts, e.Tasks, []string{e.Text, e.ToolCalls, r.Calibration})...)
	for _, path := range texts {
		if err := corpus.CheckOrdinary(path); err != nil {
			return ctx, err
		}
	}
	named, plans := []string{r.Imatrix, r.CardTemplate}, []outputs.Output{}
	for i, own := range r.recipes {
		for _, path := range filesOf(&own.Quantization) {
			named = append(named, *path)
		}
		flag := fmt.Sprint("--save-plan of recipe ", i+1)
		plans = append(plans, outputs.Output{Flag: flag, Path: own.Quantization.SavePlan})
	}
	named = slices.DeleteFunc(named, func(path string) bool { return path == "" })
	paths := slices.Concat(r.source.Inputs(), texts, named)
	for _, rival := range e.Rivals {
		m, err := source.Open(ctx, rival, source.Options{Settings: e.Settings, HeadersOnly: true})
		if err != nil {
			return ctx, fmt.Errorf("--rival: %w", err)
		}
		paths = append(paths, m.Inputs()...)
		_ = m.Close() // it was only read
	}
	r.inputs, err = filestamp.Take(paths...)
	if err != nil {
		return ctx, err
	}
	if err := outputs.Distinct(ctx, outputs.Output{Flag: "-o", Path: r.work, Work: true}); err != nil {
		return ctx, err
	}
	return outputs.Declare(ctx, paths, plans...)
}

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

func (r *run) isInput(path string) bool {
	stamp, err := filestamp.Of(path)
	for _, input := range r.inputs {
		if err == nil && input.SameFile(stamp) {
			return true
		}
	}
	return false
}

// lock keeps other runs out. Workers share the release, and each has its own type to itself.
func (r *run) lock() (unlock func(), err error) {
	if err := os.MkdirAll(r.work, 0o755); err != nil {
		return nil, err
	}
	whole, err := outputs.Lock(filepath.Join(r.work, "lock"), r.Only != "", r.Progress)
	if err != nil {
		return nil, explainLock(r.Folder, err)
	}
	if r.Only == "" {
		return func() { _ = whole.Close() }, nil
	}
	own, err := outputs.Lock(filepath.Join(r.work, r.Only+".lock"), false, r.Progress)
	if err != nil {
		_ = whole.Close()
		return nil, explainLock(r.Only+" of "+r.Folder, err)
	}
	return func() { _ = errors.Join(own.Close(), whole.Close()) }, nil
}

func explainLock(what string, err error) error {
	if errors.Is(err, outputs.ErrBusy) {
		return fmt.Errorf("%s cannot be released, since %w: wait for that to end, or choose another folder", what, err)
	}
	return err
}

// prepare checks the folders and the room, and fixes the inputs. A worker must find them fixed as it has them.
func (r *run) prepare(ctx context.Context) (err error) {
	if r.Only == "" {
		if err := r.tidy(); err != nil {
			return err
		}
	}
	if err := r.checkFolder(ctx); err != nil {
		return err
	}
	r.manifest.Version = manifestVersion
	r.manifest.inputs, err = r.findInputs(ctx)
	if err != nil {
		return err
	}
	path, own := filepath.Join(r.work, manifestName), r.manifest.inputs
	earlier, err := readManifest(path)
	switch {
	case err != nil:
		return err
	case earlier == nil:
	case earlier.Kernels != own.Kernels && !r.Prepare:
		return fmt.Errorf("this machine's kernels are %s, and the release in %s was begun with %s, "+
			"which give other bytes: use such a machine or --kernels, or start afresh with --prepare",
			own.Kernels, r.work, earlier.Kernels)
	case earlier.inputs != own && r.Only != "":
		return fmt.Errorf("the model, the calibration, --shards or zq's version is not that in %s: "+
			"give a worker the options of --prepare", path)
	case earlier.inputs != own:
		if err := r.clearWork(); err != nil {
			return err
		}
	}
	if err := r.checkRoom(ctx); err != nil {
		return err
	}
	return writeJSON(path, r.manifest)
}

// scratchName matches the work that is of use only with the inputs that it was done for.
var scratchName = regexp.MustCompile(
	`^(imatrix-\d+-of-\d+\.gguf|base-[0-9a-f]{16}\.gguf|measurements|.*\.gguf\.zq-work)$`)

// clearWork removes what earlier inputs have left. It spares the shelves, and all that zq did not write.
func (r *run) clearWork() error {
	entries, err := os.ReadDir(r.work)
	if err != nil {
		return err
	}
	var stale []string
	for _, entry := range entries {
		if scratchName.MatchString(entry.Name()) {
			stale = append(stale, entry.Name())
		}
		var own record
		name, isJSON := strings.CutSuffix(entry.Name(), ".json")
		if !isJSON || pyjson.ReadFile(r.recordPath(name), &own) != nil || own.Type != name || own.Made == "" {
			continue
		}
		for _, file := range own.Files {
			if r.checksums.matches(filepath.Join(r.work, file.Name), file) {
				stale = append(stale, file.Name)
			}
		}
		stale = append(stale, entry.Name())
	}
	for _, name := range stale {
		if path := filepath.Join(r.work, name); !r.isInput(path) {
			if err := os.RemoveAll(path); err != nil {
				return err
			}
		}
	}
	return nil
}

// makeWay clears the names that a type will be written under. Only the files of its last record are deleted.
func (r *run) makeWay(ctx context.Context, own Recipe, recorded []File) error {
	for _, name := range r.filesOfRecipe(r.work, own) {
		path := filepath.Join(r.work, name)
		if err := outputs.Distinct(ctx, outputs.Main(path)...); err != nil {
			return err
		}
		remove := r.shelve
		if slices.ContainsFunc(recorded, func(file File) bool { return r.checksums.matches(path, file) }) {
			remove = os.Remove
		}
		if err := remove(path); err != nil {
			return err
		}
	}
	return nil
}

// shelfPath is a folder for files that are in the way, and that zq never deletes. The first
// is "earlier", and a name that is taken there goes to "earlier-2" and so on.
func (r *run) shelfPath(number int) string {
	if number == 1 {
		return filepath.Join(r.work, "earlier")
	}
	return filepath.Join(r.work, "earlier-"+strconv.Itoa(number))
}

func (r *run) shelves() (folders []string) {
	for number := 1; ; number++ {
		if _, err := os.Stat(r.shelfPath(number)); err != nil {
			return folders
		}
		folders = append(folders, r.shelfPath(number))
	}
}

// freeShelf returns an unused path for a file.
func (r *run) freeShelf(name string) (string, error) {
	for number := 1; ; number++ {
		path := filepath.Join(r.shelfPath(number), name)
		_, err := os.Lstat(path)
		if errors.Is(err, fs.ErrNotExist) {
			return path, os.MkdirAll(r.shelfPath(number), 0o755)
		}
		if err != nil {
			return "", err
		}
	}
}

func (r *run) shelve(path string) error {
	target, err := r.freeShelf(filepath.Base(path))
	if err != nil {
		return err
	}
	r.Progress.Notef("%s is in the way, and moves to %s", path, target)
	return os.Rename(path, target)
}

// checkRoom plans the rest of the job, and sees that the disk has room for it.
func (r *run) checkRoom(ctx context.Context) error {
	if err := r.planRecipes(ctx); err != nil {
		return err
	}
	estimate, err := r.estimate()
	if err != nil {
		return err
	}
	r.tracker = forecast.Track(estimate, r.Progress)
	return atomicfile.Check(estimate.OutputBytes+estimate.ScratchBytes, filepath.Join(r.work, r.Name+".gguf"))
}
