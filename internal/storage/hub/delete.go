package hub

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/zenlm/zq/job"
)

// Delete removes a model from the cache: all of it, or only a revision or a GGUF that the name
// selects. It removes nothing that another repository uses, and returns the bytes freed.
func Delete(ctx context.Context, name string, settings job.Hub) (int64, error) {
	ref, err := ParseRef(name, settings)
	if err != nil {
		return 0, err
	}
	model, err := parseID(ref.ID)
	if err != nil {
		return 0, err
	}
	c, err := newCache(settings.CacheDir, model)
	if err != nil {
		return 0, err
	}
	commits, pinned := c.commits(), strings.Contains(ref.ID, "@")
	if pinned {
		commits = slices.DeleteFunc(commits, func(commit string) bool { return commit != c.commit(model) })
	}
	if !isDir(c.dir) || pinned && len(commits) == 0 {
		return 0, fmt.Errorf(`%s is not among the downloads in %s: see "zq list"`, ref.ID, c.root())
	}
	if ref.Tag == DefaultTag && len(c.tags()) == 0 {
		ref.Tag = ""
	}
	others, err := c.otherUsers()
	if err != nil {
		return 0, fmt.Errorf("cannot tell what else uses the files of %s: %w", ref.ID, err)
	}

	d := deletion{cache: c, ref: ref, others: others}
	payloads, dir := c.sharedPayloads(), realPath(c.dir)
	before := ownBytes(dir)
	if ref.Tag == "" && !pinned {
		err = d.removeAll()
	} else {
		err = d.removeFrom(commits)
	}
	freed := before - ownBytes(dir)
	if err != nil {
		return freed, err
	}
	swept, err := d.sweep(ctx, payloads)
	return freed + swept, err
}

type deletion struct {
	cache
	ref    Ref
	others linkUsers
}

func (d deletion) checkUnused(path string) error {
	if folder := d.others.of(path); folder != "" {
		return fmt.Errorf("%q in %s links to files of %s, so they are kept: delete that first",
			folder, d.root(), d.ref.ID)
	}
	return nil
}

func (d deletion) removeAll() error {
	if err := d.checkUnused(d.dir); err != nil {
		return err
	}
	return os.RemoveAll(d.dir)
}

// selected returns the snapshots to remove, or a GGUF model's files in them, relative to the model's folder.
func (d deletion) selected(commits []string) (paths []string, err error) {
	err = fmt.Errorf("nothing of %s is downloaded but parts: delete it without the tag", d.ref.ID)
	for _, commit := range commits {
		files := []string{""}
		if d.ref.Tag != "" {
			files, err = SelectGGUF("the download of "+d.ref.ID, slices.Collect(maps.Keys(d.walk(commit))), d.ref.Tag)
		}
		for _, file := range files {
			paths = append(paths, filepath.Join("snapshots", commit, filepath.FromSlash(file)))
		}
	}
	if len(paths) == 0 {
		return nil, err
	}
	return paths, nil
}

// removeFrom deletes what is selected of some commits, and then all that served only that.
func (d deletion) removeFrom(commits []string) error {
	paths, err := d.selected(commits)
	if err != nil {
		return err
	}
	for _, path := range paths {
		if err := d.checkUnused(filepath.Join(d.dir, path)); err != nil {
			return err
		}
	}
	used := d.usedBlobs()
	if err := d.remove(paths); err != nil {
		return err
	}
	if err := d.remove(d.leftovers(commits, used)); err != nil {
		return err
	}
	// A half-downloaded file keeps the folder, so that it can be resumed.
	if blobs, _ := os.ReadDir(filepath.Join(d.dir, "blobs")); len(blobs) == 0 && len(d.commits()) == 0 {
		return d.removeAll()
	}
	return nil
}

// leftovers returns the blobs that are no longer used, and all records of the commits that have no
// file left. huggingface_hub takes a repository for corrupt if a ref names a missing snapshot.
func (d deletion) leftovers(commits []string, usedBefore map[string]bool) (paths []string) {
	stillUsed := d.usedBlobs()
	for blob := range usedBefore {
		path := filepath.Join("blobs", blob)
		if !stillUsed[blob] && d.others.of(filepath.Join(d.dir, path)) == "" {
			paths = append(paths, path)
		}
	}
	for _, commit := range commits {
		if len(d.walk(commit)) > 0 {
			continue
		}
		for _, revision := range filesIn(filepath.Join(d.dir, "refs")) {
			if d.commit(id{revision: revision}) == commit {
				paths = append(paths, filepath.Join("refs", filepath.FromSlash(revision)))
			}
		}
		paths = append(paths, filepath.Join("snapshots", commit), filepath.Join("trees", commit+".json"))
		paths = append(paths, filepath.Join(".no_exist", commit))
	}
	return paths
}

func (d deletion) remove(paths []string) error {
	root, err := os.OpenRoot(d.dir) // so that no link leads a removal elsewhere
	if err != nil {
		return err
	}
	defer closeQuietly(root)
	for _, path := range paths {
		if err := root.RemoveAll(path); err != nil {
			return err
		}
	}
	return nil
}

// sweep removes those of the shared payloads that nothing links to any more.
func (d deletion) sweep(ctx context.Context, payloads map[string]bool) (freed int64, err error) {
	stillUsed := d.sharedPayloads()
	var errs []error
	for payload := range payloads {
		if !stillUsed[payload] && d.others.of(payload) == "" {
			bytes, err := d.shared().sweep(ctx, payload)
			freed += bytes
			errs = append(errs, err)
		}
	}
	return freed, errors.Join(errs...)
}

// sharedPayloads returns the shared payloads that the model's blobs link to.
func (c cache) sharedPayloads() map[string]bool {
	payloads := map[string]bool{}
	if !c.shared().exists() {
		return payloads
	}
	blobs := filepath.Join(c.dir, "blobs")
	for _, name := range filesIn(blobs) {
		if payload := c.shared().target(filepath.Join(blobs, name)); payload != "" {
			payloads[payload] = true
		}
	}
	return payloads
}

// usedBlobs returns the names of the blobs that any snapshot links to, or has a copy of.
func (c cache) usedBlobs() map[string]bool {
	used := map[string]bool{}
	for _, commit := range c.commits() {
		listed := c.listing(commit)
		for name := range c.walk(commit) {
			blob := listed[name].checksum()
			if target, isLink := readLink(filepath.Join(c.snapshot(commit), filepath.FromSlash(name))); isLink {
				blob = filepath.Base(target)
			}
			if sha1Pattern.MatchString(blob) || sha256Pattern.MatchString(blob) {
				used[blob] = true
			}
		}
	}
	return used
}

// ownBytes counts the files in a folder, and nothing that links lead to.
func ownBytes(dir string) (bytes int64) {
	for _, name := range filesIn(dir) {
		if info, err := os.Lstat(filepath.Join(dir, name)); err == nil && info.Mode().IsRegular() {
			bytes += info.Size()
		}
	}
	return bytes
}
