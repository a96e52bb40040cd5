// Package hub downloads models from a Hugging Face hub into the cache that
// huggingface_hub uses, so that either program finds what the other fetched. Any
// number of processes may share a cache. It also uploads files, in one commit.
package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/job"
)

// cachedTimeout is how long the hub may take to name the newest commit when an
// earlier one is at hand.
const cachedTimeout = 10 * time.Second

var errOffline = errors.New("offline mode is on: unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download")

// Repo is one commit of a model. Its methods may be called concurrently.
type Repo struct {
	*client
	settings job.Hub
	cache    cache
	commit   string
	files    listing
	// cutOff says why no request may be made, or is nil.
	cutOff error
}

// Open resolves the ID of a Ref to a commit and lists its files. It
// downloads none. If the hub cannot be asked or refuses, the commit that the cache
// has for ref is used, with a warning.
func Open(ctx context.Context, ref string, settings job.Hub, progress job.Progress) (*Repo, error) {
	r, err := newRepo(ref, settings, progress)
	if err != nil {
		return nil, err
	}
	if err := r.open(ctx); err != nil {
		return nil, err
	}
	return r, nil
}

func newRepo(ref string, settings job.Hub, progress job.Progress) (*Repo, error) {
	model, err := parseID(ref)
	if err != nil {
		return nil, err
	}
	r := &Repo{settings: settings}
	r.client, err = newClient(model, settings, progress)
	if err != nil {
		return nil, err
	}
	r.cache, err = newCache(settings.CacheDir, model)
	if err != nil {
		return nil, err
	}
	if settings.NoSymlinks {
		r.cache.symlink = func(string, string) error { return errors.ErrUnsupported }
	}
	if settings.Offline {
		r.cutOff = errOffline
	}
	return r, nil
}

func (r *Repo) open(ctx context.Context) error {
	known := r.cache.commit(r.id)
	cached := known != "" && isDir(r.cache.snapshot(known))
	if r.cutOff == nil {
		err := r.openOnline(ctx, cached)
		if err == nil || !cached || ctx.Err() != nil {
			return err
		}
		r.progress.Warnf("using the cached copy of %s, which may be out of date: %v", r.id, err)
		// A rate limit passes, so the files that the cached commit lacks are worth waiting for.
		if !errors.Is(err, errRateLimit) || r.cache.listing(known) == nil {
			r.cutOff = err
		}
	}
	if !cached {
		return fmt.Errorf("%s is not in the cache at %s, and %w", r.id, r.cache.root(), r.cutOff)
	}
	r.commit, r.files = known, r.cache.listing(known)
	if r.files == nil {
		r.files = r.cache.walk(known)
		r.progress.Notef("the cache has no listing of %s, so only the %d files downloaded earlier are known",
			r.id, len(r.files))
	}
	return nil
}

func (r *Repo) openOnline(ctx context.Context, cached bool) (err error) {
	if r.settings.LoginFile != "" && !r.settings.Anonymous {
		r.useLogin(ctx, login{r.settings.LoginFile})
	}
	asker := *r.client
	if cached {
		asker.patience.attempts = 1
		asker.patience.stall = cmp.Or(r.settings.CheckTimeout, min(asker.patience.stall, cachedTimeout))
	}
	r.commit = r.id.revision
	if !r.id.pinned() {
		found, err := asker.resolve(ctx)
		if err != nil {
			return err
		}
		r.commit = found.Commit
	}
	// A commit never changes, so its saved listing is never stale.
	r.files = r.cache.listing(r.commit)
	if r.files == nil {
		r.files, err = asker.list(ctx, r.commit)
		if err != nil {
			return err
		}
	}
	if isDir(r.Dir()) {
		r.record()
	}
	return nil
}

// record saves the listing and points the revision at the commit. It is called only
// once the snapshot exists, so that merely opening a model does not hide an older
// snapshot from offline use. A read-only cache stays usable, hence no error.
func (r *Repo) record() {
	if r.cutOff != nil {
		return
	}
	if r.cache.listing(r.commit) == nil {
		// Without a listing, offline use falls back to the snapshot's contents.
		_ = r.cache.saveListing(r.commit, r.files)
	}
	if r.cache.commit(r.id) == r.commit {
		return
	}
	err := writeFile(r.cache.ref(r.id.revision), strings.NewReader(r.commit), 0)
	if err != nil && r.cache.commit(r.id) != r.commit {
		r.progress.Warnf("%s will not open offline: %v", r.id, r.cache.explain(err))
	}
}

// Files returns the sorted, slash-separated names of the commit's files, cached or not.
func (r *Repo) Files() []string { return slices.Sorted(maps.Keys(r.files)) }

// Dir is the snapshot folder, in which Fetch puts files under their own names.
func (r *Repo) Dir() string { return r.cache.snapshot(r.commit) }

// Commit is the commit that the revision resolved to.
func (r *Repo) Commit() string { return r.commit }

// Cached reports whether the named file is in Dir, whole.
func (r *Repo) Cached(name string) bool {
	e, ok := r.files[name]
	return ok && holds(r.path(name), e)
}

func (r *Repo) path(name string) string { return filepath.Join(r.Dir(), filepath.FromSlash(name)) }

// notListed is the error for a name that Files lacks.
func (r *Repo) notListed(name string) error {
	if r.cutOff != nil && r.cache.listing(r.commit) == nil {
		return r.incomplete([]string{name})
	}
	return fmt.Errorf("%s has no file %q (%w): see %s/%s/tree/%s",
		r.id, name, os.ErrNotExist, r.site(), r.id.name, r.commit)
}

// incomplete is the error for files that are not cached and cannot be downloaded.
func (r *Repo) incomplete(names []string) error {
	return fmt.Errorf("the cached copy of %s lacks %s, and %w", r.id, quoteNames(names), r.cutOff)
}

func isDir(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.IsDir()
}
