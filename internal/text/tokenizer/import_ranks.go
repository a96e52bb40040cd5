package tokenizer

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"strconv"
	"strings"
)

// This file reads the two formats of the tiktoken library. They have no merges, only tokens in order of
// rank: two neighbours merge if they make a token, and the lowest rank goes first.

const (
	tiktokenName = "tiktoken.model"
	tekkenName   = "tekken.json"
)

// maxRankedBytes limits a token, since finding its merge takes more than linear time. Real ones have up to 256.
const maxRankedBytes = 4096

// putRanked gives the next id to a token in base64.
func (im *importer) putRanked(encoded, file string) error {
	data, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil || len(data) == 0 || len(data) > maxRankedBytes {
		return fmt.Errorf("%s: token %d, %.40q, is not 1 to %d bytes in base64: download the file again",
			im.path(file), len(im.entries), encoded, maxRankedBytes)
	}
	spelling := make([]rune, len(data))
	for i, b := range data {
		spelling[i] = runeOf[b]
	}
	return im.putPiece(entry{text: string(spelling), kind: typeNormal}, file)
}

// finishRanked finds the merges. In any text a token comes about as it does from its own bytes alone,
// so the last merge there is the only one that it needs.
func (im *importer) finishRanked(file string) error {
	for b, r := range runeOf {
		if lookup(im.ids, string(r)) == none {
			return fmt.Errorf("%s has no token for the byte %#02x: download the file again", im.path(file), b)
		}
	}
	var m merger
	for _, e := range im.entries {
		if e.kind != typeNormal {
			continue
		}
		m.reset()
		for at, r := range e.text {
			m.add(none, at, at+len(string(r)))
		}
		parts := m.merge(func(left, right symbol) (int32, float32) {
			joined := e.text[left.start:right.end]
			id := lookup(im.ids, joined)
			if id == none || len(joined) == len(e.text) || im.entries[id].kind != typeNormal {
				return none, 0
			}
			return id, float32(id)
		})
		if len(parts) == 2 {
			im.merges = append(im.merges, e.text[:parts[0].end]+" "+e.text[parts[0].end:])
		}
	}
	im.model, im.wholeWords = modelByteLevel, true
	return nil
}

// useTiktoken reads lines of a token and its rank, if the folder has them.
func (im *importer) useTiktoken() (bool, error) {
	text, found, err := im.readList(tiktokenName)
	if !found {
		return false, err
	}
	for i, line := range strings.Split(text, "\n") {
		fields := strings.Fields(line)
		if len(fields) == 0 {
			continue
		}
		if len(fields) != 2 || fields[1] != strconv.Itoa(len(im.entries)) {
			return true, fmt.Errorf("%s: line %d: %.80q is not a token and the next rank, %d: download the file again",
				im.path(tiktokenName), i+1, line, len(im.entries))
		}
		if err := im.putRanked(fields[0], tiktokenName); err != nil {
			return true, err
		}
	}
	if err := im.finishRanked(tiktokenName); err != nil {
		return true, err
	}
	// The split rule and the reserved tokens are in the tokenizer's Python code. This class is Moonshot's.
	const kimiClass, kimiRule, kimiReserved = "TikTokenTokenizer", "kimi-k2", 256
	if im.config.tokenizer.Class != kimiClass && im.Pre == "" {
		return true, fmt.Errorf("%s holds no split rule, and tokenizer_config.json does not name Kimi's %s: "+
			"add that file, or name the rule with --tokenizer-pre (%s)", im.path(tiktokenName), kimiClass, ruleNames())
	}
	im.Pre = cmp.Or(im.Pre, kimiRule)
	im.rule = ruleNamed(im.Pre)
	im.trainedSplit = im.rule.trained != nil
	if im.config.tokenizer.Class != kimiClass {
		return true, nil
	}
	for id, end := len(im.entries), min(len(im.entries)+kimiReserved, cmp.Or(im.Rows, MaxTokens)); id < end; id++ {
		reserved := entry{text: fmt.Sprintf("<|reserved_token_%d|>", id), kind: typeControl}
		if err := im.putPiece(reserved, tiktokenName); err != nil {
			return true, err
		}
	}
	return true, nil
}

// tekkenFile is Mistral's tekken.json. The special tokens take the first ids, and the vocabulary may
// list more tokens than the model has.
type tekkenFile struct {
	Config struct {
		Pattern  string `json:"pattern"`
		Size     int    `json:"default_vocab_size"`
		Specials int    `json:"default_num_special_tokens"`
	} `json:"config"`
	Vocab []struct {
		Rank  int    `json:"rank"`
		Bytes string `json:"token_bytes"`
	} `json:"vocab"`
	Specials []struct {
		Rank int    `json:"rank"`
		Text string `json:"token_str"`
	} `json:"special_tokens"`
}

// maxTekkenSpecials limits the tokens that a file asks for without listing them. Real ones have 1,000.
const maxTekkenSpecials = 1 << 16

// earlyTekkenSpecials are those of the files that list none.
var earlyTekkenSpecials = []string{
	"<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
	"[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
	"[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
}

// specials returns the spelling of each special token, or an error if the file's counts and ranks disagree.
func (f *tekkenFile) specials() ([]string, error) {
	count, size := f.Config.Specials, f.Config.Size
	if count > maxTekkenSpecials {
		return nil, fmt.Errorf("its config asks for %d special tokens, and zq takes up to %d", count, maxTekkenSpecials)
	}
	if count < len(f.Specials) || size < count || size > MaxTokens || size-count > len(f.Vocab) {
		return nil, fmt.Errorf("its config asks for %d tokens of which %d are special, but it lists %d and %d",
			size, count, len(f.Vocab), len(f.Specials))
	}
	names := make([]string, count)
	for id := range names {
		names[id] = fmt.Sprintf("<SPECIAL_%d>", id)
	}
	if f.Specials == nil {
		copy(names, earlyTekkenSpecials)
	}
	for i, token := range f.Specials {
		if token.Rank != i {
			return nil, fmt.Errorf("special token %d has the rank %d", i, token.Rank)
		}
		names[i] = token.Text
	}
	for i, token := range f.Vocab[:size-count] {
		if token.Rank != i {
			return nil, fmt.Errorf("token %d of its vocab has the rank %d", i, token.Rank)
		}
	}
	return names, nil
}

// useTekken reads tekkenName, if the folder has it.
func (im *importer) useTekken() (bool, error) {
	var file tekkenFile
	if found, err := im.readJSON(tekkenName, &file); !found {
		return false, err
	}
	specials, err := file.specials()
	if err != nil {
		return true, fmt.Errorf("%s: %w: download the file again", im.path(tekkenName), err)
	}
	for _, text := range specials {
		if err := im.putPiece(entry{text: text, kind: typeControl}, tekkenName); err != nil {
			return true, err
		}
	}
	for _, token := range file.Vocab[:file.Config.Size-len(specials)] {
		if err := im.putRanked(token.Bytes, tekkenName); err != nil {
			return true, err
		}
	}
	if err := im.finishRanked(tekkenName); err != nil {
		return true, err
	}
	for role, text := range map[string]string{"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"} {
		if id, ok := im.ids[text]; ok {
			im.roles[role] = id
		}
	}
	im.addBOS = true
	return true, im.chooseRule([]string{respell.Replace(file.Config.Pattern)}, tekkenName)
}

// warnOfTekken points out a tokenizer.json with another split rule than the model was trained with,
// as some of Mistral's have.
func (im *importer) warnOfTekken() {
	if im.rule == ruleNamed("tekken") {
		return
	}
	var file tekkenFile
	// tokenizer.json suffices, so a file that cannot be read is passed over.
	if found, _ := im.readJSON(tekkenName, &file); !found {
		return
	}
	if own := fittingRule([]string{respell.Replace(file.Config.Pattern)}, true); own != nil && own != im.rule {
		im.Progress.Warnf("the split rule is %s, but %s has %s, with which Mistral trains: "+
			"pass --tokenizer-pre %[3]s to use that", im.Pre, tekkenName, own.names[0])
	}
}
