package hub

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/zenlm/zq/internal/atomicfile"
)

// partialSuffix marks a blob that is still arriving.
const partialSuffix = ".incomplete"

// Fetch makes sure that the named files are in Dir. It resumes earlier downloads,
// and gives a file its name only once its checksum is right.
func (r *Repo) Fetch(ctx context.Context, names ...string) error {
	var wanted, absent []string // not in the snapshot; not among the blobs either
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		e, listed := r.files[name]
		switch {
		case !listed && (r.cutOff == nil || r.cache.listing(r.commit) != nil):
			return r.notListed(name)
		case !r.Cached(name):
			wanted = append(wanted, name)
			if !r.hasBlob(e) {
				absent = append(absent, name)
			}
		}
	}
	if len(absent) > 0 {
		if r.cutOff != nil {
			return r.incomplete(absent)
		}
		if err := r.checkSpace(absent); err != nil {
			return err
		}
	}
	// Small files go first, so that a refusal shows before a long download.
	slices.SortStableFunc(wanted, func(a, b string) int { return cmp.Compare(r.files[a].Size, r.files[b].Size) })
	for _, name := range wanted {
		if err := r.fetch(ctx, name); err != nil {
			return fmt.Errorf("downloading %q of %s: %w", name, r.id, r.cache.explain(err))
		}
	}
	if len(wanted) > 0 {
		r.record()
	}
	return nil
}

func (r *Repo) hasBlob(e entry) bool { return e.checksum() != "" && holds(r.cache.blob(e), e) }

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
	blob := r.cache.blob(r.files[names[0]])
	if err := os.MkdirAll(filepath.Dir(blob), 0o777); err != nil {
		return r.cache.explain(err)
	}
	if err := atomicfile.Check(blob, total, nil); err != nil {
		return fmt.Errorf("the cache cannot take %s (HF_HOME chooses its folder): %w", r.id, err)
	}
	return nil
}

func (r *Repo) fetch(ctx context.Context, name string) error {
	e := r.files[name]
	lock, err := r.cache.lock(ctx, e, func() { r.progress.Notef("waiting for another download of %q to finish", name) })
	if err != nil {
		return err
	}
	partial := r.cache.blob(e) + partialSuffix
	if lock != nil {
		defer closeQuietly(lock)
	} else {
		// Without a lock, only a file of our own is safe to append to.
		partial = r.cache.blob(e) + "." + rand.Text() + partialSuffix
		defer func() { _ = os.Remove(partial) }()
	}
	if r.Cached(name) {
		return nil
	}
	if !r.hasBlob(e) {
		if r.cutOff != nil {
			return r.incomplete([]string{name})
		}
		if err := r.download(ctx, name, partial); err != nil {
			return err
		}
		if err := os.Rename(partial, r.cache.blob(e)); err != nil {
			return err
		}
	}
	return r.cache.link(e, r.path(name))
}
