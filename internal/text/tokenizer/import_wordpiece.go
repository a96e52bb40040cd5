package tokenizer

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/zenlm/zq/gguf"
)

// continuation starts a token that goes on with a word, in a checkpoint.
const continuation = "##"

// useWordPieceFile takes a tokenizer.json whose model is WordPiece.
func (im *importer) useWordPieceFile(file *tokenizerFile) error {
	const name = "tokenizer.json"
	vocab, _ := file.Model.Vocab.(map[string]any)
	if err := im.putVocab(vocab, name); err != nil {
		return err
	}
	normalizers, splitters := file.Normalizer.flat(), file.PreTokenizer.flat()
	if file.Model.WordPrefix != continuation || len(normalizers) != 1 || normalizers[0].Type != "BertNormalizer" ||
		len(splitters) != 1 || splitters[0].Type != "BertPreTokenizer" {
		return fmt.Errorf("%s: the tokenizer is WordPiece, but does not prepare text as BERT does, "+
			"and GGUF has no other way", im.path(name))
	}
	im.startWordPiece(normalizers[0].Lowercase, normalizers[0].StripAccents)
	return nil
}

// useWordList takes the vocabulary from vocab.txt, a token to a line, if the folder has it.
func (im *importer) useWordList() (bool, error) {
	text, found, err := im.readList("vocab.txt")
	if !found {
		return false, err
	}
	// No word holds a space, so one at the end of a line is an editor's.
	for line := range strings.Lines(strings.TrimRight(text, " \t\n")) {
		token := entry{text: strings.TrimRight(line, " \t\n"), kind: typeNormal}
		if err := im.put(len(im.entries), token, "vocab.txt"); err != nil {
			return true, err
		}
	}
	im.startWordPiece(nil, nil)
	return true, nil
}

// startWordPiece lays tokenizer_config.json over the normalizer's settings, as transformers does.
func (im *importer) startWordPiece(lowercase, stripAccents *bool) {
	config := &im.config.tokenizer
	im.model, im.Pre, im.addBOS, im.addEOS = modelWordPiece, "default", true, true
	im.lowercase = *cmp.Or(config.Lowercase, lowercase, new(true))
	im.stripAccents = *cmp.Or(config.StripAccents, stripAccents, &im.lowercase)
	if !im.lowercase || !im.stripAccents {
		im.Progress.Warnf("the tokenizer keeps case or accents, " +
			"which older builds of llama.cpp, such as b9222, drop whatever the file says")
	}
}

// writeWordPiece respells the tokens as GGUF has them.
func (im *importer) writeWordPiece(meta *gguf.Metadata, tokens []string) {
	for id, e := range im.entries {
		if rest, goesOn := strings.CutPrefix(e.text, continuation); e.kind == typeNormal && goesOn && rest != "" {
			tokens[id] = rest
		} else if e.kind == typeNormal {
			tokens[id] = spaceMark + e.text
		}
	}
	meta.Set(keyTokens, tokens)
	meta.Set(keyLowercase, im.lowercase)
	meta.Set(keyStripAccents, im.stripAccents)
	meta.Set(keyAddSeparator, false) // the EOS after the first of two texts is one
}
