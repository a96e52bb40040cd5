package source

import (
	"fmt"
	"math"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/job"
)

const (
	generationName = "generation_config.json"

	sizeLabelKey = "general.size_label"
	fileTypeKey  = "general.file_type"
)

// fileTypes holds the values of general.file_type for the types that a checkpoint's tensors can have.
var fileTypes = map[gguf.Type]uint32{
	gguf.F32: 0, gguf.F16: 1, gguf.BF16: 32,
	gguf.Q4_0: 2, gguf.Q4_1: 3, gguf.Q8_0: 7, gguf.Q5_0: 8, gguf.Q5_1: 9, gguf.MXFP4: 38,
}

// MainType returns the type that holds the most values; of equals, the first to get there.
func (m *Model) MainType() gguf.Type {
	counts := map[gguf.Type]int64{}
	main := gguf.F32
	for _, t := range m.Tensors {
		counts[t.Type] += t.Elements()
		if counts[t.Type] > counts[main] {
			main = t.Type
		}
	}
	return main
}

// describeTensors sets a checkpoint's keys that follow from its tensors.
func (m *Model) describeTensors() {
	var parameters int64
	for _, t := range m.Tensors {
		parameters += t.Elements()
	}
	m.Meta.Set(sizeLabelKey, sizeLabel(parameters))
	m.Meta.Set(fileTypeKey, fileTypes[m.MainType()])
}

// sizeLabel gives a count two digits or more: 135M, 1.7B.
func sizeLabel(parameters int64) string {
	size, units := float64(parameters)/1000, "KMBT"
	for size > 1000 && len(units) > 1 {
		size, units = size/1000, units[1:]
	}
	if size < 9.5 {
		return fmt.Sprintf("%.1f%c", size, units[0])
	}
	return fmt.Sprintf("%.0f%c", size, units[0])
}

// readSampling carries over the authors' sampling settings, which llama.cpp
// takes as its defaults. One that is no usable number is left out, with a warning.
func readSampling(f *folder, meta *gguf.Metadata, progress job.Progress) error {
	if !f.has(generationName) {
		return nil
	}
	var settings map[string]any
	if err := pyjson.ReadFile(f.path(generationName), &settings); err != nil {
		return err
	}
	for _, key := range []struct{ from, to string }{
		{"top_k", "top_k"}, {"top_p", "top_p"}, {"min_p", "min_p"},
		{"temperature", "temp"}, {"repetition_penalty", "penalty_repeat"},
	} {
		switch value, ok := settings[key.from].(float64); {
		case settings[key.from] == nil, key.from == "top_k" && value == -1: // vLLM's way to turn it off
		case !ok || value < 0 || value > math.MaxInt32:
			progress.Warnf("%s: %s is %.40q, and is left out: write a number of 0 or more, without quotes",
				f.path(generationName), key.from, fmt.Sprint(settings[key.from]))
		case key.from == "top_k":
			meta.Set("general.sampling."+key.to, int32(value))
		default:
			meta.Set("general.sampling."+key.to, float32(value))
		}
	}
	listed, _ := settings["suppress_tokens"].([]any)
	var suppressed []int32
	for _, item := range listed {
		id, ok := item.(float64)
		if !ok || id < 0 || id > math.MaxInt32 || id != math.Trunc(id) {
			return fmt.Errorf("%s: suppress_tokens has %.40q: list only tokens' ids",
				f.path(generationName), fmt.Sprint(item))
		}
		suppressed = append(suppressed, int32(id))
	}
	if suppressed != nil {
		meta.Set("tokenizer.ggml.suppress_tokens", suppressed)
	}
	return nil
}
