package source

import (
	"fmt"
	"math"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/base/pyjson"
	"github.com/zenlm/zq/internal/model/authorship"
	"github.com/zenlm/zq/job"
)

const (
	generationName = "generation_config.json"
	sizeLabelKey   = "general.size_label"
	fileTypeKey    = "general.file_type"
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

// count returns the number of parameters, and how many of them a token uses.
func (m *Model) count() (parameters, active int64) {
	architecture, _ := m.Meta.String("general.architecture")
	experts, _ := m.Meta.Int(architecture + ".expert_count")
	used, _ := m.Meta.Int(architecture + ".expert_used_count")
	for _, t := range m.Tensors {
		parameters += t.Elements()
		if strings.Contains(t.Name, "_exps.") && experts > 0 {
			active += t.Elements() / int64(experts) * int64(used)
		} else {
			active += t.Elements()
		}
	}
	return parameters, active
}

func (m *Model) countedLabel() string { return authorship.SizeLabel(m.count()) }

// relabel follows a change in the tensors. A label from the model's name stays unless the size is now another.
func (m *Model) relabel(countedBefore string) {
	if _, labelled := m.Meta.Get(sizeLabelKey); labelled && m.countedLabel() != countedBefore {
		m.Meta.Set(sizeLabelKey, m.countedLabel())
	}
}

// describe sets a checkpoint's keys that follow from its tensors, and puts those of its authorship after its name.
func (m *Model) describe(about authorship.Model) {
	about.Parameters, about.Active = m.count()
	m.Meta.Set(fileTypeKey, fileTypes[m.MainType()])
	ordered := &gguf.Metadata{}
	for _, key := range m.Meta.Keys() {
		value, _ := m.Meta.Get(key)
		ordered.Set(key, value)
		if key == "general.name" {
			about.WriteKeys(ordered)
		}
	}
	m.Meta = ordered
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
		// These are llama.cpp's own.
		{"penalty_repeat", "penalty_repeat"}, {"penalty_last_n", "penalty_last_n"},
		{"xtc_probability", "xtc_probability"}, {"xtc_threshold", "xtc_threshold"},
		{"mirostat", "mirostat"}, {"mirostat_tau", "mirostat_tau"}, {"mirostat_eta", "mirostat_eta"},
	} {
		switch value, ok := settings[key.from].(float64); {
		case settings[key.from] == nil, key.from == "top_k" && value == -1: // vLLM's way to turn it off
		case !ok || value < 0 || value > math.MaxInt32:
			progress.Warnf("%s: %s is %.40q, and is left out: write a number of 0 or more, without quotes",
				f.path(generationName), key.from, fmt.Sprint(settings[key.from]))
		case key.from == "top_k", key.from == "penalty_last_n", key.from == "mirostat":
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
