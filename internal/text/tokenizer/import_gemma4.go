package tokenizer

import (
	"slices"
	"strings"
)

// gemma4Printed are the markers of reasoning and calls. llama.cpp's parser needs them to be printed,
// so its files have them as user-defined tokens.
var gemma4Printed = []string{
	"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", `<|"|>`,
}

// isGemma4 reports whether a vocabulary in SentencePiece's spelling is to be stored with its merges,
// as llama.cpp's converter stores Gemma 4's. That form has no leading space.
func (im *importer) isGemma4() bool {
	if im.spacePrefix {
		return false
	}
	if im.base != nil {
		model, _ := im.base.meta.String(keyModel)
		return model == modelGemma4
	}
	return strings.HasPrefix(im.config.model.Type, "gemma4")
}

func (im *importer) startGemma4() {
	im.model, im.Pre = modelGemma4, ruleGemma4
	for id := range im.entries {
		e := &im.entries[id]
		e.score = addedScore // it is never read
		if _, isByte := parseByteToken(e.text); isByte {
			e.kind = typeByte
		}
	}
}

// settleGemma4 does what llama.cpp does whatever the checkpoint says.
func (im *importer) settleGemma4() {
	im.addBOS = lookup(im.roles, "bos") != none
	for id := range im.entries {
		if e := &im.entries[id]; e.kind == typeControl && slices.Contains(gemma4Printed, e.text) {
			e.kind = typeUserDefined
			e.flags |= alsoControl
		}
	}
}
