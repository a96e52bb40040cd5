package layerwise

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
)

func TestProgressRisesInSmallStepsAndIsWholeOnlyAtTheEnd(t *testing.T) {
	for _, architecture := range []string{"llama", "granitemoe", "deepseek_v3"} {
		r := start(t, testmodel.Options{Architecture: architecture}, false, rand.New(rand.NewPCG(1, 2)))
		types := map[string]gguf.Type{}
		for _, tensor := range r.original.Source.Tensors {
			types[tensor.Name] = tensor.Type
		}
		for name := range Measurable(r.original.Spec) {
			if tensor := r.original.Source.Tensor(name); tensor != nil && tensor.Columns()%32 == 0 {
				types[name] = gguf.Q4_0
			}
		}
		shares := []float64{0}
		r.Progress = func(e job.Event) {
			if e.Stage == "quantizing" {
				shares = append(shares, float64(e.Done)/float64(e.Total))
			}
		}
		_, err := r.Quantize(t.Context(), types)
		testenv.Must(t, err)
		if whole := slices.Index(shares, 1); whole != len(shares)-1 {
			t.Errorf("%s is whole at event %d of %d", architecture, whole, len(shares)-1)
		}
		for i := 1; i < len(shares); i++ {
			if step := shares[i] - shares[i-1]; step < 0 || step > 0.2 {
				t.Errorf("%s goes from %v to %v", architecture, shares[i-1], shares[i])
			}
		}
	}
}
