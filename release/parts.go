package release

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/imatrix"
	"github.com/zenlm/zq/internal/base/outputs"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize"
)

// record describes one recipe's files and figures. It is stored in the manifest and in the work folder.
type record struct {
	Type  string `json:"type"`
	Files []File `json:"files"`
	// Made and Evaluated are digests of all that the files, and their figures, depend on. Asked is
	// Made without the importance matrix.
	Asked      string        `json:"asked_for,omitempty"`
	Made       string        `json:"made_from"`
	Evaluated  string        `json:"evaluated_with"`
	Plan       quantize.Plan `json:"plan"`
	Evaluation eval.Result   `json:"evaluation"`
}

func (r *record) passed() bool { return r.Evaluation.Verdict == "pass" }

// part is a type whose files exist.
type part struct {
	record
	folder string
	reused bool
	gates  Gates
}

func (p *part) paths() (paths []string) {
	for _, file := range p.Files {
		paths = append(paths, filepath.Join(p.folder, file.Name))
	}
	return paths
}

func (r *run) recordPath(name string) string { return filepath.Join(r.work, name+".json") }

func (r *run) matrixName() string { return r.Name + ".imatrix.gguf" }

// matrixPath is that of the importance matrix, whoever made it, or "" if there is none.
func (r *run) matrixPath() string {
	if !r.computesMatrix() {
		return r.Imatrix
	}
	return filepath.Join(r.work, r.matrixName())
}

func (r *run) shardPath(shard int) string {
	return filepath.Join(r.work, fmt.Sprintf("imatrix-%d-of-%d.gguf", shard, r.Shards))
}

// readShard returns nil unless the shard is there, and was computed from this run's model and text.
func (r *run) readShard(shard int) *imatrixfile.Matrix {
	m, err := imatrixfile.Read(r.shardPath(shard))
	if err != nil || m.Identity != r.identity.OfShard(0, r.Chunks, shard, r.Shards) {
		return nil
	}
	m.Datasets = []string{r.manifest.Calibration.Name}
	return m
}

func (r *run) makeShard(ctx context.Context, shard int) (*imatrixfile.Matrix, error) {
	if r.Shards > 1 {
		r.Progress.Notef("calibrating shard %d of %d", shard, r.Shards)
	}
	o := imatrix.Options{
		Settings: r.Settings, Model: r.Model, Text: r.Calibration, Chunks: r.Chunks,
		Shard: shard, Shards: r.Shards, Output: r.shardPath(shard),
	}
	o.Progress = withoutNotes(r.tracker.For(""))
	if _, err := imatrix.Run(ctx, o); err != nil {
		return nil, err
	}
	if m := r.readShard(shard); m != nil {
		return m, nil
	}
	replaced := fmt.Errorf("another run has replaced %s: stop its workers, and start again", o.Output)
	return nil, cmp.Or(r.inputs.Check(), replaced)
}

// calibrate makes the shards that are missing, and adds them up. The sum depends on their number.
func (r *run) calibrate(ctx context.Context) (err error) {
	if !r.computesMatrix() {
		return nil
	}
	parts := make([]*imatrixfile.Matrix, r.Shards)
	for i := range parts {
		parts[i] = r.readShard(i + 1)
		if parts[i] != nil {
			continue
		}
		parts[i], err = r.makeShard(ctx, i+1)
		if err != nil {
			return err
		}
	}
	whole, err := imatrixfile.Merge(parts, r.Progress)
	if err != nil {
		return err
	}
	if err := outputs.Distinct(ctx, outputs.Main(r.matrixPath())...); err != nil {
		return err
	}
	if err := whole.WriteGGUF(r.matrixPath()); err != nil {
		return err
	}
	file, err := r.checksums.of(r.matrixPath())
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

// places are the folders in which a recipe's files may lie.
func (r *run) places() []string { return append([]string{r.Folder, r.work}, r.shelves()...) }

// find returns the folder that has all of some files unchanged, or "" if none has.
func (r *run) find(files []File) string {
	for _, folder := range r.places() {
		unusable := func(file File) bool {
			path := filepath.Join(folder, file.Name)
			return filepath.Base(path) != file.Name || !r.checksums.matches(path, file) || r.isInput(path)
		}
		if len(files) > 0 && !slices.ContainsFunc(files, unusable) {
			return folder
		}
	}
	return ""
}

// readRecord returns what is known of a type: from the work, or if that has been cleared away, from the folder.
func (r *run) readRecord(name string) (own record) {
	if pyjson.ReadFile(r.recordPath(name), &own) == nil {
		return own
	}
	if old, _ := readManifest(filepath.Join(r.Folder, manifestName)); old != nil { // findHoldings has read it
		for _, quant := range old.Quants {
			if quant != nil && quant.Type == name {
				return *quant
			}
		}
	}
	return record{}
}

// make returns a type's files, which it makes unless they are there and up to date.
func (r *run) make(ctx context.Context, own *recipe) (*part, error) {
	asked, err := r.askedOf(own)
	if err != nil {
		return nil, err
	}
	key, earlier := digest(asked, r.matrix), r.readRecord(own.Name)
	if earlier.Made == key {
		if folder := r.find(earlier.Files); folder != "" {
			return &part{record: earlier, folder: folder, reused: true}, nil
		}
	}
	if err := r.makeWay(ctx, own.Recipe, earlier.Files); err != nil {
		return nil, err
	}
	r.Progress.Notef("making %s", own.Name)
	o := r.quantization(own.Recipe)
	o.Progress = r.tracker.For(own.Name)
	result, err := quantize.Run(ctx, o)
	if err != nil {
		return nil, err
	}
	p := &part{record: record{Type: own.Name, Asked: asked, Made: key, Plan: result.Plan}, folder: r.work}
	for shard := 1; shard <= result.Shards; shard++ {
		path := result.Output
		if shard > 1 {
			stem := strings.TrimSuffix(o.Output, ".gguf")
			path = fmt.Sprintf("%s-%05d-of-%05d.gguf", stem, shard, result.Shards)
		}
		file, err := r.checksums.of(path)
		if err != nil {
			return nil, err
		}
		p.Files = append(p.Files, file)
	}
	p.Plan.Model, p.Plan.Importance = r.manifest.Source.Name, r.withoutPaths(p.Plan.Importance)
	for i, note := range p.Plan.Notes {
		p.Plan.Notes[i] = r.withoutPaths(note)
	}
	return p, r.saveRecord(p)
}

// saveRecord comes after work that has opened the inputs again, so it first sees that they are still the same.
func (r *run) saveRecord(p *part) error {
	if err := r.inputs.Check(); err != nil {
		return err
	}
	return writeJSON(r.recordPath(p.Type), p.record)
}

// withoutPaths leaves only the names of the files in a text.
func (r *run) withoutPaths(text string) string {
	e := r.Evaluation
	swaps := []string{r.work + string(filepath.Separator), "", filepath.Join(r.Folder, r.Name), r.Name}
	for _, shelf := range r.shelves() { // they go before the work, which they are in
		swaps = slices.Insert(swaps, 0, shelf+string(filepath.Separator), "")
	}
	single := []string{e.Text, e.ToolCalls, r.Imatrix, r.Calibration}
	for _, path := range slices.Concat(e.Texts, e.Tasks, e.Rivals, single) {
		if path != "" {
			swaps = append(swaps, path, filepath.Base(path))
		}
	}
	return strings.NewReplacer(swaps...).Replace(text)
}
