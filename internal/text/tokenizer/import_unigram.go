package tokenizer

import (
	"encoding/base64"
	"fmt"
	"math"
	"slices"
)

// fairseqModelName is where XLM-RoBERTa keeps its SentencePiece model, which despite the name is Unigram.
const fairseqModelName = "sentencepiece.bpe.model"

// useUnigramFile takes a tokenizer.json whose model is Unigram.
func (im *importer) useUnigramFile(file *tokenizerFile) error {
	const name = "tokenizer.json"
	pieces, _ := file.Model.Vocab.([]any)
	for id, item := range pieces {
		text, score, ok := scoredPiece(item)
		if !ok {
			return fmt.Errorf("%s: item %d of the vocabulary is not a token and its score", im.path(name), id)
		}
		if err := im.putPiece(entry{text: text, score: score, kind: typeNormal}, name); err != nil {
			return err
		}
	}
	unknown := file.Model.UnknownID
	if unknown == nil || *unknown < 0 || *unknown >= len(pieces) {
		return fmt.Errorf("%s: the model is Unigram, but its unk_id names none of its %d tokens",
			im.path(name), len(pieces))
	}
	im.entries[*unknown].kind = typeUnknown
	if err := im.readUnigramSteps(file); err != nil {
		return fmt.Errorf("%s: %w", im.path(name), err)
	}
	return im.finishUnigram(name, file.Model.ByteFallback)
}

func scoredPiece(item any) (text string, score float32, ok bool) {
	pair, _ := item.([]any)
	if len(pair) != 2 {
		return "", 0, false
	}
	text, isText := pair[0].(string)
	value, isNumber := pair[1].(float64)
	return text, float32(value), isText && isNumber && math.Abs(value) <= math.MaxFloat32
}

// readUnigramSteps accepts the ways in which transformers has spelled SentencePiece's own preparation of text.
func (im *importer) readUnigramSteps(file *tokenizerFile) error {
	for _, s := range slices.Concat(file.Normalizer.flat(), file.PreTokenizer.flat()) {
		switch {
		case s.Type == "Precompiled" && im.characterMap == nil:
			var err error
			im.characterMap, err = base64.StdEncoding.DecodeString(s.CharacterMap)
			if err != nil {
				return fmt.Errorf("precompiled_charsmap is not base64 (%w): download the file again", err)
			}
		case s.Type == "WhitespaceSplit", s.Type == "Strip",
			s.Type == "Replace" && s.Pattern.Regex == " {2,}" && (s.Content == " " || s.Content == spaceMark):
			im.collapseSpaces = true
		case s.Type == "Metaspace":
			always := s.PrependScheme == "" || s.PrependScheme == prependAlways
			im.spacePrefix = always && (s.AddPrefixSpace == nil || *s.AddPrefixSpace) && (s.Split == nil || *s.Split)
		case im.Pre == "":
			return fmt.Errorf("the tokenizer is Unigram, and its %.40q step is no part of SentencePiece: "+
				"pass --tokenizer-pre default to leave the step out", s.Type)
		}
	}
	if !im.spacePrefix {
		return fmt.Errorf("the tokenizer is Unigram, but has no Metaspace step that starts each word with %s, "+
			"and GGUF has no other way", spaceMark)
	}
	return nil
}

// useFairseqModel takes the vocabulary from fairseqModelName, if the folder has it. The ids are
// fairseq's: its four special tokens come in place of SentencePiece's three, and the mask comes last.
func (im *importer) useFairseqModel() (bool, error) {
	m, err := im.readModelFile(fairseqModelName)
	if m == nil {
		return false, err
	}
	if m.algorithm != algorithmUnigram || len(m.pieces) < 3 || m.pieces[0].kind != typeUnknown {
		return true, fmt.Errorf("%s is not laid out as XLM-RoBERTa's is: add tokenizer.json", im.path(fairseqModelName))
	}
	m.pieces = slices.Concat([]entry{
		{text: "<s>", kind: typeControl}, {text: "<pad>", kind: typeControl},
		{text: "</s>", kind: typeControl}, {text: "<unk>", kind: typeUnknown},
	}, m.pieces[3:], []entry{{text: "<mask>", kind: typeControl, flags: stripLeft}})
	im.addBOS, im.addEOS, im.addSeparator = true, true, true
	return true, im.useUnigramModel(m, fairseqModelName)
}

func (im *importer) useUnigramModel(m *modelFile, name string) error {
	for _, piece := range m.pieces {
		if err := im.putPiece(piece, name); err != nil {
			return err
		}
	}
	im.spacePrefix, im.collapseSpaces, im.characterMap = m.spacePrefix, m.collapses, m.characterMap
	return im.finishUnigram(name, slices.ContainsFunc(m.pieces, func(e entry) bool { return e.kind == typeByte }))
}

func (im *importer) finishUnigram(name string, byteFallback bool) error {
	im.model, im.Pre, im.trainedSplit = modelUnigram, "default", true
	if _, err := parseCharacterMap(im.characterMap); err != nil {
		return fmt.Errorf("%s: the character map cannot be read, as %w: download the file again", im.path(name), err)
	}
	unknown := slices.IndexFunc(im.entries, func(e entry) bool { return e.kind == typeUnknown })
	long := slices.IndexFunc(im.entries, func(e entry) bool { return len(e.text) > maxPieceBytes })
	switch {
	case byteFallback:
		return fmt.Errorf("%s: the tokenizer is Unigram with byte fallback, which GGUF cannot express", im.path(name))
	case unknown < 0:
		return fmt.Errorf("%s: the tokenizer is Unigram, but has no unknown token", im.path(name))
	case long >= 0:
		return fmt.Errorf("%s: token %d has more than the %d bytes that a Unigram token may have",
			im.path(name), long, maxPieceBytes)
	}
	im.roles["unk"] = int32(unknown)
	return nil
}
