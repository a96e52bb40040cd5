package host

import (
	"context"
	"maps"
	"net/http"
	"time"

	"github.com/zenlm/zq/internal/base/filestamp"
	"github.com/zenlm/zq/internal/model/source"
)

// drainTime is how long a request waits for the others to leave a model whose file has changed.
const drainTime = 5 * time.Second

// watch notes the files of a source as they are now.
func (m *loaded) watch(src *source.Model) error {
	stamps, err := filestamp.Take(src.Paths...)
	if m.stamps == nil {
		m.stamps = filestamp.Set{}
	}
	maps.Copy(m.stamps, stamps)
	return err
}

// overwritten returns one of the model's files that has been written to, or "". A file that was
// removed, or replaced by a rename, still gives the old weights and does not count.
func (m *loaded) overwritten() string {
	for path, earlier := range m.stamps {
		now, err := filestamp.Of(path)
		if err == nil && now.SameFile(earlier) && now.WrittenSince(earlier) {
			return path
		}
	}
	return ""
}

// dropIfStale unloads a model whose reads would fail with filestamp.ErrChanged, so that it is loaded
// again. The caller holds the mutex, which is let go meanwhile.
func (h *Host) dropIfStale(ctx context.Context, e *entry) error {
	m := e.model
	if m == nil {
		return nil
	}
	path := m.overwritten()
	if path == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, drainTime)
	defer cancel()
	defer context.AfterFunc(ctx, h.broadcast)()
	for e.model == m && e.users > 0 {
		if ctx.Err() != nil {
			message := "the files of the model " + e.name + " have changed, and it will be loaded again: try again"
			return &Fault{Status: http.StatusServiceUnavailable, Param: "model", Message: message}
		}
		h.changed.Wait()
	}
	if e.model == m {
		h.options.Log.Warn("a file was written to, so its model is loaded again", "model", e.name, "file", path)
		h.unload(e)
	}
	return nil
}
