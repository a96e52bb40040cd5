package serve

import (
	"maps"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/zenlm/zq/internal/testkit/testenv"
	"github.com/zenlm/zq/internal/testkit/testmodel"
	"github.com/zenlm/zq/job"
	"github.com/zenlm/zq/quantize/delta"
)

// writeAdapter saves a LoRA of rank 2 for the first block's queries.
func writeAdapter(t *testing.T) string {
	tensors := map[string]*testmodel.Tensor{}
	for name, shape := range map[string][]int{"A": {2, 64}, "B": {64, 2}} {
		values := make([]float32, 128)
		for i := range values {
			values[i] = float32(math.Sin(float64(i*i+shape[0]))) / 2
		}
		key := "base_model.model.model.layers.0.self_attn.q_proj.lora_" + name + ".weight"
		tensors[key] = &testmodel.Tensor{DType: "F32", Shape: shape, Values: values}
	}
	const config = `{"peft_type": "LORA", "r": 2, "lora_alpha": 4}`
	folder := filepath.Dir(testenv.WriteFile(t, "adapter_config.json", config))
	weights := testmodel.Safetensors(t, tensors)
	testenv.Must(t, os.WriteFile(filepath.Join(folder, "adapter_model.safetensors"), weights, 0o600))
	return folder
}

func TestFineTunesShareABatchAndNothingElse(t *testing.T) {
	testenv.NeedOwnEngine(t, "fine-tunes that share a base")
	shape := testmodel.Options{Biases: true}
	base, variants := testmodel.Write(t, shape), map[string]job.Adapter{"lora": {Path: writeAdapter(t), Scale: 0.5}}
	for name, o := range map[string]delta.Options{
		"signs":  {Fine: testmodel.Tuned(t, shape, 1), Chunks: 1},
		"longer": {Fine: testmodel.Tuned(t, shape, 2, "@new"), Chunks: 1, Bits: 2},
		"exact":  {Fine: testmodel.Tuned(t, shape, 3), Lossless: true},
	} {
		o.Base, o.Output, o.NoEval = base, filepath.Join(t.TempDir(), name), true
		_, err := delta.Run(t.Context(), o)
		testenv.Must(t, err)
		variants[name] = job.Adapter{Path: o.Output, Delta: true}
	}
	var requests []object
	var alone []string
	folder := t.TempDir()
	for _, name := range append(slices.Sorted(maps.Keys(variants)), "base") {
		o := Options{Alias: "base", DiskFolder: folder}
		if name != "base" {
			o.Variants = map[string]job.Adapter{name: variants[name]}
		}
		s := start(t, o, base)
		for seed := range 2 {
			request := greedy(digits(seed, 150), 40)
			request["model"] = name
			got := s.call(completions, request)
			if got.cached() > 4 || slices.Contains(alone, got.bits()) {
				t.Errorf("%s reuses %d tokens, or answers like another", name, got.cached())
			}
			requests, alone = append(requests, request), append(alone, got.bits())
		}
		s.stop()
	}
	for _, o := range []Options{
		{BatchTokens: 200, Settings: job.Settings{Threads: 2}}, {DiskFolder: folder, Lookup: true},
	} {
		o.Alias, o.Variants = "base", variants
		s := start(t, o, base)
		for i, got := range together(s, requests) {
			if got != alone[i] {
				t.Errorf("%s answers otherwise in company", requests[i]["model"])
			}
		}
		s.call(completions, object{"model": "other", "prompt": "1"}).is(http.StatusNotFound)
	}

	const first = "choices.0.logprobs.token_logprobs.0"
	apart := start(t, Options{Variants: variants}, base).call(completions, requests[4]).get(first).(float64)
	lora := job.Settings{Adapters: []job.Adapter{variants["lora"]}}
	merged := start(t, Options{Settings: lora}, base).call(completions, requests[4]).get(first).(float64)
	if requests[4]["model"] != "lora" || math.Abs(apart-merged) > 1e-4 {
		t.Errorf("the adapter gives %g apart, and %g merged", apart, merged)
	}
}
