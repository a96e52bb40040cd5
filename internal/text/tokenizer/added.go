package tokenizer

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/zenlm/zq/gguf"
)

// flag is a property of an added token that its type in GGUF cannot hold.
// The first four are those of the tokenizers library.
type flag uint8

const (
	stripLeft   flag = 1 << iota // it swallows the white space before it
	stripRight                   // and after it
	singleWord                   // it is not matched within a word
	normalized                   // it is matched after the others, in the normalized text
	alsoAdded                    // it is matched whole, though its type is that of an ordinary token
	unmerged                     // it is no part of the base vocabulary, so no merge makes it
	alsoControl                  // it is a control token, though its type is user-defined
)

// flagKeys has the key that lists the tokens with each flag.
var flagKeys = []struct {
	flag flag
	key  string
}{
	{stripLeft, keyStripLeft}, {stripRight, keyStripRight}, {singleWord, keySingleWord},
	{normalized, keyNormalized}, {alsoAdded, keyAlsoAdded}, {unmerged, keyUnmerged}, {alsoControl, keyAlsoControl},
}

// tokenFlags holds the flags of the tokens that have any.
type tokenFlags map[int32]flag

func (f tokenFlags) has(id int32, wanted flag) bool { return f[id]&wanted != 0 }

func readFlags(meta *gguf.Metadata) tokenFlags {
	flags := tokenFlags{}
	for _, entry := range flagKeys {
		ids, _ := meta.Ints(entry.key)
		for _, id := range ids {
			if id >= 0 {
				flags[id] |= entry.flag
			}
		}
	}
	return flags
}

// added finds the tokens that are matched whole, before any split rule. As in the tokenizers
// library there are two passes: over the text as it stands, and over what is left once it is normalized.
type added struct {
	raw, normal matcher
	// controls has the control tokens of both passes, as a text spells them.
	controls matcher
	// joined has the adjacent bytes between which a cut might change what is matched.
	joined pairSet
	// isBlank tells the white space that a token swallows.
	isBlank func(rune) bool
}

// IsControl reports whether a token is a marker, which plain text never encodes to.
func (t *Tokenizer) IsControl(id int32) bool { return t.has(id) && t.types[id] == typeControl }

// IsAdded reports whether a token is matched whole, before the text around it is split.
func (t *Tokenizer) IsAdded(id int32) bool {
	return t.has(id) && (t.types[id] == typeControl || t.types[id] == typeUserDefined || t.flags.has(id, alsoAdded))
}

// isSpecial reports whether a token is matched only where control tokens are parsed.
func (t *Tokenizer) isSpecial(id int32) bool {
	return t.types[id] == typeControl || t.types[id] == typeUnknown
}

// content returns the text that an added token is matched as, before it is normalized.
func (t *Tokenizer) content(id int32) string {
	token := t.tokens[id]
	if _, ok := t.model.(*wordPiece); ok && t.types[id] == typeNormal {
		return checkpointSpelling(token)
	}
	if t.normalPrefix != "" && t.types[id] == typeUserDefined && t.flags.has(id, normalized) {
		return strings.TrimPrefix(token, " ") // Import spells it as it is printed
	}
	return token
}

// prefixOf returns what the normalizer puts before a text.
func (t *Tokenizer) prefixOf(text string) string {
	if t.doublesSpace && (strings.HasPrefix(text, " ") || strings.HasPrefix(text, spaceMark)) {
		return spaceMark
	}
	return t.normalPrefix
}

func (t *Tokenizer) loadAdded(meta *gguf.Metadata) {
	a := &added{isBlank: unicode.IsSpace}
	t.added = a
	if t.stripByName(meta) {
		a.isBlank = func(r rune) bool { return r < utf8.RuneSelf && unicode.IsSpace(r) } // as llama.cpp has it
	}
	for id := range int32(len(t.tokens)) {
		if !t.IsAdded(id) && !t.isSpecial(id) {
			continue
		}
		content := t.content(id)
		if content == "" || len(content) > maxAddedBytes {
			continue
		}
		if t.isSpecial(id) {
			a.controls.add(content, id)
		}
		if t.flags.has(id, normalized) {
			a.addNormal(t.prefixOf(content)+t.model.normalize(content), id, t.flags[id])
		} else {
			a.addRaw(content, id, t.flags[id])
		}
	}
}

func (a *added) addRaw(spelling string, id int32, flags flag) {
	a.raw.add(spelling, id)
	a.joined.addAll(spelling)
	if flags&singleWord != 0 {
		a.joined.addAfterAny(spelling[0])
	}
	if flags&stripRight != 0 {
		for _, blank := range []byte(" \t\n") {
			a.joined.add(spelling[len(spelling)-1], blank)
		}
	}
}

// addNormal rules out cuts by the separator alone, since the letter before it may be normalized to another.
func (a *added) addNormal(spelling string, id int32, flags flag) {
	if spelling == "" {
		return
	}
	a.normal.add(spelling, id)
	text := unmarkSpaces(spelling)
	if flags&stripRight != 0 {
		text += " "
	}
	afterWord := flags&singleWord != 0
	for at, r := range text {
		if afterWord && r == ' ' {
			a.joined.addAfterAny('\t') // a normalizer may make a space of these
			a.joined.addAfterAny('\n')
		}
		if afterWord {
			a.joined.addAfterAny(text[at])
		}
		afterWord = isWordCharacter(r) || unicode.IsNumber(r)
	}
}

// partition calls between with each stretch of text that is no token of m, and token with each token.
// A control token counts only where control allows it.
func (t *Tokenizer) partition(
	m *matcher, text string, control func(Span) bool, between func(Span) error, token func(int32),
) error {
	accept := func(span Span, id int32) bool { return !t.isSpecial(id) || control(span) }
	for from, previous := 0, none; from < len(text); {
		span, id := m.next(text, from, accept)
		for t.flags.has(id, singleWord) && withinWord(text, span) {
			span, id = m.next(text, span.End, accept)
		}
		rest := Span{from, span.Start}
		if t.flags.has(previous, stripRight) {
			rest.Start = rest.End - len(strings.TrimLeftFunc(text[rest.Start:rest.End], t.added.isBlank))
		}
		if t.flags.has(id, stripLeft) {
			rest.End = rest.Start + len(strings.TrimRightFunc(text[rest.Start:rest.End], t.added.isBlank))
		}
		if rest.Start < rest.End {
			if err := between(rest); err != nil {
				return err
			}
		}
		if id != none {
			token(id)
		}
		from, previous = span.End, id
	}
	return nil
}

func withinWord(text string, span Span) bool {
	before, _ := utf8.DecodeLastRuneInString(text[:span.Start])
	after, _ := utf8.DecodeRuneInString(text[span.End:])
	return isWordCharacter(before) || isWordCharacter(after)
}

// FindControl returns where text spells control tokens, in order.
func (t *Tokenizer) FindControl(text string) []Span {
	var spans []Span
	for at := 0; at < len(text); {
		span, id := t.added.controls.next(text, at, func(Span, int32) bool { return true })
		if id != none {
			spans = append(spans, span)
		}
		at = span.End
	}
	return spans
}

// controlsOnceNormalized carries a choice of control tokens over from text[part] to its normalized form,
// which has shift more bytes at its start. Only a token that the text spells out can be chosen, since
// FindControl sees no other.
func (t *Tokenizer) controlsOnceNormalized(text string, part Span, shift int, control func(Span) bool) func(Span) bool {
	var ends []int
	done, length := part.Start, shift
	for _, span := range t.FindControl(text[part.Start:part.End]) {
		span = Span{part.Start + span.Start, part.Start + span.End}
		if control(span) {
			length += len(t.model.normalize(text[done:span.Start]))
			done = span.Start
			ends = append(ends, length+len(t.model.normalize(text[span.Start:span.End])))
		}
	}
	return func(span Span) bool {
		_, found := slices.BinarySearch(ends, span.End)
		return found
	}
}
