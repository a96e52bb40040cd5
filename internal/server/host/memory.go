package host

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"

	"github.com/zenlm/zq/internal/engine/weights"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/server/scheduler"
)

const (
	// defaultCacheBytes is the most that a pool takes unless the context is asked for.
	defaultCacheBytes = 4 << 30
	maxPages          = 1 << 20
	// roomPatience is how long a model waits for busy ones to leave it memory.
	roomPatience = 2 * time.Minute
)

// MemoryLimit returns the bytes that the process's cgroup allows, or 0 if it has no limit.
func MemoryLimit() int64 {
	limit, err := memlimit.FromCgroup()
	if err != nil {
		return 0
	}
	return int64(min(limit, math.MaxInt64))
}

// modelShare is the part of the cgroup's limit that is for weights and pools. The rest is for requests' bodies,
// the buffers of a step, and the garbage collector.
func (h *Host) modelShare() int64 { return h.limit / 8 * 5 }

// weightBytes is what the matrices take, with a tenth for the buffers.
func (h *Host) weightBytes(src *source.Model) int64 {
	repack, _ := weights.ParseRepack(h.options.Repack) // the engine reports a wrong one
	bytes := repack.Bytes(src)
	return bytes + bytes/10
}

// defaultPoolBytes is the most that the pool of a model with some bytes of weights takes without --kv-memory.
func (h *Host) defaultPoolBytes(weights int64) int64 {
	bytes := int64(defaultCacheBytes)
	if h.options.Memory > 0 {
		bytes = min(bytes, h.options.Memory/4)
	}
	if h.limit == 0 {
		return bytes
	}
	if len(h.options.Models) != 1 || h.options.Folder != "" {
		bytes = min(bytes, h.limit/4)
	}
	// A model that leaves no room gets a small pool all the same, since its weights may be mapped from the file.
	return min(bytes, max(h.modelShare()-weights, h.limit/16))
}

// snapshotCount returns how many recurrent states to keep: what half of the pool's limit holds, but enough for one
// conversation, and no more than a few turns of each that can run.
func (h *Host) snapshotCount(stateBytes, weights int64) int {
	if stateBytes == 0 {
		return 0
	}
	budget := cmp.Or(h.options.CacheBytes, h.defaultPoolBytes(weights)) / 2
	return int(max(5, min(budget/stateBytes, 16*int64(h.options.Concurrent))))
}

// size fits the context length and the KV cache's pool of pages to each other.
func (h *Host) size(m *loaded, weights int64) (err error) {
	o := h.options
	if o.Context > 0 {
		m.context, err = m.engine.ChunkLength(o.Context, o.Progress)
		if err != nil {
			return err
		}
	}
	m.pageBytes = m.engine.PageBytes()
	pageBytes := int64(m.pageBytes)
	contextPages := (m.context + scheduler.PageTokens - 1) / scheduler.PageTokens
	window, windowBytes := m.engine.Window()
	leastWindows := min(contextPages, scheduler.LeastWindows(window, max(o.BatchTokens, o.DraftTokens+1)))
	contextBytes := int64(contextPages)*pageBytes - int64(contextPages-leastWindows)*int64(windowBytes)
	budget := o.CacheBytes
	if budget == 0 {
		useful := min(contextPages*o.Concurrent, m.engine.GPUPages(o.Concurrent))
		budget = min(h.defaultPoolBytes(weights), int64(useful)*pageBytes)
		if o.Context > 0 {
			budget = max(budget, contextBytes)
		}
	}
	m.pages = int(min(budget/pageBytes, maxPages))
	if m.pages < contextPages && windowBytes > 0 && leastWindows <= m.pages {
		ofContext := int64(contextPages) * (pageBytes - int64(windowBytes))
		fullBytes := min(budget/2, ofContext*int64(o.Concurrent))
		if o.Context > 0 {
			fullBytes = max(fullBytes, ofContext)
		}
		m.shedWindows(budget, fullBytes, leastWindows, windowBytes)
		m.pages = min(m.pages, contextPages*o.Concurrent)
	}
	switch room := m.pages * scheduler.PageTokens; {
	case room == 0 || room < o.Context:
		return fmt.Errorf("--kv-memory holds %d tokens of %s, and a request may have %d: give %d bytes or more, "+
			"or lower --ctx", room, m.entry.name, m.context, contextBytes)
	case room < m.context:
		o.Progress.Notef("the context of %s is %d of its %d tokens, which is what --kv-memory holds",
			m.entry.name, room, m.context)
		m.context = room
	}
	return nil
}

// shedWindows shares out a budget that is too small for a context of whole pages. The layers that see all
// positions get fullBytes of it, if that leaves the sliding ones their least.
func (m *loaded) shedWindows(budget, fullBytes int64, leastWindows, windowBytes int) {
	m.windowBytes, m.pageBytes = windowBytes, m.pageBytes-windowBytes
	m.windows = max(leastWindows, min(m.pages, int((budget-fullBytes)/int64(windowBytes))))
	m.pages = maxPages // where all layers slide, a page is no more than its tokens
	if m.pageBytes > 0 {
		m.pages = int(min((budget-int64(m.windows)*int64(windowBytes))/int64(m.pageBytes), maxPages))
	}
}

func (m *loaded) poolBytes() int64 {
	return int64(m.pages)*int64(m.pageBytes) + int64(m.windows)*int64(m.windowBytes)
}

// reserve makes room for a model by unloading those that have been idle longest. It holds to --memory. The
// cgroup's limit only sends idle models away, since the sizes are estimates.
func (h *Host) reserve(e *entry, bytes int64) error {
	strict := h.options.Memory
	if strict > 0 && bytes > strict {
		return fmt.Errorf("%s needs %d bytes with its KV cache, and --memory is %d: raise that, or lower --kv-memory",
			e.name, bytes, strict)
	}
	limit := cmp.Or(strict, h.modelShare())
	ctx, cancel := context.WithTimeout(h.life, roomPatience)
	defer cancel()
	defer context.AfterFunc(ctx, h.broadcast)()
	h.mutex.Lock()
	defer h.mutex.Unlock()
	for ctx.Err() == nil {
		total, oldest := h.reserved()
		switch {
		case limit == 0 || total+bytes <= limit || strict == 0 && oldest == nil:
			e.bytes = bytes
			return nil
		case oldest != nil:
			h.unload(oldest)
		default:
			h.changed.Wait()
		}
	}
	return fmt.Errorf("the other models stayed too busy to leave %s room within --memory", e.name)
}

// reserved returns the bytes of all models, and the loaded one that has been idle longest, or nil.
func (h *Host) reserved() (total int64, oldest *entry) {
	for _, e := range h.entries {
		total += e.bytes
		if e.model != nil && e.users == 0 && (oldest == nil || e.lastUsed.Before(oldest.lastUsed)) {
			oldest = e
		}
	}
	return total, oldest
}

// KeepAlive has a model unloaded once it has been idle for some time, or for a negative time never.
// It does not load the model.
func (h *Host) KeepAlive(name string, idle time.Duration) error {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	asked, err := h.find(name)
	if err != nil {
		return err
	}
	e := asked.owner()
	e.keepAlive = nil
	if idle > 0 || idle == 0 && (e.model != nil || e.users > 0) {
		e.keepAlive = &idle
	}
	h.expire(e)
	return nil
}

// expire unloads a model whose time is up, or sees to it that this is asked again when it may be.
func (h *Host) expire(e *entry) {
	if e.timer != nil {
		e.timer.Stop()
	}
	if e.keepAlive == nil || e.users > 0 || e.model == nil {
		return
	}
	left := *e.keepAlive - time.Since(e.lastUsed)
	if left <= 0 {
		h.unload(e)
		return
	}
	e.timer = time.AfterFunc(left, func() {
		h.mutex.Lock()
		defer h.mutex.Unlock()
		h.expire(e)
	})
}
