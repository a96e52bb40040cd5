package tokenizer

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/zenlm/zq/gguf"
)

// addedScore is what llama.cpp's files have for a token whose score means nothing.
const addedScore = -1000

// addedToken is a token that is matched whole.
type addedToken struct {
	ID         int    `json:"id"`
	Content    string `json:"content"`
	Special    bool   `json:"special"`
	StripLeft  bool   `json:"lstrip"`
	StripRight bool   `json:"rstrip"`
	SingleWord bool   `json:"single_word"`
	Normalized *bool  `json:"normalized"`
}

// addTokens lays the added tokens of all files over the base vocabulary, the most
// trusted file last.
func (im *importer) addTokens(file *tokenizerFile) error {
	c := &im.config
	var listed, configured, own []addedToken
	for _, content := range slices.Sorted(maps.Keys(c.addedTokens)) {
		id := c.addedTokens[content]
		if id == nil {
			return fmt.Errorf("%s: token %q has no id: give it one, or take it out",
				im.path("added_tokens.json"), content)
		}
		listed = append(listed, addedToken{ID: *id, Content: content})
	}
	for _, key := range slices.Sorted(maps.Keys(c.tokenizer.AddedTokens)) {
		token := c.tokenizer.AddedTokens[key]
		var err error
		token.ID, err = strconv.Atoi(key)
		if err != nil {
			return fmt.Errorf("%s: added_tokens_decoder has the key %q, which is not an id",
				im.path("tokenizer_config.json"), key)
		}
		configured = append(configured, token)
	}
	if file != nil {
		own = file.AddedTokens
	}
	for _, group := range []struct {
		file   string
		tokens []addedToken
	}{{"added_tokens.json", listed}, {"tokenizer_config.json", configured}, {"tokenizer.json", own}} {
		for _, token := range group.tokens {
			if err := im.addToken(token, group.file); err != nil {
				return err
			}
		}
	}
	return nil
}

func (im *importer) addToken(token addedToken, file string) error {
	if token.Content == "" {
		return nil
	}
	// A spelling that has an id keeps it, as in transformers.
	e := entry{text: token.Content, score: addedScore, flags: unmerged}
	if id, ok := im.ids[token.Content]; ok {
		token.ID, e = int(id), im.entries[id]
	}
	e.takeFlags(token)
	switch {
	case e.kind == typeUnknown || e.kind == typeControl:
	case token.Special || looksLikeMarker(token.Content):
		e.kind = typeControl
	default:
		e.kind = typeUserDefined
	}
	return im.put(token.ID, e, file)
}

// takeFlags adds what one file says of a token. Where files differ, a flag that departs from the
// library's default wins.
func (e *entry) takeFlags(token addedToken) {
	if token.StripLeft {
		e.flags |= stripLeft
	}
	if token.StripRight {
		e.flags |= stripRight
	}
	if token.SingleWord {
		e.flags |= singleWord
	}
	if token.Normalized == nil {
		return
	}
	e.notNormalized = e.notNormalized || !*token.Normalized
	e.flags |= normalized
	if e.notNormalized {
		e.flags &^= normalized
	}
}

// looksLikeMarker reports the spellings that llama.cpp's files mark as control tokens
// even where a checkpoint does not call them special.
func looksLikeMarker(token string) bool {
	return strings.HasPrefix(token, "<|") && strings.HasSuffix(token, "|>") ||
		strings.HasPrefix(token, "<｜") && strings.HasSuffix(token, "｜>")
}

// addSpecial makes a token special, giving it the next id if it has none.
func (im *importer) addSpecial(content string) error {
	return im.addToken(addedToken{ID: len(im.entries), Content: content, Special: true}, "tokenizer_config.json")
}

// settleAdded gives each user-defined token the type and spelling under which llama.cpp prints what
// the tokenizers library does. The library passes every token through its decoder, whereas llama.cpp
// prints a user-defined one as it is spelled.
func (im *importer) settleAdded() {
	for id := range im.entries {
		e := &im.entries[id]
		respelled := e.flags&normalized != 0 && im.borrowsVocabulary() && im.isAsInBase(id)
		if e.kind == typeUserDefined && !respelled {
			respelled = im.respell(e)
		}
		if e.kind == typeUserDefined && !respelled && im.isEncoded(e) {
			e.kind = typeNormal
			_, isByte := parseByteToken(e.text)
			if isByte && (im.model == modelSentencePiece || im.model == modelGemma4) {
				e.kind = typeByte
			}
			e.flags |= alsoAdded
		}
		// The spelling of any other token never gets as far as the merges.
		if e.flags&(alsoAdded|singleWord|normalized) == 0 || e.kind == typeControl || e.kind == typeUnknown {
			e.flags &^= unmerged
		}
	}
}

// respell writes a normalized token as it is printed, if that text is also what it is matched as.
// It reports whether it did.
func (im *importer) respell(e *entry) bool {
	if e.flags&normalized == 0 {
		return false
	}
	printed := e.text
	switch {
	case im.nfc && e.flags&unmerged != 0:
		printed = compose(e.text)
	case im.model == modelUnigram && e.flags&unmerged != 0:
		characters, _ := parseCharacterMap(im.characterMap) // finishUnigram has checked it
		printed = characters.replaceGraphemes(e.text)
	case im.normalizesSpaces && im.spacePrefix && im.prepend == "" && !im.doublesSpace:
		printed = " " + unmarkSpaces(e.text)
	case im.normalizesSpaces:
		printed = unmarkSpaces(e.text)
	}
	if _, taken := im.ids[printed]; taken {
		return false
	}
	im.ids[printed] = im.ids[e.text]
	delete(im.ids, e.text)
	e.text = printed
	return true
}

// isEncoded reports whether an added token is spelled in the alphabet of the ordinary ones, and not as text.
func (im *importer) isEncoded(e *entry) bool {
	inBase := e.flags&unmerged == 0
	switch im.model {
	case modelWordPiece:
		return inBase
	case modelSentencePiece, modelGemma4:
		return string(unmark(e.text)) != e.text
	case modelUnigram:
		return strings.Contains(e.text, spaceMark)
	}
	// The library turns an added "café" into bytes that are no text. It is better left as it is.
	piece, spelled := spelledBytes(e.text)
	return spelled && string(piece) != e.text && (inBase || utf8.Valid(piece))
}

func (im *importer) writeFlags(meta *gguf.Metadata) {
	for _, entry := range flagKeys {
		var ids []int32
		for id, e := range im.entries {
			if e.flags&entry.flag != 0 {
				ids = append(ids, int32(id))
			}
		}
		if ids == nil {
			continue
		}
		meta.Set(entry.key, ids)
		if entry.flag == normalized && im.normalizesSpaces {
			meta.Set(keyNormalizesSpaces, true)
		}
		if entry.flag == normalized && im.doublesSpace {
			meta.Set(keyDoublesSpace, true)
		}
	}
}
