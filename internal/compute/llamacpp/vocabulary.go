package llamacpp

import (
	"crypto/sha256"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unicode"
	"unsafe"

	"github.com/zenlm/zq/gguf"
)

// Vocabulary is one that zq has no rules for. It is safe for concurrent use.
type Vocabulary struct {
	rules handle
	place *placing
}

// vocabularies stay for the life of the process, by a digest of their keys.
var vocabularies sync.Map

// OpenVocabulary has llama.cpp read a model's tokenizer keys.
func OpenVocabulary(meta *gguf.Metadata) (Vocabulary, error) {
	if err := Load(""); err != nil {
		return Vocabulary{}, err
	}
	keys, digest := &gguf.Metadata{}, sha256.New()
	keys.Set("general.architecture", "llama")
	for _, key := range meta.Keys() {
		if value, _ := meta.Get(key); strings.HasPrefix(key, "tokenizer.ggml.") {
			keys.Set(key, value)
			_, _ = fmt.Fprintf(digest, "%s %#v\n", key, value) // a hash cannot fail
		}
	}
	opening, _ := vocabularies.LoadOrStore(string(digest.Sum(nil)), sync.OnceValues(func() (Vocabulary, error) {
		return throughFile(keys)
	}))
	return opening.(func() (Vocabulary, error))()
}

func throughFile(keys *gguf.Metadata) (Vocabulary, error) {
	folder, err := os.MkdirTemp("", "zq-vocabulary-")
	if err != nil {
		return Vocabulary{}, err
	}
	defer func() { _ = os.RemoveAll(folder) }() // nothing in it is needed
	path := filepath.Join(folder, "vocabulary.gguf")
	file, err := gguf.Create(path, keys, nil)
	if err == nil {
		err = file.Commit()
	}
	if err == nil {
		err = tryFile(trial{Path: path, OnlyVocabulary: true})
	}
	if err != nil {
		return Vocabulary{}, err
	}
	return openVocabulary(path)
}

func openVocabulary(path string) (Vocabulary, error) {
	place := &placing{}
	keys, err := place.load(path, Options{}, func(p *structure) { p.setFlag("vocab_only", true) })
	if err != nil {
		return Vocabulary{}, err
	}
	v := Vocabulary{lib.Vocabulary(keys), place}
	_, err = v.Encode(nil, "a")
	return v, err
}

// tryVocabulary gives a loaded library every byte that UTF-8 has. It throws an exception for a byte without a token,
// which ends the process. The linked one returns an error instead.
func tryVocabulary(path string) error {
	v, err := openVocabulary(path)
	if err != nil || lib.path == "" {
		return err
	}
	var text []rune
	for r := rune(0); r <= unicode.MaxRune; r += 1 + r/0x800*0x40 {
		text = append(text, r)
	}
	_, err = v.Encode(nil, string(text))
	return err
}

// Encode appends a text's tokens, among which none is special.
func (v Vocabulary) Encode(ids []int32, text string) ([]int32, error) {
	for room := len(text) + 8; ; {
		ids = slices.Grow(ids, room)
		count := lib.Tokenize(v.rules, unsafe.StringData(text), int32(len(text)),
			unsafe.SliceData(ids[len(ids):]), int32(room), false, false)
		if count == math.MinInt32 {
			return ids, failure("cannot tokenize the text")
		} else if count >= 0 {
			return ids[:len(ids)+int(count)], nil
		}
		room = int(-count)
	}
}

// Piece returns the bytes that a token stands for.
func (v Vocabulary) Piece(id int32) []byte {
	for piece := make([]byte, 32); ; {
		count := lib.Piece(v.rules, id, &piece[0], int32(len(piece)), 0, true)
		if count >= 0 {
			return piece[:count]
		}
		piece = make([]byte, -count)
	}
}

// AddsBOS reports whether a text begins with that token.
func (v Vocabulary) AddsBOS() bool { return lib.AddsBOS(v.rules) }

// AddsEOS reports whether a text ends with that token.
func (v Vocabulary) AddsEOS() bool { return lib.AddsEOS(v.rules) }
