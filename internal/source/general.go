package source

import (
	"context"
	"fmt"
	"math"
	"path"
	"strings"

	"github.com/zenlm/zq/gguf"
	"github.com/zenlm/zq/internal/pyjson"
)

const (
	generationName = "generation_config.json"
	modulesName    = "modules.json"

	sizeLabelKey = "general.size_label"
	fileTypeKey  = "general.file_type"
)

// floatFileTypes holds the values of general.file_type for unquantized models.
var floatFileTypes = map[gguf.Type]uint32{gguf.F32: 0, gguf.F16: 1, gguf.BF16: 32}

// MainType returns the type that holds the most values; of equals, the first to get there.
func (m *Model) MainType() gguf.Type {
	counts := map[gguf.Type]int64{}
	main := gguf.F32
	for _, t := range m.Tensors {
		if counts[t.stored] += t.Elements(); counts[t.stored] > counts[main] {
			main = t.stored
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
	m.Meta.Set(fileTypeKey, floatFileTypes[m.MainType()])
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
// takes as its defaults. One that is no usable number is left out.
func readSampling(f *folder, meta *gguf.Metadata) error {
	if !f.has(generationName) {
		return nil
	}
	var settings map[string]any
	if err := pyjson.ReadFile(f.path(generationName), &settings); err != nil {
		return err
	}
	for _, key := range []struct{ from, to string }{
		{"top_k", "top_k"}, {"top_p", "top_p"}, {"min_p", "min_p"}, {"temperature", "temp"}, {"repetition_penalty", "penalty_repeat"},
	} {
		switch value, ok := settings[key.from].(float64); {
		case !ok || value < 0 || value > math.MaxInt32:
		case key.from == "top_k":
			meta.Set("general.sampling."+key.to, int32(value))
		default:
			meta.Set("general.sampling."+key.to, float32(value))
		}
	}
	return nil
}

// readPooling records how a sentence-transformers model makes one vector of a
// text. By this key llama.cpp and Ollama know an embedding model.
func readPooling(ctx context.Context, f *folder, architecture string, meta *gguf.Metadata) error {
	if !f.has(modulesName) {
		return nil
	}
	var modules []struct{ Type, Path string }
	if err := pyjson.ReadFile(f.path(modulesName), &modules); err != nil {
		return err
	}
	for _, module := range modules {
		if !strings.HasSuffix(module.Type, "Pooling") {
			continue
		}
		// Only a name in the folder's own list is opened, so none leads outside it.
		name := path.Join(module.Path, configName)
		if !f.has(name) {
			return fmt.Errorf("%s has no %.120q, though its %s names it: download that folder too", f.label, name, modulesName)
		}
		if err := f.fetch(ctx, among(name)); err != nil {
			return err
		}
		var settings map[string]any
		if err := pyjson.ReadFile(f.path(name), &settings); err != nil {
			return err
		}
		// In the order of llama.cpp's values, which start at 1.
		for i, mode := range []struct{ name, flag string }{{"mean", "mean_tokens"}, {"cls", "cls_token"}, {"lasttoken", "lasttoken"}} {
			if on, _ := settings["pooling_mode_"+mode.flag].(bool); on || settings["pooling_mode"] == mode.name {
				meta.Set(architecture+".pooling_type", uint32(i+1))
				return nil
			}
		}
		return fmt.Errorf("%s asks for a pooling that GGUF cannot express: it has mean, cls and lasttoken", f.path(name))
	}
	return nil
}
