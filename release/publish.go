package release

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/eval"
	"github.com/zenlm/zq/internal/base/atomicfile"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
)

// publishStep is atomicfile.Folder's Step. Tests put kills and full disks there.
var publishStep func() error

// The places in the work that publishing uses. What is in them is zq's own, or has another name too.
func (r *run) nextPath(name string) string     { return filepath.Join(r.work, "next", name) }
func (r *run) replacedPath(name string) string { return filepath.Join(r.work, "replaced", name) }

// journalPath lists the files of both releases while one replaces the other. Where that takes
// more than one step, a run after a kill still knows them all for its own.
func (r *run) journalPath() string { return filepath.Join(r.work, "publishing.json") }

func (r *run) folder() atomicfile.Folder {
	return atomicfile.Folder{Path: r.dir, Mirror: filepath.Join(r.work, "mirror"), Step: publishStep}
}

// arrival is a file of the new release, and where it lies.
type arrival struct {
	File
	path string
}

// publish makes the folder the release of the types that passed.
func (r *run) publish(ctx context.Context, held holdings, passed []*part, rivals []eval.Result) error {
	for _, folder := range []string{r.nextPath(""), r.replacedPath("")} {
		if err := os.MkdirAll(folder, 0o755); err != nil {
			return err
		}
	}
	arrivals, err := r.assemble(ctx, held, passed, rivals)
	if err != nil {
		return err
	}
	var names []string
	journal := slices.Collect(maps.Values(held.own))
	for _, a := range arrivals {
		names = append(names, a.Name)
		journal = append(journal, a.File)
	}
	if err := r.checkNames(ctx, held, names); err != nil {
		return err
	}
	transfers, err := r.transfers(held, arrivals)
	if err != nil {
		return err
	}
	if err := errors.Join(ctx.Err(), r.inputs.Check()); err != nil {
		return err
	}
	if len(transfers) > 0 {
		if err := r.change(transfers, journal); err != nil {
			return err
		}
	}
	for _, p := range passed {
		p.folder = r.Folder
	}
	if err := errors.Join(os.RemoveAll(r.journalPath()), r.tidy()); err != nil {
		r.Progress.Warnf("the release is whole, but its work could not be tidied: %v", err)
	}
	return nil
}

func (r *run) change(transfers []atomicfile.Transfer, journal []File) error {
	if err := writeJSON(r.journalPath(), journal); err != nil {
		return err
	}
	if err := os.MkdirAll(r.dir, 0o755); err != nil {
		return err
	}
	if err := r.folder().Change(transfers); err != nil {
		_ = r.folder().ClearMirror(r.shelve) // the next run tries again
		return fmt.Errorf("%s is left as it was: %w. It and %s must be on one file system with room to spare, "+
			"so name a folder within a mount, not the mount", r.Folder, err, r.work)
	}
	for _, t := range transfers {
		if t.Leaves && t.Path != r.replacedPath(t.Name) {
			r.Progress.Notef("%s is no part of this release, and is now %s", t.Name, t.Path)
		}
	}
	return nil
}

// tidy removes what publishing leaves among the work, also after a kill.
func (r *run) tidy() error {
	if err := r.folder().ClearMirror(r.shelve); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(r.replacedPath("")), os.RemoveAll(r.nextPath("")))
}

// assemble writes the release's small files among the work, and returns all its files. The
// shards of a type come last to first, since a reader begins with the first, and SHA256SUMS ends the list.
func (r *run) assemble(
	ctx context.Context, held holdings, passed []*part, rivals []eval.Result,
) (arrivals []arrival, err error) {
	m := &r.manifest
	for _, p := range passed {
		m.Quants = append(m.Quants, &p.record)
		m.Files = append(m.Files, p.Files...)
		for i, path := range slices.Backward(p.paths()) {
			arrivals = append(arrivals, arrival{p.Files[i], path})
		}
	}
	if r.towerName() != "" {
		tower, err := r.writeTower(ctx, passed[0])
		if err != nil {
			return nil, err
		}
		m.Files, arrivals = append(m.Files, tower.File), append(arrivals, tower)
	}
	if !r.NoCalibration {
		matrix, err := r.writeMatrix()
		if err != nil {
			return nil, err
		}
		m.Files = append(m.Files, matrix.File)
		arrivals = append(arrivals, matrix)
	}

	write := func(name string, data []byte) (File, error) {
		file := describeData(name, data)
		arrivals = append(arrivals, arrival{file, r.nextPath(name)})
		return file, atomicfile.Write(r.nextPath(name), data)
	}
	texts, err := r.texts(passed, rivals)
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(texts)) {
		if held.manifest != nil && r.isForeign(held, name) {
			if err := r.keepEdited(name, texts[name]); err != nil {
				return nil, err
			}
			continue
		}
		file, err := write(name, []byte(texts[name]))
		if err != nil {
			return nil, err
		}
		m.Files = append(m.Files, file)
	}
	data, err := encodeJSON(m)
	if err != nil {
		return nil, err
	}
	own, err := write(manifestName, data)
	if err != nil {
		return nil, err
	}
	_, err = write(sumsName, m.sums(own))
	return arrivals, err
}

// keepEdited leaves a user's text in the release, and puts ours where they can take from it.
func (r *run) keepEdited(name, text string) error {
	if file, err := r.checksums.of(filepath.Join(r.dir, name)); err == nil {
		r.manifest.Edited = append(r.manifest.Edited, file)
	}
	fresh := filepath.Join(r.work, name+".new")
	r.Progress.Warnf("%s has been edited, so it is kept, and may be out of date: the one for this release is %s",
		filepath.Join(r.Folder, name), fresh)
	return writeFile(fresh, []byte(text))
}

func (r *run) writeMatrix() (arrival, error) {
	m, err := imatrixfile.Read(r.matrixPath())
	if err != nil {
		return arrival{}, err
	}
	if !r.PublishCalibration {
		m.Tokens, m.Vocabulary = nil, ""
	}
	for i, name := range m.Datasets { // llama.cpp records the whole path
		m.Datasets[i] = filepath.Base(name)
	}
	path := r.nextPath(r.matrixName())
	if err := m.WriteGGUF(path); err != nil {
		return arrival{}, err
	}
	file, err := r.checksums.of(path)
	return arrival{file, path}, err
}

// transfers lists the moves from the old release to the new. A file that is replaced will be
// deleted. One that is dropped goes to a shelf, unless this run reads it.
func (r *run) transfers(held holdings, arrivals []arrival) (all []atomicfile.Transfer, err error) {
	var incoming []atomicfile.Transfer
	fresh := map[string]File{}
	for _, a := range arrivals {
		fresh[a.Name] = a.File
		if held.own[a.Name] != a.File {
			incoming = append(incoming, atomicfile.Transfer{Name: a.Name, Path: a.path})
		}
	}
	for _, name := range slices.Sorted(maps.Keys(held.own)) {
		leaving := atomicfile.Transfer{Name: name, Path: r.replacedPath(name), Leaves: true}
		file, stays := fresh[name]
		switch {
		case file == held.own[name], r.isInput(filepath.Join(r.dir, name)):
			continue
		case name == sumsName: // it goes first and comes last, so a folder that has it is whole
			all = slices.Insert(all, 0, leaving)
			continue
		case !stays:
			leaving.Path, err = r.freeShelf(name)
			if err != nil {
				return nil, err
			}
		}
		all = append(all, leaving)
	}
	return append(all, incoming...), nil
}
