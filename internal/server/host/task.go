package host

import (
	"errors"
	"os"
	"time"

	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
)

// Task is what a model does. It is "" while that is not known, as for a hub id that is not loaded.
type Task string

// The tasks. noTask is that of a GGUF file that is no model, and is never offered.
const (
	Generates Task = "generate"
	Embeds    Task = "embed"
	Ranks     Task = "rank"
	noTask    Task = "none"
)

func taskOf(pooling arch.Pooling) Task {
	switch pooling {
	case arch.NoPooling:
		return Generates
	case arch.Rank:
		return Ranks
	default:
		return Embeds
	}
}

// peeked is the task of a file of some size and age.
type peeked struct {
	size     int64
	modified time.Time
	task     Task
}

// taskAt reads a header once for each version of a file. The caller holds the host's mutex.
func (h *Host) taskAt(path string) Task {
	info, err := os.Stat(path)
	if err != nil {
		return ""
	}
	if known := h.peeked[path]; known.size == info.Size() && known.modified.Equal(info.ModTime()) {
		return known.task
	}
	found := peeked{size: info.Size(), modified: info.ModTime()}
	// A file that cannot be read stays on offer, so that asking for it logs the reason.
	switch pooling, err := source.Peek(h.life, path); {
	case err == nil:
		found.task = taskOf(pooling)
	case errors.Is(err, source.ErrNotModel):
		found.task = noTask
	}
	if h.peeked == nil {
		h.peeked = map[string]peeked{}
	}
	h.peeked[path] = found
	return found.task
}

// task returns what an entry's model does. The caller holds the host's mutex.
func (h *Host) task(e *entry) Task {
	if m := e.owner().model; m != nil {
		return taskOf(m.engine.Spec.Pooling)
	}
	return h.taskAt(e.ref)
}
