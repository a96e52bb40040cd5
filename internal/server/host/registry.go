package host

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/zenlm/zq/internal/base/usageerr"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/storage/hub"
	"github.com/zenlm/zq/job"
)

// entry is a model on offer. The host's mutex guards it.
type entry struct {
	name, ref string
	added     time.Time
	pulled    bool
	base      *entry // of a variant, for which the rest is not used

	model    *loaded
	bytes    int64 // reserved for it
	users    int
	lastUsed time.Time
	busy     bool // loading or unloading
	attempts int
	err      error // of the last attempt

	// keepAlive, if not nil, is how long the model stays loaded when idle. The timer runs meanwhile.
	keepAlive *time.Duration
	timer     *time.Timer
}

var ggufSuffix = regexp.MustCompile(`(?i)(-(\d{5})-of-\d{5})?\.gguf$`)

// nameOf keeps a hub id whole, and of a path only the last part.
func nameOf(ref string) string {
	if _, err := os.Stat(ref); err != nil {
		return ref
	}
	whole, _ := filepath.Abs(ref) // so that "." has a name
	return ggufSuffix.ReplaceAllString(filepath.Base(whole), "")
}

func (h *Host) enter() error {
	o := h.options
	for i, ref := range o.Models {
		name := nameOf(ref)
		if i == 0 && o.Alias != "" {
			name = o.Alias
		}
		if h.named(name) != nil {
			return usageerr.Errorf("two models are named %s: rename a file, or give the first an --alias", name)
		}
		if _, err := os.Stat(ref); err != nil && i > 0 && o.ModelsDir == "" && ggufSuffix.MatchString(ref) {
			return err
		}
		h.entries = append(h.entries, &entry{name: name, ref: ref, added: time.Now()})
	}
	if _, err := os.ReadDir(o.Folder); o.Folder != "" && err != nil {
		return fmt.Errorf("--models-dir: %w", err)
	}
	err := h.enterVariants()
	h.scan()
	return err
}

// scan adds what has been put in the folder.
func (h *Host) scan() {
	files, _ := os.ReadDir(h.options.Folder) // there may be none
	for _, file := range files {
		path := filepath.Join(h.options.Folder, file.Name())
		suffix := ggufSuffix.FindStringSubmatch(file.Name())
		_, noConfig := os.Stat(filepath.Join(path, "config.json"))
		isModel := noConfig == nil || suffix != nil && suffix[2] <= "00001" && !source.IsTowerFile(file.Name())
		if name := nameOf(path); isModel && h.named(name) == nil && h.taskAt(path) != noTask {
			h.entries = append(h.entries, &entry{name: name, ref: path, added: time.Now()})
		}
	}
}

func (h *Host) named(name string) *entry {
	for _, e := range h.entries {
		if strings.EqualFold(e.name, strings.TrimSuffix(name, ":latest")) {
			return e
		}
	}
	return nil
}

// find returns the entry that a client names. The name is only compared, and is never used as a path.
func (h *Host) find(name string) (*entry, error) {
	if h.named(name) == nil {
		h.scan()
	}
	switch e := h.named(name); {
	case e != nil:
		return e, nil
	case len(h.entries) == 1 || name == "" && len(h.entries) > 0:
		return h.entries[0], nil
	}
	return nil, notFound("the model %.100q is not served here: see /v1/models", name)
}

func notFound(format string, args ...any) error {
	return &Fault{http.StatusNotFound, "model_not_found", "model", fmt.Sprintf(format, args...)}
}

// loadFailure hides the cause from clients, since it may show paths.
type loadFailure struct {
	*Fault
	cause error
}

func (f *loadFailure) Unwrap() error { return f.Fault }

func (e *entry) unusable(cause error) error {
	message := "the model " + e.name + " cannot be loaded: the server's log says why"
	return &loadFailure{&Fault{http.StatusServiceUnavailable, "", "model", message}, cause}
}

// acquire returns a model that stays loaded until release.
func (h *Host) acquire(ctx context.Context, name string) (*loaded, error) {
	defer context.AfterFunc(ctx, h.broadcast)()
	h.mutex.Lock()
	defer h.mutex.Unlock()
	asked, err := h.find(name)
	if err != nil {
		return nil, err
	}
	e := asked.owner()
	if err := h.dropIfStale(ctx, e); err != nil {
		return nil, err
	}
	e.users++
	for attempts := e.attempts; e.model == nil && err == nil; {
		switch {
		case ctx.Err() != nil:
			err = context.Cause(ctx)
		case e.attempts > attempts && e.err != nil:
			err = e.unusable(e.err)
		case !e.busy:
			e.busy = true
			go h.loadEntry(e)
		default:
			h.changed.Wait()
		}
	}
	if err != nil {
		e.users--
		h.changed.Broadcast()
		return nil, err
	}
	return cmp.Or(e.model.variants[asked.name], e.model), nil
}

func (h *Host) release(m *loaded) {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	e := m.entry.owner()
	e.users--
	e.lastUsed = time.Now()
	h.changed.Broadcast()
	h.expire(e)
}

func (h *Host) loadEntry(e *entry) {
	started := time.Now()
	m, err := h.open(e)
	if err != nil {
		h.options.Log.Error("a model cannot be loaded", "model", e.name, "error", err.Error())
	} else {
		h.options.Log.Info("loaded", "model", e.name, "context", m.context, "seconds", time.Since(started).Seconds())
	}
	h.mutex.Lock()
	defer h.mutex.Unlock()
	e.model, e.err, e.busy, e.lastUsed = m, err, false, time.Now()
	e.attempts++
	if err != nil {
		e.bytes = 0
	}
	h.changed.Broadcast()
	h.expire(e)
}

// unload lets go of the mutex while it waits for the disk.
func (h *Host) unload(e *entry) {
	m := e.model
	if m == nil {
		return
	}
	e.model, e.busy, e.keepAlive = nil, true, nil
	h.mutex.Unlock()
	m.close()
	h.options.Log.Info("unloaded", "model", e.name)
	h.mutex.Lock()
	e.bytes, e.busy = 0, false
	h.changed.Broadcast()
}

// Pull downloads a hub id, and offers it.
func (h *Host) Pull(ctx context.Context, id string, progress job.Progress) error {
	settings := h.options.Settings
	settings.Progress = progress
	path, err := source.Pull(ctx, id, source.Options{Settings: settings})
	if err != nil {
		return Invalid("model", "%v", err)
	}
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if h.named(id) == nil {
		h.entries = append(h.entries, &entry{name: id, ref: path, added: time.Now(), pulled: true})
	}
	return nil
}

// Delete undoes Pull.
func (h *Host) Delete(id string) error {
	h.mutex.Lock()
	defer h.mutex.Unlock()
	e := h.named(id)
	switch {
	case e == nil || !e.pulled:
		return notFound("%.100q was not pulled through this server, so it cannot be deleted through it", id)
	case e.users > 0 || e.busy:
		return &Fault{http.StatusConflict, "", "model", e.name + " is in use: try again when its requests are done"}
	}
	h.entries = slices.DeleteFunc(slices.Clone(h.entries), func(other *entry) bool { return other == e })
	h.unload(e)
	_, err := hub.Delete(h.life, e.name, h.options.Hub)
	return err
}
