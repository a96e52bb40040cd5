package tokenizer

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode/utf8"
)

// Original is a checkpoint's tokenizer.json, as a witness of whether Import has understood it.
// A folder without that file has nothing to say.
type Original struct {
	path string
	file tokenizerFile
}

// ReadOriginal reads the tokenizer.json of a checkpoint folder, if it has one.
func ReadOriginal(dir string) (*Original, error) {
	im := &importer{dir: dir}
	o := &Original{path: im.path("tokenizer.json")}
	_, err := im.readJSON("tokenizer.json", &o.file)
	return o, err
}

// Splitting returns t with the file's own split patterns in place of those of the rule that was
// chosen for it. It is for short texts.
func (o *Original) Splitting(t *Tokenizer) (*Tokenizer, error) {
	chosen, ok := t.model.(*byteLevel)
	if !ok || o.file.PreTokenizer == nil {
		return t, nil
	}
	_, patterns := o.file.splitting()
	split, err := newSplitter(patterns, time.Second)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", o.path, err)
	}
	own, model := *t, *chosen
	own.model, model.splitter = &model, split
	return &own, nil
}

// CheckPieces passes every token of the file through the file's own decoder, and returns an error that
// names the first which t decodes to other text. Control tokens are never printed, and are left out.
func (o *Original) CheckPieces(t *Tokenizer) error {
	steps := o.file.Decoder.flat()
	vocab, _ := o.file.Model.Vocab.(map[string]any)
	tokens := make([]string, t.Size())
	for token, value := range vocab {
		if id, _ := value.(float64); t.has(int32(id)) {
			tokens[int(id)] = token
		}
	}
	pieces, _ := o.file.Model.Vocab.([]any)
	for id, item := range pieces[:min(len(pieces), len(tokens))] {
		tokens[id], _, _ = scoredPiece(item)
	}
	inBase := slices.Clone(tokens)
	for _, token := range o.file.AddedTokens {
		if id := int32(token.ID); t.has(id) && vocab[token.Content] == nil {
			tokens[id] = token.Content
		}
	}
	for id := range int32(len(tokens)) {
		token := tokens[id]
		if token == "" || t.isSpecial(id) || t.types[id] == typeUnused {
			continue
		}
		if t.flags.has(id, normalized) && t.types[id] == typeUserDefined {
			token = t.normalPrefix + t.model.normalize(token)
		}
		want, known := decodeToken(steps, token)
		if !known {
			return nil
		}
		// An added token that the decoder would break is kept as text.
		if got := t.Piece(id); !bytes.Equal(got, want) && (inBase[id] != "" || utf8.Valid(want)) {
			return fmt.Errorf("token %d decodes to %q, and to %q by %s", id, got, want, o.path)
		}
	}
	return nil
}

// decodeToken returns what a decoder makes of a token within a text, or false if it has a step that
// is not known here.
func decodeToken(steps []*step, token string) ([]byte, bool) {
	for _, s := range steps {
		switch {
		case s.Type == "Replace" && s.Pattern.String != "":
			token = strings.ReplaceAll(token, s.Pattern.String, s.Content)
		case s.Type == "Metaspace":
			token = unmarkSpaces(token)
		case s.Type == "ByteFallback":
			if b, ok := parseByteToken(token); ok {
				token = string([]byte{b})
			}
		case s.Type == "ByteLevel":
			if piece, ok := spelledBytes(token); ok {
				token = string(piece)
			}
		case s.Type == "Fuse":
			return []byte(token), true // later steps see the whole text
		default:
			return nil, false
		}
	}
	return []byte(token), len(steps) > 0
}
