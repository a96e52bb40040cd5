package quantize

import (
	"context"
	"path/filepath"

	"github.com/zenlm/zq/internal/base/memory"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/job"
)

func (r *run) shares() memory.Shares { return memory.SharesOf(r.options.Memory) }

func (r *run) room() engine.Room {
	return engine.Room{Folder: filepath.Dir(r.Output), Bytes: r.shares().Weights}
}

// openEngine prepares to run a model within the job's memory.
func (r *run) openEngine(ctx context.Context, src *source.Model) (*engine.Model, error) {
	m, err := engine.New(ctx, src, r.options.Settings)
	if err == nil {
		m.Within(r.room())
	}
	return m, err
}

// warnOfMemory says so if what cannot go to disk is more than the user allows.
func (r *run) warnOfMemory(e job.Estimate) {
	if o := r.options; o.Memory > 0 && e.MemoryBytes > o.Memory {
		o.Progress.Warnf("the job will take about %.0f MB, which is more than --memory: "+
			"a pass's buffers, a block's rounded tensors and the head cannot go to disk", float64(e.MemoryBytes)/1e6)
	}
}
