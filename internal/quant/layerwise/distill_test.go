package layerwise

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/quantblock"
	"github.com/zenlm/zq/internal/quant/distill"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

// A random model has no error that all tokens share, so one is planted: a matrix whose scales are too large.
func TestDistillationMendsWrongScalesAndSurvivesAStop(t *testing.T) {
	const name = "blk.1.ffn_down.weight"
	run := func(ctx context.Context, folder string, progress job.Progress) (*Distillation, []byte, error) {
		random := rand.New(rand.NewPCG(1, 2))
		r := start(t, testmodel.Options{}, false, random)
		r.journal.folder, r.Progress = folder, progress
		r.unseen = randomChunks(random, 8*StepTokens/testLength, r.original.Spec.Vocabulary)
		q := &quantizer{Run: r, types: map[string]gguf.Type{name: gguf.Q4_1}, journal: r.journal.with()}
		testenv.Must(t, q.openStreams(ctx))
		defer q.closeStreams()
		for layer := range r.original.Spec.Layers {
			testenv.Must(t, q.block(t.Context(), layer, true))
		}
		tensor := r.quantized.Tensor(name)
		planted := slices.Repeat([]float32{0.3, 0}, distill.Count(tensor)/quantblock.Lookup(gguf.Q4_1).Factors())
		*tensor = *distill.Changed(new(*tensor), planted, 1)
		if err := q.distill(ctx); err != nil {
			r.Close(true)
			r.journal.folder = t.TempDir()
			return nil, nil, err
		}
		data, err := tensor.Read(0, tensor.Rows(), nil)
		return r.Distillation, data, err
	}
	result, want, err := run(t.Context(), t.TempDir(), nil)
	testenv.Must(t, err)
	if !(result.After < 0.7*result.Before) {
		t.Errorf("distillation gives %+v", result)
	}

	folder := t.TempDir()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	_, _, err = run(ctx, folder, func(e job.Event) {
		if e.Stage == "distilling" && 3*e.Done > 2*e.Total {
			cancel()
		}
	})
	if !errors.Is(err, context.Canceled) {
		t.Fatalf("an interrupted run gave %v", err)
	}
	var redone bool
	_, got, err := run(t.Context(), folder, func(e job.Event) {
		redone = redone || e.Stage == "distilling" && 2*e.Done < e.Total
	})
	if err != nil || redone || !bytes.Equal(got, want) {
		t.Errorf("after a stop the bytes differ, or saved steps were redone (%v): %v", redone, err)
	}
}
