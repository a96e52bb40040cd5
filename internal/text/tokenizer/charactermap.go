package tokenizer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/clipperhouse/uax29/v2/graphemes"
)

// The limits of a character map, in bytes. NFKC needs 12 and 33. They keep the time and the length of
// a normalized text in proportion to the original's.
const maxMappedBytes, maxReplacementBytes = 64, 255

// characterMap is SentencePiece's precompiled normalizer: a double-array trie of strings, whose values
// say where their replacements start. The zero value replaces nothing.
type characterMap struct {
	units        []uint32
	replacements string // each ends with a zero byte
}

// parseCharacterMap reads the trie's size in bytes, the trie and the replacements.
func parseCharacterMap(data []byte) (characterMap, error) {
	if len(data) == 0 {
		return characterMap{}, nil
	}
	if len(data) < 4 {
		return characterMap{}, errors.New("it is cut short")
	}
	size, data := binary.LittleEndian.Uint32(data), data[4:]
	if size == 0 || size%4 != 0 || int64(size) >= int64(len(data)) || data[len(data)-1] != 0 {
		return characterMap{}, errors.New("it is cut short, or is no character map")
	}
	m := characterMap{units: make([]uint32, size/4), replacements: string(data[size:])}
	for i := range m.units {
		m.units[i] = binary.LittleEndian.Uint32(data[4*i:])
	}
	for replacement := range strings.SplitSeq(m.replacements, "\x00") {
		if len(replacement) > maxReplacementBytes {
			return characterMap{}, fmt.Errorf("it has a replacement of more than %d bytes", maxReplacementBytes)
		}
	}
	return m, nil
}

// unit returns a node. One outside the trie has a label that no byte equals.
func (m *characterMap) unit(index uint32) uint32 {
	if int64(index) >= int64(len(m.units)) {
		return 1<<32 - 1
	}
	return m.units[index]
}

// match returns the replacement and the length of the shortest or the longest mapped start of text,
// or a length of 0.
func (m *characterMap) match(text string, longest bool) (replacement string, length int) {
	const isValue, hasValue = 1 << 31, 1 << 8
	children := func(unit uint32) uint32 { return unit >> 10 << (unit >> 6 & 8) }
	at := children(m.unit(0))
	for i := 0; i < min(len(text), maxMappedBytes) && text[i] != 0; i++ {
		at ^= uint32(text[i])
		unit := m.unit(at)
		if unit&(isValue|0xff) != uint32(text[i]) {
			break
		}
		at ^= children(unit)
		if start := int(m.unit(at) &^ isValue); unit&hasValue != 0 && start < len(m.replacements) {
			replacement, _, _ = strings.Cut(m.replacements[start:], "\x00")
			length = i + 1
			if !longest {
				break
			}
		}
	}
	return replacement, length
}

// replaceLongest normalizes as SentencePiece and llama.cpp do.
func (m *characterMap) replaceLongest(text string) string {
	var out strings.Builder
	for text != "" {
		text = text[m.replaceStart(&out, text):]
	}
	return out.String()
}

// replaceStart writes what the start of text becomes, and returns its length.
func (m *characterMap) replaceStart(out *strings.Builder, text string) int {
	if replacement, length := m.match(text, true); length > 0 {
		out.WriteString(replacement)
		return length
	}
	r, length := utf8.DecodeRuneInString(text)
	out.WriteRune(r)
	return length
}

// replaceGraphemes normalizes as the tokenizers library does. A short grapheme is replaced whole, by
// what its shortest mapped start stands for. Any other is replaced a character at a time.
func (m *characterMap) replaceGraphemes(text string) string {
	const shortBytes = 5
	var out strings.Builder
	for each := graphemes.FromString(text); each.Next(); {
		grapheme := each.Value()
		if replacement, length := m.match(grapheme, false); length > 0 && len(grapheme) <= shortBytes {
			out.WriteString(replacement)
			continue
		}
		for grapheme != "" {
			_, length := utf8.DecodeRuneInString(grapheme)
			m.replaceStart(&out, grapheme[:length])
			grapheme = grapheme[length:]
		}
	}
	return out.String()
}
