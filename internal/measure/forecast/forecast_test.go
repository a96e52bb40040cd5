package forecast

import (
	"fmt"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/compute/matmul"
	"github.com/zenlm/zq/internal/engine"
	"github.com/zenlm/zq/internal/engine/cpu"
	"github.com/zenlm/zq/internal/model/source"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func TestEventsFindTheirSteps(t *testing.T) {
	var plan job.Estimate
	plan.Add(job.Step{Stage: "weighing", Of: "a", Seconds: 2}, job.Step{Stage: "writing", Of: "a", Seconds: 2},
		job.Step{Stage: "evaluating", Seconds: 2}, job.Step{Stage: "evaluating", Seconds: 2})
	var got []string
	tracker := Track(plan, func(e job.Event) { got = append(got, fmt.Sprint(e.Step, e.Steps, e.Share)) })
	tracker.For("").Steps("downloading", 1, 2)
	tracker.For("a").Steps("writing", 1, 2) // the step before was saved
	tracker.For("a").Steps("folding", 1, 2)
	tracker.For("").Steps("evaluating", 4, 4)
	tracker.For("").Steps("evaluating", 1, 2)
	if want := []string{"0 0 0", "2 4 0.375", "2 4 0.375", "3 4 0.75", "4 4 0.875"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestTheCacheCountsCompressedRows(t *testing.T) {
	dir := testmodel.Write(t, testmodel.Options{Architecture: "deepseek_v4"})
	src, err := source.Open(t.Context(), dir, source.Options{})
	testenv.Must(t, err)
	defer func() { testenv.Must(t, src.Close()) }()
	spec, err := engine.Check(src)
	testenv.Must(t, err)
	const pages = 16
	var want int64
	for _, b := range spec.Graph.Layers {
		want += pages * int64(cpu.NewCache(b, gguf.F16).PageBytes())
	}
	m := New(src, spec, 1)
	if got := m.CacheBytes(pages*matmul.PagePositions) - m.CacheBytes(0); got != want || want == 0 {
		t.Errorf("the forecast has %d bytes for %d pages, and the engine %d", got, pages, want)
	}
}

func TestEveryArchitectureHasAForecast(t *testing.T) {
	for _, o := range testmodel.EachArchitecture() {
		src, err := source.Open(t.Context(), testmodel.Write(t, o), source.Options{})
		testenv.Must(t, err)
		spec, err := engine.Check(src)
		testenv.Must(t, err)
		m := New(src, spec, 1)
		total := func(chunks int) (e job.Estimate) {
			text := Text{chunks, 64}
			steps, _ := m.Rounding(Feedback{Gradients: true, Given: text, Written: 1, Distilled: 1, Memory: 2e9})
			e.Add(append(steps, m.Calibrating(text), m.Evaluating(text, []Types{nil}, true, true))...)
			return e
		}
		short, long := total(4), total(400)
		if !(short.Seconds > 0 && long.Seconds > short.Seconds && long.Seconds < 100*short.Seconds) ||
			long.MemoryBytes <= short.MemoryBytes {
			t.Errorf("%s takes %+v, and on 100 times the text %+v", o.Architecture, short, long)
		}
		testenv.Must(t, src.Close())
	}
}
