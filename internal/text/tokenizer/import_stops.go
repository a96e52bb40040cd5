package tokenizer

import (
	"slices"

	"github.com/zenlm/zq/gguf"
)

func (im *importer) gatherStops() {
	if id, ok := im.roles["eos"]; ok {
		im.stops = []int32{id}
	}
	// generate() reads config.json only where generation_config.json is silent.
	ids := im.config.generation.role("eos")
	if ids == nil {
		ids = im.config.model.role("eos")
	}
	for _, spelling := range glmStopSpellings {
		if id, ok := im.ids[spelling]; ok && isGLM(im.ids) {
			ids = append(ids, id)
		}
	}
	for _, id := range ids {
		if int(id) >= max(len(im.entries), im.Rows) {
			im.Progress.Warnf("stop id %d of the model's configuration is outside the vocabulary, and is left out", id)
		} else if !slices.Contains(im.stops, id) {
			im.stops = append(im.stops, id)
		}
	}
}

// stopAtTurnEnd puts the template's marker first among the stop tokens after EOS, so that it gets a key
// if llama.cpp needs one.
func (im *importer) stopAtTurnEnd() {
	if im.TurnEnd == nil || im.Pooled || im.templates[defaultTemplate] == "" {
		return
	}
	draft := new(gguf.Metadata)
	im.write(draft)
	marker, found := im.TurnEnd(draft)
	if !found || len(im.stops) > 0 && im.stops[0] == marker {
		return
	}
	im.stops = slices.DeleteFunc(im.stops, func(id int32) bool { return id == marker })
	im.stops = slices.Insert(im.stops, min(1, len(im.stops)), marker)
}

// furtherStopKeys are all the keys that llama.cpp has for stop tokens besides EOS.
var furtherStopKeys = []string{keyEOT, keyEOM}

// furtherStops returns the stop tokens besides EOS: those that llama.cpp needs a key for, and those
// that it knows by their spelling.
func (im *importer) furtherStops() (unknown, known []int32) {
	for _, id := range im.stops[min(1, len(im.stops)):] {
		text := im.entries[id].text
		if slices.Contains(stopSpellings, text) && !slices.Contains(recentStopSpellings, text) {
			known = append(known, id)
		} else {
			unknown = append(unknown, id)
		}
	}
	return unknown, known
}

func (im *importer) warnOfStops() {
	if len(im.stops) == 0 {
		im.Progress.Warnf("the checkpoint names no end-of-text token: " +
			"set eos_token in tokenizer_config.json, or generation may not stop where it should")
	}
	unknown, _ := im.furtherStops()
	for _, id := range unknown[min(len(furtherStopKeys), len(unknown)):] {
		im.Progress.Warnf("llama.cpp takes three stop ids, and may not stop at token %d, %q; zq will",
			id, im.entries[id].text)
	}
}

func (im *importer) writeStops(meta *gguf.Metadata) {
	if len(im.stops) < 2 {
		return
	}
	meta.Set(keyStops, im.stops)
	further := slices.Concat(im.furtherStops())
	for i, key := range furtherStopKeys[:min(len(furtherStopKeys), len(further))] {
		meta.Set(key, uint32(further[i]))
	}
}
