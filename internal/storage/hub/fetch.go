package hub

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/zenlm/zq/internal/base/atomicfile"
)

const (
	// partialSuffix marks a blob that is still arriving.
	partialSuffix = ".incomplete"
	// parallelFiles is how many files download at once, as in huggingface_hub.
	parallelFiles = 8
)

// Fetch makes sure that the named files are in Dir. It downloads several at once, resumes earlier
// downloads, and gives a file its name only once its checksum is right.
func (r *Repo) Fetch(ctx context.Context, names ...string) error {
	var wanted, absent []string // not in the snapshot; not among the blobs either
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		e, listed := r.files[name]
		switch {
		case !listed && (r.cutOff == nil || r.cache.listing(r.commit) != nil):
			return r.notListed(name)
		case !r.Cached(name):
			wanted = append(wanted, name)
			if !r.hasBlob(e) && !r.canShare(e) {
				absent = append(absent, name)
			}
		}
	}
	if len(wanted) == 0 {
		return nil
	}
	if len(absent) > 0 {
		if r.cutOff != nil {
			return r.incomplete(absent)
		}
		if err := r.checkSpace(absent); err != nil {
			return err
		}
	}
	if err := r.newBatch(absent).run(ctx, wanted); err != nil {
		return err
	}
	r.record()
	return nil
}

func (r *Repo) hasBlob(e entry) bool { return e.checksum() != "" && holds(r.cache.blob(e), e) }

func (r *Repo) canShare(e entry) bool {
	return !r.settings.NoSharedBlobs && !r.settings.NoSymlinks && r.cache.shared().has(e)
}

// checkSpace fails if the disk cannot take what is left to download of the files.
func (r *Repo) checkSpace(names []string) error {
	left := map[string]int64{} // by blob, since equal files share one
	for _, name := range names {
		e := r.files[name]
		blob := r.cache.blob(e)
		left[blob] = e.Size
		if info, err := os.Stat(blob + partialSuffix); err == nil {
			left[blob] = max(e.Size-info.Size(), 0)
		}
	}
	var total int64
	for _, size := range left {
		total += size
	}
	// huggingface_hub takes a repository without a folder of snapshots for corrupt, even while it downloads.
	for _, folder := range []string{"snapshots", "blobs"} {
		if err := os.MkdirAll(filepath.Join(r.cache.dir, folder), 0o777); err != nil {
			return r.cache.explain(err)
		}
	}
	if err := atomicfile.Check(total, r.cache.blob(r.files[names[0]])); err != nil {
		return fmt.Errorf("the cache cannot take %s (HF_HOME chooses its folder): %w", r.id, err)
	}
	return nil
}

// batch is one call of Fetch. Its Repo is a copy whose progress goes through the meter.
type batch struct {
	Repo
	meter *meter
}

func (r *Repo) newBatch(downloads []string) *batch {
	b := &batch{Repo: *r, meter: newMeter(r.progress, r.id, r.files, downloads)}
	b.client = new(*r.client)
	b.progress = b.meter.send
	return b
}

// run ends all downloads at the first that fails. What has arrived of them is kept.
func (b *batch) run(ctx context.Context, names []string) error {
	// Small files go first, so that a refusal shows before a long download.
	slices.SortStableFunc(names, func(x, y string) int { return cmp.Compare(b.files[x].Size, b.files[y].Size) })
	byBlob := map[string][]string{}
	for _, name := range names {
		checksum := b.files[name].checksum()
		byBlob[checksum] = append(byBlob[checksum], name)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelFiles)
	for _, name := range names {
		equal := byBlob[b.files[name].checksum()]
		if name != equal[0] {
			continue
		}
		group.Go(func() error {
			if err := b.fetch(ctx, equal); err != nil {
				return fmt.Errorf("downloading %q of %s: %w", name, b.id, b.cache.explain(err))
			}
			return nil
		})
	}
	return group.Wait()
}

// fetch puts files that have one content into the snapshot.
func (b *batch) fetch(ctx context.Context, names []string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	e := b.files[names[0]]
	waiting := func() { b.progress.Notef("waiting for another download of %q to finish", names[0]) }
	lock, err := b.cache.lock(ctx, e, waiting)
	if err != nil {
		return err
	}
	if lock != nil {
		defer closeQuietly(lock)
	}
	names = slices.DeleteFunc(slices.Clone(names), b.Cached)
	isNew := len(names) > 0 && !b.hasBlob(e)
	if isNew {
		if err := b.fetchBlob(ctx, names[0], lock != nil); err != nil {
			return err
		}
	}
	_, isShared := readLink(b.cache.blob(e))
	for i, name := range names {
		if err := b.cache.link(e, b.path(name), isNew && !isShared && i == len(names)-1); err != nil {
			return err
		}
	}
	b.meter.finish(e)
	return nil
}

func (b *batch) fetchBlob(ctx context.Context, name string, locked bool) error {
	e := b.files[name]
	blob := b.cache.blob(e)
	if b.canShare(e) {
		err := b.cache.shared().link(ctx, e, blob)
		if err == nil || ctx.Err() != nil {
			return err
		}
		b.progress.Notef("the cache's shared copy of %q cannot be used: %v", name, err)
	}
	if b.cutOff != nil {
		return b.incomplete([]string{name})
	}
	if err := os.MkdirAll(filepath.Dir(blob), 0o777); err != nil {
		return err
	}
	partial := blob + partialSuffix
	if !locked {
		// Without a lock, only a file of our own is safe to append to.
		partial = blob + "." + rand.Text() + partialSuffix
		defer func() { _ = os.Remove(partial) }()
	}
	if err := b.download(ctx, name, partial); err != nil {
		return err
	}
	return os.Rename(partial, blob)
}
