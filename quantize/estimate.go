package quantize

import (
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/measure/forecast"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/job"
)

// estimate lists the steps of a run that has been planned.
func (r *run) estimate(given *imatrixfile.Matrix) job.Estimate {
	o := r.options
	runs := r.engine.Spec != nil || !o.NoEval && r.runnable() == nil
	m, types := forecast.New(r.source, r.engine.Spec, o.Threads), forecast.Types(r.types())
	m.Room = r.shares().Weights
	e := job.Estimate{DownloadBytes: r.source.Missing, OutputBytes: r.MaxBytes}
	var text forecast.Text
	if len(r.chunks) > 0 {
		text = forecast.Text{Chunks: len(r.chunks), Length: len(r.chunks[0])}
	}
	if r.Method == methodRTN && text.Chunks > 0 {
		e.Add(m.Calibrating(text))
	} else if r.Folded && given == nil && text.Chunks > 0 {
		e.Add(m.Calibrating(forecast.Text{Chunks: min(text.Chunks, foldChunks), Length: text.Length}))
	}
	if r.Folded {
		e.Notes = append(e.Notes, "the search for scales to fold is not counted")
	}
	if r.runsTower() {
		e.Notes = append(e.Notes, "running the vision tower is not counted")
	}
	if r.Text == nil {
		e.Add(m.Writing("quantizing", types, true, r.Importance != ""))
	} else {
		work := forecast.Feedback{
			Types: types, Gradients: r.Method == methodBest, Given: text, Memory: r.shares().Activations,
			Written: r.Text.Written / text.Length, Distilled: r.Text.Distilled / text.Length,
		}
		if r.budget != nil {
			work.Candidates = r.budget.candidates
		}
		var steps []job.Step
		steps, e.ScratchBytes = m.Rounding(work)
		e.Add(steps...)
		e.Add(m.Writing("writing", types, false, false))
	}
	if runs && !o.NoEval {
		checked := forecast.Text{Chunks: checkChunks, Length: engine.DefaultChunk(r.engine.Spec)}
		e.Add(m.Evaluating(checked, []forecast.Types{types}, true, false))
	}
	o.Progress = nil // the job itself says where it runs
	if device, _, _ := engine.Kernels(o.Settings); runs && device != "cpu" {
		e.Notes = append(e.Notes, "the times are the processor's, and the GPU that the job will use is faster")
	}
	return e
}
