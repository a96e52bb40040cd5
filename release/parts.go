package release

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/importance"
	"github.com/zenlm/zq/internal/language"
	"github.com/zenlm/zq/internal/mix"
	"github.com/zenlm/zq/internal/pyjson"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// record is one type's, in the manifest and among the work.
type record struct {
	Type  string `json:"type"`
	Files []File `json:"files"`
	// Made and Evaluated are digests of all that the files, and their figures, depend on.
	Made       string        `json:"made_from"`
	Evaluated  string        `json:"evaluated_with"`
	Plan       quantize.Plan `json:"plan"`
	Evaluation eval.Result   `json:"evaluation"`
}

func (r *record) passed() bool { return r.Evaluation.Verdict == "pass" }

// part is a type whose files exist.
type part struct {
	record
	paths  []string
	reused bool
}

func (r *run) recordPath(name string) string { return filepath.Join(r.work, name+".json") }

func (r *run) matrixPath() string { return filepath.Join(r.work, r.Name+".imatrix.gguf") }

// calibrate makes the shards that are missing, and adds them up. The sum depends on their number.
func (r *run) calibrate(ctx context.Context) error {
	lang, err := language.Load(r.source.Meta)
	if err != nil {
		return err
	}
	parts := make([]*importance.Matrix, r.Shards)
	for i := range parts {
		path := r.shardPath(i + 1)
		if parts[i], err = importance.Read(path); err != nil || parts[i].Vocabulary != lang.Fingerprint() || filepath.Base(strings.Join(parts[i].Datasets, "")) != r.manifest.Calibration.Name {
			o := imatrix.Options{Settings: r.Settings, Model: r.Model, Text: r.Calibration, Chunks: r.Chunks, Shard: i + 1, Shards: r.Shards, Output: path}
			if o.Progress = withoutNotes(r.Progress); r.Shards > 1 {
				r.Progress.Notef("calibrating shard %d of %d", i+1, r.Shards)
			}
			if _, err = imatrix.Run(ctx, o); err == nil {
				parts[i], err = importance.Read(path)
			}
			if err != nil {
				return err
			}
		}
		parts[i].Datasets = []string{r.manifest.Calibration.Name}
	}
	whole, err := importance.Merge(parts, r.Progress)
	if err != nil {
		return err
	}
	if err := whole.WriteGGUF(r.matrixPath()); err != nil {
		return err
	}
	file, err := describeFile(r.matrixPath())
	r.matrix = file.SHA256
	return err
}

func withoutNotes(progress job.Progress) job.Progress {
	return func(e job.Event) {
		if progress != nil && (e.Warning || e.Message == "") {
			progress(e)
		}
	}
}

func (r *run) quantization(m mix.Mix) quantize.Options {
	return quantize.Options{
		Settings: r.Settings, Model: r.Model, Type: m.Name, Method: r.Method, Imatrix: r.matrixPath(), ShardBytes: r.ShardBytes, NoEval: true,
		Output: filepath.Join(r.work, r.Name+"-"+m.Name+".gguf"), SharedWork: filepath.Join(r.work, "measurements"),
	}
}

// find returns the paths of some files if all are whole: among the work, or in the folder.
func (r *run) find(files []File) (paths []string) {
	for _, wanted := range files {
		for _, folder := range []string{r.work, r.Folder} {
			if file, _ := describeFile(filepath.Join(folder, filepath.Base(wanted.Name))); file == wanted {
				paths = append(paths, filepath.Join(folder, wanted.Name))
				break
			}
		}
	}
	if len(paths) < len(files) {
		return nil
	}
	return paths
}

// make returns a type's files, which it makes unless they are there and up to date.
func (r *run) make(ctx context.Context, m mix.Mix) (*part, error) {
	p, key := &part{reused: true}, digest(r.manifest.inputs, r.matrix, r.Name, m.Name, r.Method, r.ShardBytes)
	if pyjson.ReadFile(r.recordPath(m.Name), &p.record) != nil { // the work may have been cleared away
		if old, _ := readManifest(filepath.Join(r.Folder, manifestName)); old != nil {
			if i := slices.IndexFunc(old.Quants, func(q *record) bool { return q != nil && q.Made == key }); i >= 0 {
				p.record = *old.Quants[i]
			}
		}
	}
	if p.Made == key {
		if p.paths = r.find(p.Files); p.paths != nil {
			return p, p.moveTo(filepath.Dir(p.paths[0]))
		}
	}
	r.Progress.Notef("making %s", m.Name)
	result, err := quantize.Run(ctx, r.quantization(m))
	if err != nil {
		return nil, err
	}
	p = &part{record: record{Type: m.Name, Made: key, Plan: result.Plan}, paths: []string{result.Output}}
	for shard := 2; shard <= result.Shards; shard++ {
		p.paths = append(p.paths, fmt.Sprintf("%s-%05d-of-%05d.gguf", strings.TrimSuffix(r.quantization(m).Output, ".gguf"), shard, result.Shards))
	}
	for _, path := range p.paths {
		file, err := describeFile(path)
		if p.Files = append(p.Files, file); err != nil {
			return nil, err
		}
	}
	p.Plan.Model, p.Plan.Importance = r.manifest.Source.Name, r.withoutPaths(p.Plan.Importance)
	for i, note := range p.Plan.Notes {
		p.Plan.Notes[i] = r.withoutPaths(note)
	}
	return p, writeJSON(r.recordPath(m.Name), p.record)
}

// moveTo brings the files into one folder, the first last, since a reader begins with that.
func (p *part) moveTo(folder string) error {
	for i, path := range slices.Backward(p.paths) {
		if p.paths[i] = filepath.Join(folder, p.Files[i].Name); path != p.paths[i] {
			if err := os.Rename(path, p.paths[i]); err != nil {
				return fmt.Errorf("%w: the release and its work must be on one file system, so name a folder within a mount, not the mount", err)
			}
		}
	}
	return nil
}

// withoutPaths leaves only the names of the files in a text.
func (r *run) withoutPaths(text string) string {
	e := r.Evaluation
	swaps := []string{r.work + string(filepath.Separator), "", filepath.Join(r.Folder, r.Name), r.Name}
	for _, path := range slices.Concat(e.Texts, e.Tasks, e.Rivals, []string{e.Text, e.ToolCalls}) {
		if path != "" {
			swaps = append(swaps, path, filepath.Base(path))
		}
	}
	return strings.NewReplacer(swaps...).Replace(text)
}
