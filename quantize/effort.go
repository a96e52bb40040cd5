package quantize

import (
	"context"
	"fmt"
	"math"

	"github.com/zenlm/zq/internal/base/memory"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/model/arch"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/quant/layerwise"
	"github.com/zenlm/zq/internal/quant/selftext"
	"github.com/zenlm/zq/internal/storage/imatrixfile"
	"github.com/zenlm/zq/internal/text/corpus"
)

// The values of Plan.Effort.
const (
	effortQuick  = "quick"
	effortNormal = "normal"
	effortMax    = "max"
)

// efforts has the text that the model writes, over that which is given: to calibrate on, and to distil on.
// For its time the first gains more.
var efforts = map[string]struct{ written, distilled float64 }{
	effortQuick:  {0, 0},
	effortNormal: {0.35, 0},
	effortMax:    {3, 2},
}

// Text is how much a method with error feedback reads, in tokens.
type Text struct {
	// Given come from the calibration text, and the model writes Written itself.
	Given   int `json:"given_tokens"`
	Written int `json:"written_tokens"`
	// Distilled is how many more it writes, for distillation alone.
	Distilled int `json:"distilled_tokens"`
}

// Distillation is the mean KL divergence on the held-out calibration text, before and after.
// The file has the distilled tensors only if they lose less.
type Distillation struct {
	Before float64 `json:"kld_before"`
	After  float64 `json:"kld_after"`
}

// planText reads the calibration text, and sets the amounts that follow from the effort.
func (r *run) planText(given *imatrixfile.Matrix) (err error) {
	r.chunks, err = r.calibrationChunks(given)
	if err != nil {
		return err
	}
	o, length := r.options, len(r.chunks[0])
	r.Text = &Text{Given: len(r.chunks) * length}
	if r.Method != methodBest {
		return nil
	}
	r.Effort = o.Effort
	if r.engine.Spec.Pooling != arch.NoPooling { // it has no logits
		return nil
	}
	var written int
	if r.readsBuiltInText(given) {
		written = int(math.Ceil(efforts[r.Effort].written * float64(len(r.chunks))))
	}
	if o.Chunks > 0 {
		written = min(written, o.Chunks-len(r.chunks))
	}
	var distilled int
	if len(r.chunks) > 1 { // one is held out, to check it on
		distilled = int(efforts[r.Effort].distilled * float64(len(r.chunks)))
	}
	if written+distilled == 0 {
		return nil
	}
	if needed, has := selftext.Bytes(r.source), memory.Limit(); needed > has/4*3 {
		problem := fmt.Sprintf("writing calibration text takes %.1f GB, and this machine has %.1f",
			float64(needed)/1e9, float64(has)/1e9)
		if r.effortGiven {
			return fmt.Errorf("%s: give --effort quick, and a longer --calibration", problem)
		}
		r.Effort = effortQuick
		r.notef("the effort is quick, since %s", problem)
		return nil
	}
	r.Text.Written, r.Text.Distilled = written*length, distilled*length
	return nil
}

// readsBuiltInText reports whether the user has left the text to zq. One of their own is not added to.
func (r *run) readsBuiltInText(given *imatrixfile.Matrix) bool {
	if r.storedTokens {
		return len(given.Datasets) == 1 && given.Datasets[0] == corpus.Calibration().Name()
	}
	return r.options.Calibration == ""
}

// addEffort gives a task the text that the model writes, and its distillation.
func (r *run) addEffort(task *layerwise.Options, src *source.Model) {
	length := len(r.chunks[0])
	task.Distilled, task.Written = r.Text.Distilled/length, r.Text.Written/length
	o := selftext.Options{Settings: r.options.Settings, Seeds: r.chunks, Memory: task.Memory, Room: r.room()}
	o.Engine = engine.Own
	task.Write = func(ctx context.Context, chunks int) ([][]int32, error) {
		o.Chunks = chunks
		return selftext.Write(ctx, src, o)
	}
}
