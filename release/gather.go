package release

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/importance"
	"github.com/zenlm/zq/internal/reports"
)

const sumsName, cardName, plotName, modelfileName, licenseFileName = "SHA256SUMS", "README.md", "quality.svg", "Modelfile", "LICENSE"

var fixedNames = []string{sumsName, cardName, plotName, modelfileName, licenseFileName}

// gather fills the folder with the files that passed. The checksums go first and come last,
// so a folder that has them is whole.
func (r *run) gather(ctx context.Context, parts []*part) (all eval.Result, err error) {
	rivals, err := r.rivals(ctx)
	if err != nil {
		return all, err
	}
	old, err := readManifest(filepath.Join(r.Folder, manifestName))
	if err = cmp.Or(err, os.MkdirAll(r.Folder, 0o755), removeIfThere(filepath.Join(r.Folder, sumsName))); err != nil {
		return all, err
	}
	var passed []*part
	for _, p := range parts {
		folder := r.work
		if p.passed() {
			folder, passed = r.Folder, append(passed, p)
			r.manifest.Quants, r.manifest.Files = append(r.manifest.Quants, &p.record), append(r.manifest.Files, p.Files...)
		} else {
			for _, file := range p.Files { // an earlier one of that name
				if filepath.Dir(p.paths[0]) == r.work {
					err = cmp.Or(err, removeIfThere(filepath.Join(r.Folder, file.Name)))
				}
			}
		}
		if err = cmp.Or(err, p.moveTo(folder)); err != nil {
			return all, err
		}
	}
	if err := cmp.Or(r.writeMatrix(), r.writeTexts(passed, rivals), r.removeStale(old)); err != nil {
		return all, err
	}
	if err := writeJSON(filepath.Join(r.Folder, manifestName), r.manifest); err != nil {
		return all, err
	}
	if err := r.list(manifestName); err != nil {
		return all, err
	}
	var sums strings.Builder
	for _, file := range r.manifest.Files {
		fmt.Fprintf(&sums, "%s  %s\n", file.SHA256, file.Name)
	}
	return joinFigures(parts, rivals), writeFile(filepath.Join(r.Folder, sumsName), []byte(sums.String()))
}

func removeIfThere(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (r *run) list(name string) error {
	file, err := describeFile(filepath.Join(r.Folder, name))
	r.manifest.Files = append(r.manifest.Files, file)
	return err
}

// removeStale deletes what an earlier release listed and this one does not, unless it has been changed since.
func (r *run) removeStale(old *manifest) (err error) {
	for _, file := range cmp.Or(old, &manifest{}).Files {
		path := filepath.Join(r.Folder, filepath.Base(file.Name))
		if !slices.ContainsFunc(r.manifest.Files, func(f File) bool { return f.Name == file.Name }) {
			if now, _ := describeFile(path); now == file {
				err = cmp.Or(err, os.Remove(path))
			}
		}
	}
	return err
}

func (r *run) writeMatrix() error {
	m, err := importance.Read(r.matrixPath())
	if err != nil {
		return err
	}
	if !r.PublishCalibration {
		m.Tokens, m.Vocabulary = nil, ""
	}
	name := filepath.Base(r.matrixPath())
	if err := m.WriteGGUF(filepath.Join(r.Folder, name)); err != nil {
		return err
	}
	return r.list(name)
}

// rivals returns the figures of each.
func (r *run) rivals(ctx context.Context) (each []eval.Result, err error) {
	textsKey, _, err := r.evaluationKey()
	if err != nil || r.Evaluation.Rivals == nil {
		return nil, err
	}
	all, err := r.measure(ctx, textsKey, nil, r.Evaluation.Rivals)
	for _, path := range r.Evaluation.Rivals {
		each = append(each, r.shareOf(all, path))
	}
	return each, err
}

// rivalMark follows a rival's name among the figures.
const rivalMark = " (rival)"

func joinFigures(parts []*part, rivals []eval.Result) (all eval.Result) {
	add := func(e eval.Result, name string) {
		for _, row := range e.Results {
			row.Model = name
			all.Results = append(all.Results, row)
			all.Row = all.Results[0]
		}
		for _, t := range e.Tasks {
			t.Model = name
			all.Tasks = append(all.Tasks, t)
		}
		for _, t := range e.Tools {
			t.Model = name
			all.Tools = append(all.Tools, t)
		}
		for _, c := range e.CrossChecks {
			c.Model = name
			all.CrossChecks = append(all.CrossChecks, c)
		}
		all.Checks, all.Failures = append(all.Checks, e.Checks...), append(all.Failures, e.Failures...)
	}
	for _, p := range parts {
		add(p.Evaluation, p.Type)
	}
	for _, e := range rivals {
		add(e, strings.TrimSuffix(e.Model, ".gguf")+rivalMark)
	}
	return all
}

func (r *run) writeTexts(passed []*part, rivals []eval.Result) error {
	figures := joinFigures(passed, rivals)
	texts := map[string]string{licenseFileName: string(r.origin.LicenseText), modelfileName: r.modelfile(passed)}
	if plot := reports.LossPlot(figures, func(name string) (string, bool) { return strings.CutSuffix(name, rivalMark) }); plot != nil {
		texts[plotName] = plot.SVG()
	}
	texts[cardName] = r.card(passed, figures, texts)
	for _, name := range slices.Sorted(maps.Keys(texts)) {
		if texts[name] == "" {
			continue
		}
		if err := writeFile(filepath.Join(r.Folder, name), []byte(texts[name])); err != nil {
			return err
		}
		if err := r.list(name); err != nil {
			return err
		}
	}
	return nil
}
