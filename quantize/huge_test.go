package quantize

import (
	"strings"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testmodel"
)

// plantNeuron makes one neuron of a feed-forward network fire thousands of times as strongly as the rest, on the
// few tokens that have a mark in their embedding. It writes to one channel of the stream, as in trained models.
func plantNeuron(network string) func(map[string]*testmodel.Tensor) {
	return func(tensors map[string]*testmodel.Tensor) {
		const mark, channel, neuron = 5, 9, 3
		embedding := tensors["model.embed_tokens.weight"]
		width := embedding.Shape[1]
		for row := range embedding.Shape[0] {
			embedding.Values[row*width+mark] = 0
			if row%41 == 0 {
				embedding.Values[row*width+mark] = 30
			}
		}
		for name, t := range tensors {
			switch {
			case !strings.Contains(name, "layers.0.") || !strings.Contains(name, network):
			case strings.HasSuffix(name, "gate_proj.weight"), strings.HasSuffix(name, "up_proj.weight"):
				t.Values[neuron*width+mark] = 4
			case strings.HasSuffix(name, "down_proj.weight"):
				t.Values[channel*t.Shape[1]+neuron] = 1
			}
		}
	}
}

// plantHeadChannel makes one of the head's inputs huge. The function stays the same.
func plantHeadChannel(tensors map[string]*testmodel.Tensor) {
	const channel, factor = 7, 300
	tensors["model.norm.weight"].Values[channel] *= factor
	head := tensors["lm_head.weight"]
	for row := range head.Shape[0] {
		head.Values[row*head.Shape[1]+channel] /= factor
	}
}

func TestHugeActivationsLeaveTheDefaultNoWorseThanRTN(t *testing.T) {
	for place, o := range map[string]testmodel.Options{
		"a dense layer": {Edit: plantNeuron("mlp.")},
		"experts":       {Architecture: "qwen3_moe", Edit: plantNeuron("experts.")},
		"the head":      {Edit: plantHeadChannel},
	} {
		task := Options{Model: testmodel.Write(t, short(o)), Type: "Q4_0", Mix: "stock", Chunks: 24}
		best := quantize(t, task)
		task.Method = "rtn"
		if plain := quantize(t, task); !(best.Check.KLDMean <= plain.Check.KLDMean) {
			t.Errorf("%s: the default has a KLD of %g, and rtn %g", place, best.Check.KLDMean, plain.Check.KLDMean)
		}
	}
}
