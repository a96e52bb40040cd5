package quantize

import (
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testmodel"
)

func TestABoundOnSpeedKeepsToRepackedTypes(t *testing.T) {
	model := testmodel.Write(t, short(testmodel.Options{Width: 256, FeedForward: 256}))
	slow := func(o Options) (tensors int) {
		o.Model, o.Chunks, o.NoEval = model, 2, true
		for _, tensor := range quantize(t, o).Tensors {
			if !strings.Contains("Q2_K Q4_K IQ4_NL F32", tensor.Type) {
				tensors++
			}
		}
		return tensors
	}
	free, usual := slow(Options{Rotate: true, MixSpeed: 0.1}), slow(Options{Rotate: true})
	if tight := slow(Options{Rotate: true, MixSpeed: 1.1}); tight >= usual || usual >= free {
		t.Errorf("the tensors of slow types are %d at 1.1, %d by default and %d at 0.1", tight, usual, free)
	}
	refused(t, Options{Model: model, MixSpeed: 3}, "the fastest file")
	refused(t, Options{Model: model, MixSpeed: -1}, "cannot be negative")
	refused(t, Options{Model: model, MixSpeed: 0.9, Mix: "stock"}, "--mix-speed")
}
